"""From a YAML and a command line to our settings, with an account of every key."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from maxtrn.config.checking import unknown_key
from maxtrn.config.dialects import hydra, nemo, nxdt, primus, shapes
from maxtrn.config.dialects.job import Entry, Job
from maxtrn.config.dialects.rules import Kind, Rule, rule_for, spelt_keys
from maxtrn.config.dialects.yaml_files import Tree, compose, leaves, read_tree
from maxtrn.config.overrides import gather_flags, is_setting
from maxtrn.config.schema import SECTIONS
from maxtrn.errors import InputError, listing, nearest

_MOST_LISTED = 12


@dataclasses.dataclass(frozen=True)
class Translation:
    tool: str
    path: Path
    settings: dict[str, Any]  # By our dotted keys, before `ours`.
    ours: list[str]  # The overrides that are ours, as KEY=VALUE.
    entries: list[Entry]
    inherited: Collection[str]  # The keys that only a preset gave.
    notes: list[str]
    nodes: int  # That the job was written for.


def translate(path: Path, overrides: Iterable[str] = ()) -> Translation:
    """`overrides` are the tool's own and ours, mixed, with any `--accept` and `--primus`."""
    options: dict[str, list[str]] = {"accept": [], "primus": []}
    words = []
    for word in gather_flags(list(overrides)):
        name, _, value = word.removeprefix("--").partition("=")
        if word.startswith("--") and name in options:
            options[name] += re.split(r"[,\s]+", value) if name == "accept" else [value]
        else:
            words.append(word)
    tree = read_tree(path)
    try:
        job, ours = _run(path, tree, words, next(reversed(options["primus"]), None))
        shapes.spare_tokenizer(job)
        entries = list(job.entries())
        _check_accepted(entries, options["accept"])
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    accepted = [f"Accepted, and left out: {_told(entry)}" for entry in entries if entry.changes_learning]
    nodes = count if type(count := job.values.get("trainer.num_nodes")) is int and count > 0 else 1
    return Translation(job.tool, path, job.settings, ours, entries, job.inherited, [*job.notes, *accepted], nodes)


def _run(path: Path, tree: Tree, words: Sequence[str], checkout: str | None) -> tuple[Job, list[str]]:
    """The dialect comes first, since `${...}` means one thing to Primus and another to Hydra."""
    if tree.keys() & {"modules", "extends", "work_group"}:
        theirs, ours = _divide(words, primus.RULES, (), flags=True)
        job = primus.open_job(path, theirs, checkout, _by_key(ours))
        primus.translate(job)
        return job, ours
    tree = compose(path, hydra.defaults)
    is_nxdt = bool(tree.keys() & {"model_source", "distributed_strategy"})
    if not (is_nxdt or tree.keys() >= {"trainer", "model"}):
        raise InputError(
            "It is not a config of NxD Training (which has model_source), NeMo (trainer and model) or Primus "
            f"(modules). Its keys are {listing(tree)}."
        )
    tool, written = nxdt if is_nxdt else nemo, dict(leaves(tree))
    theirs, ours = _divide(words, tool.RULES, written, flags=False)
    job = Job(tool.TOOL, path, hydra.resolved(hydra.overridden(tree, theirs)), tool.RULES, _by_key(ours))
    if is_nxdt:
        nxdt.translate(job, written)
    else:
        nemo.translate(job)
    return job, ours


def _by_key(overrides: Iterable[str]) -> dict[str, str]:
    return dict(override.partition("=")[::2] for override in overrides)


def _divide(
    words: Iterable[str], rules: Sequence[Rule], written: Collection[str], *, flags: bool
) -> tuple[list[str], list[str]]:
    """Their overrides and ours. A key that both have is theirs, unless it is written as `--config.KEY`."""
    theirs, ours = [], []
    for word in words:
        key, equals, value = word.partition("=")
        if word.startswith("--config."):
            ours.append(word.removeprefix("--config."))
            continue
        if key.startswith("--") and not flags:
            raise InputError(f"There is no option {key}. Hydra's overrides are KEY=VALUE, as in trainer.max_steps=100.")
        key = key.removeprefix("--").replace("-", "_")
        if not (equals or key.startswith("~")):
            raise InputError(f"The override {word!r} has no value. Write KEY=VALUE, and quote one that has spaces.")
        bare = re.sub(r"^modules\.\w+\.(overrides\.)?", "", key)
        rule = rule_for(bare, rules)
        is_spelt = key in written or (rule and bare in rule.keys and rule.kind is not Kind.IDLE)
        if is_setting(key) and not is_spelt:
            ours.append(f"{key}={value}")
        elif flags and not is_spelt and key.partition(".")[0] in SECTIONS and "." in key:
            raise unknown_key(key)
        elif is_spelt or rule or key.startswith(("+", "~")) or any(name.startswith(f"{key}.") for name in written):
            theirs.append(f"{key}={value}")
        elif close := nearest(bare, [*written, *spelt_keys(rules)], 0.8):
            raise InputError(f"There is no key {key} to override. Did you mean {close}?")
        elif flags and "." not in key:
            theirs.append(f"{key}={value}")  # Megatron has many more; it is accounted for as unknown.
        else:
            raise unknown_key(key)
    return theirs, ours


def _told(entry: Entry) -> str:
    return f"{entry.key}={entry.value!r:.60}: {entry.detail}"


def _check_accepted(entries: Iterable[Entry], accepted: Collection[str]) -> None:
    refused = [entry for entry in entries if entry.changes_learning and not {entry.key, "all"} & {*accepted}]
    if refused:
        lines = [f"\n  {_told(entry)}" for entry in refused[:_MOST_LISTED]]
        lines += [f"\n  and {len(refused) - _MOST_LISTED} more"] * (len(refused) > _MOST_LISTED)
        keys = ",".join(entry.key for entry in refused) if len(refused) <= _MOST_LISTED else "all"
        raise InputError(
            f"These keys are unsupported, and leaving them out may change what is learned:{''.join(lines)}\n"
            f"Change them, or go on without them by adding: --accept {keys}"
        )
