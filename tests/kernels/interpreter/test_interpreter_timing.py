"""The interpreter's estimate of time, against AWS's formulas worked by hand and against AWS's own figures."""

import pytest
from maxtrn.kernels.interpreter import measure, target
from test_interpreter import nisa, nki, nl, ours
from test_interpreter_rules import BF16, ENGINE, F32, I32, U16, hbm, ps, sb

pytestmark = ours
# Cycles in a nanosecond, from the architecture guides.
GHZ = {
    "trn1": {"tensor": 2.8, "vector": 1.12, "scalar": 1.4, "gpsimd": 1.4},
    "trn2": {"tensor": 2.4, "vector": 0.96, "scalar": 1.2, "gpsimd": 1.2},
    "trn3": {"tensor": 2.4, "vector": 1.2, "scalar": 1.2, "gpsimd": 1.2},
}


def estimate(kernel, chip="trn2", lnc=1):
    with target(chip):
        return measure(nki.jit(lambda: kernel() and None)[lnc]).estimate


def priced(kernel, chip="trn2"):
    """The one line that is not the filling of an operand."""
    (line,) = [line for line in estimate(kernel, chip).lines if line.instruction not in ("nisa.memset", "nl.full")]
    return line


def row(dtype=F32, size=512, buffer=nl.sbuf):
    return sb(128, size, dtype=dtype, buffer=buffer)


def product(m, n, dtype=BF16, **options):
    return lambda: nisa.nc_matmul(ps(m, n), sb(64, m, dtype=dtype), sb(64, n, dtype=dtype), **options)


def copy(dtype, source=nl.sbuf, step=1, **options):
    return lambda: nisa.tensor_copy(row(dtype), row(dtype, 512 * step, source)[:, ::step], **options)


def pairwise(dtype, op=nl.add, source=nl.sbuf):
    return lambda: nisa.tensor_tensor(row(dtype), row(dtype, buffer=source), row(dtype), op)


def fused(dtype, op0, source=nl.sbuf):
    return lambda: nisa.scalar_tensor_tensor(row(dtype), row(dtype, buffer=source), op0, 1.0, nl.multiply, row(dtype))


def exponential(size, **options):
    return lambda: nisa.activation(row(size=size), nl.exp, row(size=size), **options)


def ranged():
    nisa.range_select(row(), row(), nl.less, nl.less, row(size=1), row(size=1), reduce_res=row(size=1))


PUBLISHED = [
    ("trn2", "tensor", 512, product(128, 512)),
    ("trn2", "tensor", 64, product(128, 8)),
    ("trn2", "tensor", 32, product(32, 8)),
    ("trn1", "tensor", 2048, product(128, 512, F32)),
    ("trn1", "tensor", 512, lambda: nl.transpose(sb(128, 128))),
    ("trn2", "tensor", 256, lambda: nl.transpose(sb(128, 128))),
    ("trn2", "tensor", 64, lambda: nl.transpose(sb(16, 128, dtype=BF16))),
    ("trn1", "vector", 512, copy(BF16)),
    ("trn2", "vector", 512, copy(F32)),
    ("trn2", "vector", 128, copy(BF16)),
    ("trn2", "vector", 256, copy(BF16, nl.psum)),
    ("trn2", "vector", 256, copy(BF16, step=2)),
    ("trn2", "vector", 512, copy(BF16, nl.psum, step=2)),
    ("trn2", "scalar", 512, copy(BF16, engine=ENGINE.scalar)),
    ("trn3", "scalar", 256, copy(BF16, engine=ENGINE.scalar)),
    ("trn2", "vector", 600, lambda: nisa.tensor_copy(row(size=8), row()[:, nl.ds(sb(1, 1, dtype=I32), 8)])),
    ("trn2", "vector", 1024, pairwise(F32)),
    ("trn2", "vector", 512, pairwise(F32, source=nl.psum)),
    ("trn1", "vector", 512, pairwise(BF16)),
    ("trn1", "vector", 1024, pairwise(BF16, nl.maximum)),
    ("trn2", "vector", 256, pairwise(BF16)),
    ("trn2", "vector", 512, pairwise(BF16, nl.maximum)),
    ("trn2", "vector", 512, fused(BF16, nl.subtract)),
    ("trn2", "vector", 1024, fused(BF16, nl.add)),
    ("trn3", "vector", 512, lambda: nl.max(row(), 1)),
    ("trn2", "vector", 256, lambda: nl.max(row(BF16), 1)),
    ("trn2", "vector", 512, lambda: nl.min(row(BF16), 1)),
    ("trn2", "vector", 4096, lambda: nl.reciprocal(row())),
    ("trn2", "vector", 512, ranged),
    ("trn2", "vector", 130, lambda: nisa.bn_aggr(row(size=2), row(size=30))),
    ("trn3", "vector", 128, lambda: nisa.exponential(row(), row())),
    ("trn1", "scalar", 512, exponential(512)),
    ("trn2", "scalar", 64, exponential(1)),
    ("trn2", "scalar", 576, lambda: nisa.activation_reduce(row(), nl.exp, row(), nl.add, row(size=1))),
    ("trn2", "gpsimd", 662, lambda: nisa.iota(row(), [[1, 512]])),
    ("trn1", "gpsimd", 2048, lambda: nl.rsqrt(row())),
    ("trn2", "gpsimd", 150 + 64 / 8, lambda: nisa.local_gather(row(size=64), row(), row(U16, 4))),
    ("trn3", "gpsimd", 4 * 100 + 8, lambda: nisa.topk(row(BF16, 8), row(nl.uint32, 8), row(BF16), 100)),
]


