"""Ctrl-C and SIGTERM, put off until the state is whole and can be saved."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from maxtrn.errors import EXIT_STOPPED
from maxtrn.hardware.signals import SAME_PRESS_SECONDS, handling

_ENDING = (signal.SIGTERM, signal.SIGUSR1)  # Slurm sends the second before a time limit. It counts as the first.


class Interrupts:
    """`received` is the signal that asked the run to stop, if any."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._first_at = 0.0
        self._outer: list[dict[int, Any]] = []

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Note signals in this block instead of acting on them."""
        with handling(dict.fromkeys((signal.SIGINT, *_ENDING), self._note)) as previous:
            self._outer.append(previous)
            try:
                yield
            finally:
                self._outer.pop()

    @contextlib.contextmanager
    def released(self, save: Callable[[], None]) -> Iterator[None]:
        """Inside one `deferred` block, let the caller's own code run: Ctrl-C is its own again, and SIGTERM exits."""

        def terminate(number: int, frame: Any) -> None:
            save()
            raise SystemExit(EXIT_STOPPED)

        with handling({**self._outer[0], **dict.fromkeys(_ENDING, terminate)} if len(self._outer) == 1 else {}):
            yield

    def _note(self, number: int, frame: Any) -> None:
        if self.received and number == signal.SIGINT and time.monotonic() - self._first_at > SAME_PRESS_SECONDS:
            raise KeyboardInterrupt
        if not self.received:
            self._first_at = time.monotonic()
        self.received = signal.SIGTERM if number in _ENDING or self.received == signal.SIGTERM else number
