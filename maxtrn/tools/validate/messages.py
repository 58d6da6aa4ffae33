"""How a worker tells what it measured: a line of its log, so that no file has to be shared or fetched."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

_MARK = "maxtrn-measured "


def say(kind: str, values: dict[str, Any]) -> None:
    """One write, which no other thread's output can split. NaN stays NaN."""
    os.write(1, f"{_MARK}{kind} {json.dumps(values)}\n".encode())


def heard(log: Path, kind: str) -> list[dict[str, Any]]:
    found = []
    with contextlib.suppress(FileNotFoundError), log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            _, mark, text = line.partition(f"{_MARK}{kind} ")
            with contextlib.suppress(ValueError):  # A worker that is killed may leave half a line.
                found += [json.loads(text)] if mark else []
    return found
