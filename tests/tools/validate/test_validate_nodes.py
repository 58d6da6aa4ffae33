"""Checks that the measurements point to the host that is at fault."""

import math

import jax
import jax.numpy as jnp
import pytest

from maxtrn.errors import TrainingError
from maxtrn.tools.report.results import Node
from maxtrn.tools.validate import diagnosis, rdma, reference
from maxtrn.tools.validate.gates.aorta import RankTimes
from maxtrn.tools.validate.plan import SuitePlan, SuiteRequest
from maxtrn.tools.validate.session import Session
from maxtrn.tools.validate.stages import probes as probe_stages
from maxtrn.tools.validate.stages import training
from maxtrn.tools.validate.stages.runs import TrainingRun
from maxtrn.tools.validate.worker import probes

SETTINGS = diagnosis.ProbeSettings()


def flagged(judge, found, *more):
    """Judges one measurement for each host, and returns the flags that they get, by rank."""
    hosts = [Node(str(rank)) for rank in range(len(found))]
    judge(hosts, found, *more)
    return {int(host.name): host.flag for host in hosts if host.flag}


@pytest.mark.parametrize(
    ("speeds", "slow"),
    [([100], []), ([100, 95], []), ([70, 100], [0]), ([100, 70, 101, 99], [1]), ([50, 100, 50, 100], [0, 2])],
)
def test_the_slow_host_is_the_one_behind_the_others(speeds, slow):
    found = [{"tflops": speed, "devices": 8, "platform": "gpu"} for speed in speeds]
    assert flagged(diagnosis.judge_matmul, found, SETTINGS) == dict.fromkeys(slow, "slow")


def test_one_quick_host_does_not_make_the_rest_slow_but_a_floor_can():
    found = [{"tflops": speed, "devices": 8, "platform": "gpu"} for speed in (100, 100, 100, 150)]
    assert flagged(diagnosis.judge_matmul, found, SETTINGS) == {}
    assert list(flagged(diagnosis.judge_matmul, found, diagnosis.ProbeSettings(min_matmul_tflops=120))) == [0, 1, 2]
    found[2]["devices"] = 7
    assert flagged(diagnosis.judge_matmul, found, SETTINGS) == {2: "short"}


@pytest.mark.parametrize(
    "fault",
    [lambda x: x.at[5, 7].add(1), lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), lambda x: x * math.nan],
    ids=["one entry", "sums in bf16", "NaN"],
)
def test_of_two_hosts_the_wrong_one_is_named(fault, monkeypatch):
    right, product = {"sums": [probes._sums(jax.devices()[0])]}, probes.product
    monkeypatch.setattr(probes, "product", lambda *operands: fault(product(*operands)))
    wrong = {"sums": [probes._sums(jax.devices()[0])]}
    assert reference.network_error(right["sums"][0]["network"]) < reference.TOLERANCE / 100
    assert flagged(diagnosis.judge_agreement, [wrong, right]) == {0: "wrong"}
    assert flagged(diagnosis.judge_agreement, [wrong, wrong]) == {0: "wrong", 1: "wrong"}  # A vote would pass both.


@pytest.mark.parametrize("count", [3, 4, 5, 8])
def test_a_slow_adapter_is_told_from_its_neighbours(count):
    rounds = probes.ring_rounds(count)
    assert all(len({rank for pair in pairs for rank in pair}) == 2 * len(pairs) for pairs in rounds)
    for slow in range(count):
        found = [{"gb_per_second": 10, "right": True, "platform": "gpu", "links": {}} for _ in range(count)]
        for a, b in (pair for pairs in rounds for pair in pairs):
            found[a]["links"][b] = found[b]["links"][a] = 10 if slow in (a, b) else 40
        assert all(len(one["links"]) == 2 for one in found)
        assert flagged(diagnosis.judge_collective, found, SETTINGS) == {slow: "slow"}


