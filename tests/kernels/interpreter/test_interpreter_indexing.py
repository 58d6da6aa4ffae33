"""NKI 0.7's ways to address data in the interpreter: grids of tiles and blocks, and scalars."""

import numpy as np
import pytest
from maxtrn.kernels.interpreter import KernelError, measure, profile
from test_interpreter import nisa, nki, nl, normal, on_tiles, ours, stored
from test_interpreter_rules import ENGINE, F32, I32, U32, check, hbm, rule, sb

pytestmark = ours
X = normal(2, 30, 60)


def grid_of(x):
    return nl.tiles(x, tile_shape=(8, 16))


def blocks_of(x):
    return nl.blocks(x, tile_shape=(8, 16), block_shape=(2, 3))


@pytest.mark.parametrize(
    ("select", "shape", "is_remainder", "expected"),
    [
        (lambda x: grid_of(x)[1, 2, 1], (), False, X[1, 16:24, 16:32]),
        (lambda x: grid_of(x)[0][-1][-1], (), True, X[0, 24:, 48:]),
        (lambda x: grid_of(x)[1, 1], (4,), True, X[1, 8:16]),
        (lambda x: grid_of(x)[1, :2, 2], (2,), False, X[1, :16, 32:48]),
        (lambda x: grid_of(x)[0, :3:2, ::2], (2, 2), False, X[0][np.r_[:8, 16:24]][:, np.r_[:16, 32:48]]),
        (lambda x: blocks_of(x)[1, 0, 1], (), True, X[1, :16, 48:]),
        (lambda x: nl.tiles(blocks_of(x)[1, 1, 0])[0, 1:], (2,), False, X[1, 16:24, 16:48]),
        (lambda x: nl.tiles(grid_of(x)[1, 1, 2], tile_shape=(4, 8))[1, 1], (), False, X[1, 12:16, 40:48]),
        (lambda x: nl.tiles(grid_of(x)[0, 0, ::2], tile_shape=(8, 8))[0, 2], (), False, X[0, :8, 32:40]),
    ],
)
def test_a_selection_holds_what_numpy_slices(select, shape, is_remainder, expected):
    def kernel(x):
        chosen = select(x)
        assert (chosen.shape, chosen.element_shape, chosen.is_remainder) == (shape, expected.shape, is_remainder)
        staged, out = nl.empty_like(chosen, buffer=nl.sbuf), nl.ndarray(expected.shape, F32, nl.shared_hbm)
        assert (type(staged), staged.shape) == (type(chosen), shape)
        nisa.dma_copy(dst=staged.data, src=chosen.data)
        nisa.dma_copy(dst=nl.tiles(out, tile_shape=chosen.tile_shape).data, src=staged.data)
        return out

    np.testing.assert_array_equal(nki.simulate(kernel)(X), expected)


def test_a_block_moves_at_once_and_is_computed_tile_by_tile():
    def kernel(x):
        shapes = {"tile_shape": (128, 4), "block_shape": (2, 2)}
        out = nl.empty_like(x)
        staged = nl.alloc_blocks(**shapes, element_shape=x.shape, buffer=nl.sbuf, dtype=F32)
        source = nl.blocks(x, **shapes)
        assert (source.shape, source.block_shape) == ((2, 1), (2, 2))
        for at in range(2):
            nisa.dma_copy(dst=staged[at, 0].data, src=source[at, 0].data)
        tiles = nl.tiles(staged)
        for row, column in np.ndindex(tiles.shape):
            nisa.tensor_scalar(tiles[row, column].data, tiles[row, column].data, nl.add, 10.0 * row + column)
        nisa.dma_copy(dst=nl.blocks(out, **shapes).data, src=staged.data)
        return out

    x = normal(512, 6)
    result, report = profile(kernel, x)
    np.testing.assert_array_equal(result, x + np.float32(10 * (np.arange(512)[:, None] // 128) + np.arange(6) // 4))
    assert (report.by_instruction["dma_copy"], report.sbuf_bytes) == (3, 4 * 6 * 4)


@pytest.mark.parametrize("buffer", [nl.sbuf, nl.private_hbm])
def test_an_allocated_grid_has_exact_partial_tiles(buffer):
    def kernel(x):
        grid, out = (
            nl.alloc_tiles(tile_shape=(8, 16), element_shape=x.shape, buffer=buffer, dtype=F32),
            nl.empty_like(x),
        )
        for dst, src in ((grid, grid_of(x)), (grid_of(out), grid)):
            for place in np.ndindex(grid.shape):
                nisa.dma_copy(dst=dst[place].data, src=src[place].data)
        assert grid[0].is_data_representable and not grid.is_data_representable
        return out

    np.testing.assert_array_equal(nki.simulate(kernel)(X[0]), X[0])


def test_empty_like_prepares_a_transpose():
    def body(x):
        nisa.dma_transpose(dst=(turned := nl.empty_like(x, transpose_axes=(2, 1, 0))), src=x.data)
        return turned

    np.testing.assert_array_equal(on_tiles(body, X), X.T)


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda i: i * 4 + 1, np.int32(5), 21),
        (lambda i: 3 - -i * i, np.int32(5), 28),
        (lambda i: i * i, np.int32(100_000), 10**10 - 2 * 2**32),
        (lambda i: i + 1, np.int32(2**31 - 1), -(2**31)),
        (lambda i: i - 1, np.uint32(0), 2**32 - 1),
        (lambda i: (i < 0) + 2 * (i >= -7) + 4 * (i == 1) + 8 * (i != 1), np.int32(-7), 11),
        (lambda i: i > 1, np.uint32(2**31), 1),
    ],
)
def test_scalars_compute_in_32_bits(function, given, expected):
    def body(tile):
        value = function(nisa.scalar_load(tile))
        nisa.scalar_store(result := nl.ndarray((1, 1), value.dtype), value, engine=ENGINE.sync)
        return result

    assert on_tiles(body, given.reshape(1, 1)).item() == expected


