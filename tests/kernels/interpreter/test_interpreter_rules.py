"""Each rule on a single instruction or view: a kernel that keeps it, and the same kernel changed to break it."""

import numpy as np
import pytest
from maxtrn.kernels.interpreter import KernelError, measure, profile, target
from test_interpreter import nisa, nki, nl, ours

pytestmark = ours
F32, BF16, I32, U32, U16, U8 = nl.float32, nl.bfloat16, nl.int32, nl.uint32, nl.uint16, nl.uint8
ENGINE, CMD, DGE = nisa.engine, nisa.reduce_cmd, nisa.dge_mode


def sb(*shape, dtype=F32, buffer=nl.sbuf, value=1):
    return nl.full(shape or (32, 8), value, dtype, buffer)


def ps(*shape, dtype=F32):
    return nl.ndarray(shape or (8, 8), dtype, nl.psum)


def hbm(*shape, dtype=F32):
    return sb(*shape, dtype=dtype, buffer=nl.private_hbm)


def rule(message, good, bad, body, chip="trn2", values=False, lnc=1):
    """`body(good)` passes and `body(bad)` fails. `values` marks a rule that a dry run cannot see."""
    return pytest.param(message, [(good, chip), (bad, chip)], body, values, lnc, id=message)


def since(chip, body, message="needs trn"):
    return pytest.param(message, [(None, chip), (None, f"trn{int(chip[3]) - 1}")], lambda _: body(), False, 1, id=chip)


def check(message, cases, body, values, lnc):
    (good, first_chip), (bad, second_chip) = cases
    kernel = nki.jit(lambda value: body(value) and None)[lnc]
    for run in (profile, measure):
        with target(first_chip):
            run(kernel, good)
        if run is profile or not values:
            with target(second_chip), pytest.raises(KernelError, match=message + r".*test_interpreter\w*\.py:\d+\)$"):
                run(kernel, bad)


def matmul(k=32, m=8, n=8, left=F32, right=None, out=F32, **options):
    nisa.nc_matmul(ps(m, n, dtype=out), sb(k, m, dtype=left), sb(k, n, dtype=right or left), **options)


def double_row(dtype=nl.float8_e4m3, pairs=2):
    x = sb(32, pairs, 8, dtype=dtype)
    nisa.nc_matmul(ps(), x, x, perf_mode=nisa.matmul_perf_mode.double_row)


def transposed(rows=16, dtype=BF16, to=None, **options):
    nisa.dma_transpose(sb(8, rows, dtype=to or dtype), hbm(rows, 8, dtype=dtype), **options)


def gathered(rows=16, dtype=BF16, index=U32, listed=16):
    src = hbm(32, 8, dtype=dtype).ap([[8, rows], [1, 8]], vector_offset=sb(listed, 1, dtype=index))
    nisa.dma_transpose(sb(8, rows, dtype=dtype), src)


def rows_at(value=0, dtype=I32):
    return hbm().vector_select(0, sb(32, 1, dtype=dtype, value=value))


def gathered_sum(in_place):
    total = sb()
    nisa.dma_compute(total, [total if in_place else sb(), rows_at()], nl.add)


def scalar(op0=nl.add, operand0=1, dtype=F32, buffer=nl.sbuf, **options):
    nisa.tensor_scalar(sb(dtype=dtype), sb(dtype=dtype, buffer=buffer), op0, operand0, **options)


def activate(op=nl.exp, value=1, **options):
    nisa.activation(sb(), op, sb(value=value), **options)


def ranged(dtype=F32, bound=F32, op=nl.less, **options):
    nisa.range_select(sb(), sb(dtype=dtype), op, nl.less, sb(32, 1, dtype=bound), sb(32, 1), **options)


def selected(predicate=U8, dtype=F32, **options):
    nisa.select_reduce(sb(), sb(dtype=predicate), sb(dtype=dtype), 0.0, **options)


def reduced(**options):
    nisa.tensor_scalar_reduce(sb(), sb(), nl.add, 1.0, nl.add, **options)


