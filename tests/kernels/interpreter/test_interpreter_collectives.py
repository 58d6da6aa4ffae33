"""Communication in the interpreter: between a device's two cores, and among devices."""

import numpy as np
import pytest
from maxtrn.kernels.interpreter import KernelError, measure, simulate_ranks, target
from test_interpreter import nisa, nki, nl, normal, ours, stored
from test_interpreter_rules import F32, check, hbm, rule, sb

pytestmark = ours
X = normal(4, 6, 3)  # Each rank's input.
PAIRS, PARTNER = [[0, 2], [3, 1]], [2, 3, 0, 1]


@pytest.mark.parametrize(("op", "expected"), [("add", X[0] + X[1]), ("minimum", X[:2].min(0))])
def test_the_cores_reduce_what_they_trade(op, expected):
    def kernel(x):
        me, total = nl.program_id(0), nl.ndarray(x.shape[1:], F32)
        nisa.sendrecv_compute(nl.load(x[me]), total, 1 - me, 1 - me, getattr(nl, op))
        return stored(total)

    np.testing.assert_array_equal(nki.simulate(nki.jit(kernel)[2])(X), expected)


def collective(name, rows, lnc=1, groups=PAIRS, **options):
    """A kernel whose cores each write half of the source, and read the other's half of the result."""

    def kernel(x):
        source, found, out = (nl.ndarray((size, 3), F32, nl.shared_hbm) for size in (6, rows, rows))
        me, cores = nl.program_id(0), nl.num_programs(0)
        nisa.dma_copy(dst=source[me::cores], src=x[me::cores])
        group = {"replica_group": nki.collectives.ReplicaGroup(groups)} if groups else {}
        getattr(nki.collectives, name)(srcs=[source], dsts=[found], **group, **options)
        nisa.dma_copy(dst=out[cores - 1 - me :: cores], src=found[cores - 1 - me :: cores])
        return out

    return nki.jit(kernel)[lnc]


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("all_reduce", {"op": "maximum"}, np.maximum(X, X[PARTNER])),
        ("all_gather", {"collective_dim": 0}, [np.r_[X[0], X[2]], np.r_[X[3], X[1]]] * 2),
        (
            "reduce_scatter",
            {"collective_dim": 0, "op": "add"},
            [(X[0] + X[2])[:3], (X[3] + X[1])[3:], (X[0] + X[2])[3:], (X[3] + X[1])[:3]],
        ),
        (
            "all_to_all",
            {"collective_dim": 0},
            [
                np.r_[X[0, :3], X[2, :3]],
                np.r_[X[3, 3:], X[1, 3:]],
                np.r_[X[0, 3:], X[2, 3:]],
                np.r_[X[3, :3], X[1, :3]],
            ],
        ),
        (
            "collective_permute",
            {"groups": None, "source_target_pairs": [(0, 1), (1, 2), (2, 3), (3, 0)]},
            X[[3, 0, 1, 2]],
        ),
    ],
)
def test_a_collective_matches_numpy(name, options, expected, lnc):
    options = {key: getattr(nl, value) if key == "op" else value for key, value in options.items()}
    kernel = collective(name, len(expected[0]), lnc, **options)
    np.testing.assert_array_equal(simulate_ranks(kernel, [(x,) for x in X]), expected)
    (line,) = [line for line in measure(kernel, X[0]).estimate.lines if name in line.instruction]
    assert (line.seconds, line.source) == (0, None)


def test_a_rank_picks_its_own_row_and_gathers_in_sbuf():
    def kernel(x):
        row, rows = nl.load(x[nki.collectives.rank_id()]), nl.ndarray((6, 12), F32)
        nki.collectives.all_gather([row], [rows], nki.collectives.ReplicaGroup([[0, 1, 2, 3]]), 1)
        return stored(rows)

    np.testing.assert_array_equal(simulate_ranks(kernel, [(X,)] * 4), [np.concatenate(X, 1)] * 4)


