"""Finds the benchmarks that a list of names stands for, and scores them together."""

import collections
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from maxtrn.data.formats.table import FORMATS, plain_suffix
from maxtrn.errors import InputError, listing
from maxtrn.hardware import runtime
from maxtrn.inference.placed import PlacedModel
from maxtrn.inference.tasks.bundle import LIST_FILE, Bundle, task_in_file
from maxtrn.inference.tasks.candidate import Candidate
from maxtrn.inference.tasks.core import CoreTask
from maxtrn.inference.tasks.task import OnAnswer, Task, TaskOptions
from maxtrn.logs import log
from maxtrn.storage import s3
from maxtrn.storage.files import JsonObject
from maxtrn.storage.text_files import COMPRESSED_SUFFIXES

_TABLE_SUFFIXES = {suffix for one in FORMATS.values() if one.read_rows for suffix in one.suffixes}


class Suite:
    """Benchmarks whose rows have all been read and checked.

    Args:
        names: Files in CORE's forms, a bundle's folder, and names or YAML files of lm-evaluation-harness.
        options: How to put the questions.
        setting: The flag or the key that gave `names`, for messages.
    """

    def __init__(self, names: Sequence[str], options: TaskOptions, setting: str = "--tasks") -> None:
        if not names or not all(name.strip() for name in names):
            raise InputError(f"{setting} has an empty name. Give files, a folder or names, with commas between.")
        self._options = options
        self.tasks = [open_task(name, setting, options) for name in names]
        counts = collections.Counter(name for task in self.tasks for name in task.names)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise InputError(
                f"{setting} has two tasks named {listing(repeated, 3)}. Leave one out, or rename its file."
            )
        self._bundles = [task for task in self.tasks if isinstance(task, Bundle)]
        if len(self._bundles) > 1:
            raise InputError(f"{setting} has two bundles, and each has a mean of its own. Score one at a time.")

        are_core = [isinstance(task, CoreTask | Bundle) for task in self.tasks]
        if any(are_core) and (options.chat or options.system is not None):
            raise InputError(
                "CORE's method has no chat template and no system turn, which are for the tasks of "
                "lm-evaluation-harness. Leave them out, or score those tasks by themselves."
            )
        if all(are_core) and options.allow_code:
            raise InputError("--allow-code is for the tasks of lm-evaluation-harness, and none is given. Leave it out.")
        if options.delimiter is not None and not all(are_core):
            raise InputError(
                "--delimiter is for files in CORE's forms. A task of the harness has its own, in its YAML."
            )

    def check(self, candidate: Candidate) -> None:
        """Refuses a model that cannot take every task, before any time is spent on one."""
        for task in self.tasks:
            task.check(candidate)
        if not candidate.scorer.shares_contexts:
            log.info("In this model not only attention may mix tokens, so each choice is scored with its own context.")

    def score(self, candidate: Candidate, on_answer: OnAnswer | None = None) -> JsonObject:
        """Returns the scores under `tasks`, and a bundle's mean under `core` or `centered_mean`."""
        scores = {name: score for task in self.tasks for name, score in task.score(candidate, on_answer).items()}
        return {"tasks": scores, **(self._bundles[0].mean(scores) if self._bundles else {})}

    def report(self, model: PlacedModel, on_answer: OnAnswer | None = None) -> JsonObject:
        """Returns the scores of a loaded model, and then what they depend on."""
        candidate = Candidate.of(model)
        self.check(candidate)
        report = self.score(candidate, on_answer)
        precision = model.compute.precision
        report["precision"] = runtime.best_precision(model.layout.device) if precision == "auto" else precision
        report |= {"context": model.context, "chat": self._options.chat}
        if model.source and model.source.run and model.source.job:
            report["step"] = model.source.job.step
        return report


def is_harness_name(name: str) -> bool:
    """Returns whether `name` is one of the harness's own, and not a path. It is told by its spelling alone."""
    suffix = plain_suffix(PurePath(name))
    return (
        os.sep not in name
        and name not in (".", "..", "~")
        and suffix not in (*_TABLE_SUFFIXES, ".yaml", ".yml", ".zip")
    )


def open_task(name: str, setting: str, options: TaskOptions) -> Task:
    """Reads the one task, bundle or group that `name` stands for."""
    path = Path(name).expanduser()
    is_local = not s3.is_url(name) and "://" not in name
    if is_local and path.name == LIST_FILE:
        path = path.parent
    if is_local and os.path.isfile(path / LIST_FILE):
        return Bundle(path, setting, options)
    if is_local and path.suffix.lower() in (".yaml", ".yml"):
        if not os.path.isfile(path):
            raise InputError(f"{setting}: there is no file {name}. Check the path.")
        return _harness_task(str(path), setting, options)
    if is_harness_name(name) and not os.path.isfile(path):
        return _harness_task(name, setting, options)
    if path.suffix.lower() == ".zip" or (is_local and os.path.isdir(path)) or not (is_local or path.suffix):
        raise InputError(
            f"{setting}: {name} is not a bundle, which is an unpacked folder on this machine with a {LIST_FILE} in it. "
            "Give such a folder, or name each task's file."
        )
    stem = path.stem if path.suffix.lower() not in COMPRESSED_SUFFIXES else PurePath(path.stem).stem
    return task_in_file(name, stem, setting, options)


def _harness_task(name: str, setting: str, options: TaskOptions) -> Task:
    if not importlib.util.find_spec("lm_eval"):
        raise InputError(
            f"{setting}: {name} is no file in CORE's forms, and no folder with a {LIST_FILE}. If it is a task of "
            "lm-evaluation-harness, install that with maxtrn's extra `eval`: pip install 'maxtrn[eval]'."
        )
    from maxtrn.inference.tasks.harness import HarnessTask

    return HarnessTask(name, setting, options)
