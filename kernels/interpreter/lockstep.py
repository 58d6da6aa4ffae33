"""Running a kernel on one core or two, and on one device or several.

Two cores take turns, so that every run has the same order and the same errors. Devices share no memory.
"""

import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from maxtrn.kernels.interpreter.core import Core, running
from maxtrn.kernels.interpreter.errors import kernel_error

_END = "the end of the kernel"

MeetRanks = Callable[[str, Any], list[Any]]


class _Abandoned(BaseException):
    """Unwinds core 1 after core 0 has failed."""


def _run(core: Core, body: Callable[[], Any]) -> Any:
    token = running.set(core)
    try:
        with np.errstate(all="ignore"):  # The chip overflows and divides by zero quietly.
            return body()
    finally:
        running.reset(token)


class _Pair:
    """Core 0 runs in the caller's thread up to a meeting, then waits while core 1 catches up."""

    def __init__(self) -> None:
        self.to_first: queue.SimpleQueue = queue.SimpleQueue()
        self.to_second: queue.SimpleQueue = queue.SimpleQueue()
        self.offered: Any = None  # What core 0 brought to the meeting that core 1 is heading for.

    def first_meets(self, place: str, value: Any) -> Any:
        self.to_second.put((place, value))
        message = self.to_first.get()
        if isinstance(message, BaseException):
            raise message
        if message[0] != place:
            raise kernel_error(
                "kernel[2]", f"core 0 waits at {place} but core 1 at {message[0]}. Make both cores do the same."
            )
        return message[1]

    def second_meets(self, place: str, value: Any) -> Any:
        offered = self.offered
        self.to_first.put((place, value))
        self._await_turn()
        return offered

    def _await_turn(self) -> None:
        message = self.to_second.get()
        if message is None:
            raise _Abandoned
        self.offered = message[1]

    def run_second(self, core: Core, body: Callable[[], Any]) -> None:
        try:
            self._await_turn()
            self.to_first.put((_END, _run(core, body)))
        except BaseException as error:  # Core 0 raises it in the caller's thread.
            self.to_first.put(error)


def run_cores(cores: Sequence[Core], body: Callable[[], Any]) -> list[Any]:
    """Run `body` on each core, and return the results."""
    if len(cores) == 1:
        return [_run(cores[0], body)]
    pair = _Pair()
    cores[0].meet = pair.first_meets
    cores[1].meet = pair.second_meets
    context = contextvars.copy_context()  # It holds the target chip.
    threading.Thread(target=context.run, args=(pair.run_second, cores[1], body), daemon=True).start()
    try:
        return [_run(cores[0], body), pair.first_meets(_END, None)]
    finally:
        pair.to_second.put(None)


def run_ranks(count: int, body: Callable[[int, MeetRanks], Any]) -> list[Any]:
    """Run `body(rank, meet)` on `count` devices, and return the results.

    `meet(place, value)` waits for every rank to reach `place`, and returns all their values.
    """
    barrier = threading.Barrier(count)
    offers: list[Any] = [None] * count
    results: list[Any] = [None] * count
    errors: dict[int, BaseException] = {}

    def meet(rank: int, place: str, value: Any) -> list[Any]:
        offers[rank] = (place, value)
        barrier.wait()
        seen = list(offers)
        barrier.wait()  # No rank may make its next offer before all have read these.
        for other, (theirs, _) in enumerate(seen):
            if theirs != place:
                problem = f"rank {rank} waits at {place} but rank {other} at {theirs}. Make every rank do the same."
                raise kernel_error("nki.collectives", problem)
        return [value for _, value in seen]

    def run(rank: int) -> None:
        try:
            results[rank] = body(rank, functools.partial(meet, rank))
            meet(rank, _END, None)
        except threading.BrokenBarrierError:
            pass  # Another rank has failed, and its error is raised.
        except BaseException as error:
            errors[rank] = error
            barrier.abort()

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(run, rank), daemon=True) for rank in range(count)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return results
