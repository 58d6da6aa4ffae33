"""What users' scripts rely on stays."""

import argparse
import re

import pytest

import interface
import maxtrn
import maxtrn.layers
import public
from helpers import ROOT


def test_every_pinned_command_flag_key_and_name_still_works():
    pinned = interface.read()
    assert {"maxtrn train", "maxtrn eval --data", "optimizer.lr", "maxtrn.Trainer.fit"} < set(pinned)
    assert interface.broken(pinned, interface.current()) == []


def test_all_that_is_public_is_pinned_and_nothing_else_is_exported():
    assert interface.current().keys() == interface.read().keys(), "Run `make interface`."
    for package in (maxtrn, maxtrn.layers):
        assert set(package.__all__) == {name for name in public.PUBLIC[package.__name__] if "(" not in name}


def test_every_name_that_the_manual_imports_is_public():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.*"), *ROOT.glob("configs/*.py")]
    shown = set()
    for path in files:
        for module, names in re.findall(r"from (maxtrn[\w.]*) import (\([^)]*|.*)", path.read_text()):
            shown |= {f"{module}.{name}" for name in re.findall(r"\w+", names.partition("#")[0])}
    promised = {name for name, _, _ in public.names()} | set(public.PUBLIC)
    promised |= {f"maxtrn.configs.{name}" for name in interface.read()["recipes"]["takes"]}
    assert "maxtrn.layers.Linear" in shown and shown - promised == set()


@pytest.mark.parametrize(
    ("changed", "is_kept"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, e: None, False),
    ],
)
def test_a_function_may_change_only_so_that_old_calls_work(changed, is_kept):
    old, new = ({"f": interface.function(one)} for one in (lambda a, b=1, *, c=2: None, changed))
    assert (interface.broken(old, new) == []) == is_kept


def with_flag(name="--mode", **options):
    (parser := argparse.ArgumentParser()).add_argument(name, **options)
    return dict(interface.command("verb", parser))


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ({"choices": "ab"}, {"choices": "abc"}, True),
        ({"choices": "ab", "required": True}, {"nargs": "+"}, True),
        ({"choices": "ab"}, {"choices": "a"}, False),
        ({}, {"choices": "a"}, False),
        ({}, {"required": True}, False),
        ({}, {"name": "--kind"}, False),
        ({"nargs": "+"}, {}, False),
        ({"action": "store_true"}, {}, False),
    ],
)
def test_a_flag_may_change_only_so_that_old_commands_work(old, new, is_kept):
    assert (interface.broken(with_flag(**old), with_flag(**new)) == []) == is_kept


def test_pinning_takes_additions_and_refuses_losses(tmp_path):
    (path := tmp_path / "pinned.yaml").write_text("a.rate: {default: float}\n")
    more = {"a.rate": {"default": "float"}, "a.mode": {"only": ["on", "None"]}}
    interface.pin(more, path)
    with pytest.raises(SystemExit, match=r"a\.mode is gone\na\.rate: `default` was float, and is now int"):
        interface.pin({"a.rate": {"default": "int"}}, path)
    assert interface.read(path) == more
