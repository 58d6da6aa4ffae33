"""A progress bar for a command that works through rows."""

import sys
from typing import Any

from tqdm.auto import tqdm

_SECONDS_BETWEEN_LINES = 30  # In a log, where a bar cannot be redrawn.


def progress_bar(name: str, total: int, *, done: int = 0, is_shown: bool = True) -> Any:
    """Returns a tqdm bar on standard error, for `total` rows of which `done` are done. It takes fractions of a row."""
    return tqdm(
        desc=name,
        total=total,
        initial=done,
        disable=not is_shown,
        mininterval=0.25 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES,
        bar_format="{l_bar}{bar}| {n:,.0f}/{total:,} [{elapsed}<{remaining}]",
    )


def advance(bar: Any, rows: float) -> None:
    """Moves `bar` on by `rows`. Fractions that add up to a little over its total would make tqdm warn."""
    bar.update(min(rows, bar.total - bar.n))
