"""Whether this process takes up a job that has just failed or been stopped.

What a first start refuses at once, a restart waits out: its settings are known to be right, and no one is watching.
"""

import os

FAILURES, STOPS = "MAXTRN_FAILURES", "MAXTRN_STOPS"  # How many the job has had. Kubernetes counts them apart.
_LOCK_SECONDS = 600  # NFS and Lustre keep a lost host's locks for minutes.


def is_restart() -> bool:
    return any(os.environ.get(name, "0") not in ("", "0") for name in (FAILURES, STOPS, "SLURM_RESTART_COUNT"))


def lock_seconds() -> float:
    """How long to wait for the job before this one to let go of the run directory."""
    return _LOCK_SECONDS if is_restart() else 0
