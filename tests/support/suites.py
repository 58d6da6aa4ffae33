"""Runs validation suites in tests, and fills in the blanks of CVS's sample configs."""

import json
import re
import shutil
from xml.etree import ElementTree

from helpers import cli, sample_path
from maxtrn.tools.report.stored import read_results

# Overrides for a tiny workload. With them all cells of one precision share a program, which is compiled once.
SMALL = (
    "model.layers=1",
    "model.width=32",
    "model.heads=2",
    "data.seq_len=32",
    "rows_per_device=8",
    "train.steps=12",
    "optimizer.lr=0.03",
    "optimizer.warmup_steps=1",
    "mesh.cpu_devices=1",
    "probes.max_slowdown=1e6",  # The machine may be busy with other tests.
)
_BLANKS = {
    "nnodes": "2",
    "gpus_per_node": "2",
    "training_iterations": "10",
    "gpu_name": "MI300X",
    "master_address": "127.0.0.1",
    "nic_type": "thor2",
    "image": "localhost/absent",
    "threshold_json": "mi300x_megatron_llama-3.1-8b_single_threshold.json",
}


def filled(name, folder):
    """Copies a sample config and its neighbours, and fills it in as a user would. All its paths are in `folder`."""
    source = sample_path(f"cvs/{name}")
    shutil.copytree(source.parent, folder / "cvs", copy_function=shutil.copyfile, dirs_exist_ok=True)
    (folder / "cvs").chmod(0o755)
    text = re.sub(r'"(\w+)": "<changeme>"', lambda m: f'"{m[1]}": "{_BLANKS.get(m[1], "lo")}"', source.read_text())
    text = text.replace("/<changeme>/", f"{folder}/").replace(" <changeme>", "").replace("/home/", f"{folder}/")
    (folder / "cvs" / source.name).write_text(text)
    return folder / "cvs" / source.name


def edit(path, change):
    """Rewrites a JSON file, whose contents `change` modifies in place."""
    tree = json.loads(path.read_text())
    change(tree)
    path.write_text(json.dumps(tree))
    return path


def copied(capsys, name, folder):
    """Copies a packaged config to `mine.json` in `folder`, with `mine_threshold.json` beside it."""
    assert cli(capsys, "config", "copy", name, "--output", folder / "mine.json")[0] == 0
    return folder / "mine.json"


def reported(folder):
    """Reads a report's results, and checks that its page and its JUnit file agree with them."""
    results = read_results(folder / "results.json")
    assert results.verdict in (folder / "report.html").read_text()
    failures = ElementTree.parse(folder / "junit.xml").findall(".//failure")
    assert bool(failures) == (results.verdict == "FAIL")
    assert (results.stages[-1].name, results.stages[-1].status) == ("teardown", "PASS")
    return results


def validate(capsys, folder, *arguments, status=0):
    """Runs `maxtrn validate run`, checks its exit status, and returns its results."""
    found, out, err = cli(capsys, "validate", "run", *arguments, "--html", folder / "report" / "report.html")
    assert found == status, out + err
    return reported(folder / "report")


def statuses(results):
    return {stage.title: stage.status for stage in results.stages}


def stage(results, title):
    return next(stage for stage in results.stages if stage.title == title)


def failed(owner):
    """Returns the names of the failed metrics of a cell or a node."""
    return {metric.name for metric in owner.metrics if metric.status == "FAIL"}


def actuals(owner):
    return {metric.name: metric.actual for metric in owner.metrics}


def flags(results):
    return {node.name: node.flag for node in results.nodes if node.flag}
