"""Runs a task or a group of lm-evaluation-harness, and puts its results in our form."""

import contextlib
import functools
import json
import numbers
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from lm_eval import evaluator
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import handle_non_serializable

from maxtrn.errors import InputError, MaxtrnError, is_out_of_memory, nearest
from maxtrn.inference.tasks.candidate import Candidate
from maxtrn.inference.tasks.harness_model import HarnessModel
from maxtrn.inference.tasks.task import OnAnswer, TaskOptions
from maxtrn.logs import warn_once
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.tokenizers.chat_templates import chat_template

_SEED = 1234  # The harness's default, for NumPy and for the examples. Python's own generator gets 0.
_BOOTSTRAP_SAMPLES = 1000
_ACCURACIES = ("acc", "exact_match", "acc_norm", "em", "pass@1", "pass_at_1", "prompt_level_strict_acc")


class HarnessTask:
    """A `Task` of the harness: a task, a group or a tag by its name, or a YAML file. Its data is loaded at once."""

    def __init__(self, name: str, setting: str, options: TaskOptions) -> None:
        self._name = name
        self._options = options
        is_file = os.path.isfile(name)
        if not is_file and name not in _stock_tasks().all_tasks:
            close = nearest(name, _stock_tasks().all_tasks, 0.8)
            advice = f"Did you mean {close}?" if close else "`lm-eval ls tasks` lists those."
            raise InputError(f"{setting}: {name} is no file, no bundle and no task of lm-evaluation-harness. {advice}")
        with self._calling_harness(
            "could not be loaded", "Check its YAML and its data. With no hub, give it local data."
        ):
            self._loaded = _load_file(Path(name)) if is_file else _stock_tasks().load([name])
        self.names = [*self._loaded["tasks"], *self._loaded["groups"]]
        for task_name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) and not options.allow_code:
                raise InputError(
                    f"{task_name} runs the code that the model writes, on this machine. To allow that, score it with "
                    "`maxtrn eval --allow-code`, in a sandbox."
                )
            shots = task.get_config("num_fewshot")
            if shots == 0 and options.shots:
                warn_once(f"{task_name} is defined with no examples, and the harness gives it none whatever the shots.")
            elif options.shots is not None or shots is None:
                task.set_config("num_fewshot", options.shots or 0)

    def check(self, candidate: Candidate) -> None:
        if self._options.chat and not chat_template(candidate.model.text_tokenizer()):
            raise InputError("The model's tokenizer has no chat template. Score the tasks without one.")

    def score(self, candidate: Candidate, on_answer: OnAnswer | None) -> dict[str, JsonObject]:
        options = self._options
        with self._calling_harness("failed", "Check its YAML, and that every row has the fields that it reads."):
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(_SEED)
            results = evaluator.evaluate(
                HarnessModel(candidate, self.names[-1]),
                self._loaded,
                limit=options.limit,
                bootstrap_iters=_BOOTSTRAP_SAMPLES,
                log_samples=on_answer is not None,
                system_instruction=options.system,
                apply_chat_template=options.chat,
                fewshot_as_multiturn=options.chat,
                confirm_run_unsafe_code=options.allow_code,
            )
        if on_answer:
            for name, samples in results["samples"].items():
                for sample in samples:
                    on_answer({"task": name, **json.loads(json.dumps(sample, default=handle_non_serializable))})
        return {name: _score_of(name, results) for name in self.names}

    @contextlib.contextmanager
    def _calling_harness(self, failure: str, fix: str) -> Iterator[None]:
        """Seeds the global generators as the harness's command does, and puts them back afterwards.

        A run's own reward functions may draw from them. What the harness prints is kept off standard output.
        """
        states = random.getstate(), np.random.get_state()
        random.seed(0)
        np.random.seed(_SEED)
        variables = {"DISABLE_MULTIPROC": "1"}  # Its bootstrap would fork, which JAX's threads do not survive.
        if self._options.allow_code:
            variables["HF_ALLOW_CODE_EVAL"] = "1"
        try:
            with mock.patch.dict(os.environ, variables), contextlib.redirect_stdout(sys.stderr):
                yield
        except MaxtrnError:
            raise
        except Exception as error:  # A task is a program, and may raise any error.
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
            raise InputError(f"The task {self._name} {failure}: {type(error).__name__}: {cause}. {fix}") from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


_stock_tasks = functools.cache(TaskManager)


def _load_file(path: Path) -> dict[str, Any]:
    """Loads a task's file, or a group's, whose members may be stock tasks or those of the files beside it."""
    content = load_yaml(path, resolve_func=False)
    if "group" in content and isinstance(content.get("task"), list):
        return TaskManager(include_path=str(path.parent)).load([content["group"]])
    return TaskManager(include_defaults=False).load([str(path)])  # To index the stock tasks takes seconds.


def _score_of(name: str, results: JsonObject) -> JsonObject:
    """Returns one task's or group's score. Its `accuracy` is the first of `_ACCURACIES` that it has, if any."""
    figures = results["results"].get(name, {})
    metrics = {}
    for key, value in figures.items():
        metric, _, text_filter = key.partition(",")
        if text_filter and not metric.endswith("_stderr") and _number(value) is not None:
            metrics[key.removesuffix(",none")] = {
                "value": _number(value),
                "stderr": _number(figures.get(f"{metric}_stderr,{text_filter}")),
                "higher_is_better": results["higher_is_better"].get(name, {}).get(metric),
            }
    main = next((key for wanted in _ACCURACIES for key in metrics if key.partition(",")[0] == wanted), None)
    counts = [results["n-samples"][task] for task in _tasks_in(name, results)]
    return {
        "accuracy": metrics[main]["value"] if main else None,
        "stderr": metrics[main]["stderr"] if main else None,
        "rows": sum(count["effective"] for count in counts),
        "total_rows": sum(count["original"] for count in counts),
        "shots": results["n-shot"].get(name),
        "metric": main,
        "metrics": metrics,
    }


def _tasks_in(name: str, results: JsonObject) -> list[str]:
    members = results["group_subtasks"].get(name)
    return [task for member in members for task in _tasks_in(member, results)] if members else [name]


def _number(value: JsonValue) -> float | None:
    return float(value) if isinstance(value, numbers.Real) else None
