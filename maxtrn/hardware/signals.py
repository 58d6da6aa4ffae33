"""Takes over the process's signals for the length of a block, and gives them back."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

# A terminal, make and a launcher may each pass on the same Ctrl-C. One that arrives later than this is a second press.
SAME_PRESS_SECONDS = 1

# A function, `signal.SIG_IGN` or `signal.SIG_DFL`. Python reports None for a handler that C code installed.
Handler = Callable[[int, FrameType | None], object] | int | None


def install(handlers: Mapping[int, Handler]) -> dict[int, Handler]:
    """Installs `handlers`, by signal number, for good. Returns the handlers that they replace.

    It does nothing outside the main thread, which is the only one that Python delivers signals to.
    """
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler or signal.SIG_DFL) for number, handler in handlers.items()}


@contextlib.contextmanager
def handling(handlers: Mapping[int, Handler]) -> Iterator[dict[int, Handler]]:
    """Installs `handlers`, by signal number, until the block ends. Yields the handlers that they replace.

    Example:
        with handling({signal.SIGTERM: signal.default_int_handler}):
            work()  # SIGTERM raises KeyboardInterrupt here.
    """
    previous = install(handlers)
    try:
        yield previous
    finally:
        install(previous)


def is_ignored(number: int) -> bool:
    """Returns whether the process ignores a signal, as it does SIGHUP under `nohup`.

    Such a signal is best left alone.
    """
    return signal.getsignal(number) == signal.SIG_IGN
