"""Each NKI instruction and wrapper against NumPy. Where AWS's package is installed, these run on its simulator."""

import math

import numpy as np
import pytest
from test_interpreter import BF16, nisa, nki, nl, normal, on_tiles, stored

X, Y, V = normal(32, 16), normal(32, 16, seed=1), normal(32, 1)
I, J = (np.random.default_rng(seed).integers(-(2**30), 2**30, (32, 16), np.int32) for seed in (0, 1))  # noqa: E741
MASK = (Y > 0).astype(np.uint8)
ROW, COLUMN = np.indices(X.shape)
LOWEST = np.finfo(np.float32).min
RESET, REDUCE = nisa.reduce_cmd.reset_reduce, nisa.reduce_cmd.reduce


@pytest.fixture(autouse=True)
def newest_chip(monkeypatch):
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn3")


def tile_for(array, buffer=nl.sbuf):
    return nl.ndarray(array.shape, "float32" if array.dtype == float else array.dtype.name, buffer)


def assert_close(result, expected):
    if expected.dtype.kind in "iu":
        np.testing.assert_array_equal(result, expected)
    else:
        np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=2e-5, atol=2e-5)


def case(name, expected, reduced=None, psum=False, **arguments):
    """`nisa.name(dst, **arguments)` writes `expected`, and `reduced` to its reduce_res. Arrays become tiles."""
    return pytest.param(name, expected, reduced, psum, arguments, id=name)


def recurrence(a, b, state):
    return np.stack([state := a[:, n] * state + b[:, n] for n in range(a.shape[1])], 1)


def moments(x):
    return [np.full(len(x), x.shape[1]), x.mean(1), x.var(1) * x.shape[1]]


STATS = np.stack(moments(X[:, ::2]) + moments(X[:, 1::2]), 1).astype("f4")
TOP = np.sort(X)[:, ::-1][:, :8]
PLACES = np.argsort(-X)[:, :8].astype("u4")
RANGED = np.where((COLUMN + 4 >= ROW) & (COLUMN + 4 < ROW + 3), X, LOWEST)
STARTS = (ROW[:, :1] % 7).astype("u2")
EIGHTS = np.float32([[1, 8, 2, 8, 3, 4, 5, 6, 7]]), np.float32([[8, 8, 1, 2, 3, 4, 5, 0]])
FP8 = normal(32, 2, 8).astype("float8_e5m2")

