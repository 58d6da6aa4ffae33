"""`maxtrn.Report`, which shows runs as a page, in a file or in a notebook."""

import html
import os
from pathlib import Path

from maxtrn.errors import InputError, counted
from maxtrn.tools.report import page
from maxtrn.tools.report.runs import read_runs
from maxtrn.tools.report.stored import read_document
from maxtrn.tools.report.writing import RESULTS_FILE, ReportFiles, write_page, write_report


class Report:
    """Shows the curves, results and config differences of runs on one page. A notebook displays it inline.

    The runs are read once, when the report is made. They may still be training.

    Args:
        *sources: Run directories, sweeps' folders or `results.json` files, on a disk or on S3.
        height: The height of the page in a notebook, in pixels.

    Attributes:
        results: What was read. `results.cells` has a `Cell` for each run, with its `curves`, `metrics` and `config`.

    Example:
        report = maxtrn.Report("runs/a", "runs/b")
        report.save("compare.html")
        losses = report.results.cells[0].curves["loss"].values
    """

    def __init__(self, *sources: str | os.PathLike[str], height: int = 800) -> None:
        self.results, self._sources = read_runs(sources)
        self.height = height

    def save(self, html: str | os.PathLike[str]) -> ReportFiles:
        """Writes the page to the file `html`, with a `results.json` beside it, and returns their paths.

        If another report or another file has that name, `compare.html` gets `compare.results.json` instead.
        """
        path = Path(html).expanduser()
        prefix = f"{path.stem}."
        usual = (path.parent / RESULTS_FILE).resolve()
        prefixed = (path.parent / (prefix + RESULTS_FILE)).resolve()
        sources = [source.resolve() if isinstance(source, Path) else source for source in self._sources]
        if sources == [usual]:
            return write_page(self.results, html)
        if sources == [prefixed]:
            return write_page(self.results, html, prefix)
        if usual not in sources and _may_overwrite(usual, path):
            return write_report(self.results, html)
        if prefixed in sources:
            raise InputError(
                f"{prefixed} is read for this report, and would be overwritten. Set --html to another name."
            )
        return write_report(self.results, html, prefix)

    def _repr_html_(self) -> str:
        # A sandboxed frame has an origin of its own, so the page can reach neither the notebook nor another report.
        text, _ = page.render(self.results)
        return (
            f'<iframe title="maxtrn report" sandbox="allow-scripts allow-downloads" width="100%" '
            f'height="{int(self.height)}" style="border: 0" srcdoc="{html.escape(text)}"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<maxtrn.Report of {counted(len(self.results.cells), 'run')}>"


def _may_overwrite(results: Path, html: Path) -> bool:
    """Returns whether `results` is missing, or belongs to the page `html`.

    A validation's cannot be remade, so it stays.
    """
    if not os.path.exists(results):
        return True
    try:
        document = read_document(results)
    except InputError:
        return False
    card = document.get("card")
    return document.get("page") == html.name and isinstance(card, dict) and not card.get("suite")
