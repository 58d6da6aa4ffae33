"""Notices that a command's results could not be written, whichever `print` it was that failed."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from maxtrn.errors import MaxtrnError


class _Output:
    """Stands in for `stream`, and keeps its first failure in `error`. Raising it would cut the command's work short."""

    def __init__(self, stream: TextIO) -> None:
        self.error: OSError | None = None
        self._stream = stream

    def write(self, text: str) -> int:
        with self._noting_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._noting_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            _discard(self._stream)


def check_output_is_open() -> None:
    """Refuses to work without a standard output. The next file to be opened would take its place."""
    if sys.stdout is None:
        raise MaxtrnError("Could not write to standard output: it is closed. To discard it, send it to /dev/null.")


@contextlib.contextmanager
def checked_output() -> Iterator[None]:
    """Raises at the end of the block if anything that it printed was lost, unless it has an error of its own."""
    output = _Output(sys.stdout)
    with contextlib.redirect_stdout(output):
        try:
            yield
        finally:
            output.flush()
    if output.error:
        raise MaxtrnError(
            f"Could not write to standard output: {output.error.strerror}. The results there are incomplete, so send "
            "them elsewhere."
        )


def tell(line: str) -> None:
    """Prints a command's last words to standard error. If that is full or closed too, the exit status still holds."""
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def flush_log() -> None:
    """Flushes standard error, and gives up on it if that fails."""
    try:
        if sys.stderr:
            sys.stderr.flush()
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Points `stream` at the null device. Python would flush it again on its way out, complain, and exit with 120."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())
