"""Tells whether this process is a restart of a job that has just failed or been stopped.

A restart waits out what a first start refuses at once, because its settings are known to be right and no one is there
to try again.
"""

import os

# The variables in which a launcher counts the job's failures and stops so far. Kubernetes counts the two apart.
FAILURES = "MAXTRN_FAILURES"
STOPS = "MAXTRN_STOPS"
_LOCK_SECONDS = 600  # NFS and Lustre keep a lost host's locks for minutes.


def is_restart() -> bool:
    """Returns whether a launcher or Slurm has counted an earlier attempt of this job."""
    return any(os.environ.get(name, "0") not in ("", "0") for name in (FAILURES, STOPS, "SLURM_RESTART_COUNT"))


def lock_seconds() -> float:
    """Returns how long to wait for the job before this one to release the run directory."""
    return _LOCK_SECONDS if is_restart() else 0
