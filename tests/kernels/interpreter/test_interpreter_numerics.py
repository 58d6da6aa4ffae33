"""The interpreter's MX formats, random numbers, top-k and GpSimd activations."""

import ml_dtypes
import numpy as np
import pytest
from maxtrn.kernels.interpreter import target
from test_interpreter import BF16, nisa, nl, normal, on_tiles, ours
from test_interpreter_rules import ENGINE, F32, I32, U8, U32, check, ps, rule, sb, since

pytestmark = ours
E4M3, E5M2, E2M1 = nl.float8_e4m3fn_x4, nl.float8_e5m2_x4, nl.float4_e2m1fn_x4


@pytest.fixture(autouse=True)
def newest_chip():
    with target("trn3"):
        yield


def quantized(tile, dtype, offset=0):
    rows, columns = tile.shape[0], tile.shape[1] // 4
    data, scales = nl.ndarray((rows, columns), dtype), nl.zeros((rows, columns), U8)
    nisa.quantize_mx(dst=data, src=tile, dst_scale=scales[offset:])
    return data, scales


@pytest.mark.parametrize(("dtype", "element", "shift"), [(E4M3, "float8_e4m3fn", 7), (E5M2, "float8_e5m2", 14)])
def test_quantize_mx_scales_each_group_by_its_largest_value(dtype, element, shift):
    x = np.zeros((64, 8), BF16)
    x[0, 0], x[7, 3] = 6, -0.5  # One group, whose largest exponent is 2.
    x[40, 5] = 2**-20  # The second group of the second quadrant, in the second column.
    data, scales = on_tiles(lambda tile: quantized(tile, dtype, offset=4), x)
    expected = np.zeros((64, 2))
    expected[4, 0], expected[32 + 4 + 1, 1] = 127 + 2 - shift, 127 - 20 - shift
    np.testing.assert_array_equal(scales, expected)
    values = data.view(getattr(ml_dtypes, element)).astype("f4")
    assert values[values != 0].tolist() == [1.5 * 2**shift, -(2**shift) / 8, 2**shift] and values[40, 5]


def test_an_mx_product_of_quantized_tiles_is_near_the_exact_one():
    sizes = 2.0 ** np.arange(-8, 8).repeat(8)[:, None]  # They cancel, but only if each group gets its own scale.
    left, right = (normal(128, 4 * 6) * sizes).astype(BF16), (normal(128, 4 * 10) / sizes).astype(BF16)

    def body(a, b):
        (a, a_scales), (b, b_scales), total = quantized(a, E4M3), quantized(b, E4M3, 8), ps(6, 10)
        for accumulate in (False, True):
            nisa.nc_matmul_mx(total, a, b, a_scales, b_scales[8:], accumulate=accumulate)
        return total

    exact = 2 * np.einsum("kmq,knq->mn", *(x.astype("f4").reshape(128, -1, 4) for x in (left, right)))
    assert np.linalg.norm(on_tiles(body, left, right) - exact) < 0.06 * np.linalg.norm(exact)


def test_an_mx_product_reads_fp4_from_the_low_bits_up():
    left, right = np.zeros((32, 2), np.uint16), np.zeros((32, 4), ml_dtypes.float8_e5m2)
    left[9, 0], right[9] = 0xF521, [1, 16, 256, 4096]  # The codes 1, 2, 5 and 15 are 0.5, 1, 3 and -6.
    left_scales, right_scales = np.full((4, 2), 127, np.uint8), np.ones((4, 1), ml_dtypes.float8_e8m0fnu)
    left_scales[1, 0], right_scales[1] = 130, 0.5

    def body(a, b, a_scales, b_scales):
        nisa.nc_matmul_mx(total := ps(2, 1), a.view(E2M1), b.view(E5M2), a_scales, b_scales)
        return total

    assert on_tiles(body, left, right, left_scales, right_scales).tolist() == [[4 * (0.5 + 16 + 768 - 24576)], [0]]


