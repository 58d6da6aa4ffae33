"""Writes the completions of a file of prompts, a batch at a time, and goes on from where a stop left them."""

import collections
import contextlib
import fcntl
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from maxtrn import progress
from maxtrn.errors import InputError, TrainingError, counted
from maxtrn.hardware import processes
from maxtrn.inference.generation import Generator
from maxtrn.inference.prompt_files import PromptFile, PromptRow
from maxtrn.logs import log, warn_once
from maxtrn.storage.files import JsonObject, make_folder, read_json, to_json, write_text

_ADDED = ("completion", "finish_reason")
_SETTINGS_VERSION = 1
_ANOTHER = "Choose another --output, or delete it to start again."


def complete_file(
    generator: Generator, prompts: PromptFile, output: Path, batch_size: int, settings: JsonObject
) -> None:
    """Writes a JSON line for each row of `prompts` that `output` lacks. Every row is checked before any is run.

    `settings` are all that the completions depend on, apart from the rows. They are kept in a hidden file beside
    `output`, so that one file never holds the work of two models. Only the first process reads or writes either.
    """
    with contextlib.ExitStack() as stack:
        file = None
        done = 0
        with processes.together():
            counts = collections.Counter(row.prompt is not None for row in prompts)
            total = counts.total()
            if not total:
                raise InputError("--prompts has no rows. Check the path.")
            if any(output.resolve() == source.path for source in prompts.sources):
                raise InputError(f"{output} is a file of --prompts too. Choose another --output.")
            if processes.is_first():
                file = stack.enter_context(_opened(output))
                done = _resume(file, output, prompts, settings)
        done = int(processes.gather(done)[0, 0])
        if counts[False]:
            log.warning(f"Of {counted(total, 'row')}, {counts[False]:,} do not fit the context, and get no completion.")
        if done:
            log.info(f"{output} has {done:,} of the {counted(total, 'row')} already.")
        rows = itertools.islice(prompts, done, None)
        bar = stack.enter_context(progress.progress_bar(output.name, total, done=done, is_shown=file is not None))
        filled = 0
        while batch := list(itertools.islice(rows, batch_size - done % batch_size)):
            fitting = {index: row.prompt for index, row in enumerate(batch, done) if row.prompt}
            found = generator.continue_batch(list(fitting.values()), list(fitting)) if fitting else []
            filled += sum(map(generator.has_filled_context, found))
            results = {index: (one.text, one.finish_reason) for index, one in zip(fitting, found, strict=True)}
            indexes = range(done, done + len(batch))
            added = (dict(zip(_ADDED, results.get(index, (None, "overlong")), strict=True)) for index in indexes)
            with processes.together():
                if file:
                    _append(file, output, (_kept(row) | more for row, more in zip(batch, added, strict=True)))
            done += len(batch)
            progress.advance(bar, len(batch))
    if filled:
        log.warning(f"In {counted(filled, 'row')}, the chat filled the model's context, which cut the reply short.")


def _kept(row: PromptRow) -> JsonObject:
    """Returns the row's own fields. One that has the name of an added field gets another."""
    kept = {}
    for name, value in row.fields.items():
        new_name = name
        while new_name in _ADDED or (new_name != name and new_name in row.fields):
            new_name = f"original_{new_name}"
        if new_name != name:
            warn_once(f"The rows have a field {name!r} already. The output keeps it as {new_name!r}.")
        kept[new_name] = value
    return kept


@contextlib.contextmanager
def _opened(output: Path) -> Iterator[BinaryIO]:
    make_folder(output.parent, "--output")
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is a folder, a pipe or a device. Give --output the name of a file.")
    try:
        file = output.open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another command is writing {output}. Wait for it, or choose another --output.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield file


def _resume(file: BinaryIO, output: Path, prompts: PromptFile, settings: JsonObject) -> int:
    """Returns how many rows `output` has, once they are known to be this command's. A cut last row is dropped."""
    record = output.with_name(f".{output.name}.settings.json")
    settings = json.loads(to_json({"version": _SETTINGS_VERSION, **settings}))
    stored = read_json(record, missing_ok=True)
    done = end = 0
    with output.open("rb") as lines:
        for line, row in zip(lines, itertools.chain(prompts, [None]), strict=False):
            kept = _kept(row) if row else None
            if not line.endswith(b"\n") and (done or stored or _line(kept or {})[:-2].startswith(line)):
                break
            if kept is None or _without_added(line) != kept:
                raise InputError(f"{output} exists, and its line {done + 1:,} is not that row of --prompts. {_ANOTHER}")
            done += 1
            end += len(line)
    if done and stored and (changed := [key for key in settings if stored.get(key) != settings[key]]):
        before = ", ".join(f"{key}={stored.get(key)!r:.40}" for key in changed)
        raise InputError(f"{output} was begun with other settings: {before}. {_ANOTHER}")
    if done and not stored:
        raise InputError(f"{output} has rows, and {record}, which says what model wrote them, is missing. {_ANOTHER}")
    with _writing(output):
        file.truncate(end)
        write_text(record, to_json(settings, indent=2) + "\n")
    return done


def _without_added(line: bytes) -> JsonObject | None:
    """Returns the fields of the prompt that a line of the output was written for, or None if it is no such line."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(row, dict) and _ADDED[0] in row
    return {name: value for name, value in row.items() if name not in _ADDED} if is_ours else None


def _line(row: JsonObject) -> bytes:
    return (json.dumps(row) + "\n").encode()


def _append(file: BinaryIO, output: Path, rows: Iterable[JsonObject]) -> None:
    content = b"".join(map(_line, rows))
    with _writing(output):
        while content:
            content = content[file.write(content) :]
        os.fsync(file.fileno())


@contextlib.contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Could not write {output}: {error.strerror}. Its finished rows are kept, and the same command goes on."
        ) from None
