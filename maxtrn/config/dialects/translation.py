"""Translates another tool's YAML and command line into our settings, and accounts for every key."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from maxtrn.config.checking import unknown_key
from maxtrn.config.dialects import primus
from maxtrn.config.dialects.arguments import unquoted
from maxtrn.config.dialects.hydra import nemo, nxdt, syntax
from maxtrn.config.dialects.job import ForeignJob, Outcome
from maxtrn.config.dialects.primus_files import without_module_prefix
from maxtrn.config.dialects.rules import Kind, Rule, literal_keys, rule_for
from maxtrn.config.dialects.vocabulary import drop_unneeded_tokenizer
from maxtrn.config.dialects.yaml_files import Tree, compose, leaves, read_tree
from maxtrn.config.fields import SettingValues
from maxtrn.config.overrides import gather_flags, is_setting
from maxtrn.config.schema import SECTIONS
from maxtrn.errors import InputError, listing, nearest
from maxtrn.redaction import redact_log, remember_variables

_MOST_LISTED = 12


@dataclasses.dataclass(frozen=True)
class Translation:
    """The result of translating one job."""

    tool: str
    path: Path
    settings: SettingValues  # By our dotted keys, before our overrides.
    our_overrides: list[str]  # As KEY=VALUE.
    entries: list[Outcome]  # One for each of the tool's keys.
    inherited: Collection[str]  # The tool's keys that only a preset gave.
    notes: list[str]
    nodes: int  # The number of nodes that the job was written for.
    overridden: frozenset[str]  # The keys of `settings` that came from the tool's own overrides, and not from ours.


def translate(path: Path, overrides: Iterable[str] = ()) -> Translation:
    """Translate the job in the YAML file at `path`.

    Args:
        path: A config of NxD Training, NeMo or Primus. Its keys show which.
        overrides: The tool's own overrides and ours, in any order. They may include `--accept KEYS`, to go on without
            unsupported keys, and `--primus FOLDER`, the checkout that has Primus's presets.
    """
    accepted: list[str] = []
    checkout = None
    words = []
    for word in gather_flags(list(overrides)):
        flag, _, value = word.partition("=")
        if flag == "--accept":
            accepted += re.split(r"[,\s]+", value)
        elif flag == "--primus":
            checkout = value
        else:
            words.append(word)

    remember_variables(" ".join(words))
    tree = read_tree(path)
    try:
        # The tool is identified before anything is interpolated, since `${...}` differs between Primus and Hydra.
        if tree.keys() & {"modules", "extends", "work_group"}:
            job, our_overrides = _translate_primus(path, words, checkout)
        else:
            job, our_overrides = _translate_hydra(path, words)
        drop_unneeded_tokenizer(job)
        outcomes = job.outcomes()
        _check_accepted(outcomes, accepted)
    except InputError as error:
        raise InputError(f"{path}: {redact_log(str(error))}") from None

    notes = [redact_log(note) for note in job.notes]
    notes += [f"Accepted, and left out: {_describe(outcome)}" for outcome in outcomes if outcome.changes_learning]
    nodes = unquoted(job.values.get("trainer.num_nodes"))
    if type(nodes) is not int or nodes < 1:
        nodes = 1
    overridden = job.overridden_settings().intersection(job.settings).difference(job.our_overrides)
    return Translation(job.tool, path, job.settings, our_overrides, outcomes, job.inherited, notes, nodes, overridden)


def _translate_primus(path: Path, words: Sequence[str], checkout: str | None) -> tuple[ForeignJob, list[str]]:
    theirs, ours = _split_overrides(words, primus.RULES, (), takes_flags=True)
    job = primus.open_job(path, theirs, checkout, _by_key(ours))
    primus.translate(job)
    return job, ours


def _translate_hydra(path: Path, words: Sequence[str]) -> tuple[ForeignJob, list[str]]:
    tree: Tree = compose(path, syntax.find_defaults)
    is_nxdt = bool(tree.keys() & {"model_source", "distributed_strategy"})
    if not (is_nxdt or tree.keys() >= {"trainer", "model"}):
        raise InputError(
            "It is not a config of NxD Training (which has model_source), NeMo (trainer and model) or Primus "
            f"(modules). Its keys are {listing(tree)}."
        )
    tool = nxdt if is_nxdt else nemo
    remember_variables(str(tree))
    written = dict(leaves(tree))
    theirs, ours = _split_overrides(words, tool.RULES, written, takes_flags=False)
    values = syntax.interpolate(syntax.apply_overrides(tree, theirs))
    job = ForeignJob(tool.TOOL, path, values, tool.RULES, _by_key(ours))
    assignments = [override for override in theirs if not override.startswith("~")]
    job.their_overrides = {key for key, _ in leaves(syntax.apply_overrides({}, assignments))}
    if is_nxdt:
        nxdt.translate(job, written)
    else:
        nemo.translate(job)
    return job, ours


def _by_key(overrides: Iterable[str]) -> dict[str, str]:
    parts = (override.partition("=") for override in overrides)
    return {key: value for key, _, value in parts}


def _split_overrides(
    words: Iterable[str], rules: Sequence[Rule], written: Collection[str], *, takes_flags: bool
) -> tuple[list[str], list[str]]:
    """Return the tool's overrides and ours. A key that both have is the tool's, unless it is written `--config.KEY`.

    `written` are the keys in the file. `takes_flags` says whether the tool has overrides of the form `--key value`.
    """
    theirs: list[str] = []
    ours: list[str] = []
    for word in words:
        if word.startswith("--config."):
            ours.append(word.removeprefix("--config."))
            continue
        key, equals, value = word.partition("=")
        if key.startswith("--") and not takes_flags:
            raise InputError(f"There is no option {key}. Hydra's overrides are KEY=VALUE, as in trainer.max_steps=100.")
        key = key.removeprefix("--").replace("-", "_")
        if not (equals or key.startswith("~")):
            raise InputError(f"The override {word!r} has no value. Write KEY=VALUE, and quote one that has spaces.")
        is_ours = _is_ours(key, rules, written, takes_flags=takes_flags)
        (ours if is_ours else theirs).append(f"{key}={value}")
    return theirs, ours


def _is_ours(key: str, rules: Sequence[Rule], written: Collection[str], *, takes_flags: bool) -> bool:
    """Return whether the override of `key` is ours or the tool's. If it is neither, raise an `InputError`."""
    bare_key = without_module_prefix(key)
    rule = rule_for(bare_key, rules)
    if key in written or (rule and bare_key in rule.keys and rule.kind is not Kind.NOT_NEEDED):
        return False
    if is_setting(key):
        return True
    section, dot, _ = key.partition(".")
    if takes_flags and dot and section in SECTIONS:
        raise unknown_key(key)  # It is a misspelling of ours.
    if rule or key.startswith(("+", "~")) or any(name.startswith(f"{key}.") for name in written):
        return False
    intended = nearest(bare_key, [*written, *literal_keys(rules)], cutoff=0.8)
    if intended:
        raise InputError(f"There is no key {key} to override. Did you mean {intended}?")
    if takes_flags and not dot:
        return False  # Megatron has many more arguments than the table. This one will be reported as unknown.
    raise unknown_key(key)


def _describe(outcome: Outcome) -> str:
    return f"{outcome.key}={outcome.value!r:.60}: {outcome.detail}"


def _check_accepted(outcomes: Iterable[Outcome], accepted: Collection[str]) -> None:
    """Raise if leaving out an unsupported key would change what is learned, and the user has not accepted that."""
    refused = [outcome for outcome in outcomes if outcome.changes_learning and outcome.key not in accepted]
    if not refused or "all" in accepted:
        return
    lines = ["These keys are unsupported, and leaving them out may change what is learned:"]
    lines += [f"  {_describe(outcome)}" for outcome in refused[:_MOST_LISTED]]
    keys = ",".join(outcome.key for outcome in refused)
    if len(refused) > _MOST_LISTED:
        lines.append(f"  and {len(refused) - _MOST_LISTED} more")
        keys = "all"
    lines.append(f"Change them, or go on without them by adding: --accept {keys}")
    raise InputError("\n".join(lines))
