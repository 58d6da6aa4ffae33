"""What a command does differently as one of a job's several processes."""

import os
import sys
import threading

from maxtrn.hardware import ranks

_LEAVING_SECONDS = 20


def process_count() -> int:
    """Returns the number of processes as the environment gives it, so that it is known before JAX loads."""
    return ranks.count(os.environ)


def keep_stdout_for_results() -> None:
    """Sends what native code prints to stderr. Gloo prints a line to stdout for each group that it connects."""
    encoding = sys.stdout.encoding
    if process_count() > 1 and sys.stdout is sys.__stdout__:
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=encoding)
        os.dup2(2, 1)


def is_joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def lost_a_process(error: BaseException) -> bool:
    signs = ("gloo", "nccl", "coordination service", "barrier")
    return is_joined() and any(sign in str(error).lower() for sign in signs)


def leave_together(status: int) -> int:
    """Ends a process whose error the others should have too. If they have not, it does not wait long for them."""
    if is_joined():
        timer = threading.Timer(_LEAVING_SECONDS, leave, [status])
        timer.daemon = True
        timer.start()
    return status


def leave(status: int) -> int:
    """Ends a process that cannot go on with the others.

    An ordinary exit waits for them, while they wait for it in a collective. Cutting its connections ends them too.
    """
    if is_joined():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status
