"""The shape of the package, where import-linter cannot see it: imports for types, and those inside functions."""

import ast
import graphlib
import subprocess
import sys

import pytest

from helpers import ROOT
from maxtrn.config.schema import FIELDS
from maxtrn.data.formats.table import FORMATS


def imports():
    """For each module, every dotted name that it imports from or imports, at any depth of its code."""
    found = {}
    for folder, package in (("maxtrn", "maxtrn"), ("kernels", "maxtrn.kernels")):
        for path in (ROOT / folder).rglob("*.py"):
            names = set()
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                elif isinstance(node, ast.Import):
                    names |= {alias.name for alias in node.names}
            found[".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])] = names
    return found


def test_there_is_no_circle_of_imports_even_for_types():
    graph = imports()
    assert "maxtrn.training.loop" in graph["maxtrn.training.trainer"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises CycleError, which names the modules.


def test_the_loop_reads_in_under_100_lines():
    assert len((ROOT / "maxtrn/training/loop.py").read_text().splitlines()) < 100


def test_data_format_offers_every_format_in_the_table():
    assert set(FIELDS["data.format"].metadata["rules"].choices) == {"auto", *FORMATS}


PLAIN_RUN = """
import runpy, sys
try:
    runpy.run_module("maxtrn.train", run_name="__main__")
except SystemExit as stop:
    assert not stop.code
print("MODULES", *sys.modules)
"""


@pytest.mark.slow
def test_a_plain_run_imports_no_tool_dialect_foreign_reader_or_interpreter(tmp_path, corpus):
    sizes = "model.layers=1 model.width=16 data.seq_len=16 data.batch_size=8 train.steps=1"
    settings = [*sizes.split(), f"data.train={corpus}", f"run.dir={tmp_path}/run"]
    command = [sys.executable, "-c", PLAIN_RUN, ROOT / "configs/base.py", *settings]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    modules = output.partition("MODULES")[2].split()
    unwanted = ("tools", "config.dialects.", "pretrained.foreign", "kernels.interpreter", "kernels.nki")
    assert "maxtrn.training.loop" in modules
    assert [name for name in modules if name.startswith(tuple(f"maxtrn.{part}" for part in unwanted))] == []