def uneven(name, ranks, lnc=1, **options):
    def kernel(x, metadata):
        out = nl.zeros((8,), F32, nl.shared_hbm)
        getattr(nki.collectives, name)([x], [out], nki.collectives.ReplicaGroup([[*range(ranks)]]), metadata, **options)
        return out

    return nki.jit(kernel)[lnc]


def test_ranks_send_runs_of_different_lengths():
    x = np.arange(1, 17, dtype="f4").reshape(4, 4)
    tables = np.uint32([[[1, 3], [0, 1], [9, 9], [2, 0]], [[2, 0], [2, 0], [9, 9], [5, 0]]])
    for has_starts, expected in (
        (False, [[1, 0, 0, 0, 7, 8, 0, 0], [2, 3, 4, 0, 0, 0, 0, 0]]),
        (True, [[7, 8, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 2, 3, 4]]),
    ):
        with target("trn3"):
            found = simulate_ranks(uneven("all_to_all_v", 2, has_rdispls=has_starts), [*zip(x, tables, strict=False)])
        np.testing.assert_array_equal(found, expected)
    assert tables[:, 2].tolist() == [[1, 2], [3, 0]]
    tables = np.zeros((4, 3, 4), "u4")
    tables[:, :2, 0] = [[2, 1], [0, 0], [1, 3], [2, 0]]
    gather = uneven("all_gather_v", 4, lnc=2)
    found = simulate_ranks(gather, [*zip(x, tables, strict=True)])
    np.testing.assert_array_equal(found, [[2, 3, 0, 0, 12, 0, 13, 14]] * 4)
    assert measure(gather, x[0], tables[0]).outputs.shape == (8,)
    tables[1, 0, 0] = 3
    with pytest.raises(KernelError, match="3 elements from rank 1 overrun"):
        simulate_ranks(gather, [*zip(x, tables, strict=True)])


def gather(groups=((0, 1),), rows=64, axis=0, source=hbm):
    nki.collectives.all_gather([source()], [hbm(rows, 8)], nki.collectives.ReplicaGroup(groups), axis)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda rank: gather() if rank else None, "waits at .* but rank . at"),
        (lambda rank: gather() if rank else sb() + 1, "operators do not work"),
        (lambda rank: gather([[0, 1, 2]], 96), "no rank 2 among 2"),
        (lambda rank: gather([[0]], 32), "rank 1 runs this"),
        (lambda rank: gather([[0, 1], [1, 2]]), "share no rank"),
        (lambda rank: gather(rows=32), r"gives the shape \(64, 8\)"),
        (lambda rank: gather(axis=1), "collective_dim cannot be 1"),
        (lambda rank: gather(source=sb), "both there"),
        (nki.jit(lambda rank: gather())[2], "two cores' own tensors"),
    ],
)
def test_a_broken_collective_gives_one_error_and_no_hang(kernel, message):
    with pytest.raises(KernelError, match=message):
        simulate_ranks(kernel, [(0,), (1,)])


def test_one_device_alone_refuses_a_collective():
    for kernel in (gather, nki.collectives.rank_id):
        with pytest.raises(KernelError, match="simulate_ranks"):
            nki.simulate(kernel)()
    with pytest.raises(KernelError, match="tuple of arguments for each rank"):
        simulate_ranks(gather, [X])


def trade(op="add", make=sb, columns=8):
    other = 1 - nl.program_id(0)
    nisa.sendrecv_compute(hbm() if make is hbm else sb(), make(32, columns), other, other, getattr(nl, op))


RULES = [
    rule("reduce_op cannot be", "maximum", "multiply", trade, lnc=2),
    rule("core 0 waits at", "add", "maximum", lambda op: trade(op if nl.program_id(0) else "add"), lnc=2),
    rule("dst must be in sbuf", hbm, lambda *shape: hbm(*shape), lambda make: trade(make=make), lnc=2),
    rule("the same shape", 8, 4, lambda n: trade(columns=n), lnc=2),
]


@pytest.mark.parametrize(("message", "cases", "body", "values", "lnc"), RULES)
def test_a_rule_on_trading_tiles(message, cases, body, values, lnc):
    check(message, cases, body, values, lnc)
