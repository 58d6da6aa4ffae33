"""Ends a Kubernetes Job whose pods are stopped again and again, and get no further.

Kubernetes replaces an evicted pod without end, even one that causes its own eviction by filling the node's disk, and a
failure policy cannot tell that from a node's being taken away. So each pod first runs this, in an init container:
`python -m maxtrn.tools.launch.stalls [CONFIG OVERRIDE ...]`. Rank 0's exits with `EXIT_STALLED`, which fails the Job.
"""

import contextlib
import os
import re
import sys
from collections.abc import Sequence

from maxtrn.checkpoint.steps import saved_steps
from maxtrn.config.loading import load_config
from maxtrn.errors import MaxtrnError
from maxtrn.storage.s3.restarts import STOPS
from maxtrn.storage.s3.urls import Place, place

EXIT_STALLED = 3
MAX_IDLE_STOPS = 10
_NOTE_FILE = ".stops"  # In the run directory: a step, and how many stops there had been when it was first found saved.


def idle_stops(run_dir: Place, stops: int) -> int:
    """Returns how many of a Job's `stops` have come since the run was last found to have a newer checkpoint."""
    step = max(saved_steps(run_dir / "checkpoints"), default=0)
    if not step:
        return stops
    path = run_dir / _NOTE_FILE
    note = re.fullmatch(rb"(\d{1,18}) (\d{1,18})\n", path.read_bytes()) if path.exists() else None
    if note and int(note[1]) == step and int(note[2]) <= stops:
        return stops - int(note[2])
    path.write_bytes(f"{step} {stops}\n".encode())
    return 0


def main(arguments: Sequence[str]) -> int:
    """Returns the init container's status. `arguments` are those of `train`. A verb that never saves has none."""
    stops = int(os.environ.get(STOPS) or 0)
    if not stops or os.environ.get("JAX_PROCESS_ID", "0") != "0":
        return 0
    idle = stops
    if arguments:
        idle = 0
        with contextlib.suppress(MaxtrnError, OSError):  # The rank itself reports these, or waits them out.
            idle = idle_stops(place(load_config(arguments[0], arguments[1:]).run.dir, "run.dir"), stops)
    if idle < MAX_IDLE_STOPS:
        return 0
    print(
        f"error: The pods were stopped {idle} times in a row with nothing new saved. `kubectl get events` says why. If "
        "the node's disk fills, add a --volume and put MAXTRN_CACHE on it. If nodes are taken away, lower "
        "checkpoint.every.",
        file=sys.stderr,
    )
    return EXIT_STALLED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
