"""Taking over signals for a while."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any

# A terminal, make and a launcher may each pass on the same key press; only a later one insists.
SAME_PRESS_SECONDS = 1


@contextlib.contextmanager
def handling(handlers: Mapping[int, Any]) -> Iterator[dict[int, Any]]:
    """This block has `handlers`, by signal. It is given those that they replace."""

    def install(table: Mapping[int, Any]) -> dict[int, Any]:
        if threading.current_thread() is not threading.main_thread():
            return {}  # Python delivers signals to the main thread alone.
        return {number: signal.signal(number, handler or signal.SIG_DFL) for number, handler in table.items()}

    previous = install(handlers)
    try:
        yield previous
    finally:
        install(previous)
