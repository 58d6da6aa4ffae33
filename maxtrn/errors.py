"""The errors that users see as one message, and the exit status of each."""

import difflib
import errno
from collections.abc import Iterable

EXIT_STOPPED = 75  # EX_TEMPFAIL: stopped by a signal, safe to start again.


class MaxtrnError(Exception):
    """A failure whose message names the cause and the fix, so a traceback would add nothing."""

    exit_status = 1


class InputError(MaxtrnError):
    """A config, file or argument cannot be used. The message names the cause and the fix. A command exits with 2."""

    exit_status = 2


class TrainingError(MaxtrnError):
    """The input was sound but the work failed, as when a run diverges or a disk is full. A command exits with 1."""


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` says that memory ran out.

    XLA has no class for that, and each back end has its own words.
    """
    signs = ("resource_exhausted", "out of memory", "failed to allocate")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def is_disk_full(error: BaseException) -> bool:
    """Returns whether `error` says that a disk, a quota or a file has no room. That is failed work, not bad input."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the one of `known` that is spelt most like `word`, if any comes close."""
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest of `known`, or lists them all when none is near."""
    names = sorted(known)
    close = nearest(word.lower(), names)
    return f"Did you mean {close}?" if close else f"Choose from: {', '.join(names)}."


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short so that odd input cannot flood the terminal."""
    shown = [repr(text if len(text) <= 120 else f"{text[:40]}...{text[-70:]}") for text in map(str, names)]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def counted(count: int, noun: str) -> str:
    """As in "1 token" and "2,048 tokens"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
