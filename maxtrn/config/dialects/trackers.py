"""A job's experiment trackers. They are pointed to and not turned on, so that no job stops for want of a package."""

import shlex
from collections.abc import Mapping

from maxtrn.config.dialects.job import Job
from maxtrn.storage.files import without_secrets


def note_tracker(job: Job, package: str, variables: Mapping[str, str]) -> None:
    """Say how to go on logging to `package`. `variables` are the ones that it reads, each with the tool's key."""
    if job.is_given_later("train.trackers"):
        return
    values = {name: value for name, key in variables.items() if isinstance(value := job.values.get(key), str)}
    words = [f"{name}={shlex.quote(without_secrets(value))}" for name, value in values.items() if value]
    setting = f", set {' '.join(words)}" if words else ""
    job.note(f"The job logged to {package}. To go on, install {package}{setting} and add: train.trackers={package}")
