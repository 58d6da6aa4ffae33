"""The result of `maxtrn check`: what it saw, and what it found wrong."""

import dataclasses
import linecache
from collections.abc import Sequence
from typing import NamedTuple

from maxtrn.errors import counted
from maxtrn.storage.files import JsonObject


class Finding(NamedTuple):
    """One problem, with its fix."""

    what: str
    remedy: str
    where: str = ""  # FILE:LINE, and that line's text.
    is_caution: bool = False  # It has gone wrong for others but is not known to fail, so it does not fail the check.

    def __str__(self) -> str:
        return "\n    ".join(filter(None, [self.what, self.where, self.remedy]))


def quote_line(file: str, line: int) -> str:
    """Returns a place in the source, in the form of `Finding.where`."""
    return f"{file}:{line}: {linecache.getline(file, line).strip()}"


@dataclasses.dataclass
class CheckReport:
    """Collects the lines and the findings of one check.

    Attributes:
        sections: Lines of text under their headings.
        figures: Values for the JSON form. Each replaces the lines of the section that has its name.
        has_train_step: Whether the training step could be traced.
    """

    sections: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    figures: JsonObject = dataclasses.field(default_factory=dict)
    has_train_step: bool = False
    _all_findings: list[Finding] = dataclasses.field(default_factory=list)

    def add_lines(self, section: str, *lines: str) -> None:
        self.sections.setdefault(section, []).extend(lines)

    def add_findings(self, *findings: Finding) -> None:
        """Adds those of `findings` that the report does not have already."""
        self._all_findings = list(dict.fromkeys([*self._all_findings, *findings]))

    @property
    def findings(self) -> list[Finding]:
        """The findings that fail the check."""
        return [finding for finding in self._all_findings if not finding.is_caution]

    @property
    def cautions(self) -> list[Finding]:
        """The findings that do not."""
        return [finding for finding in self._all_findings if finding.is_caution]

    def to_dict(self) -> JsonObject:
        return {
            "passed": not self.findings,
            **{name.lower(): lines for name, lines in self.sections.items()},
            **self.figures,
            "findings": [finding._asdict() for finding in self._all_findings],
        }

    def __str__(self) -> str:
        sections: dict[str, Sequence[object]] = {**self.sections, "Cautions": self.cautions, "Findings": self.findings}
        paragraphs = ["\n  ".join([name, *map(str, lines)]) for name, lines in sections.items() if lines]
        verdict = f"Failed: {counted(len(self.findings), 'finding')}." if self.findings else "Passed."
        return "\n\n".join([*paragraphs, verdict])
