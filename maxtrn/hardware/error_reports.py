"""Tells the launcher or the sweep that started this process why it failed, so that neither parses error messages."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

from maxtrn.errors import InputError, MaxtrnError, TrainingError
from maxtrn.hardware import tether

# Kinds of failure that share an exit status with others, but that whoever started the process treats differently.
DIVERGED = "diverged"  # The loss or the weights are no longer finite. Starting again would repeat that.
PEER_FAILED = "peer"  # The fault lies with another process of the job.
OTHER = "other"

NOTE = "error"  # The name of the note that a launcher receives. Its text is the kind.
FILE_VARIABLE = "MAXTRN_ERROR_FILE"  # Where a sweep wants the whole report, as JSON.


class DivergedError(TrainingError):
    """The loss or the weights are no longer finite."""


class PeerError(TrainingError):
    """Another process of the job has failed, or cannot be reached."""


class PeerInputError(InputError):
    """Another process of the job has refused its input."""


def kind_of(error: MaxtrnError) -> str:
    """Returns `DIVERGED`, `PEER_FAILED` or `OTHER`."""
    if isinstance(error, DivergedError):
        return DIVERGED
    if isinstance(error, PeerError | PeerInputError):
        return PEER_FAILED
    return OTHER


@dataclasses.dataclass(frozen=True)
class ErrorReport:
    """The kind of a failure (`DIVERGED`, `PEER_FAILED` or `OTHER`), and its message without any traceback."""

    kind: str
    message: str


def send(report: ErrorReport) -> None:
    """Passes `report` to whoever started this process. It does nothing if they did not ask for one."""
    tether.note(NOTE, report.kind)
    if path := os.environ.get(FILE_VARIABLE):
        with contextlib.suppress(OSError):  # The failure that is being reported may be a full disk.
            Path(path).write_text(json.dumps(dataclasses.asdict(report)))
