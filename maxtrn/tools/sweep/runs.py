"""One run of a trial: `maxtrn train` in a process of its own, and how it ended."""

import contextlib
import importlib.metadata
import json
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxtrn.errors import EXIT_STOPPED, InputError
from maxtrn.logs import log
from maxtrn.storage.files import make_folder
from maxtrn.tools.launch import causes
from maxtrn.tools.sweep import tether
from maxtrn.tools.sweep.record import CRASHED, DIVERGED, DONE, REFUSED, TIMED_OUT

OUTPUT = "output.log"
# Weights can be ruined while still finite. Guessing among a million tokens costs 14 nats.
_RUINED_LOSS = 100
_ASKED_TO_STOP = (EXIT_STOPPED, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

Outcome = tuple[str, str | None, dict[str, Any]]  # A run's status, cause and summary.


def commit_of(recipe: Path) -> str | None:
    """Of the first to be in a repository: the recipe, maxtrn, the working directory. `-dirty` marks edits since."""
    for folder in (recipe.absolute().parent, Path(__file__).parent, Path()):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        origin = importlib.metadata.distribution("maxtrn").read_text("direct_url.json")  # pip's note of a git URL.
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return None


def train(arguments: Sequence[str], run_dir: Path, timeout: float | None) -> Outcome:
    """Raises `KeyboardInterrupt` once the run has saved, if it or this process was told to stop."""
    path = make_folder(run_dir, "run.dir") / OUTPUT
    command, lock = ["train", *arguments, f"run.dir={run_dir}"], run_dir.parent / ".running"
    with path.open("ab") as output:
        start = output.tell()
        with tether.child("maxtrn", command, lock, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as process:
            try:
                status = process.wait(timeout)
            except subprocess.TimeoutExpired:
                return TIMED_OUT, f"It was stopped after {timeout:g} s.", {}
            except KeyboardInterrupt:
                log.info("Waiting for the run to save. Another Ctrl-C leaves without.")
                raise
    if status in _ASKED_TO_STOP:
        raise KeyboardInterrupt
    if status == 0 and (run_dir / "summary.json").exists():
        return _finished(run_dir)
    with path.open("rb") as written:
        written.seek(max(start, path.stat().st_size - 2**16))
        return _failed(status, written.read().decode(errors="replace"))


def _finished(run_dir: Path) -> Outcome:
    summary = json.loads((run_dir / "summary.json").read_bytes())
    # JSON has null for a loss that is not finite, as it has for one that was never taken.
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_bytes().splitlines()]
    if summary["val_loss"] is None and any(row.get("val_tokens") for row in rows):
        return DIVERGED, "The validation loss is not finite.", summary
    if summary["val_bpb"] is not None and summary["val_loss"] > _RUINED_LOSS:
        return DIVERGED, f"The validation loss is {summary['val_loss']:.4g}.", summary
    return DONE, None, summary


def _failed(status: int, output: str) -> Outcome:
    if status < 0:
        hint = ", which is how the system ends a process when memory runs out" * (status == -signal.SIGKILL)
        return CRASHED, f"Ended by signal {-status} ({signal.strsignal(-status)}){hint}.", {}
    _, found, message = f"\n{output}".rpartition("\nerror: ")
    if found and causes.DIVERGED in message:
        return DIVERGED, message.partition(". ")[0] + ".", {}
    if found:
        return REFUSED if status == InputError.exit_status else CRASHED, " ".join(message.split())[:500], {}
    # A traceback's first line that is not indented names the exception.
    _, found, trace = output.rpartition("Traceback (most recent call last):\n")
    named = [line for line in trace.splitlines() if found and line[:1].strip()]
    return CRASHED, named[0][:500] if named else f"It ended with the status {status} and no result.", {}
