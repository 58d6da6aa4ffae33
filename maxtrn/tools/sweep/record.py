"""`sweep.json`: every trial that a sweep's folder has seen, and how each of its runs ended."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from maxtrn.errors import InputError, listing
from maxtrn.storage.files import make_folder, replacing, to_json
from maxtrn.tools.sweep.space import Point, Settings, text_of, value_in

FORMAT_VERSION = 1
RECORD, LEDGER = "sweep.json", "ledger.csv"
DONE, UNFINISHED = "done", "unfinished"
DIVERGED, CRASHED, REFUSED, TIMED_OUT = "diverged", "crashed", "refused", "timed out"


@dataclasses.dataclass
class Run:
    seed: int
    status: str = UNFINISHED
    cause: str | None = None
    commits: list[str] = dataclasses.field(default_factory=list)  # More than one if it was resumed on other code.
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)  # A copy, so that its directory can be deleted.

    @property
    def failed(self) -> bool:
        return self.status not in (DONE, UNFINISHED)


@dataclasses.dataclass
class Trial:
    number: int
    settings: Settings
    runs: list[Run] = dataclasses.field(default_factory=list)

    def run_of(self, seed: int) -> Run:
        """It is added if it is new."""
        if all(run.seed != seed for run in self.runs):
            self.runs.append(Run(seed))
        return next(run for run in self.runs if run.seed == seed)


@dataclasses.dataclass
class Record:
    """`varied` has every key that any command has varied here. The trials agree on all the others."""

    folder: Path
    varied: list[str] = dataclasses.field(default_factory=list)
    data: dict[str, str] = dataclasses.field(default_factory=dict)
    trials: list[Trial] = dataclasses.field(default_factory=list)
    numbered: int = 0

    @classmethod
    @contextlib.contextmanager
    def opened(cls, folder: Path) -> Iterator["Record"]:
        """Other sweeps are kept out until the block ends."""
        ours = [folder / LEDGER, folder / "config.json", *folder.glob("trial-*")]
        if not (folder / RECORD).exists() and (taken := [path.name for path in ours if path.exists()]):
            raise InputError(
                f"{folder} holds {listing(taken, 3)}, and is not a sweep's. Set run.dir to another folder."
            )
        make_folder(folder, "run.dir")
        lock = filelock.FileLock(folder / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is using {folder}. Wait for it, stop it, or set another run.dir. "
                f"A sweep's results so far are in its {LEDGER}."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Set run.dir to another folder.") from None
        try:
            yield cls.read(folder) if (folder / RECORD).exists() else cls(folder)
        finally:
            lock.release()

    @classmethod
    def read(cls, folder: Path) -> "Record":
        """As it stands, without the lock: a sweep that is running replaces the file whole."""
        try:
            fields = {**json.loads((folder / RECORD).read_bytes())}
            if fields.pop("version") > FORMAT_VERSION:
                raise InputError(f"A later release of maxtrn wrote {folder / RECORD}. Upgrade, or set another run.dir.")
            trials = [
                Trial(trial["number"], {**trial["settings"]}, [Run(**run) for run in trial["runs"]])
                for trial in fields["trials"]
            ]
            return cls(folder, [*fields["varied"]], {**fields["data"]}, trials, int(fields["numbered"]))
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{folder / RECORD} is damaged, or not a sweep's ({type(error).__name__}: {error}). "
                "Restore it, or set another run.dir."
            ) from None

    def save(self) -> None:
        fields = {key: value for key, value in dataclasses.asdict(self).items() if key != "folder"}
        self.write(RECORD, to_json({"version": FORMAT_VERSION, **fields}, indent=2).encode() + b"\n")

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.folder / name, locked=True) as file:
            file.write(content)

    def run_dir(self, trial: Trial, seed: int) -> Path:
        return self.folder / f"trial-{trial.number}-seed-{seed}"

    def point(self, trial: Trial) -> Point:
        return {key: value_in(trial.settings, key) for key in self.varied}

    def trial_of(self, settings: Settings) -> Trial:
        """It is added if it is new."""
        if found := next((trial for trial in self.trials if trial.settings == settings), None):
            return found
        self.numbered += 1
        self.trials.append(Trial(self.numbered, settings))
        return self.trials[-1]

    def admit(self, base: Settings, varied: list[str], data: Mapping[str, str]) -> None:
        """Take on a command, if its trials can be compared with those that are here."""
        asked, varied = varied, list(dict.fromkeys([*self.varied, *varied]))
        changes = [f"{name}: its files have changed" for name in data if self.data.get(name, data[name]) != data[name]]
        changes += _differences(self.trials[0].settings, base, varied) if self.trials else []
        if changes and any(run.status == DONE for trial in self.trials for run in trial.runs):
            shown = "".join(f"\n  {line}" for line in changes)
            raise InputError(
                f"{self.folder} holds trials that differ from this command in what the sweep does not vary:{shown}\n"
                "Undo the change, list both values as in KEY=OLD,NEW, or set another run.dir."
            )
        if changes:  # No run has a result, so the change is a repair. New trials still get new directories.
            self.trials, self.data, varied = [], {}, asked
        self.varied, self.data = varied, {**self.data, **data}


def _differences(before: Settings, now: Settings, varied: list[str]) -> list[str]:
    lines = []
    for key in sorted({*before, *now} - {*varied}):
        old, new = value_in(before, key), value_in(now, key)
        if isinstance(old, dict) and isinstance(new, dict):
            old, new = ({name: side[name] for name in side if f"{key}.{name}" not in varied} for side in (old, new))
        if old != new:
            lines.append(f"{key}: {text_of(key, old)} -> {text_of(key, new)}")
    return lines
