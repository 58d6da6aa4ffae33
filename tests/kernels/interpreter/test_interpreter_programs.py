"""The rules on whole kernels: what was written, what fits, loops, two cores, and the parts of NKI that are gone."""

import operator

import numpy as np
import pytest
from maxtrn.kernels.interpreter import KernelError, measure, profile, target
from test_interpreter import nisa, nki, nl, ours, stored
from test_interpreter_rules import F32, I32, check, hbm, ps, rule, sb, since

pytestmark = ours


def partly_written(columns, read=8, dtype=F32):
    tile = nl.ndarray((4, 8), F32)
    nisa.memset(tile.view(dtype)[:, columns], 0)
    nl.copy(tile[:, :read])


def predicated(value):
    nisa.tensor_copy_predicated(tile := nl.ndarray((32, 8), F32), 0.0, sb(dtype=nl.uint8, value=value))
    nl.copy(tile)


def summed(start, accumulate):
    total = ps()
    if start == "matmul":
        nisa.nc_matmul(total, sb(), sb(), accumulate=False)
    elif start is not None:
        nisa.memset(total, start)
    nisa.nc_matmul(total, sb(), sb(), accumulate=accumulate)


def crowded(count, columns, buffer=nl.sbuf, together=True):
    """The list keeps every tile from Python's collector, so only their uses can show when they are live."""
    tiles = [sb(1, columns, buffer=buffer) for _ in range(count)]
    for tile in tiles * together:
        nisa.memset(tile, 0)


def in_turn(loop):
    tiles = [nl.ndarray((1, 30_000), F32) for _ in range(2)]
    for _ in loop(2):
        nisa.memset(tiles.pop() if loop is range else tiles[0], 0)
        sb(1, 30_000)


def escaping(loop):
    nl.copy([sb() for _ in loop(1)][0])  # noqa: RUF015


def unordered(inside):
    with nl.no_reorder():
        list(nl.dynamic_range(1) if inside else range(1))


def columns_by_core(width):
    """The two cores' addresses interleave, so only an exact test tells sharing from overlap."""
    out = nl.ndarray((32, 16), F32, nl.shared_hbm)
    nl.store(out[:, nl.ds(7 * nl.program_id(0), width)], sb(32, width, value=nl.program_id(0)))


def written_by_both(values):
    """`values` has what each core writes, in turn."""
    out = nl.ndarray((32, 8), F32, nl.shared_hbm)
    for value in values[nl.program_id(0)]:
        nl.store(out, sb(value=value))


def updated_by_both(reads):
    out = nl.ndarray((32, 8), F32, nl.shared_hbm)
    nl.store(out, sb())
    if reads:
        nl.load(out)


def handed_over(writer, barrier):
    scratch, other = (nl.ndarray((32, 8), F32, nl.shared_hbm) for _ in range(2))
    if nl.program_id(0) == writer:
        nl.store(scratch, sb())
    if barrier:
        nisa.core_barrier(scratch if barrier == "same" else other, (0, 1))
    if nl.program_id(0) != writer:
        nl.load(scratch)


def meet(cores=(0, 1), buffer=nl.shared_hbm):
    nisa.core_barrier(nl.ndarray((1, 1), F32, buffer), cores)


def swap(pipe=0, columns=8, source=None, **options):
    other = 1 - nl.program_id(0)
    nisa.sendrecv(sb(4, columns), sb(4, columns), other, other if source is None else source, pipe * other, **options)


