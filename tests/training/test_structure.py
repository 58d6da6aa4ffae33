"""The shape of `maxtrn/training`. import-linter sees neither circles inside a package nor imports for types."""

import ast
import graphlib

from helpers import ROOT


def imports(package):
    """For each module of `package`, every dotted name that it imports from or imports, at any depth of its code."""
    found = {}
    for path in (ROOT / "maxtrn" / package).rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        found[".".join(path.relative_to(ROOT).with_suffix("").parts)] = names
    return found


def test_there_is_no_circle_of_imports_even_for_types():
    graph = imports("training") | imports("checkpoint") | imports("inference") | imports("objectives")
    assert "maxtrn.training.loop" in graph["maxtrn.training.trainer"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises CycleError, which names the modules.


def test_the_loop_reads_in_under_100_lines():
    assert len((ROOT / "maxtrn/training/loop.py").read_text().splitlines()) < 100
