"""The NKI interpreter as a whole: installing, launching, views, two cores, loops and counts."""

import concurrent.futures
import dataclasses
import importlib.util
import subprocess
import sys
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from maxtrn.kernels.interpreter import KernelError, measure, profile, target

from maxtrn.errors import InputError
from maxtrn.kernels import interpreter

try:
    import nki
except ImportError:
    interpreter.install()
    import nki
import nki.isa as nisa
import nki.language as nl

ours = pytest.mark.skipif(not interpreter.is_installed(), reason="AWS's nki package is installed")
BF16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nisa.dma_copy(dst=out, src=nl.copy(tile) if tile.buffer == nl.psum else tile)
    return out


def on_tiles(body, *arrays):
    """Load `arrays`, and store what `body` makes of them. Each call has a cost, and a dry run counts the same."""

    def kernel(*inputs):
        result = body(*map(nl.load, inputs))
        return tuple(map(stored, result)) if isinstance(result, tuple) else stored(result)

    if not interpreter.is_installed():
        return nki.simulate(kernel)(*arrays)
    result, report = profile(kernel, *arrays)
    assert measure(kernel, *arrays) == report
    assert {line.instruction.removeprefix("nisa.") for line in report.estimate.lines} == set(report.by_instruction)
    return result


@nki.jit
def product(left, right):
    """left [K, M].T @ right [K, N], with the rows of the result divided among the cores."""
    (k, m), n = left.shape, right.shape[1]
    out = nl.ndarray((m, n), left.dtype, nl.shared_hbm)
    for row in range(128 * nl.program_id(0), m, 128 * nl.num_programs(0)):
        total = nl.ndarray((128, n), nl.float32, nl.psum)
        for at in range(0, k, 128):
            a, b = nl.load(left[at : at + 128, row : row + 128]), nl.load(right[nl.ds(at, 128)])
            nisa.nc_matmul(dst=total, stationary=a, moving=b, accumulate=at > 0)
        nisa.dma_copy(dst=out[row : row + 128], src=nl.copy(total, left.dtype))
    return out


@pytest.mark.parametrize("lnc", [1, 2])
def test_a_tiled_product_matches_numpy(lnc):
    left, right = normal(256, 256).astype(BF16), normal(256, 64).astype(BF16)
    left.flags.writeable = False
    result = nki.simulate(product[lnc])(left, right)
    assert result.dtype == BF16
    np.testing.assert_allclose(result.astype("f4"), left.astype("f4").T @ right.astype("f4"), rtol=2**-7, atol=1e-4)


@ours
def test_the_report_has_the_counts_worked_out_on_paper():
    left, right = jax.ShapeDtypeStruct((256, 512), BF16), jax.ShapeDtypeStruct((256, 64), BF16)
    with target("trn2"):
        report = measure(product[2], left, right)
    moved = 2 * (256 * 512 + 4 * 256 * 64 + 512 * 64)
    assert dataclasses.asdict(dataclasses.replace(report, estimate=None)) == {
        "outputs": {"shape": (512, 64), "dtype": BF16},
        "instructions": 16,
        "by_instruction": {"dma_copy": 10, "nc_matmul": 4, "tensor_copy": 2},
        "sbuf_bytes": 2 * (128 + 64),
        "psum_bytes": 2048,
        "sbuf_capacity": 208 * 1024,
        "psum_capacity": 16 * 1024,
        "estimate": None,
        "hbm_bytes": moved,
        "dma_bytes": moved,
        "matmul_flops": 2 * 256 * 512 * 64,
        "transpose_flops": 0,
    }


@ours
def test_transposes_and_copies_on_the_chip_are_counted_apart():
    def kernel(x):
        nisa.dma_copy(dst=nl.ndarray(x.shape, x.dtype), src=(tile := nl.load(x)))
        nl.transpose(tile)

    report = measure(kernel, normal(64, 40))
    assert (report.matmul_flops, report.transpose_flops) == (0, 2 * 64 * 40 * 64)
    assert (report.hbm_bytes, report.dma_bytes) == (64 * 40 * 4, 2 * 64 * 40 * 4)


