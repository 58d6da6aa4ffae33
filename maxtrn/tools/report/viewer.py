"""`maxtrn.Report`: runs as a page, in a file or in a notebook."""

import html
import os
from pathlib import Path

from maxtrn.errors import InputError, counted
from maxtrn.tools.report import page
from maxtrn.tools.report.runs import read_runs
from maxtrn.tools.report.stored import read_document
from maxtrn.tools.report.writing import RESULTS, Files, write_page, write_report


class Report:
    """The curves and differences of run directories, sweeps' folders and `results.json` files, as they are now.

    A notebook shows it inline, `height` pixels tall.
    """

    def __init__(self, *sources: str | os.PathLike[str], height: int = 800) -> None:
        self.results, self._sources = read_runs(sources)
        self.height = height

    def save(self, html: str | os.PathLike[str]) -> Files:
        """Write the page. Its `results.json` is named after it if that name is another report's, or another file's."""
        path = Path(html).expanduser()
        sources = [source.resolve() for source in self._sources if isinstance(source, Path)]
        usual, spare = ((path.parent / name).resolve() for name in (RESULTS, f"{path.stem}.{RESULTS}"))
        if len(self._sources) == 1 and sources in ([usual], [spare]):
            return write_page(self.results, html, "" if sources == [usual] else f"{path.stem}.")
        if usual not in sources and _is_free_for(usual, path):
            return write_report(self.results, html)
        if spare in sources:
            raise InputError(f"{spare} is read for this report, and would be overwritten. Set --html to another name.")
        return write_report(self.results, html, f"{path.stem}.")

    def _repr_html_(self) -> str:
        """The frame has an origin of its own, so the page reaches neither the notebook nor another report."""
        text, _ = page.render(self.results)
        return (
            f'<iframe title="maxtrn report" sandbox="allow-scripts allow-downloads" width="100%" '
            f'height="{int(self.height)}" style="border: 0" srcdoc="{html.escape(text)}"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<maxtrn.Report of {counted(len(self.results.cells), 'run')}>"


def _is_free_for(results: Path, html: Path) -> bool:
    """A validation's results cannot be made again, so they are never free."""
    if not os.path.exists(results):
        return True
    try:
        found = read_document(results)
    except InputError:
        return False
    return found.get("page") == html.name and isinstance(found.get("card"), dict) and not found["card"].get("suite")
