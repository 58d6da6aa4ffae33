"""Running validation suites in tests, and CVS's sample configs with their blanks filled in."""

import json
import re
import shutil
from xml.etree import ElementTree

from helpers import cli, sample_path
from maxtrn.tools.report.stored import read_results

# One program for every cell of one precision, so that it is compiled once.
SMALL = (
    *("model.layers=1", "model.width=32", "model.heads=2", "data.seq_len=32", "rows_per_device=8"),
    *("train.steps=12", "optimizer.lr=0.03", "optimizer.warmup_steps=1", "mesh.cpu_devices=1"),
    "probes.max_slowdown=1e6",  # The machine may be busy with other tests.
)
_BLANKS = {"nnodes": "2", "gpus_per_node": "2", "training_iterations": "10", "gpu_name": "MI300X"}
_BLANKS |= {"master_address": "127.0.0.1", "nic_type": "thor2", "image": "localhost/absent"}
_BLANKS |= {"threshold_json": "mi300x_megatron_llama-3.1-8b_single_threshold.json"}


def filled(name, folder):
    """A copy of a sample with its neighbours, as a user would fill it in. All its paths are in `folder`."""
    source = sample_path(f"cvs/{name}")
    shutil.copytree(source.parent, folder / "cvs", copy_function=shutil.copyfile, dirs_exist_ok=True)
    (folder / "cvs").chmod(0o755)
    text = re.sub(r'"(\w+)": "<changeme>"', lambda m: f'"{m[1]}": "{_BLANKS.get(m[1], "lo")}"', source.read_text())
    text = text.replace("/<changeme>/", f"{folder}/").replace(" <changeme>", "").replace("/home/", f"{folder}/")
    (folder / "cvs" / source.name).write_text(text)
    return folder / "cvs" / source.name


def edit(path, change):
    tree = json.loads(path.read_text())
    change(tree)
    path.write_text(json.dumps(tree))
    return path


def copied(capsys, name, folder):
    assert cli(capsys, "config", "copy", name, "--output", folder / "mine.json")[0] == 0
    return folder / "mine.json"


def reported(folder):
    """The results of a report, whose page and JUnit file must be there too, and agree with them."""
    results = read_results(folder / "results.json")
    assert results.verdict in (folder / "report.html").read_text()
    failures = ElementTree.parse(folder / "junit.xml").findall(".//failure")
    assert bool(failures) == (results.verdict == "FAIL")
    assert (results.stages[-1].name, results.stages[-1].status) == ("teardown", "PASS")
    return results


def validate(capsys, folder, *arguments, status=0):
    found, out, err = cli(capsys, "validate", "run", *arguments, "--html", folder / "report" / "report.html")
    assert found == status, out + err
    return reported(folder / "report")


def statuses(results):
    return {stage.title: stage.status for stage in results.stages}


def stage(results, title):
    return next(stage for stage in results.stages if stage.title == title)


def failed(owner):
    return {metric.name for metric in owner.metrics if metric.status == "FAIL"}


def actuals(owner):
    return {metric.name: metric.actual for metric in owner.metrics}


def flags(results):
    return {node.name: node.flag for node in results.nodes if node.flag}