@ours
@pytest.mark.parametrize("dry", [True, False])
def test_neither_run_holds_memory_for_tiles_that_are_done(dry):
    def kernel():
        for _ in range(100):
            nl.zeros((128, 1024), nl.float32)
        return nl.zeros((2**20, 2**20) if dry else (1, 1), nl.float32, nl.shared_hbm)

    tracemalloc.start()
    (measure if dry else profile)(kernel)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20


@ours
def test_install_can_be_repeated_and_loads_no_jax():
    interpreter.install()
    assert sys.modules["nki"] is nki and importlib.util.find_spec("nki") and importlib.util.find_spec("nki.isa")
    script = (
        "import sys; from maxtrn.kernels import interpreter as i; assert not i.is_installed(); i.install();"
        "import nki.isa.constants, nki.typing; assert i.is_installed() and 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@ours
def test_a_kernel_is_a_value_and_runs_only_when_asked(monkeypatch):
    assert isinstance(product, interpreter.Kernel) and product[2].__name__ == "product"
    assert len({product[2], product[2], product[1]}) == 2
    x = normal(128, 128)
    with pytest.raises(KernelError, match=r"nki\.simulate.*maxtrn\.kernels\.launch\.launch"):
        product(x, x)
    inner = nki.simulate(lambda a: product(a, a))(x)
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    np.testing.assert_array_equal(product(x, x), inner)
    for call in (product, nki.simulate(product)):
        with pytest.raises(KernelError, match=r"launch\.launch"):
            call(x, jax.ShapeDtypeStruct(x.shape, x.dtype))
    monkeypatch.setenv("NKI_PRECISE_FP", "0")
    with pytest.raises(KernelError, match="NKI_PRECISE_FP"):
        product(x, x)


@ours
def test_the_target_comes_from_the_block_then_the_environment(monkeypatch):
    monkeypatch.delenv("NEURON_PLATFORM_TARGET_OVERRIDE", raising=False)
    assert nisa.get_nc_version() == nisa.nc_version.gen4
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "gen3")
    with target("trn1"):
        assert nisa.get_nc_version() < nisa.nc_version.gen3 and nl.tile_size.sbuf_size_bytes == 24 * 2**20
    assert nl.tile_size.sbuf_size_bytes == 28 * 2**20
    with pytest.raises(InputError, match="names no chip"), target("trn9"):
        pass


@ours
def test_threads_keep_their_own_runs_and_targets():
    def run(seed):
        x = normal(256, 256, seed=seed)
        with target(["trn2", "trn3"][seed % 2]):
            result, report = profile(product[2], x, x)
        np.testing.assert_allclose(result, x.T @ x, atol=1e-3)
        return report.sbuf_capacity // 1024

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [208, 240] * 4


@ours
def test_an_error_names_the_instruction_and_the_line_even_on_the_second_core():
    def kernel():
        nisa.memset(dst=nl.ndarray((1, 1), nl.int32), value=[1, 1.5][nl.program_id(0)])

    line = kernel.__code__.co_firstlineno + 1
    with pytest.raises(InputError, match=rf"^nisa\.memset: .*test_interpreter\.py:{line}\)$"):
        nki.simulate(nki.jit(kernel)[2])()