def test_a_scalar_addresses_a_tensor_and_bounds_a_loop():
    def kernel(x, count):
        n, total = nisa.scalar_load(nl.load(count)), nl.zeros((1, 60), F32)
        nl.fori_loop(n, 2 * n, lambda i: nisa.tensor_tensor(total, total, nl.load(x[nl.ds(i, 1)]), nl.add) and None)
        return stored(total), stored(nl.load(x.ap([[60, 1], [1, 60]], scalar_offset=n + 20)))

    total, row = nki.simulate(kernel)(X[0], np.int32([[3]]))
    np.testing.assert_allclose([total[0], row[0]], [X[0, 3:6].sum(0), X[0, 23]], atol=1e-6)


def scalar(dtype=I32, engine=None):
    return nisa.scalar_load(sb(1, 1, dtype=dtype), engine)


def stored_scalar():
    nisa.scalar_store(out := nl.ndarray((1, 1), I32, nl.shared_hbm), scalar())
    return out


@pytest.mark.parametrize(
    ("kernel", "message"),
    [(nisa.scalar_load, "cannot be an argument"), (lambda x: stored_scalar(), "that the kernel returns")],
)
def test_a_scalar_goes_through_neither_arguments_nor_results(kernel, message):
    with pytest.raises(KernelError, match=message):
        measure(kernel, np.int32([[1]]))


RULES = [
    rule("tuple of positive Python", (8, 8), [8, 8], lambda shape: nl.tiles(sb(), tile_shape=shape)),
    rule("wrong number of axes", hbm, sb, lambda make: grid_of(make(2, 8, 8))),
    rule("wrong number of axes", (1, 1), (1,), lambda shape: nl.blocks(grid_of(sb()), block_shape=shape)),
    rule("out of range", 3, 4, lambda at: grid_of(sb())[at]),
    rule("too many", (0,), (0, 0), lambda key: grid_of(sb())[0][key]),
    rule("no single access pattern", 32, 30, lambda rows: grid_of(hbm(rows, 8)).data),
    rule("no single access pattern", hbm, sb, lambda make: grid_of(make(32, 8)).data),
    rule("no single access pattern", 0, slice(2), lambda key: grid_of(hbm(2, 8, 8))[key].data),
    rule("span a gap", 8, 12, lambda n: nl.tiles(grid_of(hbm(8, 64))[:, ::2], tile_shape=(8, n))),
    rule("at run time", int, nisa.register_alloc, lambda make: grid_of(sb())[make(0)]),
    rule("must be a tensor", True, False, lambda data: nl.load(grid_of(hbm()).data if data else grid_of(hbm()))),
    rule("must be int32 or uint32", U32, nl.int16, lambda dtype: [scalar(dtype)]),
    rule("cannot be combined", I32, U32, lambda dtype: [scalar() + scalar(dtype)]),
    rule("does not fit", 1, -1, lambda n: [scalar(U32) + n]),
    rule("as its operators", "__mul__", "__floordiv__", lambda name: [getattr(scalar(), name)(2)]),
    rule("Python cannot test it", str, bool, lambda use: use(scalar() < 1)),
    rule("use nisa.memset", scalar, int, lambda make: nisa.scalar_store(sb(1, 1, dtype=I32), make())),
    rule("dst must be int32", I32, U32, lambda dtype: nisa.scalar_store(sb(1, 1, dtype=dtype), scalar())),
    rule(
        "only the sync engine",
        ENGINE.sync,
        None,
        lambda engine: nisa.scalar_store(sb(1, 1, dtype=I32), scalar(engine=ENGINE.sync) + 1, engine),
    ),
]


@pytest.mark.parametrize(("message", "cases", "body", "values", "lnc"), RULES)
def test_a_rule_on_one_call(message, cases, body, values, lnc):
    check(message, cases, body, values, lnc)
