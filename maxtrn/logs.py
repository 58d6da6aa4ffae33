"""The package's logger: standard error always, and a file while a run is under way."""

import contextlib
import functools
import logging
import select
import sys
from collections.abc import Iterator
from pathlib import Path

FILE_ONLY = {"file_only": True}  # Pass as `extra` for a line that a progress bar already shows.

_STALL_SECONDS = 10.0  # How long a run waits for standard error to take a line.


class _StandardError(logging.Handler):
    """Looks up sys.stderr for each line, since progress bars and notebooks replace it."""

    def __init__(self) -> None:
        super().__init__()
        self._left_out = 0  # Lines, since standard error stalled.

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        if self._is_stalled():
            self._left_out += 1
            return
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        if self._left_out:
            prefix = f"warning: Nothing was reading here, so only train.log has {self._left_out:,} lines.\n{prefix}"
            self._left_out = 0
        # A closed pipe or terminal must not cost the run.
        with contextlib.suppress(OSError):
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)

    def _is_stalled(self) -> bool:
        """Returns whether a run would block on a pipe that nobody reads, where no signal could stop it."""
        if not any(isinstance(handler, _File) for handler in log.handlers):
            return False
        try:
            _, writable, _ = select.select([], [sys.stderr], [], 0 if self._left_out else _STALL_SECONDS)
        except (OSError, TypeError, ValueError):  # It is no file.
            return False
        return not writable


class _File(logging.FileHandler):
    """A line that cannot be written is lost from the file alone. The work goes on, after one warning."""

    _has_warned = False

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(error := sys.exception(), OSError):
            self._warn(error)
        else:
            super().handleError(record)

    def close(self) -> None:
        try:
            super().close()
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True  # Set first, since the warning comes to this handler too.
            log.warning(f"Could not write to {self.baseFilename}: {error.strerror}. That log will lack lines.")


log = logging.getLogger("maxtrn")
warn_once = functools.cache(log.warning)  # A config is checked several times on its way to a run.
log.setLevel(logging.INFO)
log.addHandler(_StandardError())
log.propagate = False


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Also append every line, with its time, to `path`."""
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        handler.close()