def test_a_kernel_may_update_its_input():
    x = np.zeros((2, 2), np.float32)
    nki.simulate(lambda a: nl.store(a[1:], nl.ones((1, 2), nl.float32)))(x)
    assert x.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda t: t[32:40, 1:4:2, ::3], lambda x: x[32:40, 1:4:2, ::3]),
        (lambda t: t[0, ..., -1], lambda x: x[:1, :, -1]),
        (lambda t: t[:, -3:-1], lambda x: x[:, -3:-1]),
        (lambda t: nl.expand_dims(t, 1), lambda x: x[:, None]),
        (lambda t: t[:, 2, 3], lambda x: x[:, 2, 3:4]),
        (lambda t: t[:, nl.ds(1, 2)][:, 1], lambda x: x[:, 2]),
        (lambda t: t.reshape((64, 2, 12))[:, 1], lambda x: x.reshape(64, 2, 12)[:, 1]),
        (lambda t: t[:, :, :4].reshape_dim(2, (2, -1)), lambda x: x[:, :, :4].reshape(64, 4, 2, 2)),
        (lambda t: t.flatten_dims(1, 2).slice(1, 3, 20, 4), lambda x: x.reshape(64, 24)[:, 3:20:4]),
        (lambda t: t.permute((0, 2, 1)).select(1, 5), lambda x: x[:, :, 5]),
        (lambda t: t[:, 0].expand_dim(1).broadcast(1, 3), lambda x: x[:, :1].repeat(3, 1)),
        (lambda t: t[:, 1:2].squeeze_dim(1), lambda x: x[:, 1]),
        (
            lambda t: t.rearrange(("p", "a", ("b", "c")), ("p", "c", "a", "b"), {"b": 2}),
            lambda x: x.reshape(64, 4, 2, 3).transpose(0, 3, 1, 2),
        ),
        (lambda t: t.ap([[24, 8], [-2, 3]], offset=24 * 32 + 5), lambda x: x[32:40, 0, 5::-2]),
        (lambda t: t[:, 1].view(nl.uint16), lambda x: x[:, 1].view("u2")),
        (lambda t: t.ap([[48, 64], [2, 6]], offset=1, dtype=nl.bfloat16), lambda x: x[:, 0].view(BF16)[:, 1::2]),
    ],
)
def test_views_pick_what_numpy_picks(view, expected):
    x = normal(64, 4, 6)
    np.testing.assert_array_equal(on_tiles(view, x), expected(x), strict=True)


@ours
def test_tiles_placed_at_one_address_share_their_bytes():
    def body(x):
        first, second = (nl.ndarray((4, 4), nl.float32, address=(0, start)) for start in (0, 8))
        nisa.tensor_copy(dst=first, src=x)
        nisa.memset(dst=second, value=0)
        return first

    np.testing.assert_array_equal(on_tiles(body, normal(4, 4)), normal(4, 4) * [1, 1, 0, 0])


def test_the_cores_trade_tiles_and_share_memory_across_a_barrier():
    @nki.jit
    def kernel(x):
        me = nl.program_id(0)
        scratch, out = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for _ in range(2))
        mine, theirs = nl.load(x[me]), nl.ndarray(x.shape[1:], x.dtype)
        nisa.sendrecv(src=mine, dst=theirs, send_to_rank=1 - me, recv_from_rank=1 - me, pipe_id=0)
        nl.store(scratch[me], nl.multiply(theirs, 2.0))
        nisa.core_barrier(scratch, (0, 1))
        nl.store(out[me], nl.add(nl.load(scratch[1 - me]), theirs))
        return out

    x = normal(2, 4, 8)
    np.testing.assert_array_equal(nki.simulate(kernel[2])(x), 2 * x + x[::-1])


def test_a_kernel_that_does_not_divide_its_work_runs_on_two_cores():
    x = normal(4, 3)
    np.testing.assert_array_equal(nki.simulate(nki.jit(lambda a: stored(nl.add(nl.load(a), 1.0)))[2])(x), x + 1)


@ours
@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_dynamic_loop_counts_its_body_once_and_its_traffic_every_time(count):
    def kernel(x):
        total = nl.zeros((4, 8), nl.float32)

        def body(i):
            nisa.tensor_tensor(dst=total, data1=total, data2=nl.load(x[i]), op=nl.add)

        nl.fori_loop(0, count, body)
        return stored(total)

    x = normal(5, 4, 8)
    result, report = profile(kernel, x)
    np.testing.assert_allclose(result, x[:count].sum(0), atol=1e-6)
    assert report == measure(kernel, x)
    assert (report.instructions, report.hbm_bytes) == (4, (count + 1) * 4 * 8 * 4)


