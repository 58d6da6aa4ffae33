"""`maxtrn eval --tasks`: scores a model on benchmarks, and prints the table."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from maxtrn.cli.arguments import between, printable, read_model
from maxtrn.config.limits import MAX_COUNT, MAX_SHOTS
from maxtrn.errors import InputError, listing
from maxtrn.storage import s3
from maxtrn.storage.files import JsonObject, make_folder, replacing, to_json
from maxtrn.tables import format_table

FLAGS = ("shots", "limit", "delimiter", "chat", "system", "allow_code", "answers")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `FLAGS`. Each is None unless it is given."""
    add = parser.add_argument_group("for --tasks").add_argument
    add("--shots", metavar="N", type=between(0, MAX_SHOTS), help="solved examples before each row; default: the task's")
    add("--limit", metavar="N", type=between(1, MAX_COUNT), help="the most rows of each task; default: all")
    add("--answers", metavar="FILE", help="a new file, which gets a JSON line with each row's answer")
    add("--delimiter", metavar="TEXT", help="for CORE's forms: what precedes an answer, with \\n for a new line")
    add("--chat", action="store_true", default=None, help="for lm-eval: put the prompts through the chat template")
    add("--system", metavar="TEXT", help="for lm-eval: an instruction to come before each prompt")
    add("--allow-code", action="store_true", default=None, help="for lm-eval: let a task run the model's code here")


def run(arguments: argparse.Namespace) -> None:
    answers = None if arguments.answers is None else Path(arguments.answers).expanduser()
    if s3.is_url(arguments.answers):
        raise InputError("--answers is written on this machine. Give a local file, and copy it afterwards.")
    if answers and answers.exists():
        raise InputError(f"--answers {answers} exists. Give the name of a new file, or delete it.")
    if loose := [word for word in arguments.overrides if "=" not in word]:
        raise InputError(f"Join the tasks with commas, as in --tasks {','.join([*arguments.tasks, *loose][:3])}.")
    from maxtrn.hardware import processes
    from maxtrn.inference.tasks.suite import Suite
    from maxtrn.inference.tasks.task import TaskOptions

    # A file's own name may have a comma.
    names = [name.strip() for given in arguments.tasks for name in ([given] if _is_file(given) else given.split(","))]
    delimiter = arguments.delimiter and arguments.delimiter.replace("\\n", "\n")
    flags = bool(arguments.chat), arguments.system, bool(arguments.allow_code)
    suite = Suite(names, TaskOptions(arguments.shots, arguments.limit, delimiter, *flags))
    model, _ = read_model(arguments)
    with _writing_answers(answers if processes.is_first() else None) as on_answer:
        report = suite.report(model, on_answer)
    print(to_json(report) if arguments.json else printable(_table(report)))


def _is_file(name: str) -> bool:
    with contextlib.suppress(OSError):  # A list of many names is too long for a path.
        return Path(name).is_file()
    return False


@contextlib.contextmanager
def _writing_answers(path: Path | None) -> Iterator[Callable[[JsonObject], None] | None]:
    """Yields a function that adds a line to `path`. The file appears only once it is whole."""
    if path is None:
        yield None
        return
    make_folder(path.parent, "--answers")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(replacing(path))
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --answers.") from None

        def add_line(answer: JsonObject) -> None:
            file.write(f"{to_json(answer)}\n".encode())

        yield add_line


def _table(report: JsonObject) -> str:
    rows = [["task", "metric", "score", "stderr", "rows", "shots"]]
    notes = []
    for name, score in report["tasks"].items():
        count = f"{score['rows']:,}" + (f" of {score['total_rows']:,}" if score["rows"] < score["total_rows"] else "")
        metrics = score.get("metrics", {"accuracy": {"value": score["accuracy"], "stderr": score["stderr"]}})
        shots = "" if score["shots"] is None else str(score["shots"])
        rows += [
            [name, key, _figure(one["value"]), _figure(one["stderr"]), count, shots] for key, one in metrics.items()
        ]
        if score.get("delimiter", " ") != " ":
            notes.append(f"{name} has the delimiter {score['delimiter']!r}.")
        if score.get("truncated"):
            notes.append(f"In {name}, {score['truncated']:,} of the rows were cut to fit the context.")
        if score.get("unread"):
            notes.append(f"{name} also has {listing(score['unread'])}, which the method does not read.")

    lines = [format_table(rows, align="llr"), ""]
    if mean := report.get("core") or report.get("centered_mean"):
        figures = f"{_figure(mean['score'])}, with a standard error of {_figure(mean['stderr'])}"
        lines.append(f"CORE: {figures}" if "core" in report else f"Mean of {mean['tasks']} centred scores: {figures}")
        lines.append(f"Scale: {mean['scale']}")
        if "not_core" in mean:
            lines.append(f"This is not CORE: {mean['not_core']}.")
    facts = (f"{key}: {report[key]}" for key in ("precision", "context", "chat", "step") if report.get(key))
    return "\n".join([*lines, *notes, *facts])


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"
