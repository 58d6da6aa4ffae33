"""The `maxtrn` command: runs a verb, and turns its errors into a message and an exit status."""

import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from maxtrn.cli import job
from maxtrn.cli.verbs import VERBS, read_verb
from maxtrn.errors import EXIT_STOPPED, InputError, MaxtrnError, is_disk_full, is_out_of_memory
from maxtrn.hardware import error_reports, signals
from maxtrn.hardware.error_reports import ErrorReport
from maxtrn.hardware.ranks import TETHERED
from maxtrn.redaction import redact_log
from maxtrn.storage import standard_streams
from maxtrn.version import __version__


def _overview() -> str:
    verbs = "\n".join(f"  {name:<10}{verb.purpose}" for name, verb in VERBS.items())
    return (
        "usage: maxtrn VERB ...\n\nTrain language models with JAX. To start: maxtrn train configs/base.py\n\n"
        f"{verbs}\n\n`maxtrn VERB --help` gives a verb's arguments."
    )


def _run(argv: list[str]) -> int:
    first = argv[0] if argv else None
    if first == "--version":
        print(f"maxtrn {__version__}")
        return 0
    if first in ("-h", "--help", "help"):
        print(_overview())
        return 0
    try:
        module, arguments = read_verb(argv)
        return module.run(arguments) or 0
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code


def _kind_of(error: MaxtrnError) -> str:
    """Returns the kind of failure that a launcher or a sweep is told of."""
    message = str(error)
    if "finite, so the run stopped" in message:
        return error_reports.DIVERGED
    if message.startswith(("Lost another process", "Cannot join the processes")) or "its own message" in message:
        return error_reports.PEER_FAILED
    return error_reports.kind_of(error)


def _report(kind: str, message: str) -> None:
    message = redact_log(message)
    standard_streams.tell(f"error: {message}")
    error_reports.send(ErrorReport(kind, message))


def _report_unexpected(error: Exception) -> None:
    """Reports an exception that is not one of ours, with its traceback unless the cause is a well-known one."""
    first_line = str(error).partition("\n")[0]
    if is_out_of_memory(error):
        _report(error_reports.OTHER, "Out of memory. Use shorter rows, or shard the model with mesh.fsdp=N.")
    elif is_disk_full(error):
        _report(error_reports.OTHER, f"Could not write a file: {first_line}. Make room, and run the command again.")
    elif job.lost_a_process(error):
        message = f"Lost another process of the job ({first_line[:200]}). Start them all again to resume."
        _report(error_reports.PEER_FAILED, message)
    else:
        print(redact_log("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        error_reports.send(ErrorReport(error_reports.OTHER, redact_log(f"{type(error).__name__}: {first_line}")))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. `argv` is the process's own arguments by default."""
    if argv is None:  # The process is ours to tune.
        argv = sys.argv[1:]
        # Imports and traces make millions of long-lived objects. Collect seldom, and not at all on the way out.
        gc.set_threshold(100_000, 20, 100)
        atexit.register(gc.freeze)

    # Until training takes over the signals there is nothing to save, so they all act as Ctrl-C does.
    stop_signals = [signal.SIGTERM, signal.SIGUSR1]
    if TETHERED in os.environ:  # A launcher's shell starts its ranks with SIGINT ignored.
        stop_signals.append(signal.SIGINT)
    previous_handlers = signals.install(dict.fromkeys(stop_signals, signal.default_int_handler))
    try:
        standard_streams.check_output_is_open()
        job.keep_stdout_for_results()
        with standard_streams.checked_output():
            return _run(list(argv))
    except MaxtrnError as error:
        _report(_kind_of(error), str(error))
        if isinstance(error, InputError):  # The processes of a job all refuse their input together.
            return job.leave_together(error.exit_status)
        return job.leave(error.exit_status)
    except KeyboardInterrupt:
        standard_streams.tell("Stopped. It is safe to start again.")
        return job.leave(EXIT_STOPPED)
    except Exception as error:
        _report_unexpected(error)
        return job.leave(1)
    finally:
        standard_streams.flush_log()
        if job.is_joined():  # This process is about to exit, and a late signal would only change its status.
            signals.install(dict.fromkeys(stop_signals, signal.SIG_IGN))
        else:
            signals.install(previous_handlers)
