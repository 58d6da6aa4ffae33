"""Made-up results and runs for the tests of reports."""

import json
import math
import random

from maxtrn.tools.report.results import Cell, Curve, Log, Metric, Node, Results, RunCard, Stage

KEYS = [f"NNODES=2,STEPS=200,PRECISION={precision},BATCH=3,GBS=48,SEQLEN=8192" for precision in ("BF16", "FP8")]
# Each part would end its element, attribute, script or comment, or break XML, if it were not kept as text.
MARKUP = "\"'></pre></title></script><!--<b id=loose>bold</b> ]]> &amp; {{ 7*7 }}"
CONTROLS = "\x00\x08\x1b[31m\ud800\uffff\u202e"


def curves(speed, steps=range(1, 201)):
    noise = random.Random(speed)
    columns = {
        "loss": [2 + 8 * math.exp(-step / 40) + noise.gauss(0, 0.06) for step in steps],
        "learning_rate": [3e-4 * min(step / 20, (220 - step) / 200) for step in steps],
        "grad_norm": [0.4 + 5 / math.sqrt(step) + noise.random() / 5 for step in steps],
        "tokens_per_second": [speed * noise.gauss(1, 0.01) for _ in steps],
        "tokens": [step * 4096 for step in steps],
        "step_seconds": [4096 / speed for _ in steps],
        "mfu": [speed / 10_000 for _ in steps],
    }
    return {name: Curve(list(steps), values) for name, values in columns.items()}


def _cell(key, precision, speed):
    metrics = [
        Metric("tokens_per_sec_per_gpu", speed, "PASS", "tokens/s", "min", 3000, tier="throughput"),
        Metric("step_time_p95_ms", 4096e3 / speed, "PASS", "ms", "max_ms", 1500, tier="throughput"),
        Metric("final_loss", 2.05, "PASS", "", "within", 2.0, tolerance_pct=10, tier="convergence", better="lower"),
        Metric("log_finished", None, "PASS", tier="stability"),
        Metric("eval_loss", None, "SKIP", tier="convergence", reason="The run has no evaluation."),
        Metric("tokens_per_sec_total", 16 * speed, unit="tokens/s", better="higher"),
    ]
    config = {"train": {"precision": precision.lower(), "steps": 200}}
    return Cell(key, {"PRECISION": precision, "BATCH": "3"}, metrics, curves(speed), config)


def validation(failing=False):
    """Two cells on two hosts. If `failing`, the second cell is slow and diverges, and the second host is slow."""
    cells = [_cell(KEYS[0], "BF16", 3400.0), _cell(KEYS[1], "FP8", 4600.0)]
    plan = [("launch_container", 4, ""), ("smoke", 31, ""), ("training", 95, KEYS[0]), ("training", 70, KEYS[1])]
    stages, start = [], 1.8e9
    for name, seconds, cell in [*plan, ("teardown", 0.2, "")]:
        logs = [Log(host, f"{name} began on {host}\n" + "a line\n" * 60 + f"{name} ended") for host in ("n1", "n2")]
        stages.append(Stage(name, "PASS", start, seconds, logs=logs, cell=cell))
        start += seconds
    stages.insert(1, Stage("setup_rdma", "SKIP", message="These hosts have no adapter."))
    nodes = [
        Node(name, [Metric("matmul", speed, "PASS", "TFLOP/s", "min", 90)], facts={"devices": "8 x cpu"})
        for name, speed in (("n1", 101.0), ("n2", 41.0 if failing else 99.0))
    ]
    if failing:
        nodes[1].flag, nodes[1].reason, nodes[1].metrics[0].status = "slow", "It has 41% of the best speed.", "FAIL"
        stages[4].status, stages[4].message = "FAIL", "The loss is NaN at step 150."
        speed, _, loss, *_ = cells[1].metrics
        speed.actual, speed.status, speed.reason = 2999.99, "FAIL", "It is below the limit."
        loss.actual, loss.status = math.nan, "FAIL"
        cells[1].curves["loss"].values[149:] = [math.nan] * 51
        cells[1].curves["grad_norm"].values[60:80] = [None] * 20
    notices = ["Ran on maxtrn in place of MaxText."]
    card = RunCard("jaxmaxtext_distributed", "maxtrn", "llama3.1-8b", "an/image:1", ["n1", "n2"], {"jax": "1"}, notices)
    return Results(card, stages, cells, nodes)


def worded(text):
    """Results with `text` in every field that takes any."""
    metric = Metric(text, 1.0, "FAIL", text, "min_ratio", 2.0, reference=text, tier=text, reason=text)
    logs = [Log(text, text, text)]
    cells = [
        Cell(text + end, {text: text + end}, [metric], {text: Curve([1, 2], [-1.5, 2])}, {text: text + end}, text, logs)
        for end in ("", "2")
    ]
    card = RunCard(text, text, text, text, [text], {text: text}, [text], {text: text})
    nodes = [Node(text, [metric], text, text, {text: text})]
    return Results(card, [Stage(text, "FAIL", 1.8e9, 1.0, text, logs, text)], cells, nodes)


def write_run(folder, losses, finished=True, **optimizer):
    folder.mkdir(parents=True)
    config = {"run": {"dir": str(folder)}, "optimizer": {"name": "adamw", "lr": 0.01, **optimizer}}
    (folder / "config.json").write_text(json.dumps(config))
    rows = [{"step": step, "loss": loss, "tokens": 64 * step, "mfu": None} for step, loss in enumerate(losses, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "train.log").write_text(f"The log of {folder.name}\n")
    if finished:
        (folder / "summary.json").write_text(json.dumps({"steps": len(losses), "loss": losses[-1], "val_loss": None}))
    return folder