@pytest.mark.parametrize(("n", "k"), [(42, 8), (64, 32), (50, 19), (9, 9)])
def test_topk_searches_each_sixteen_partitions_down_their_columns(n, k):
    values = np.random.default_rng(n).permutation(128).reshape(2, 64).astype(BF16)
    columns = -(-k // 16)

    def body(tile):
        found = []
        for is_sorted in (True, False):
            largest, places = nl.zeros((32, k), nl.bfloat16), nl.zeros((32, k), U32)
            nisa.topk(val_dst=largest, idx_dst=places, src=tile, n=n, sorted=is_sorted)
            found += [largest[:, :columns], places[:, :columns]]
        return tuple(found)

    results = on_tiles(body, values.reshape(2, 4, 16).swapaxes(1, 2).reshape(32, 4))
    largest, places, unsorted, _ = (x.reshape(2, 16, -1).swapaxes(1, 2).reshape(2, -1)[:, :k] for x in results)
    for group in range(2):
        assert largest[group].tolist() == sorted(values[group, :n].tolist(), reverse=True)[:k]
        assert values[group, places[group]].tolist() == largest[group].tolist()
        assert set(unsorted[group].tolist()) == set(largest[group].tolist())


def drawn(dtype=U32, **options):
    nisa.rng(tile := nl.ndarray((32, 256), dtype), **options)
    return tile


def test_random_numbers_have_their_distributions():
    def body(low):
        nisa.rand2(uniform := nl.ndarray((32, 256), F32), low, 40.0)
        return drawn(), uniform, nl.rand((32, 256), nl.bfloat16)

    low = np.arange(32, dtype="f4")[:, None]
    bits, uniform, unit = on_tiles(body, low)
    np.testing.assert_allclose(np.unpackbits(bits.view("u1")).reshape(-1, 32).mean(0), 0.5, atol=0.03)
    for shares in ((uniform - low) / (40 - low), unit.astype("f4")):
        assert shares.min() >= 0 and shares.max() < 1
        np.testing.assert_allclose(np.histogram(shares, 4, (0, 1))[0] / shares.size, 0.25, atol=0.02)


def test_a_seed_repeats_its_numbers_and_a_narrow_type_takes_the_low_bits():
    def body(seeds):
        found = []
        for at, dtype in ((0, U32), (0, U8), (1, U32)):
            nl.random_seed(seeds[:, at])
            found.append(drawn(dtype))
        return *found, drawn()

    first, narrow, other, following = on_tiles(body, np.int32([[7, 8]]))
    np.testing.assert_array_equal(narrow, first & 0xFF)
    assert len(np.unique([first, other, following])) > 0.999 * 3 * first.size


@pytest.mark.parametrize(("engine", "words"), [(ENGINE.gpsimd, 6), (ENGINE.vector, 24)])
def test_a_saved_state_resumes_each_partition(engine, words):
    def body(seeds):
        nisa.rand_set_state(seeds, engine)
        first = drawn(engine=engine)
        nisa.rand_get_state(saved := nl.ndarray((32, words), U32), engine)
        second = drawn(engine=engine)
        nisa.rand_set_state(saved, engine)
        return first, second, drawn(engine=engine)

    first, second, again = on_tiles(body, np.arange(32, dtype="u4")[:, None].repeat(words, 1) % 31)
    assert (again == second).all() and (first != second).all()
    assert (first[0] == first[31]).all() and (first[0] != first[1]).all()


def test_dropout_zeroes_each_partition_at_its_own_rate_and_scales_nothing():
    x, rates = normal(4, 4096), np.float32([[0], [0.25], [0.9], [1]])
    found = on_tiles(nl.dropout, x, rates)
    np.testing.assert_array_equal(found, np.where(found == 0, 0, x))
    np.testing.assert_allclose((found == 0).mean(1), rates[:, 0], atol=0.02)
    assert found[0].all() and not found[3].any()


def test_the_gpsimd_engine_has_log1p_and_no_limit_on_its_logarithm():
    def body(x):
        nisa.activation(logarithm := nl.ndarray(x.shape, F32), nl.log, x, engine=ENGINE.gpsimd)
        return nl.log1p(x), logarithm

    small, logarithm = on_tiles(body, np.float32([[1e-30, np.e - 1]]))
    np.testing.assert_allclose([small[0], logarithm[0]], [[1e-30, 1], [-69.07755, 0.5413249]], rtol=1e-6)


def quantize(rows=64, source=nl.bfloat16, dtype=E4M3, scales=64, offset=0, columns=2, value=1):
    scale = nl.ndarray((scales, 2), U8)[offset:]
    nisa.quantize_mx(nl.ndarray((rows, columns), dtype), sb(rows, 8, dtype=source, value=value), scale)


def mx_product(m=2, dtype=E4M3, **options):
    data, scale = sb(32, m, dtype=dtype, value=0), sb(4, m, dtype=U8)
    nisa.nc_matmul_mx(ps(m, m), data, data, scale, scale, **options)


def top(rows=16, n=16, k=8, value=1, read=1):
    nisa.topk(
        found := nl.ndarray((rows, k), nl.bfloat16),
        sb(rows, k, dtype=U32),
        sb(rows, 2, dtype=nl.bfloat16, value=value),
        n,
    )
    nl.copy(found[:, :read])


def on_gpsimd(op=nl.exp, **options):
    nisa.activation(sb(), op, sb(), engine=ENGINE.gpsimd, **options)


RULES = [
    since("trn3", quantize),
    since("trn3", mx_product),
    rule("multiple of 32 partitions", 32, 48, quantize, "trn3"),
    rule("src must be bfloat16", nl.float16, F32, lambda dtype: quantize(source=dtype), "trn3"),
    rule("dst must be float8", E5M2, E2M1, lambda dtype: quantize(dtype=dtype), "trn3"),
    rule("a quarter", 2, 8, lambda n: quantize(columns=n), "trn3"),
    rule("at least 36 partitions", 36, 8, lambda n: quantize(scales=n), "trn3"),
    rule("0, 4, 8 or 12", 12, 16, lambda n: quantize(offset=n), "trn3"),
    rule("NaN or Inf", 1, np.inf, lambda value: quantize(value=value), "trn3", values=True),
    rule("even free size", 2, 3, mx_product, "trn3"),
    rule("stationary must be float8_e5m2_x4", E2M1, U32, lambda dtype: mx_product(dtype=dtype), "trn3"),
    rule("all the array's", 128, 64, lambda n: mx_product(tile_position=(32, 0), tile_size=(32, n)), "trn3"),
    rule("MX instructions alone", U32, E4M3, lambda dtype: nl.exp(sb(dtype=dtype, value=0))),
    rule("cannot be filled", 0, 1, lambda value: sb(dtype=E4M3, value=value)),
    rule("DMA cannot cast", E4M3, U32, lambda t: nisa.dma_copy(nl.ndarray((32, 8), E4M3), sb(dtype=t, value=0))),
    rule("groups of 16", 32, 24, top),
    rule("n is 33", 32, 33, lambda n: top(n=n)),
    rule("free size of val_dst", 16, 17, lambda k: top(k=k)),
    rule("holds NaN", 1, np.nan, lambda value: top(value=value), values=True),
    rule("reads unwritten", 1, 2, lambda columns: top(read=columns)),
    rule("dst must be int8", I32, F32, drawn),
    since("trn2", lambda: drawn(engine=ENGINE.gpsimd)),
    since("trn3", lambda: nisa.rand2(sb(), 0.0, 1.0)),
    since("trn3", lambda: nisa.rand_get_state(sb(32, 24, dtype=U32), ENGINE.vector)),
    rule("not below max", 1.0, 0.0, lambda high: nisa.rand2(sb(), 0.0, high), "trn3", values=True),
    rule("of 6 elements", 6, 24, lambda n: nisa.rand_set_state(sb(32, n, dtype=U32))),
    rule("1 partitions of 1", 1, 2, lambda n: nl.random_seed(sb(n, 1))),
    rule("no probability", 1.0, 1.5, lambda rate: nl.dropout(sb(), rate), values=True),
    rule("how it fills HBM", nl.sbuf, nl.hbm, lambda buffer: nl.rand((4, 4), F32, buffer)),
    since("trn3", lambda: nl.log1p(sb())),
    rule("scalar engine has no nl.log1p", nl.log, nl.log1p, lambda op: nisa.activation(sb(), op, sb()), "trn3"),
    rule("GpSimd engine has only", nl.silu, nl.gelu, on_gpsimd, "trn3"),
    rule("no reduction", None, 1, lambda n: on_gpsimd(reduce_res=n and sb(32, 1)), "trn3"),
]


@pytest.mark.parametrize(("message", "cases", "body", "values", "lnc"), RULES)
def test_a_rule_on_one_call(message, cases, body, values, lnc):
    check(message, cases, body, values, lnc)
