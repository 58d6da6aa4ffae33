"""Other people's text, and numbers, as a report shows them."""

import math
import re

# Colours and cursor moves; then titles and links.
ANSI = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)")
# What XML forbids, what cannot be encoded, and the marks that reorder the text around them.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    """`text` without a terminal's colours, and with other control characters spelt out, as in \\\\x00."""
    text = ANSI.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, length: int) -> str:
    """The start and the end of `text`. The end is the longer, since a log gives the cause of a failure there."""
    if len(text) <= length:
        return text
    head = length // 4
    return f"{text[:head]}\n[... the middle is left out ...]\n{text[len(text) - length + head :]}"


def one_line(message: str) -> str:
    """Its first and last lines. After a traceback, the last has the cause."""
    first, *rest = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    return " ".join([first, *["…"] * (len(rest) > 1), *rest[-1:]])


def figure(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "missing"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "-∞"
    if 10 ** (digits - 1) <= abs(float(f"{value:.{digits}g}")) < 1e15:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:,.{digits}g}")


def duration(seconds: float) -> str:
    if not math.isfinite(seconds) or seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"