@pytest.mark.parametrize(("chip", "engine", "cycles", "kernel"), PUBLISHED)
def test_an_instruction_takes_the_cycles_that_aws_publishes(chip, engine, cycles, kernel):
    line = priced(kernel, chip)
    assert (line.engine, line.seconds * 1e9) == (engine, pytest.approx(cycles / GHZ[chip][engine]))
    assert line.source


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: nisa.select_reduce(row(), row(U16), row(), 0.0),
        lambda: nisa.tensor_partition_reduce(sb(1, 512), nl.add, row()),
        lambda: nisa.sequence_bounds(sb(1, 2, 512), sb(1, 512)),
        lambda: nl.softmax(row()),
        lambda: nl.load(hbm(128, 511)),
        lambda: nl.load(hbm(128, 2, 512)[:, :, :256]),
        fused(F32, nl.add, nl.psum),
        pairwise(I32),
        product(64, 512, tile_position=(0, 0), tile_size=(64, 64)),
    ],
)
def test_a_cost_that_aws_does_not_publish_is_marked(kernel):
    line, found = priced(kernel), estimate(kernel)
    assert line.source is None and found.assumed_seconds[line.engine] >= line.seconds > 0
    assert f"[assumed] {line.formula}" in found.table(None)


@pytest.mark.parametrize(("chip", "gigabytes_a_second"), [("trn1", 272), ("trn2", 368), ("trn3", 528)])
def test_a_wide_transfer_runs_at_the_published_rate(chip, gigabytes_a_second):
    line = priced(lambda: nl.load(hbm(128, 1024)), chip)
    assert line.seconds == pytest.approx(128 * 4096 / gigabytes_a_second / 1e9) and line.source


def test_a_transfer_to_four_partitions_takes_as_long_as_in_aws_profile():
    """AWS's introduction to DMA shows one engine taking 1,416 ns over this on a trn2."""
    assert priced(lambda: nl.load(hbm(4, 4096, dtype=BF16))).seconds == pytest.approx(1416e-9, rel=0.01)


@pytest.mark.parametrize(("source", "share"), [(hbm, 0.9), (sb, 0.5)])
def test_a_transposing_transfer_reaches_a_share_of_the_rate(source, share):
    line = priced(lambda: nisa.dma_transpose(row(BF16, 128), source(128, 128, dtype=BF16)))
    assert line.seconds == pytest.approx(128 * 128 * 2 / (share * 368e9), rel=1e-3) and line.source


def test_the_estimate_adds_up_by_line_on_the_slower_core_and_over_a_loop():
    def kernel():
        tile = nl.ndarray((128, 960), F32)
        for _ in range(1 + 2 * nl.program_id(0)):
            nisa.memset(tile, 1.0)
        for _ in nl.dynamic_range(10):
            nisa.activation(tile, nl.exp, tile)

    found, first = estimate(kernel, lnc=2), kernel.__code__.co_firstlineno
    # The scalar engine bounds both cores alike, so the tie goes to the one with more work.
    assert [(line.file, line.line - first, line.calls) for line in found.lines] == [(__file__, 5, 10), (__file__, 3, 3)]
    assert found.busy_seconds == pytest.approx({"tensor": 0, "vector": 3e-6, "scalar": 8e-6, "gpsimd": 0, "dma": 0})
    assert (found.bound_engine, found.bound_seconds) == ("scalar", pytest.approx(8e-6))
    text = found.table(1)
    assert text.startswith("Estimated") and "at least 8.0 us, bound by scalar" in text and "and 1 shorter" in text
    assert f"timing.py:{first + 5} nisa.activation  [1] max(64, N)" in text and "[1] aws-neuron-sdk, general/" in text


def test_a_kernel_with_no_instruction_takes_no_time():
    assert "at least 0.0 us" in str(estimate(lambda: None))
