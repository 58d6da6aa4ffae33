"""What a check has to say."""

import dataclasses
from typing import Any, NamedTuple


class Finding(NamedTuple):
    what: str
    remedy: str
    where: str = ""  # FILE:LINE, and that line's text.
    is_caution: bool = False  # It has gone wrong for others, but is not known to fail.

    def __str__(self) -> str:
        return "\n    ".join(filter(None, [self.what, self.where, self.remedy]))


@dataclasses.dataclass
class Report:
    sections: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    noted: dict[Finding, None] = dataclasses.field(default_factory=dict)  # In order, each once.
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)  # In JSON, these replace a section's lines.
    has_train_step: bool = False  # Whether it could be traced.

    def say(self, section: str, *lines: str) -> None:
        self.sections.setdefault(section, []).extend(lines)

    def note(self, *findings: Finding) -> None:
        self.noted |= dict.fromkeys(findings)

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self.noted if not finding.is_caution]

    def to_dict(self) -> dict[str, Any]:
        noted = [finding._asdict() for finding in self.noted]
        return {
            "passed": not self.findings,
            **{name.lower(): lines for name, lines in self.sections.items()},
            **self.figures,
            "findings": noted,
        }

    def __str__(self) -> str:
        cautions, count = [finding for finding in self.noted if finding.is_caution], len(self.findings)
        sections: dict[str, Any] = {**self.sections, "Cautions": cautions, "Findings": self.findings}
        parts = ["\n  ".join([name, *map(str, lines)]) for name, lines in sections.items() if lines]
        return "\n\n".join([*parts, f"Failed: {count} finding{'s' * (count > 1)}." if count else "Passed."])
