"""Putting a report's files in place, and never over anything but an earlier report."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from maxtrn.errors import InputError
from maxtrn.storage import s3
from maxtrn.storage.files import make_folder, replacing
from maxtrn.tools.report import junit, page, stored
from maxtrn.tools.report.results import Results

Location = str | os.PathLike[str]
RESULTS, JUNIT = "results.json", "junit.xml"
# How each of the three files begins.
_MARKS = (
    f'<meta name="generator" content="{page.GENERATOR}',
    rf'"format":\s*"{stored.FORMAT}"',
    f'<testsuites name="{junit.NAME}"',
)


class Files(NamedTuple):
    html: Path
    results: Path
    junit: Path


def _may_replace(path: Path, mark: str) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or bool(re.search(mark.encode(), start))


def destination(html: Location, prefix: str = "") -> Files:
    """Where a report's files go. Call it before long work, so that a bad path is refused at once.

    `prefix` goes before the names of the two files beside the page.
    """
    path = Path(html).expanduser()
    if s3.is_url(html):
        raise InputError(f"--html {html} is a URL. Give a file on this machine, and copy it afterwards.")
    if os.path.isdir(path) or str(html).endswith(os.sep):
        raise InputError(f"--html {html} is a folder. Name a file, such as {path / 'report.html'}.")
    if path.suffix.lower() in (".json", ".xml"):
        raise InputError(f"--html {html} is the page, and {RESULTS} goes beside it. Give a name that ends in .html.")
    files = Files(path, path.with_name(prefix + RESULTS), path.with_name(prefix + JUNIT))
    try:
        for file, mark in zip(files, _MARKS, strict=True):
            if not _may_replace(file, mark):
                raise InputError(
                    f"{file} is not a report's, and would be overwritten. Move it, or set --html to another "
                    f"{'name' if file == path else 'folder'}."
                )
    except OSError as error:
        raise InputError(f"Cannot use {error.filename}: {error.strerror}. Set --html to another file.") from None
    if not os.access(make_folder(path.parent, "--html"), os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {path.parent}. Set --html to a file in another folder.")
    return files


def _put(path: Path, content: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Set --html to another file.") from None


def write_page(results: Results, html: Location, prefix: str = "") -> Files:
    """Write the page alone, for results that are beside it already."""
    files = destination(html, prefix)
    _put(files.html, page.render(results)[0].encode())
    return files


def write_report(results: Results, html: Location, prefix: str = "") -> Files:
    """Write the page with `results.json` beside it, and for a suite `junit.xml`."""
    files = destination(html, prefix)
    text, results = page.render(results)
    _put(files.results, json.dumps(stored.document(results, files.html.name)).encode() + b"\n")
    if results.card.suite:
        _put(files.junit, junit.junit_xml(results))
    _put(files.html, text.encode())
    return files
