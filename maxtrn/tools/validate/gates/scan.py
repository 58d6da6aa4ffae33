"""The search of every line for signs of a failure."""

import contextlib
import dataclasses
import functools
import re
import signal
import threading
from collections.abc import Iterator, Mapping

from maxtrn.errors import InputError

# Matched against a line in lower case and without its digits. Steps then look alike, and one answer serves them all.
PATTERNS = {
    "collectives": (
        r"[nr]ccl (?:error|time-?out|failure)|nccl(?:remote|system|internal|unhandledcuda)error"
        r"|watchdog caught collective operation timeout|work queue catastrophic error"
        r"|gloo.*(?:connection (?:closed|reset) by peer|timed out)"
    ),
    "GPU hardware": (
        r"hw exception by gpu|\bgpu (?:hang|reset)\b|(?<!\bno )uncorrectable (?:ecc )?error\b|nvrm: xid"
        r"|memory access fault by gpu|fallen off the bus|\b(?:cuda|hip) error: "
    ),
    "GPU start-up": r"no visible gpu devices|hip_error_nodevice|librocm reported version is: not_found",
    "Neuron runtime": (
        r"\bnrt_(?:exec_(?:hw_err|completed_with|oob|bad_input|nc_busy|unit_unrec|sw_nq)|network_proxy_failure)"
        r"|\bnrt_(?:failure|timeout|hw_error|resource|load_not_enough_nc|fail_host_mem_alloc)\b|\bnerr_\w"
        r"|\berror +(?:nrt|tdrv|nmgr|ccom|enc):"
    ),
    "Neuron compiler": r"\[ncc_[ei][a-z]+\]",
    "Python exception": (
        r"traceback \(most recent call last\)|(?:^|[\]:] ?)(?:assertion|value|modulenotfound)error(?::|$)"
        r"|jaxstacktrace|during handling of the above exception|triggered the following exception"
    ),
    "fatal Python error": r"fatal python error",
    "lost process": (
        r"coordinationserviceerror|tensorflow\.barriererror|jax distributed service detected fatal errors"
        r"|torch\.distributed\.elastic\.multiprocessing\.errors|\bcancelled at .* due to "
        r"|^\[launch\] (?:rank |cannot start on )"
    ),
    "out of memory": (
        r"resource_exhausted|\bout of memory\b(?!.*not a failure)|outofmemoryerror|std::bad_alloc|\boom[-_]kill"
    ),
    "crash": r"segmentation fault|\bsig(?:segv|bus|abrt)\b|core dumped|\bbus error\b",
}
_BUILT_IN = {name: re.compile(pattern) for name, pattern in PATTERNS.items()}
_NO_DIGITS = str.maketrans("", "", "0123456789")
_MOST_HITS, _MOST_CACHED = 200, 1000
_SEARCH_SECONDS = 2  # Of the CPU, for a user's pattern on one line.


@dataclasses.dataclass
class Hit:
    """The first line on which a pattern matched one node's output."""

    pattern: str
    node: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.pattern} on {self.node}, line {self.line:,}: {self.text}"


def _built_in(shape: str) -> str | None:
    return next((name for name, pattern in _BUILT_IN.items() if pattern.search(shape)), None)


_remembered = functools.lru_cache(maxsize=4096)(_built_in)


class Scan:
    def __init__(self, patterns: Mapping[str, re.Pattern[str]] | None) -> None:
        self.count = 0  # Of lines.
        self._patterns = patterns
        self._hits: dict[tuple[str, str], Hit] = {}
        self._search: tuple[str, str] | None = None  # The name of a user's pattern, and the line that it is at.

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        """In this block, a user's pattern that backtracks without end is an `InputError`. `re` heeds only signals."""
        if self._patterns is None or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = None

        def check(*_: object) -> None:
            nonlocal before
            if self._search and self._search is before:
                name, text = self._search
                raise InputError(
                    f"The error pattern {name!r:.60} took over {_SEARCH_SECONDS:g} s on a line of {len(text):,} "
                    "characters. Write it without a repeat inside a repeat, or a .* at its start."
                )
            before = self._search

        handler = signal.signal(signal.SIGVTALRM, check)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _SEARCH_SECONDS, _SEARCH_SECONDS)
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, handler)

    def _matches(self, name: str, pattern: re.Pattern[str], text: str) -> bool:
        self._search = name, text
        found, self._search = pattern.search(text), None
        return bool(found)

    @property
    def hits(self) -> list[Hit]:
        return list(self._hits.values())

    def look(self, text: str, node: str, line: int) -> None:
        if self._patterns is None:
            name = (_remembered if len(text) < _MOST_CACHED else _built_in)(text.lower().translate(_NO_DIGITS))
            # Only in lower case: pip and others print harmless lines that begin with ERROR.
            name = name or ("maxtrn error" if text.startswith("error: ") else None)
        else:
            name = next((name for name, pattern in self._patterns.items() if self._matches(name, pattern, text)), None)
        if name is not None:
            self.count += 1
            if len(self._hits) < _MOST_HITS:
                self._hits.setdefault((name, node), Hit(name, node, line, text.strip()[:300]))
