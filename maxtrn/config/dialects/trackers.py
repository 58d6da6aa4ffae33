"""Tells the user how to keep a job's experiment trackers.

They are not turned on automatically, because a job would then stop if the tracker's package is not installed.
"""

import shlex
from collections.abc import Mapping

from maxtrn.config.dialects.job import ForeignJob
from maxtrn.redaction import redact


def note_tracker(job: ForeignJob, package: str, variables: Mapping[str, str]) -> None:
    """Note how to go on logging to `package`. `variables` maps its environment variables to the tool's keys."""
    if job.is_overridden("train.trackers"):
        return
    assignments = []
    for variable, key in variables.items():
        value = job.values.get(key)
        if value and isinstance(value, str):
            assignments.append(f"{variable}={shlex.quote(redact(value))}")
    and_set = f", set {' '.join(assignments)}" if assignments else ""
    job.note(f"The job logged to {package}. To go on, install {package}{and_set} and add: train.trackers={package}")