RULES = [
    # Allocation
    rule("128 partitions", 128, 129, lambda p: sb(p, 1)),
    rule("partition axis and a free axis", (4, 1), (4,), lambda shape: sb(*shape)),
    rule("holds nothing", 1, 0, lambda n: sb(4, n)),
    rule("not an NKI type", F32, np.float32, lambda dtype: sb(dtype=dtype)),
    rule("only for scalars", I32, nl.int64, lambda dtype: sb(dtype=dtype)),
    rule("not a memory", nl.sbuf, "sbuf", lambda buffer: sb(buffer=buffer)),
    rule("180,224 usable", 45056, 45057, lambda n: nl.ndarray((1, n), F32), "trn1"),
    rule("16,384 usable", 16380, 16384, lambda at: nl.ndarray((1, 1), F32, nl.psum, address=(0, at))),
    rule("take an address", nl.sbuf, nl.hbm, lambda buffer: nl.ndarray((1, 1), F32, buffer, address=(0, 0))),
    # Views
    rule("out of range", 8, 9, lambda n: sb()[:, :n]),
    rule("out of range", -8, -9, lambda n: sb()[:, n]),
    rule("out of range", 4, 5, lambda n: hbm()[:, nl.ds(n, 4)]),
    rule("empty or runs backwards", 1, -1, lambda step: sb()[:, ::step]),
    rule("too many", (0, 0), (0, 0, 0), lambda key: sb()[key]),
    rule("not an integer", 1, 1.0, lambda n: sb()[:, n]),
    rule("cannot be strided", hbm, sb, lambda make: make()[::2]),
    rule("partition axis", hbm, sb, lambda make: make().reshape((8, 32))),
    rule("partition axis", hbm, sb, lambda make: make().permute((1, 0))),
    rule("partition axis", hbm, sb, lambda make: make(1, 8).broadcast(0, 4)),
    rule("must have size 1", 1, 2, lambda n: sb(4, n).broadcast(1, 4)),
    rule("number of elements", 4, 5, lambda n: sb().reshape((32, 2, n))),
    rule("not contiguous", 4, 3, lambda n: sb(4, 4, 4)[:, :, :n].flatten_dims(1, 2)),
    rule("whole float32s", 8, 7, lambda n: sb(4, n, dtype=BF16).view(F32)),
    rule("first stride", 8, 16, lambda step: sb().ap([[step, 4], [1, 8]])),
    rule("reaches outside", 0, 1, lambda at: sb().ap([[8, 4], [1, 8]], at)),
    rule("reaches outside", 256, 257, lambda n: hbm().ap([[1, n]])),
    rule("offset on a sliced view", None, 1, lambda at: sb()[:, 2:].ap([[8, 4], [1, 2]], at)),
    rule("integer tile in SBUF", I32, F32, lambda dtype: rows_at(dtype=dtype)),
    rule("indirect axis", 32, 16, lambda n: rows_at()[:n]),
    rule("one run-time index", 0, nisa.register_alloc(0), lambda at: rows_at()[:, at]),
    rule("axis 0 of an HBM tensor", hbm, sb, lambda make: make().vector_select(0, sb(4, 1, dtype=I32))),
    rule("scalar index has one element", 1, 2, lambda n: hbm()[sb(1, n, dtype=I32)]),
    rule("indirect view cannot change type", hbm, rows_at, lambda make: make().view(I32)),
    rule("has no axis 2", 1, 2, lambda axis: sb().select(axis, 0)),
    rule("not an order of the axes", (0, 1), (0, 0), lambda dims: sb().permute(dims)),
    rule("Name each axis once a side", "b", "c", lambda name: sb().rearrange(("a", "b"), ("a", name))),
    rule("Keep a second axis", hbm, sb, lambda make: make(4, 1).squeeze_dim(1)),
    rule("is no pattern", hbm, sb, lambda make: make().ap([[8, 4]])),
    rule("is no pattern", 4, 4.0, lambda count: hbm().ap([[8, count]])),
    # Operands of every compute instruction
    rule("must be a tensor", sb, float, lambda make: nisa.tensor_copy(sb(), make())),
    rule("multiple of 32", 32, 16, lambda at: nl.copy(sb(128, 1)[at : at + 8])),
    rule("multiple of 64", 64, 32, lambda at: nl.copy(sb(128, 1)[at : at + 33])),
    rule("multiple of 128", 0, 32, lambda at: nl.copy(sb(128, 1)[at : at + 65])),
    rule("multiple of 32", nisa.dma_copy, nisa.tensor_copy, lambda copy: copy(sb(1, 8), sb()[5])),
    rule("four free axes", 5, 6, lambda rank: sb(*[2] * rank)),
    rule("must be in sbuf or psum", sb, hbm, lambda make: nisa.tensor_copy(sb(), make())),
    rule("Nothing is broadcast", 8, 1, lambda n: nisa.tensor_tensor(sb(), sb(), sb(32, n), nl.add)),
    rule("Nothing is broadcast", 8, 1, lambda n: nl.add(sb(), sb(32, n))),
    rule("both be in PSUM", nl.sbuf, nl.psum, lambda b: nisa.tensor_tensor(sb(), sb(buffer=b), sb(buffer=b), nl.add)),
    rule("cannot reach PSUM", nl.sbuf, nl.psum, lambda b: nisa.tensor_tensor(sb(buffer=b), sb(), sb(), nl.power)),
    rule("cannot reach PSUM", nl.sbuf, nl.psum, lambda b: scalar(nl.rsqrt, 0, buffer=b)),
    rule("engine cannot be", ENGINE.vector, 5, lambda engine: scalar(engine=engine)),
    # DMA
    rule("nisa.tensor_copy", nl.sbuf, nl.psum, lambda b: nisa.dma_copy(hbm(), sb(buffer=b))),
    rule("same number of elements", 256, 255, lambda n: nisa.dma_copy(sb(), hbm(n))),
    rule("cannot cast", F32, BF16, lambda dtype: nisa.dma_copy(sb(dtype=dtype), hbm(), dge_mode=DGE.hwdge)),
    rule("dge_mode cannot", DGE.hwdge, DGE.none, lambda m: nisa.dma_copy(sb(), hbm(), dge_mode=m, engine=ENGINE.sync)),
    rule("dge_mode cannot", DGE.swdge, DGE.hwdge, lambda mode: nisa.dma_copy(sb(), rows_at(), dge_mode=mode)),
    rule("no priority", 3, 4, lambda n: nisa.dma_copy(sb(), hbm(), priority=n), "trn3"),
    rule("out of bounds", 31, 32, lambda at: nisa.dma_copy(sb(), rows_at(at)), values=True),
    rule("out of bounds", 31, 32, lambda at: nl.load(hbm()[nisa.register_alloc(at)])),
    rule("differ in rows", (32, 8), (16, 16), lambda shape: nisa.dma_copy(sb(*shape), rows_at())),
    rule("updates dst in place", True, False, gathered_sum),
    rule("scales of 1.0", 1.0, 2.0, lambda scale: nisa.dma_compute(sb(), [hbm()], nl.add, [scale])),
    rule(
        "must be unique",
        99,
        0,
        lambda at: nisa.dma_compute(x := rows_at(at), [x, sb()], nl.add, oob_mode=nisa.oob_mode.skip),
        values=True,
    ),
    rule("src must be .*, not uint8", F32, U8, lambda dtype: transposed(dtype=dtype)),
    rule("dst must be bfloat16", BF16, F32, lambda dtype: transposed(to=dtype)),
    rule("exactly that shape", (8, 32), (8, 1, 32), lambda shape: nisa.dma_transpose(sb(*shape), hbm())),
    rule("dst must be in sbuf", sb, hbm, lambda make: nisa.dma_transpose(make(8, 32), hbm())),
    rule("cannot take the order", (1, 0), (0, 1), lambda axes: transposed(axes=axes)),
    rule("16 rows at a time", 16, 32, lambda rows: transposed(rows, dge_mode=DGE.hwdge)),
    rule("src under hwdge", BF16, F32, lambda dtype: transposed(dtype=dtype, dge_mode=DGE.hwdge)),
    rule("multiple of 16 rows", 16, 8, gathered),
    rule("src of an indirect", BF16, F32, lambda dtype: gathered(dtype=dtype)),
    rule("indices must be uint32", U32, I32, lambda dtype: gathered(index=dtype)),
    rule("the indices are", 32, 24, lambda n: gathered(listed=n)),
    rule("one index a row", 16, 32, gathered),
    # The tensor engine
    rule("free size of stationary", 128, 129, lambda m: nisa.nc_matmul(ps(128, 8), sb(32, m), sb())),
    rule("free size of moving", 512, 513, lambda n: matmul(n=n)),
    rule("shared axis", 32, 16, lambda k: nisa.nc_matmul(ps(), sb(), sb(k, 8))),
    rule("8 partitions of 8", 8, 9, lambda n: nisa.nc_matmul(ps(8, n), sb(), sb())),
    rule("dst must be in psum", ps, sb, lambda make: nisa.nc_matmul(make(8, 8), sb(), sb())),
    rule("moving must be in sbuf", nl.sbuf, nl.psum, lambda b: nisa.nc_matmul(ps(), sb(), sb(buffer=b))),
    rule("PSUM bank", 504, 508, lambda at: nisa.nc_matmul(ps(8, 1024)[:, at : at + 8], sb(), sb())),
    rule("cannot be multiplied", nl.float16, F32, lambda dtype: matmul(left=BF16, right=dtype)),
    rule("cannot be multiplied", BF16, nl.float8_e4m3, lambda t: matmul(left=nl.float8_e4m3fn, right=t), "trn3"),
    rule("stationary must be float32", BF16, nl.int8, lambda dtype: matmul(left=dtype)),
    rule("contraction size", 64, 65, lambda k: matmul(k, tile_position=(64, 0), tile_size=(64, 128))),
    rule("no part of the array", 64, 32, lambda at: matmul(tile_position=(at, 0), tile_size=(64, 128))),
    rule("operand of double_row", nl.float8_e5m2, BF16, double_row),
    rule("double_row cannot take", 2, 4, lambda pairs: double_row(pairs=pairs)),
    rule("onezero", 1, 2, lambda x: nisa.nc_matmul(ps(), sb(value=x), sb(), is_stationary_onezero=True), values=True),
    rule("32 by 32", 32, 33, lambda n: nisa.nc_transpose(sb(8, n), sb(n, 8))),
    rule("free size of data", 128, 129, lambda n: nisa.nc_transpose(ps(128, 8), sb(8, n))),
    rule("must be bfloat16", BF16, F32, lambda dtype: nisa.nc_transpose(ps(8, 32, dtype=dtype), sb(dtype=BF16))),
    rule("must be float32", F32, BF16, lambda dtype: nisa.nc_transpose(ps(8, 32, dtype=dtype), sb(dtype=BF16)), "trn1"),
    rule("NaN and Inf", 1e38, np.inf, lambda x: nl.transpose(sb(value=x)), "trn1", values=True),
    # The vector, scalar and GpSimd engines
    rule("must be an integer", 2, 2.0, lambda x: sb(dtype=I32, value=x)),
    rule("operand0 must be float32", F32, BF16, lambda dtype: scalar(operand0=sb(32, 1, dtype=dtype))),
    rule("32 partitions of 1", 1, 8, lambda n: scalar(operand0=sb(32, n))),
    rule("Multiply by nisa.reciprocal", nl.multiply, nl.divide, scalar),
    rule("op0 cannot be", nl.add, np.add, scalar),
    rule("bitvec operator", I32, F32, lambda dtype: scalar(nl.bitwise_or, dtype=dtype)),
    rule("op1 cannot be", nl.bitwise_and, nl.add, lambda op: scalar(nl.bitwise_or, dtype=I32, op1=op, operand1=1)),
    rule("without op1", nl.add, None, lambda op: scalar(op1=op, operand1=1)),
    rule("unary", 0, 1, lambda x: scalar(nl.abs, x)),
    rule("reverse0", False, True, lambda flag: reduced(reverse0=flag)),
    rule("without nisa.reduce_cmd.load_reduce", None, 1.0, lambda x: reduced(reduce_init=x)),
    rule("scale must be float32", F32, BF16, lambda dtype: activate(scale=sb(32, 1, dtype=dtype))),
    rule("op cannot be", nl.sin, nl.cos, activate),
    rule("reduce_op cannot", nl.add, nl.maximum, lambda op: activate(reduce_op=op, reduce_cmd=CMD.reset_reduce)),
    rule("is undefined", CMD.reset_reduce, CMD.reduce, lambda cmd: activate(reduce_op=nl.add, reduce_cmd=cmd)),
    rule("is undefined", CMD.reset, CMD.idle, lambda cmd: activate(reduce_cmd=cmd, reduce_res=sb(32, 1))),
    rule(
        "is undefined",
        CMD.reduce,
        CMD.idle,
        lambda c: (ranged(), selected(reduce_cmd=c), ranged(reduce_cmd=CMD.reduce)),
    ),
    *[
        rule("valid range", good, bad, lambda x, op=op: activate(op, x), values=True)
        for op, good, bad in [
            (nl.log, 2.0**-64, 0),
            (nl.sqrt, 2.0**118, 2.0**119),
            (nl.rsqrt, 2.0**-87, 2.0**-88),
            (nl.reciprocal, -(2.0**42), -(2.0**43)),
            (nl.sin, 3.14, 3.15),
            (nl.arctan, -1.57, -1.58),
        ]
    ],
    rule("last free axes", 2, 1, lambda axis: nl.sum(sb(4, 4, 4), axis)),
    rule("last free axes", 1, 0, lambda axis: nisa.tensor_reduce(sb(32, 1), nl.add, sb(), axis)),
    rule("op cannot be", nl.add, nl.less, lambda op: nisa.tensor_reduce(sb(32, 1), op, sb(), 1)),
    rule("be negated", nl.add, nl.bitwise_or, lambda op: nisa.tensor_reduce(sb(32, 1), op, sb(), 1, negate=True)),
    rule(
        "cannot be reversed",
        nl.subtract,
        nl.bypass,
        lambda op: nisa.activate2(sb(), nl.exp, sb(), 0.0, 0.0, op, nl.bypass, reverse0=True),
        "trn3",
    ),
    rule("operand0 must be int8", I32, F32, lambda t: scalar(nl.bitwise_or, sb(32, 1, dtype=t), I32)),
    rule("pattern has", 8, 9, lambda n: nisa.iota(sb(), [[1, n]])),
    rule("dst must be in sbuf", nl.sbuf, nl.psum, lambda b: nisa.iota(sb(buffer=b), [[1, 8]])),
    rule("must be in sbuf", nl.sbuf, nl.psum, lambda b: nisa.affine_select(sb(), [[1, 8]], 1, sb(buffer=b), 0.0)),
    rule("bound0 must be float32", F32, I32, lambda dtype: ranged(bound=dtype)),
    rule("on_true_tile must be", BF16, I32, ranged),
    rule("comp_op0 cannot", nl.equal, nl.not_equal, lambda op: ranged(op=op)),
    rule("lowest fp32", -3.4028235e38, -9e3, lambda x: ranged(on_false_value=x)),
    rule("compared in fp32", 2**24 - 8, 2**24, lambda at: ranged(range_start=at)),
    rule("predicate must be", U16, F32, selected),
    rule("on_true must be", U16, I32, lambda dtype: selected(dtype=dtype)),
    rule("predicate must be", U32, I32, lambda dtype: nisa.tensor_copy_predicated(sb(), 0.0, sb(dtype=dtype))),
    rule("src must be float32", F32, BF16, lambda t: nisa.tensor_copy_predicated(sb(), sb(dtype=t), sb(dtype=U8))),
    rule("src must be", U16, U32, lambda t: nisa.tensor_scalar_cumulative(sb(), sb(dtype=t), nl.add, nl.add, 0.0)),
    rule("from 1 to 512", 512, 513, lambda n: nisa.bn_stats(sb(4, 6), sb(4, n))),
    rule("triples", 6, 7, lambda n: nisa.bn_aggr(sb(4, 2), sb(4, n))),
    rule("from 8 to 16384", 8, 7, lambda n: nisa.max8(sb(), sb(32, n))),
    rule("dst must be uint16", U16, I32, lambda dtype: nisa.nc_find_index8(sb(dtype=dtype), sb(), sb())),
    rule("out of bounds", 7, 8, lambda at: nisa.nc_n_gather(sb(), sb(), sb(dtype=U32, value=at)), values=True),
    rule("multiple of 16", 16, 8, lambda p: nisa.local_gather(sb(p, 16), sb(p, 8), sb(p, 1, dtype=U16))),
    rule("Give 32", 32, 31, lambda n: nisa.nc_stream_shuffle(sb(), sb(), [0] * n)),
    rule("reads partition", 0, 1, lambda lane: nisa.nc_stream_shuffle(sb(), sb(1, 8), [lane] * 32)),
    # The wrappers in nki.language
    rule("no instruction for it", nl.multiply, nl.mod, lambda op: op(sb(), sb())),
    rule("takes no constant", sb, float, lambda make: nl.power(sb(), make())),
    rule("transpose_x=True", True, False, lambda flag: nl.matmul(sb(8, 8), sb(8, 8), transpose_x=flag)),
    rule("value must be in sbuf", nl.sbuf, nl.psum, lambda b: nl.store(hbm(), sb(buffer=b))),
    rule("only names an operator", nl.exp, nl.prelu, lambda op: op(sb())),
    rule("grow only axes of size 1", 1, 2, lambda n: nl.broadcast_to(sb(32, n), (32, 8))),
    rule("another axis", 0, 1, lambda axis: nl.gather_flattened(sb(), sb(dtype=U32), axis)),
    rule("only in fp32", F32, BF16, lambda dtype: nl.rms_norm(sb(), sb(), 1, 8, compute_dtype=dtype)),
    # Which chip has what
    since("trn2", ranged),
    since("trn2", transposed),
    since("trn2", double_row),
    since("trn2", lambda: activate(bias=1.0)),
    since("trn2", lambda: activate(nl.reciprocal, bias=sb(32, 1))),
    since("trn2", lambda: scalar(engine=ENGINE.scalar)),
    since("trn2", lambda: nisa.tensor_copy(sb(), sb(), engine=ENGINE.scalar)),
    since("trn2", lambda: nisa.dma_copy(sb(), hbm(), dge_mode=DGE.hwdge)),
    since("trn2", lambda: nisa.nonzero_with_count(sb(32, 9, dtype=I32), sb())),
    since("trn2", lambda: matmul(tile_position=(0, 0), tile_size=(32, 128)), "no part of the array"),
    since("trn3", lambda: nisa.exponential(sb(), sb())),
    since("trn3", lambda: nisa.activate2(sb(), nl.exp, sb(), 0.0, 0.0, nl.bypass, nl.bypass)),
    since("trn3", lambda: nisa.dma_copy(sb(), hbm(), priority=0)),
    since("trn3", lambda: scalar(nl.abs_max)),
    since("trn3", lambda: scalar(nl.relu, None)),
    since("trn3", lambda: scalar(nl.maximum, engine=ENGINE.scalar)),
    since("trn3", lambda: matmul(left=nl.float8_e4m3fn)),
    since("trn3", lambda: matmul(out=BF16), "must be float32"),
    since("trn3", lambda: matmul(n=4096), "free size of moving"),
]


@pytest.mark.parametrize(("message", "cases", "body", "values", "lnc"), RULES)
def test_a_rule_on_one_call(message, cases, body, values, lnc):
    check(message, cases, body, values, lnc)
