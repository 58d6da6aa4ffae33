"""CORE itself: its 22 tasks, the folder that holds them, and the mean of their centred scores."""

import csv
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from maxtrn.errors import InputError, listing
from maxtrn.inference.tasks.candidate import Candidate
from maxtrn.inference.tasks.core import CoreTask
from maxtrn.inference.tasks.questions import FIELDS, read_questions
from maxtrn.inference.tasks.task import OnAnswer, TaskOptions
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.storage.text_files import read_text

LIST_FILE = "core.yaml"
_BASELINES_FILE = "eval_meta_data.csv"
_DATA_FOLDER = "eval_data"
_MAX_CHARACTERS = 2**20


class Published(NamedTuple):
    """One of CORE's tasks as DCLM defines it. `baseline` is in percent, on the original scale."""

    shots: int
    baseline: float
    rows: int
    delimiter: str = " "


_ANSWER = "\nAnswer: "
CORE = {
    "hellaswag_zeroshot": Published(0, 25, 10_042),
    "hellaswag": Published(10, 25, 10_042),
    "arc_easy": Published(10, 25, 2376, _ANSWER),
    "arc_challenge": Published(10, 25, 1172, _ANSWER),
    "copa": Published(0, 50, 100),
    "commonsense_qa": Published(10, 20, 1221),
    "piqa": Published(10, 50, 1838, _ANSWER),
    "openbook_qa": Published(0, 25, 500),
    "agi_eval_lsat_ar": Published(3, 20, 230),
    "boolq": Published(10, 62, 3270, _ANSWER),
    "bigbench_language_identification": Published(10, 9.1, 10_000),
    "winograd": Published(0, 50, 273),
    "winogrande": Published(0, 50, 1267),
    "jeopardy": Published(10, 0, 2117, _ANSWER),
    "lambada_openai": Published(0, 0, 5153),
    "squad": Published(10, 0, 10_570),
    "coqa": Published(0, 0, 7983),
    "bigbench_qa_wikidata": Published(10, 0, 20_321),
    "bigbench_dyck_languages": Published(10, 0, 1000),
    "bigbench_cs_algorithms": Published(10, 0, 1320),
    "bigbench_operators": Published(10, 0, 210),
    "bigbench_repeat_copy_logic": Published(10, 0, 32),
}
_BY_FILE_STEM = {**CORE, "winograd_wsc": CORE["winograd"], "jeopardy_all": CORE["jeopardy"]}
_ORIGINAL = {name: task.baseline for name, task in CORE.items()}
_SCALES = {
    "DCLM's original, as in nanochat": _ORIGINAL,
    "DCLM's since September 2025": _ORIGINAL
    | {"commonsense_qa": 40.3, "agi_eval_lsat_ar": 25, "bigbench_language_identification": 25},
}


def task_in_file(file: str, name: str, setting: str, options: TaskOptions) -> CoreTask:
    """Returns the task in a single file. One that is named as a file of CORE's has that task's shots and delimiter."""
    usual = _BY_FILE_STEM.get(name.lower(), Published(0, 0, 0))
    shots = usual.shots if options.shots is None else options.shots
    delimiter = usual.delimiter if options.delimiter is None else options.delimiter
    return CoreTask(name, read_questions(file, setting), shots, delimiter, options.limit)


