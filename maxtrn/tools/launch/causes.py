"""Finds the rank that caused a job's failure, among the ranks that failed only because they lost it."""

import re
import signal
from collections.abc import Sequence

from maxtrn.hardware import error_reports
from maxtrn.hardware.watchdog import WAITING
from maxtrn.tools.launch.hosts import Host
from maxtrn.tools.launch.running import Result

JAX_ABORT = "JAX distributed service detected fatal errors"
# What a rank prints when the fault is another's and it ends without an exception of ours to report.
_LOST_PEER_OUTPUT = re.compile(
    rf"{JAX_ABORT}|{WAITING}|Connection closed by (remote )?peer|gloo.*Connection reset by peer|ncclRemoteError"
)
_ERROR_STARTS = ("error: ", "Traceback (most recent call")
_SEARCHED_LINES = 60
_FALLBACK_LINES = 10
_ABORT_CHARACTERS = 20_000  # An abort prints a long stack after its reason.


def error_message(result: Result) -> str:
    """Returns the last error message or traceback that a command printed, or else the end of its output."""
    lines = result.stderr.rstrip().splitlines()[-_SEARCHED_LINES:]
    starts = [index for index, line in enumerate(lines) if line.startswith(_ERROR_STARTS)]
    message = lines[starts[-1] :] if starts else result.output.rstrip().splitlines()[-_FALLBACK_LINES:]
    return "\n".join(message).removeprefix("error: ")


def only_followed(result: Result) -> bool:
    """Returns whether a rank failed only because another did: it lost its peer, or the launcher ended it."""
    if result.ended_by_us:
        return True
    if result.status in (None, 128 + signal.SIGKILL):
        return False
    if result.error_kind == error_reports.PEER_FAILED:
        return True
    aborted = result.status == 128 + signal.SIGABRT
    output = result.output[-_ABORT_CHARACTERS:] if aborted else error_message(result)
    return bool(_LOST_PEER_OUTPUT.search(output))


def first_failure(results: Sequence[Result]) -> Result | None:
    """Returns the likeliest cause of a job's failure: the first rank to fail by itself. None if all succeeded."""
    failed = [result for result in results if not result.ok]
    return min(failed, key=lambda result: (result.ended_by_us, only_followed(result), result.seconds), default=None)


def _untrusted_key(host: Host, message: str) -> str:
    if "has changed" in message:
        name = f"'[{host.name}]:{host.port}'" if host.port else host.name
        return f"its host key has changed. If the host was rebuilt, have ssh forget the old key: ssh-keygen -R {name}"
    return (
        "ssh does not know its host key. Log in to it once and accept the key. To trust every new host, put "
        "`StrictHostKeyChecking accept-new` in ~/.ssh/config, or give `launch` "
        "--ssh-option=StrictHostKeyChecking=accept-new."
    )


def explain(result: Result, who: str | None = None) -> str:
    """Says how a command ended, followed by its own error message. `who` is the sentence's subject."""
    host = result.command.host
    status = result.status
    who = who or f"Rank {result.rank} on {host}"
    if result.timed_out:
        ending = f"{who} ran out of time, and was ended after {result.seconds:.0f} s"
    elif status is None:
        ending = f"{who} was lost" if result.started else f"Cannot start on {host}"
    elif status - 128 in signal.valid_signals():
        number = status - 128
        ending = f"{who} was ended by signal {number} ({signal.strsignal(number)})"
        if number == signal.SIGKILL:
            return f"{ending}, which is how the system ends a process when memory runs out."
    else:
        ending = f"{who} exited with status {status}"

    message = error_message(result)
    if host.via == "ssh" and not result.started and "Host key verification failed" in message:
        return f"{ending}: {_untrusted_key(host, message)}"
    if not message:
        return f"{ending}."
    return f"{ending}:\n{message}" if "\n" in message else f"{ending}: {message}"