INSTRUCTIONS = [
    case("dma_copy", X.astype(BF16).reshape(16, 32), src=X),
    case("dma_transpose", X.T, src=X),
    case("dma_transpose", X.reshape(32, 2, 2, 4).transpose(3, 1, 2, 0), src=X.reshape(32, 2, 2, 4)),
    case("tensor_copy", I, src=I),
    case("tensor_copy", np.int8([[0, 2, -2, 127, -128]]), src=np.float32([[0.5, 1.5, -2.5, 300, -1e9]])),
    case("tensor_copy", np.array([[1, 1 + 2**-6]], BF16), src=np.float32([[1 + 2**-8, 1 + 3 * 2**-8]])),
    case("memset", np.full((2, 3), 2**24 + 1, "i4"), value=2**24 + 1),
    case("reciprocal", 1 / X, data=X),
    case("nc_matmul", X.T @ Y[:, :5], psum=True, stationary=X, moving=Y[:, :5]),
    case("nc_matmul", X.T, psum=True, stationary=X, moving=np.eye(32, dtype="f4"), is_transpose=True),
    case(
        "nc_matmul",
        np.einsum("kim,kin->mn", *[FP8.astype("f4")] * 2),
        psum=True,
        stationary=FP8,
        moving=FP8,
        perf_mode=nisa.matmul_perf_mode.double_row,
    ),
    case("nc_transpose", X.T, data=X),
    case("nc_transpose", normal(100, 40).T.astype(BF16), psum=True, data=normal(100, 40).astype(BF16)),
    case("tensor_tensor", X - Y, data1=X, data2=Y, op=nl.subtract),
    case("tensor_tensor", I + J, data1=I, data2=J, op=nl.add),
    case(
        "tensor_tensor", np.int32(np.float32(I) + np.float32(J)), data1=I, data2=J, op=nl.add, engine=nisa.engine.vector
    ),
    case("tensor_tensor", I ^ J, data1=I, data2=J, op=nl.bitwise_xor),
    case("tensor_tensor", (X < Y).astype("u1"), data1=X, data2=Y, op=nl.less),
    case("tensor_scalar", (V - X) * 3, data=X, op0=nl.subtract, operand0=V, reverse0=True, op1=nl.multiply, operand1=3),
    case("tensor_scalar", (I.view("u4") >> 4).view("i4"), data=I, op0=nl.right_shift, operand0=4),
    case(
        "scalar_tensor_tensor",
        Y - X * V,
        data=X,
        op0=nl.multiply,
        operand0=V,
        op1=nl.subtract,
        operand1=Y,
        reverse1=True,
    ),
    case("tensor_scalar_reduce", X + V, (X + V).min(1), data=X, op0=nl.add, operand0=V, reduce_op=nl.minimum),
    case(
        "tensor_scalar_reduce",
        X * 2,
        -(X * 2).sum(1) - V[:, 0],
        data=X,
        op0=nl.multiply,
        operand0=2.0,
        reduce_op=nl.add,
        reduce_cmd=nisa.reduce_cmd.load_reduce,
        reduce_init=V,
        reduce_res_negate=True,
    ),
    case("activation", np.tanh(X * V + 1), op=nl.tanh, data=X, scale=V, bias=1.0),
    case("activation", (X * X).astype(BF16), (X * X).sum(1), op=nl.square, data=X, reduce_op=nl.add, reduce_cmd=RESET),
    case("activation_reduce", np.exp(X + V), np.exp(X + V).sum(1), op=nl.exp, data=X, bias=V, reduce_op=nl.add),
    case(
        "activate2",
        np.maximum(X * V - 1, (X * V - 1) / 4),
        op=nl.prelu,
        data=X,
        imm0=V,
        imm1=1.0,
        op0=nl.multiply,
        op1=nl.subtract,
        relu_param=0.25,
    ),
    case("exponential", np.exp(X - V), np.exp(X - V).sum(1), src=X, max_value=V, reduce_cmd=RESET),
    case("tensor_reduce", -X.reshape(32, 4, 4).max(2), op=nl.maximum, data=X.reshape(32, 4, 4), axis=2, negate=True),
    case("tensor_reduce", np.bitwise_xor.reduce(I, 1)[:, None], op=nl.bitwise_xor, data=I, axis=(1,)),
    case("tensor_partition_reduce", X.sum(0)[None], op=nl.add, data=X),
    case("tensor_tensor_scan", recurrence(X, Y, V[:, 0]), data0=X, data1=Y, initial=V, op0=nl.multiply, op1=nl.add),
    case("tensor_scalar_cumulative", (X * V).cumsum(1), src=X, op0=nl.multiply, op1=nl.add, imm0=V),
    case("bn_stats", STATS, data=X),
    case("bn_aggr", np.stack([X.mean(1), X.var(1)], 1), data=STATS),
    case(
        "iota",
        np.int32(7 + 3 * ROW + COLUMN // 4 * 10 - COLUMN % 4),
        pattern=[[10, 4], [-1, 4]],
        offset=7,
        channel_multiplier=3,
    ),
    case(
        "affine_select",
        np.where(np.tri(32, 16, 2), X, -9),
        pattern=[[-1, 16]],
        channel_multiplier=1,
        on_true_tile=X,
        on_false_value=-9.0,
        cmp_op=nl.greater_equal,
        offset=2,
    ),
    case(
        "range_select",
        RANGED,
        RANGED.max(1),
        on_true_tile=X,
        comp_op0=nl.greater_equal,
        comp_op1=nl.less,
        bound0=np.float32(ROW[:, :1]),
        bound1=np.float32(ROW[:, :1] + 3),
        range_start=4,
    ),
    case(
        "select_reduce",
        np.where(MASK, X, V),
        np.where(MASK, X, V).max(1),
        predicate=MASK,
        on_true=X,
        on_false=V,
        reduce_cmd=RESET,
    ),
    case("nc_n_gather", TOP, data=X, indices=PLACES),
    case(
        "local_gather", np.stack([X[p, STARTS[p // 16 * 16 :][:16, 0]] for p in range(32)]), src_buffer=X, index=STARTS
    ),
    case("nc_stream_shuffle", np.r_[X[::-1], Y[::-1]], src=np.r_[X, Y], shuffle_mask=list(range(31, -1, -1))),
    case("max8", TOP, src=X),
    case("nc_find_index8", np.uint16([[1, 3, 0, 2, 4, 5, 6, 0xFFFF]]), data=EIGHTS[0], vals=EIGHTS[1]),
    case("nc_match_replace8", np.where(TOP[:, -1:] <= X, -9, X), data=X, vals=TOP, imm=-9.0),
    case("sequence_bounds", np.int32([[[0, 0, 2, 5, 5], [2, 2, 3, -1, -1]]]), segment_ids=np.int32([[3, 3, 4, 0, 0]])),
    case("nonzero_with_count", np.int32([[11, 13, -1, -1, 2]]), src=np.int32([[0, 5, 0, 7]]), index_offset=10),
]


@pytest.mark.parametrize(("name", "expected", "reduced", "psum", "arguments"), INSTRUCTIONS)
def test_an_instruction_matches_numpy(name, expected, reduced, psum, arguments):
    arrays = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}

    def body(*tiles):
        dst = tile_for(expected, nl.psum if psum else nl.sbuf)
        extra = {} if reduced is None else {"reduce_res": tile_for(V)}
        getattr(nisa, name)(dst=dst, **{**arguments, **dict(zip(arrays, tiles, strict=True))}, **extra)
        return dst, *extra.values()

    result, *rest = on_tiles(body, *arrays.values())
    assert_close(result, expected)
    if reduced is not None:
        assert_close(rest[0][:, 0], reduced)


def test_instructions_that_keep_part_of_dst():
    def body(x, y, mask):
        chosen, shuffled = nl.copy(x), nl.copy(x)
        nisa.tensor_copy_predicated(dst=chosen, src=y, predicate=mask, reverse_pred=True)
        nisa.nc_stream_shuffle(dst=shuffled, src=shuffled, shuffle_mask=[1, 0] + [255] * 30)
        return chosen, shuffled

    chosen, shuffled = on_tiles(body, X, Y, MASK)
    assert_close(chosen, np.where(MASK, X, Y))
    assert_close(shuffled, X[[1, 0, *range(2, 32)]])


def test_repeated_values_are_matched_from_the_last_slot():
    def body(data, vals):
        places = nl.ndarray((1, 8), nl.uint32)
        nisa.nc_match_replace8(dst=data, data=data, vals=vals, imm=0.0, dst_idx=places)
        return places

    assert on_tiles(body, *EIGHTS)[0, :3].tolist() == [3, 1, 0]


def test_sums_carry_from_one_instruction_to_the_next():
    def body(x, y):
        total, rows = nl.ndarray((16, 16), nl.float32, nl.psum), tile_for(V)
        nisa.nc_matmul(dst=total[:, :8], stationary=x, moving=y[:, :8])
        nisa.nc_matmul(dst=total, stationary=y, moving=x)
        nisa.activation(dst=x, op=nl.copy, data=x, reduce_op=nl.add, reduce_cmd=RESET)
        nisa.activation(dst=y, op=nl.copy, data=y, reduce_op=nl.add, reduce_cmd=REDUCE, reduce_res=rows)
        return total, rows

    total, rows = on_tiles(body, X, Y)
    assert_close(total, Y.T @ X + X.T @ (Y * (COLUMN < 8)))
    assert_close(rows[:, 0], (X + Y).sum(1))


def test_tfloat32_keeps_ten_bits():
    assert_close(on_tiles(lambda x: nl.copy(nl.copy(x, nl.tfloat32), nl.float32), X), X.astype("f2"))


erf = np.vectorize(math.erf)
SMOOTH = {
    "erf": erf,
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_apprx_sigmoid": lambda x: x / (1 + np.exp(-1.702 * x)),
}
UNARY = {
    **SMOOTH,
    **{f"{name}_dx": lambda x, f=f: (f(x + 1e-6) - f(x - 1e-6)) / 2e-6 for name, f in SMOOTH.items()},
    **{name: getattr(np, name) for name in ("abs", "square", "exp", "tanh", "arctan", "sign", "reciprocal", "copy")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "ceil", "floor", "trunc", "negative")},
    "relu": lambda x: x * (x > 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "softplus": lambda x: np.log1p(np.exp(x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "gelu_apprx_tanh": lambda x: x / (1 + np.exp(-1.5957691216 * x * (1 + 0.044715 * x * x))),
}
POSITIVE = {"log": np.log, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}


@pytest.mark.parametrize("name", [*UNARY, *POSITIVE])
def test_a_function_of_one_tile_matches_numpy(name):
    x = np.abs(X) if name in POSITIVE else X.clip(-1.5, 1.5)
    assert_close(on_tiles(getattr(nl, name), x), (UNARY | POSITIVE)[name](x.astype(float)))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, y: nl.subtract(1.0, nl.maximum(x, y)), 1 - np.maximum(X, Y)),
        (lambda x, y: nl.power(nl.abs(x), y), np.abs(X) ** Y),
        (lambda x, y: nl.abs_max(x, y), np.where(X * X > Y * Y, X, Y)),
        (
            lambda x, y: nl.where(nl.logical_and(nl.greater(x, 0), nl.less(y, 0)), x, y),
            np.where((X > 0) & (Y < 0), X, Y),
        ),
        (lambda x, y: nl.invert(nl.full((1, 1), 5, nl.uint8)), np.uint8([[250]])),
        (lambda x, y: nl.sum(x.reshape((32, 4, 4)), axis=(1, 2)), X.sum(1, keepdims=True)),
        (lambda x, y: nl.mean(x.reshape((32, 4, 4)), axis=2), X.reshape(32, 4, 4).mean(2)),
        (lambda x, y: nl.var(x, axis=1), X.var(1, keepdims=True)),
        (lambda x, y: nl.softmax(x), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        (lambda x, y: nl.rms_norm(x, y, axis=1, n=16), X * Y / np.sqrt((X * X).mean(1, keepdims=True) + 1e-6)),
        (lambda x, y: nl.matmul(x, y, transpose_x=True), X.T @ Y),
        (lambda x, y: nl.transpose(x), X.T),
        (lambda x, y: nl.load_transpose2d(stored(x)), X.T),
        (lambda x, y: nl.broadcast_to(x[:1], (5, 16)), X[:1].repeat(5, 0)),
        (lambda x, y: nl.gather_flattened(x, nl.load(nl.shared_constant(PLACES))), TOP),
        (lambda x, y: nl.shared_identity_matrix(4, nl.bfloat16), np.eye(4)),
    ],
)
def test_a_wrapper_matches_numpy(body, expected):
    result = on_tiles(body, X, Y)
    assert result.shape == expected.shape
    assert_close(result, expected)


def test_device_print_shows_the_values(capsys):
    nki.simulate(lambda: nl.device_print("seen", nl.full((1, 1), 42, nl.int32)) and None)()
    assert "42" in capsys.readouterr().out