RULES = [
    rule("reads unwritten", nl.zeros, nl.ndarray, lambda make: nl.copy(make((4, 4), F32))),
    rule("reads unwritten", nl.zeros, nl.ndarray, lambda make: nl.load(make((4, 4), F32, nl.hbm))),
    rule("reads unwritten", slice(8), slice(7), partly_written),
    rule(r"first \[0, 0\]", slice(4), slice(1, 5), lambda columns: partly_written(columns, 4), values=True),
    rule(r"first \[0, 3\]", 8, 7, lambda n: partly_written(slice(n), 4, nl.bfloat16), values=True),
    rule("reads unwritten", 1, 0, predicated, values=True),
    rule("onto unwritten PSUM", "matmul", None, lambda start: summed(start, True)),
    rule("onto unwritten PSUM", None, True, lambda accumulate: summed(None, accumulate), "trn3"),
    rule("another engine wrote", None, True, lambda accumulate: summed(0, accumulate)),
    rule("another engine wrote", 0, 1, lambda start: summed(start, None)),
    since("trn3", lambda: summed(1, True), "another engine wrote"),
    rule("SBUF tiles that are live together", 13, 14, lambda count: crowded(count, 4096)),
    rule("SBUF tiles that are live together", False, True, lambda together: crowded(20, 4096, together=together)),
    since("trn2", lambda: crowded(12, 4096), "SBUF tiles"),
    rule("whole banks", 8, 9, lambda count: crowded(count, 1, nl.psum)),
    rule("whole banks", 512, 513, lambda columns: crowded(5, columns, nl.psum)),
    rule("SBUF tiles that are live together", range, nl.dynamic_range, in_turn),
    rule("loop that has ended", range, nl.dynamic_range, escaping),
    rule("inside nl.no_reorder", False, True, unordered),
    rule("positive constant", 1, -1, lambda step: nl.fori_loop(0, 2, lambda i: None, step)),
    rule("cannot return", None, 1, lambda value: nl.fori_loop(0, 2, lambda i: value)),
    rule("out of bounds", 32, 33, lambda n: nl.fori_loop(0, n, lambda i: nl.load(hbm()[i]) and None)),
    rule("Python cannot test it", range, nl.dynamic_range, lambda loop: [i + 1 for i in loop(2)]),
    rule("Python cannot test it", int, nisa.register_alloc, lambda make: bool(make(1))),
    rule(
        "loop's index",
        False,
        True,
        lambda own: [nisa.register_move(i if own else nisa.register_alloc(), 0) for i in nl.dynamic_range(1)],
    ),
    rule("before it is written", 0, None, lambda x: nisa.register_store(sb(1, 1, dtype=I32), nisa.register_alloc(x))),
    rule("holds one value", 1, 2, lambda n: nisa.register_load(nisa.register_alloc(), sb(1, n, dtype=I32))),
    rule(
        "Pass a register",
        nisa.register_alloc,
        int,
        lambda make: nl.while_loop(nisa.register_alloc(1), lambda r: make(0)),
    ),
    rule("core . writes different values", 7, 8, columns_by_core, values=True, lnc=2),
    rule("writes different values", [[1], [1]], [[1], [2]], written_by_both, values=True, lnc=2),
    rule("writes different values", [[0, 1], [2, 1]], [[1, 0], [1]], written_by_both, values=True, lnc=2),
    rule("core . reads elements", False, True, updated_by_both, lnc=2),
    rule("core 1 reads elements", "same", None, lambda barrier: handed_over(0, barrier), lnc=2),
    rule("core 1 reads elements", "same", "other", lambda barrier: handed_over(0, barrier), lnc=2),
    rule("call nisa.core_barrier", "same", None, lambda barrier: handed_over(1, barrier), lnc=2),
    rule("alike on both cores", 0, 1, lambda n: nl.ndarray((1 + n * nl.program_id(0),), F32, nl.shared_hbm), lnc=2),
    rule("core 1 at the end", 2, 1, lambda n: nl.program_id(0) < n and meet(), lnc=2),
    rule("core 0 waits at the end", 0, 1, lambda n: nl.program_id(0) >= n and meet(), lnc=2),
    rule("same bounds", 0, 1, lambda n: list(nl.dynamic_range(1 + n * nl.program_id(0))), lnc=2),
    rule("cannot join", (0, 1), (0, 2), meet, lnc=2),
    rule("must be in shared_hbm", nl.shared_hbm, nl.hbm, lambda buffer: meet(buffer=buffer), lnc=2),
    rule("needs both cores", False, True, lambda wanted: meet() if wanted else None),
    rule("on pipe 1", 0, 1, swap, lnc=2),
    rule("the one it receives from", 1, 2, lambda n: swap(source=n - nl.program_id(0)), lnc=2),
    rule("gpsimd_dma", 256, 257, lambda n: swap(columns=n, dma_engine=nisa.dma_engine.gpsimd_dma), lnc=2),
]