class Bundle:
    """A `Task` that is all those of a folder with `core.yaml`, `eval_meta_data.csv` and `eval_data/`."""

    def __init__(self, folder: Path, setting: str, options: TaskOptions) -> None:
        self._tasks: list[CoreTask] = []
        for entry in _listed(folder / LIST_FILE):
            questions = read_questions(
                str(folder / _DATA_FOLDER / entry["dataset_uri"]), setting, entry["icl_task_type"]
            )
            shots = entry["num_fewshot"][0] if options.shots is None else options.shots
            delimiter = entry["continuation_delimiter"] if options.delimiter is None else options.delimiter
            self._tasks.append(CoreTask(entry["label"], questions, shots, delimiter, options.limit))
        self.names = [name for task in self._tasks for name in task.names]
        self._baselines = _baselines(folder / _BASELINES_FILE, self.names)

    def check(self, candidate: Candidate) -> None:
        for task in self._tasks:
            task.check(candidate)

    def score(self, candidate: Candidate, on_answer: OnAnswer | None) -> dict[str, JsonObject]:
        scores = {name: score for task in self._tasks for name, score in task.score(candidate, on_answer).items()}
        for name, score in scores.items():
            baseline = self._baselines[name] / 100
            score |= {"baseline": baseline, "centered": (score["accuracy"] - baseline) / (1 - baseline)}
        return scores

    def mean(self, scores: Mapping[str, JsonObject]) -> dict[str, JsonObject]:
        """Returns the mean of the centred `scores`: under `core` if it is CORE, and otherwise under `centered_mean`."""
        own = {name: scores[name] for name in self.names}
        errors = [one["stderr"] / (1 - one["baseline"]) for one in own.values() if one["stderr"] is not None]
        mean = {
            "score": statistics.fmean(one["centered"] for one in own.values()),
            "stderr": math.hypot(*errors) / len(own) if len(errors) == len(own) else None,
            "rows": sum(one["rows"] for one in own.values()),
            "tasks": len(own),
            "scale": self._scale(),
        }
        reason = _why_not_core(own)
        return {"centered_mean": mean | {"not_core": reason}} if reason else {"core": mean}

    def _scale(self) -> str:
        for name, published in _SCALES.items():
            if self._baselines.keys() == published.keys() and all(
                abs(baseline - published.get(task, -1)) < 0.05 for task, baseline in self._baselines.items()
            ):
                return name
        return "the bundle's own baselines"


def _why_not_core(scores: Mapping[str, JsonObject]) -> str | None:
    if lacking := [name for name in CORE if name not in scores]:
        return f"it lacks {listing(lacking, 3)}"
    if extra := [name for name in scores if name not in CORE]:
        return f"it also has {listing(extra, 3)}"
    for name, task in CORE.items():
        score = scores[name]
        if score["rows"] < max(task.rows, score["total_rows"]):
            return f"{name} was scored on {score['rows']:,} of its {max(task.rows, score['total_rows']):,} rows"
        if (score["shots"], score["delimiter"]) != (task.shots, task.delimiter):
            return f"in CORE, {name} has {task.shots} shots and the delimiter {task.delimiter!r}"
    return None


def _listed(path: Path) -> list[JsonObject]:
    """Returns the entries of `icl_tasks`, each with all the keys that are read."""
    try:
        content = yaml.safe_load(read_text(path, _MAX_CHARACTERS, "a list of tasks"))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}. Copy it again.") from None
    entries = content.get("icl_tasks") if isinstance(content, dict) else None
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f"{path} has no list of tasks under icl_tasks. Copy it again.")

    def is_text(value: JsonValue) -> bool:
        return isinstance(value, str)

    def is_one_count(value: JsonValue) -> bool:
        return isinstance(value, list) and len(value) == 1 and type(value[0]) is int and value[0] >= 0

    needs = {
        "label": (is_text, "a name"),
        "dataset_uri": (is_text, f"a path in {_DATA_FOLDER}"),
        "icl_task_type": (lambda value: is_text(value) and value in FIELDS, f"one of {listing(FIELDS)}"),
        "num_fewshot": (is_one_count, "a list of one count, such as [10]"),
        "continuation_delimiter": (is_text, "a text"),
    }
    for number, entry in enumerate(entries, 1):
        entry.setdefault("continuation_delimiter", " ")
        for key, (is_valid, wanted) in needs.items():
            if not is_valid(entry.get(key)):
                raise InputError(f"{path}, task {number}: {key} is missing, or is not {wanted}. Correct it.")
    return entries


def _baselines(path: Path, names: list[str]) -> dict[str, float]:
    """Returns the accuracy of guessing on each of the tasks `names`, in percent."""
    rows = csv.DictReader(read_text(path, _MAX_CHARACTERS, "a table of baselines").splitlines(keepends=True))
    written = {(row.get("Eval Task") or "").strip(): row.get("Random baseline") for row in rows}
    baselines = {}
    for name in names:
        try:
            baselines[name] = float(written.get(name) or "nan")
        except ValueError:
            baselines[name] = math.nan
        if not 0 <= baselines[name] < 100:
            raise InputError(
                f"{path} needs a row with {name!r} under 'Eval Task' and a percentage under 'Random baseline', with "
                "commas between the columns. Correct it, or copy it again."
            )
    return baselines
