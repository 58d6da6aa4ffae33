"""Compares Aorta's metrics with intervals worked out on paper, by brute force, and by the profilers themselves."""

import gzip
import json
import math
import os
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from helpers import sample_path
from maxtrn.errors import InputError
from maxtrn.tools.validate.gates.aorta import gate_traces, read_ranks
from maxtrn.tools.validate.gates.finished_run import validate_log
from maxtrn.tools.validate.gates.thresholds import parse_aorta_thresholds
from maxtrn.tools.validate.parsing import intervals

SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=8)


@given(SPANS, SPANS)
def test_intervals_against_sets_of_ticks(a, b):
    def ticks(spans):
        return [tick for start, end in spans for tick in range(int(start), int(end))]

    ours, theirs = set(ticks(a)), set(ticks(b))
    assert ticks(intervals.union(a)) == sorted(ours) and intervals.length(a) == len(ours)
    assert ticks(intervals.intersection(a, b)) == sorted(ours & theirs)
    assert ticks(intervals.difference(a, b)) == sorted(ours - theirs)


def event(name, start, end, cat=None, pid=0, tid=7, **args):
    """Returns an event of a Chrome trace. `start` and `end` are in milliseconds."""
    span = {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": 7e12 + start * 1000, "dur": (end - start) * 1000}
    return span | {"args": args} | ({"cat": cat} if cat else {})


def named(name, pid, tid=None):
    return {"ph": "M", "name": "thread_name" if tid else "process_name", "pid": pid, "tid": tid, "args": {"name": name}}


def trace(path, events, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(header | {"traceEvents": events}).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def figures(source):
    return {rank.name: (rank.total, rank.compute, rank.communication, rank.overlap) for rank in read_ranks(source)}


def gpu(last):
    return [
        *(event("aten::mm", -50, 500, "cpu_op", 99), event("nccl:all_reduce", 0, 500, "gpu_user_annotation")),
        *(event("Cijk_Ailk_Bljk", 0, 40, "kernel"), event("reduce_kernel", 30, 50, "kernel", tid=8)),
        event("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", 45, 70, "kernel", tid=9),
        event("rccl_main_kernel", 60, 85, "kernel", tid=10),
        *(event("broadcast_add", 80, 90, "kernel"), event("Memcpy DtoH", 90, last, "gpu_memcpy")),
    ]


def test_pytorch_on_gpus(tmp_path):
    trace(tmp_path / "iteration_9/rank1_trace.json", gpu(999))
    trace(tmp_path / "iteration_10/rank1_trace.json", gpu(300))
    trace(tmp_path / "any.pt.trace.json.gz", gpu(100), distributedInfo={"rank": 0, "world_size": 2})
    (tmp_path / "config.json").write_text('{"steps": [1]}')
    assert figures(tmp_path) == {"rank 0": (100, 60, 40, 10), "rank 1": (300, 60, 40, 10)}
    results = validate_log(tmp_path, sample_path("cvs/later/mi3xx_aorta_profile_overlap_2gpu_threshold.json"))
    found = {row.name.removeprefix("aorta."): row for row in results.cells[0].metrics}
    expected = {"avg_iteration_ms": 200, "compute_ratio": 0.4, "overlap_ratio": 0.25, "exposed_communication_ms": 30}
    expected["time_variance_ratio"] = statistics.stdev([100, 300]) / 200
    assert {name: found[name].actual for name in expected} == pytest.approx(expected)
    (failure,) = [check for check in results.checks() if check.status == "FAIL"]
    assert failure.name == "aorta.time_variance_ratio" and failure.message.endswith("The slowest is rank 1.")
    cell, _ = gate_traces("aorta", read_ranks(tmp_path / "any.pt.trace.json.gz"), {})
    assert cell.metrics[0].reason == "Only 1 of 2 ranks left a trace."

    limits = tmp_path / "limits"
    validate_log(tmp_path, limits, "expected_results", calibrate=True)
    assert (
        parse_aorta_thresholds(json.loads(limits.read_text())["expected_results"], "")["aorta.overlap_ratio"].value
        == 0.15
    )
    assert validate_log(tmp_path, limits).verdict == "PASS"


def test_pytorch_on_a_cpu(tmp_path):
    events = [
        *(event("ProfilerStep#1", 0, 99, "user_annotation"), event("autograd::engine::evaluate", 0, 99, "cpu_op")),
        *(event("aten::matmul", 0, 10, "cpu_op"), event("aten::mm", 1, 9, "cpu_op")),
        *(event("gloo:all_gather", 6, 20, "user_annotation", tid=8), event("aten::copy_", 15, 19, "cpu_op", tid=8)),
    ]
    (tmp_path / "list.json").write_text(json.dumps(events), "utf-8-sig")
    assert figures(tmp_path) == {"list": (20, 10, 14, 4)}


def test_jax_on_gpus(tmp_path):
    events = [named("/host:CPU", 701), event("all-reduce.1", 0, 999, pid=701, hlo_op="all-reduce.1"), {}]
    for pid in (1, 2):
        events += [event("jit_step", 0, 999, pid=pid, tid=3), event("loop_add_fusion", 0, 10 * pid, pid=pid, tid=1)]
        events += [event("ncclDevKernel_AllGather", 5, 25, pid=pid, tid=2), event("MemcpyD2D", 25, 30, pid=pid, tid=1)]
        lines = ("Stream #13(Compute)", "Stream #14(Compute)", "XLA Modules")
        events += [named(f"/device:GPU:{pid - 1}", pid), *(named(line, pid, tid) for tid, line in enumerate(lines, 1))]
    for name in ("2026_01_01_00_00_00/h.trace.json.gz", "2026_01_02_00_00_00/h.trace.json.gz"):
        trace(tmp_path / "plugins/profile" / name, events)
    assert figures(tmp_path) == {"h, GPU:0": (30, 10, 20, 5), "h, GPU:1": (30, 20, 20, 15)}
    assert len(figures({"a": tmp_path, "b": tmp_path})) == 4


def test_jax_on_a_cpu_with_operations_that_outlast_their_events(tmp_path):
    spans = [("while.2", 0, 50), ("all-reduce.3", 0, 1), ("dot.4", 10, 30), ("all_gather_fusion", 40, 50)]
    events = [event(*span, hlo_op=span[0], device_ordinal=0) for span in spans]
    trace(tmp_path / "h.trace.json", [*events, event("end: all-reduce.3", 25, 26, tid=8), event("$python", -9, 99)])
    assert figures(tmp_path) == {"h": (50, 30, 25, 15)}


def test_what_is_no_trace_is_refused(tmp_path):
    path = tmp_path / "rank0.json"
    cases = {
        json.dumps({"traceEvents": gpu(100)})[:-40]: "is not a whole profiler trace",
        json.dumps({"traceEvents": [event("a", 0, 1, "kernel") | {"ts": "soon"}]}): "is not a whole profiler trace",
        json.dumps({"traceEvents": [event("$python", 0, 1)]}): "has no operation of any device",
        "{}": "holds no Chrome trace",
    }
    for content, message in cases.items():
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            read_ranks(tmp_path)


def test_a_real_jax_trace_of_two_devices(tmp_path):
    mesh, rows = Mesh(np.array(jax.devices("cpu")[:2]), ("d",)), PartitionSpec("d")

    def work(x):
        turns = 1 + 3 * jax.lax.axis_index("d")
        return jax.lax.psum(jax.lax.fori_loop(0, turns, lambda _, y: jnp.tanh(y @ y), x), "d")

    step = jax.jit(jax.shard_map(work, mesh=mesh, in_specs=rows, out_specs=rows))
    x = jax.device_put(np.ones((256, 128), np.float32), NamedSharding(mesh, rows))
    step(x).block_until_ready()
    with jax.profiler.trace(tmp_path):
        step(x).block_until_ready()
    # The profiler's own reader, on its other file.
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    events = [event for plane in profile.planes for line in plane.lines for event in line.events]
    operations = [(dict(event.stats).get("device_ordinal"), event) for event in events if "hlo_op" in dict(event.stats)]
    ranks = read_ranks(tmp_path)
    assert [rank.name[-5:] for rank in ranks] == ["CPU 0", "CPU 1"]
    for device, rank in enumerate(ranks):
        own = [event for ordinal, event in operations if ordinal == device]
        (collective,) = [event for event in own if event.name.startswith(("psum", "all-reduce"))]
        longest = max(event.duration_ns for event in own if "dot" in event.name or "fusion" in event.name)
        assert rank.communication >= collective.duration_ns / 1e6 - 1e-3 and rank.compute >= longest / 1e6 - 1e-3
        assert rank.total >= (max(e.end_ns for e in own) - min(e.start_ns for e in own)) / 1e6 - 1e-3
        assert rank.compute + rank.communication - rank.overlap <= rank.total + 1e-6


# Rank 0 runs 100 products alone, and 100 more while it communicates. No step of this depends on how threads are
# scheduled. The ranks signal through a store, which the profiler does not see, so nothing else is in the trace.
TORCH = """
import json, sys, time, torch, torch.distributed as dist
rank, folder = int(sys.argv[1]), sys.argv[2]
store = dist.FileStore(f"{folder}/store", 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
x, sent, received = torch.ones(200, 200), torch.ones(2), torch.zeros(2)  # In the profile, these would count as compute.
arrived = received.numpy()

def multiply():
    for _ in range(100):
        torch.mm(x, x)

with torch.profiler.profile() as profile:
    if rank == 0:
        multiply()
        work = dist.all_to_all_single(received, sent, async_op=True)
        # The collective's event begins on one of Gloo's threads, whenever that runs. Unlike an all-reduce, an
        # all-to-all shows that it has begun: it copies a rank's own part before it waits for the others.
        while not arrived[0]:
            time.sleep(0.001)
        multiply()
        store.set("multiplied", "")
        work.wait()
    else:
        store.wait(["multiplied"])  # Rank 0's collective cannot end before this rank joins it.
        dist.all_to_all_single(received, sent)
profile.export_chrome_trace(f"{folder}/{'ab'[rank]}.json")
with open(f"{folder}/events{rank}", "w") as file:
    json.dump([(e.name, e.time_range.start, e.time_range.end) for e in profile.events()], file)
# A rank that left at once could close its connection while the other still reads from it.
store.set(f"done{rank}", "")
store.wait(["done0", "done1"])
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_real_pytorch_traces_of_two_processes(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([sys.executable, "-c", TORCH, str(rank), tmp_path], env=env) for rank in range(2)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    def spans(rank, wanted):
        """Returns the starts and ends, in milliseconds, that the profiler's own reader gives for an operation."""
        events = json.loads((tmp_path / f"events{rank}").read_text())
        return [(start / 1000, end / 1000) for name, start, end in events if name == wanted]

    [(began, ended)] = spans(0, "gloo:all_to_all")
    products = spans(0, "aten::mm")
    computed = math.fsum(end - start for start, end in products)
    hidden = math.fsum(max(0, min(end, ended) - max(start, began)) for start, end in products)
    assert len(products) == 200 and 0 < hidden < computed

    first, second = read_ranks(tmp_path)
    assert (first.name, second.name, first.world_size) == ("rank 0", "rank 1", 2)
    expected = (computed, ended - began, hidden)
    assert (first.compute, first.communication, first.overlap) == pytest.approx(expected, abs=0.01)
    [(began, ended)] = spans(1, "gloo:all_to_all")
    assert (second.compute, second.communication, second.overlap) == pytest.approx((0, ended - began, 0), abs=0.01)