def test_ranks_are_judged_by_their_own_time_and_their_losses():
    assert flagged(diagnosis.judge_balance, [0.5, 0.9, 0.5], 1.2, "cell") == {1: "slow"}
    assert flagged(diagnosis.judge_balance, [0.002, 0.009], 1.2, "cell") == {}
    assert flagged(diagnosis.judge_losses, [[2.0, 1.0], [2.0, 1.0000001], [2.0, 1.0]], "cell") == {1: "wrong"}
    assert diagnosis.judge_losses([Node("a"), Node("b")], [[2.0], [2.1]], "cell").status == "FAIL"
    assert flagged(diagnosis.judge_losses, [[2.0], [], [2.0]], "cell") == {1: "wrong"}


def test_a_port_that_is_down_or_slow_is_named():
    def ports(*states):
        files = [(f"/sys/class/infiniband/rdmap{index}/ports/1", *state) for index, state in enumerate(states)]
        return "".join(f"{port}/state:{state}\n{port}/rate:{rate} Gb/sec (4X EDR)\n" for port, state, rate in files)

    up, down, slow = ("4: ACTIVE", 100), ("1: DOWN", 100), ("4: ACTIVE", 25)
    listings = [ports(up, down), ports(up, up), ports(slow, up), ports(up, up)]
    assert list(flagged(rdma.judge_ports, listings, False, "")) == [0, 2]
    assert list(flagged(rdma.judge_ports, [ports(up, down)], True, "=rdmap0:1,rdmap1")) == [0]
    assert flagged(rdma.judge_ports, ["", ""], False, "") == {}
    for unused in ("rdmap0", "^rdmap1", "^=rdmap1:1"):
        assert list(flagged(rdma.judge_ports, listings, True, unused)) == [2]


@pytest.mark.parametrize(("tries", "status"), [((2, 1), "PASS"), ((2, 2), "FAIL"), ((4,), "FAIL")])
def test_a_rank_that_is_a_little_slow_gets_a_second_try(tries, status, tmp_path, monkeypatch):
    def traced(seconds):
        ranks = [RankTimes("", 5000, 1000 * own, 5000 - 1000 * own, 0) for own in (1, seconds)]
        return [{"ranks": [vars(rank)], "steps": 1} for rank in ranks]

    (hosts := tmp_path / "hosts").write_text("a\nb\n")
    session = Session(SuitePlan(SuiteRequest("maxtrn_distributed", cluster_file=str(hosts))), tmp_path)
    run = TrainingRun(None, [], {"devices": 2, "platform": "cpu"})
    traces = map(traced, tries)

    def train(session, name, workload):
        workload.config(2)  # This raises unless the second try has a valid config.
        return run

    monkeypatch.setattr(session, "last_messages", lambda name, kind: next(traces))
    monkeypatch.setattr(training, "train_with_maxtrn", train)
    _, slowdown = training._compare_ranks(session, "cell", session.plan.cells[0].workload, run.start)
    assert slowdown.status == status
    assert session.nodes[1].flag == ("slow" if status == "FAIL" else "")


def test_a_link_is_slow_only_if_it_is_so_twice(tmp_path, monkeypatch):
    def measured(slow):
        speeds = [{peer: 10 if slow in (rank, peer) else 40 for peer in {0, 1, 2} - {rank}} for rank in range(3)]
        facts = {"gb_per_second": 10, "right": True, "platform": "gpu", "devices": 3, "mib": 1}
        return [facts | {"links": links} for links in speeds]

    (hosts := tmp_path / "hosts").write_text("a\nb\nc\n")
    plan = SuitePlan(SuiteRequest("maxtrn_distributed", cluster_file=str(hosts)))
    tries = iter(map(measured, (1, None, 1, 1)))
    monkeypatch.setattr(probe_stages, "_probe_collective", lambda session, name: next(tries))
    probe_stages.collective(Session(plan, tmp_path))
    with pytest.raises(TrainingError, match=r"^b is slow"):
        probe_stages.collective(Session(plan, tmp_path))