@pytest.mark.parametrize(("message", "cases", "body", "values", "lnc"), RULES)
def test_a_rule_on_a_whole_kernel(message, cases, body, values, lnc):
    check(message, cases, body, values, lnc)


def half_stored():
    out = nl.ndarray((64, 8), F32, nl.shared_hbm)
    nl.store(out[:32], sb())
    return out


def own_output():
    return [nl.ndarray((1, 1), F32, nl.shared_hbm) for _ in range(2)][nl.program_id(0)]


@pytest.mark.parametrize("run", [profile, measure])
@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (sb, "must be in nl.shared_hbm"),
        (hbm, "must be in nl.shared_hbm"),
        (half_stored, "returns .* with unwritten elements"),
        (nki.jit(own_output)[2], "return different tensors"),
        (lambda: nl.mgrid, "gone from NKI. Index with slices"),
        (lambda: nl.arange(4), "gone from NKI.*nisa.iota"),
        (lambda: nl.par_dim(4), "gone from NKI.*plain integer"),
        (lambda: nki.simulate_kernel, "gone from NKI. Use nki.simulate"),
        (lambda: nki.baremetal, "gone from NKI. Use @nki.jit"),
        (lambda: nki.jit(platform_target="trn2"), "NEURON_PLATFORM_TARGET_OVERRIDE"),
        (lambda: nki.jit(sb)[2, 4], "grids are gone"),
        (lambda: nki.jit(sb)[8], "Use 1 or 2"),
        (lambda: nl.program_id(1), "grids are gone"),
        (lambda: nl.load(hbm(), mask=True), "mask= is gone"),
        (lambda: nisa.tensor_copy(sb(), sb(), mask=True), "mask= is gone"),
        (lambda: nisa.tensor_tensor(sb(), sb(), op=nl.add), r"It takes \(dst, data1, data2"),
        (lambda: operator.setitem(sb(), ..., 0), "write into their dst"),
        (lambda: sb() + 1, "operators do not work"),
        (lambda: nisa.tensor_cpy, "Did you mean tensor_copy"),
        (lambda: nisa.scalar_alu(), "only NkiScalar's operators"),
        (lambda: nki.collectives.collective_permute_implicit(), "order of the ring, which AWS does not document"),
        (lambda: sb().indirect(sb()), "does not implement"),
    ],
)
def test_a_kernel_that_cannot_run_says_why(run, kernel, message):
    with target("trn2"), pytest.raises(KernelError, match=message):
        run(kernel)


def test_a_launch_that_cannot_run_says_why():
    with target("trn1"), pytest.raises(KernelError, match="trn1 has one physical core"):
        measure(nki.jit(sb)[2])
    with pytest.raises(KernelError, match="Cast it to float32"):
        nki.simulate(stored)(np.zeros((2, 2)))
    with pytest.raises(KernelError, match="none of size 0"):
        nki.simulate(stored)(np.zeros((2, 0), np.float32))
    with pytest.raises(KernelError, match="only inside a kernel"):
        sb()
    assert not hasattr(nl, "mgrid")


@pytest.mark.parametrize("kernel", [lambda: nisa.iota(sb(), 8), lambda: nl.broadcast_to(sb(), 8)])
def test_a_type_error_inside_a_call_is_not_blamed_on_its_signature(kernel):
    with pytest.raises(TypeError, match="has no len"):
        measure(kernel)
