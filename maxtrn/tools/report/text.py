"""Formats numbers, and text from other programs, for a report."""

import math
import re

# A terminal's escape sequences: first colours and cursor moves, then titles and links.
ANSI = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)")
# The characters that XML forbids, that cannot be encoded, or that reorder the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    """Removes a terminal's escape sequences from `text`, and spells out its other control characters, as in \\x00."""
    text = ANSI.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def shortened(text: str, length: int) -> str:
    """Keeps `length` characters from the two ends of `text`. Most are from the end, where a log has its errors."""
    if len(text) <= length:
        return text
    head = length // 4
    tail = length - head
    return f"{text[:head]}\n[... the middle is left out ...]\n{from_next_line(text[len(text) - tail :])}"


def from_next_line(text: str) -> str:
    """Drops the cut line that `text` starts with, in which a secret may have lost the name that it is known by."""
    end = text.find("\n", 0, min(1000, len(text) // 2))
    return text[end + 1 :]


def one_line(message: str) -> str:
    """Joins the first and the last line of `message`. After a traceback, the last line has the cause."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    if len(lines) > 2:
        lines = [lines[0], "…", lines[-1]]
    return " ".join(lines)


def figure(value: float | None, digits: int = 4) -> str:
    """Formats a number with `digits` significant digits, or as a whole number if that has at least as many."""
    if value is None:
        return "missing"
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    rounded = float(f"{value:.{digits}g}")
    if 10 ** (digits - 1) <= abs(rounded) < 1e15:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:,.{digits}g}")  # 1e-05 becomes 1e-5.


def duration(seconds: float) -> str:
    """Formats a time as in "4.2 s", "3 min 20 s" or "1 h 5 min"."""
    if not math.isfinite(seconds) or seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"
