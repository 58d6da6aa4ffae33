"""Why a job failed: the first real error, among those of the ranks that only lost a peer."""

import re
import signal
from collections.abc import Sequence

from maxtrn.hardware.watchdog import WAITING
from maxtrn.tools.launch.running import Result

DIVERGED = "finite, so the run stopped"
JAX_ABORT = "JAX distributed service detected fatal errors"
# What a rank says when the fault is another's.
_FOLLOWING = re.compile(
    r"Lost another process|Cannot join the processes|could not start; its own message|"
    rf"{JAX_ABORT}|{WAITING}|Connection closed by (remote )?peer|gloo.*Connection reset by peer|ncclRemoteError"
)
_LAST_LINES = 60


def message(result: Result) -> str:
    """The rank's own last word on what went wrong: our one-line error, a traceback, or the end of what it printed."""
    lines = result.stderr.rstrip().splitlines()[-_LAST_LINES:]
    marks = [index for index, line in enumerate(lines) if line.startswith(("error: ", "Traceback (most recent call"))]
    said = lines[marks[-1] :] if marks else result.output.rstrip().splitlines()[-10:]
    return "\n".join(said).removeprefix("error: ")


def only_followed(result: Result) -> bool:
    if result.status is None or result.status == 128 + signal.SIGKILL:
        return result.ended_by_us
    # An abort prints a long stack after its reason.
    said = result.output[-20_000:] if result.status == 128 + signal.SIGABRT else message(result)
    return result.ended_by_us or bool(_FOLLOWING.search(said))


def first_failure(results: Sequence[Result]) -> Result | None:
    failed = [result for result in results if not result.ok]
    return min(failed, key=lambda result: (result.ended_by_us, only_followed(result), result.seconds), default=None)


def explain(result: Result, who: str | None = None) -> str:
    """A sentence on how it ended, and then its own words."""
    host, status, said = result.command.host, result.status, message(result)
    who = who or f"Rank {result.rank} on {host}"
    if result.timed_out:
        how = f"{who} ran out of time, and was ended after {result.seconds:.0f} s"
    elif status is None:
        how = f"{who} was lost" if result.started else f"Cannot start on {host}"
    elif status - 128 in signal.valid_signals():
        how = f"{who} was ended by signal {status - 128} ({signal.strsignal(status - 128)})"
        if status - 128 == signal.SIGKILL:
            return f"{how}, which is how the system ends a process when memory runs out."
    else:
        how = f"{who} exited with status {status}"
    return how + ("." if not said else ":\n" if "\n" in said else ": ") + said