@ours
def test_a_dry_run_counts_one_pass_of_a_loop_whose_bound_is_data():
    def kernel(count):
        nisa.register_load(stop := nisa.register_alloc(), count)
        for _ in nl.dynamic_range(stop):
            nl.load(count)

    count = np.int32([[3]])
    assert (profile(kernel, count)[1].hbm_bytes, measure(kernel, count).hbm_bytes) == (12, 4)


def test_a_while_loop_runs_until_its_register_is_zero():
    def body(count):
        power, register = nl.ones((1, 1), nl.int32), nisa.register_alloc()
        nisa.register_load(register, count)

        def step(left):
            nisa.register_store(count, left)
            nisa.tensor_tensor(dst=power, data1=power, data2=count, op=nl.multiply)
            nisa.register_load(register, nl.subtract(count, 1))
            nisa.register_move(left, register)
            return left

        nl.while_loop(register, step)
        return power

    assert nki.simulate(lambda count: stored(body(nl.load(count))))(np.int32([[12]])) == 479001600


def test_indirect_transfers_gather_scatter_and_skip():
    def kernel(table, ids):
        rows, at = nl.zeros((4, 8), nl.float32), nl.load(ids)
        nisa.dma_copy(dst=rows, src=table.vector_select(0, at), oob_mode=nisa.oob_mode.skip)
        out = stored(nl.ones(table.shape, nl.float32))
        spread = out.ap([[8, 3], [1, 8]], vector_offset=at[:3])
        nisa.dma_compute(dst=spread, srcs=[spread, rows[:3]], reduce_op=nl.add)
        return stored(rows), out, stored(nl.load(table.ap([[8, 2], [1, 8]], scalar_offset=at[:1])))

    table, ids = normal(6, 8), np.int32([[4], [0], [2], [9]])
    rows, out, pair = nki.simulate(kernel)(table, ids)
    np.testing.assert_array_equal(rows, [*table[[4, 0, 2]], np.zeros(8)])
    np.testing.assert_array_equal(out, 1 + table * np.isin(range(6), ids)[:, None])
    np.testing.assert_array_equal(pair, table[4:])


def test_a_transfer_at_one_index_out_of_bounds_can_be_skipped():
    def kernel(table, at):
        rows = nl.ones((2, 8), nl.float32)
        nisa.dma_copy(dst=rows, src=table.ap([[8, 2], [1, 8]], scalar_offset=nl.load(at)), oob_mode=nisa.oob_mode.skip)
        return stored(rows)

    np.testing.assert_array_equal(nki.simulate(kernel)(normal(6, 8), np.int32([[6]])), np.ones((2, 8)))


def test_a_gathering_transpose_reads_its_indices_down_the_columns():
    def kernel(table, ids):
        tile = nl.ndarray((8, 256), table.dtype)
        nisa.dma_transpose(dst=tile, src=table.ap([[8, 256], [1, 8]], vector_offset=nl.load(ids)))
        return stored(tile)

    table, ids = normal(300, 8).astype(BF16), np.arange(256, dtype=np.uint32).reshape(128, 2)
    np.testing.assert_array_equal(nki.simulate(kernel)(table, ids), table[ids.T.ravel()].T)
    if interpreter.is_installed():
        assert measure(kernel, table, ids) == profile(kernel, table, ids)[1]


def test_a_kernels_own_class_acts_as_a_dataclass():
    class Sizes(nl.NKIObject):
        rows: int
        columns: int = 2

        def __post_init__(self):
            self.shape = (self.rows, self.columns)

    assert Sizes(rows=3).shape == (3, 2)
    with pytest.raises(TypeError):
        Sizes(1, 2, 3)
