"""What a command does differently as one of a job's several processes."""

import os
import sys


def process_count() -> int:
    """As the environment gives it, so that it is known before JAX loads."""
    count = os.environ.get("JAX_NUM_PROCESSES", "")
    return max(1, int(count)) if count.isdecimal() else 1


def keep_stdout_for_results() -> None:
    """Gloo prints a line to descriptor 1 for each group that it connects."""
    encoding = sys.stdout.encoding
    if process_count() > 1 and sys.stdout is sys.__stdout__:
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=encoding)
        os.dup2(2, 1)


def is_joined() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def lost_a_process(error: BaseException) -> bool:
    signs = ("gloo", "nccl", "coordination service", "barrier")
    return is_joined() and any(sign in str(error).lower() for sign in signs)


def leave(status: int) -> int:
    """End a process that cannot go on with the others.

    An ordinary exit waits for them, while they wait for it in a collective. Cutting its connections ends them too.
    """
    if is_joined():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status
