"""How a worker reports what it measured: as a marked line of its log, so that no file has to be shared or fetched.

A message has a kind and a JSON object. The kinds are:

- `host` and `collective`: the results of the probes, as `HostProbe` and `CollectiveProbe`.
- `start`: what a training run is about to do, as `RunStart`.
- `row`: a row of `metrics.jsonl`.
- `checkpoint`: the `step`, the `seconds` and the state's `digest`, after a save or a restore.
- `end`: the state's `digest`, `memory_gib` and `memory_share`, after the last step.
- `trace`: the profiled `steps` and each device's `RankTimes` as `ranks`, or else an `error`.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

Message = dict[str, Any]

_MARK = "maxtrn-measured "


class DeviceSums(TypedDict):
    """One device's answers to the problems in `reference.py`."""

    products: dict[str, str]  # The digest of the exact matrix product, by precision.
    network: list[float]  # The summary of the small network's loss and gradient.


class HostProbe(TypedDict):
    """What one host measured by itself."""

    platform: str
    device: str  # The kind of its devices.
    devices: int
    versions: dict[str, str]
    precision: str  # The precision of the timed matrix products.
    tflops: float  # For one device.
    sums: list[DeviceSums]


class CollectiveProbe(TypedDict):
    """What one host measured of an all-reduce. With a single device, it lacks `right` and `gb_per_second`."""

    platform: str
    devices: int  # Of all the hosts together.
    mib: float  # The size of the array on each device.
    right: bool  # Whether this host's devices got the right sum.
    gb_per_second: float  # The bus bandwidth over all the devices.
    links: dict[str, float]  # The same with each neighbour alone, by its rank. It needs three hosts or more.


class RunStart(TypedDict):
    """What maxtrn reports before its first step."""

    platform: str
    device: str
    devices: int
    mesh: str
    parameters: int
    batch_size: int
    seq_len: int
    flops_per_token: float
    step: int  # The step that it resumed from, or 0.


def say(kind: str, values: Mapping[str, object]) -> None:
    """Sends a message on standard output, in one write, so that no other thread's output can split it.

    A NaN stays a NaN.
    """
    os.write(1, f"{_MARK}{kind} {json.dumps(values)}\n".encode())


def read_messages(log: Path, kind: str) -> list[Message]:
    """Returns the messages of one kind in a worker's log, in order. A log that does not exist has none."""
    messages = []
    with contextlib.suppress(FileNotFoundError), log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            _, mark, text = line.partition(f"{_MARK}{kind} ")
            if mark:
                with contextlib.suppress(ValueError):  # A worker that is killed may leave half a line.
                    messages.append(json.loads(text))
    return messages
