"""Draws the text tables that commands print."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def format_table(rows: Iterable[Sequence[str]], *, align: str = "l", indent: int = 0, gap: int = 2) -> str:
    """Returns the rows as aligned columns of plain text, with no newline at the end.

    The result does not depend on the terminal: no cell is cut or wrapped, and nothing in a cell is read as markup.

    Args:
        rows: The cells of each row. If the table has headings, they are simply its first row.
        align: A letter for each column, "l" for left or "r" for right. The last letter also applies to any further
            columns, so "lr" aligns the first column left and all the others right.
        indent: The number of spaces before each line.
        gap: The number of spaces between two columns.

    Example:
        >>> print(format_table([("axis", "size"), ("tensor", "8"), ("data", "16")], align="lr"))
        axis    size
        tensor     8
        data      16
    """
    table = Table.grid(padding=(0, gap, 0, 0))
    for row in rows:
        # rich would measure a tab as no width, and then draw it as several spaces.
        table.add_row(*(Text(cell.expandtabs()) for cell in row))
    for column, letter in zip(table.columns, align.ljust(len(table.columns), align[-1]), strict=False):
        column.justify = "right" if letter == "r" else "left"

    output = io.StringIO()
    # With both a width and a height, rich does not ask the terminal for its size.
    console = Console(file=output, width=sys.maxsize, height=sys.maxsize, color_system=None, force_jupyter=False)
    console.print(table)
    lines = output.getvalue().split("\n")[:-1]
    return "\n".join((" " * indent + line).rstrip() for line in lines)
