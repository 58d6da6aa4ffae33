"""Supervises the ranks of a job: passes signals on to them, ends them all when one fails, and restarts them."""

import contextlib
import dataclasses
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType

from maxtrn.errors import EXIT_STOPPED, InputError, MaxtrnError
from maxtrn.hardware import error_reports, signals
from maxtrn.hardware.watchdog import PULSE_SECONDS
from maxtrn.logs import log
from maxtrn.redaction import redact_log
from maxtrn.storage.s3.restarts import FAILURES, STOPS, is_restart
from maxtrn.tools.launch import causes, running
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.running import Process, Result

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
# A rank that is still loading Python has no handler yet, and dies of the signal itself.
_STOPPED_STATUSES = (EXIT_STOPPED, *(128 + number for number in _STOP_SIGNALS))
_WAIT_FOR_CAUSE_SECONDS = 15  # For the rank at fault to exit, when only the ranks that lost it have.
_RESEND_SECONDS = 4
_TERMINATE_SECONDS = 3
_MAX_SILENCE_SECONDS = 4 * PULSE_SECONDS  # Four missed heartbeats.
# From such a line on, rank 0's errors stay off the terminal, so that the launcher can say what went wrong just once.
_FATAL_OUTPUT = re.compile(rf"error: |Thread 0x|Current thread 0x|[EF]\d{{4}} .*(coordination|{causes.JAX_ABORT})")


class Output:
    """Shows rank 0's output on the terminal, and writes all the ranks' output to the merged log, if there is one.

    In the merged log, the lines of the other ranks start with `[rank N]`, and the launcher's own with `[launch]`.
    """

    def __init__(self, merged_log: Path | None) -> None:
        self._file = running.open_log(merged_log) if merged_log else None
        self._lock = threading.Lock()
        self.muted = False  # Whether rank 0's standard error is being kept off the terminal.

    def rank_line(self, rank: int, stream: str, text: str) -> None:
        """Takes a line that a rank printed."""
        if rank != 0:
            self._write(f"[rank {rank}] {text}")
            return
        self._write(text)
        if stream == "stderr" and _FATAL_OUTPUT.match(text):
            self.muted = True
        if stream == "stdout" or not self.muted:
            with contextlib.suppress(OSError, ValueError):  # A closed terminal must not end the run.
                print(text, file=getattr(sys, stream), flush=True)

    def info(self, text: str) -> None:
        log.info(text)
        self.record(text)

    def warning(self, text: str) -> None:
        log.warning(text)
        self.record(text)

    def record(self, text: str) -> None:
        """Writes a message of the launcher's to the merged log only."""
        self._write(f"[launch] {text}")

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # Closing retries a write that a full disk refused.
                self._file.close()

    def _write(self, line: str) -> None:
        if self._file:
            with self._lock, contextlib.suppress(OSError, ValueError):
                self._file.write(f"{redact_log(line, keys=())}\n")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a job ended. If it was not stopped and has no error, it succeeded.

    Attributes:
        stopped: Whether a signal stopped it.
        error: Why it failed.
        is_permanent: Whether starting again would only repeat the error.
        time_limit_warned: Whether it got SIGUSR1, which Slurm sends before the time limit.
        took_a_step: Whether training got under way.
    """

    stopped: bool = False
    error: MaxtrnError | None = None
    is_permanent: bool = False
    time_limit_warned: bool = False
    took_a_step: bool = False


class _StoppedBetweenAttempts(KeyboardInterrupt):
    """A signal came while no rank was running, so there is nothing to save."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def _raise_stopped(number: int, frame: FrameType | None) -> None:
    raise _StoppedBetweenAttempts(number)


def _on_stop_signals(handler: signals.Handler) -> contextlib.AbstractContextManager[object]:
    handlers: dict[int, signals.Handler] = dict.fromkeys(_STOP_SIGNALS, handler)
    if signals.is_ignored(signal.SIGHUP):  # Under nohup.
        del handlers[signal.SIGHUP]
    return signals.handling(handlers)


class _Attempt:
    """One start of all the ranks, supervised until they have ended."""

    def __init__(self, commands: Sequence[Command], output: Output) -> None:
        self._commands = commands
        self._output = output
        self._signals: list[tuple[int, float]] = []  # The number and the time of each that the launcher has received.
        self._frozen: Process | None = None
        self._gave_up_on_save = False

    def run(self) -> Outcome:
        self._output.muted = False
        with _on_stop_signals(self._on_signal), running.started(self._commands, self._output.rank_line) as processes:
            self._watch(processes)
            running.terminate(processes, 0 if self._gave_up_on_save or self._frozen else _TERMINATE_SECONDS)
        launcher_was_warned = any(number == signal.SIGUSR1 for number, _ in self._signals)
        return dataclasses.replace(
            self._outcome([process.result() for process in processes]),
            time_limit_warned=launcher_was_warned or any("warned" in process.notes for process in processes),
            took_a_step=any("stepped" in process.notes for process in processes),
        )

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals.append((number, time.monotonic()))

    def _watch(self, processes: Sequence[Process]) -> None:
        """Returns when all the ranks have ended, or when there is no point in waiting for the rest."""
        stop_sent_at = None
        first_failure_at = None
        polled_at = time.monotonic()
        awake_since = polled_at
        while not running.all_done(processes):
            time.sleep(5 * running.POLL_SECONDS)
            now = time.monotonic()
            if now - polled_at > _MAX_SILENCE_SECONDS:
                awake_since = now  # The launcher was suspended, and has yet to read the heartbeats sent meanwhile.
            polled_at = now

            failed = [process.result() for process in processes if process.has_failed()]
            if failed:
                first_failure_at = first_failure_at or now
                if any(map(_is_at_fault, failed)) or now - first_failure_at > _WAIT_FOR_CAUSE_SECONDS:
                    return

            is_stopping = bool(self._signals) or any(result.status in _STOPPED_STATUSES for result in failed)
            if is_stopping and (stop_sent_at is None or now - stop_sent_at > _RESEND_SECONDS):
                if stop_sent_at is None and not failed:
                    self._output.info("Waiting for the ranks to save. Ctrl-C now leaves without.")
                stop_sent_at = now
                for process in processes:
                    process.signal("TERM")

            self._gave_up_on_save = self._should_give_up_on_save(now)
            frozen = (process for process in processes if _is_frozen(process, awake_since, bool(failed)))
            self._frozen = next(frozen, None)
            if self._gave_up_on_save or self._frozen:
                return

    def _should_give_up_on_save(self, now: float) -> bool:
        """Returns whether the user has pressed Ctrl-C again after a signal, or the ranks' time to save is over."""
        if not self._signals:
            return False
        _, first_at = self._signals[0]
        later = [number for number, at in self._signals if at - first_at > signals.SAME_PRESS_SECONDS]
        return signal.SIGINT in later or now - first_at > self._commands[0].grace

    def _outcome(self, results: Sequence[Result]) -> Outcome:
        at_fault = [result for result in results if _is_at_fault(result)]
        cause = causes.first_failure(at_fault or results)
        if not cause:
            return Outcome()
        if self._gave_up_on_save:
            message = "The ranks were ended before they had saved. The last checkpoint stands."
            return Outcome(stopped=True, error=MaxtrnError(message))
        a_rank_stopped = any(result.status in _STOPPED_STATUSES and not result.ended_by_us for result in results)
        stopped = bool(self._signals) or a_rank_stopped
        if stopped and not at_fault:
            return Outcome(stopped=True)
        if self._frozen:
            phase = self._frozen.notes["pulse"].split()[0]
            message = (
                f"Rank {self._frozen.rank} on {self._frozen.command.host} stopped answering in the {phase} phase: "
                "it is frozen, or its host is cut off."
            )
            return Outcome(stopped, MaxtrnError(message))
        message = f"{causes.explain(cause)}\nIts log is {cause.command.log}."
        if cause.status == InputError.exit_status:
            return Outcome(stopped, InputError(message), is_permanent=True)
        return Outcome(stopped, MaxtrnError(message), is_permanent=cause.error_kind == error_reports.DIVERGED)


def _is_frozen(process: Process, awake_since: float, another_has_failed: bool) -> bool:
    """Returns whether a rank has stopped sending heartbeats, in which case its own watchdog cannot end it either.

    Each heartbeat names the rank's phase, and how long it may be silent in that phase. Once another rank has failed,
    a few missed heartbeats are enough.
    """
    phase, _, phase_seconds = process.notes.get("pulse", "exit").partition(" ")
    if phase == "exit" or not process.is_running():
        return False
    allowed = _MAX_SILENCE_SECONDS + (0 if another_has_failed else float(phase_seconds))
    return time.monotonic() - max(process.last_note_at, awake_since) > allowed


def _is_at_fault(result: Result) -> bool:
    return not (result.ok or result.status in _STOPPED_STATUSES or causes.only_followed(result))


def _marked_as_restart(commands: Sequence[Command], restart: int) -> Sequence[Command]:
    """Tells the ranks of a restart, or of a requeued job, that they are one, so that they wait for locks and for S3."""
    if not (restart or is_restart()):
        return commands
    mark = {FAILURES: str(restart)} if restart else {STOPS: "1"}
    return [dataclasses.replace(command, env={**command.env, **mark}) for command in commands]


def _start_message(commands: Sequence[Command], restart: int, restarts: int) -> str:
    message = f"Restart {restart} of {restarts}, from the last checkpoint:" if restart else "Starting"
    message += " 1 process" if len(commands) == 1 else f" {len(commands)} processes"
    host_count = len({str(command.host) for command in commands})
    if host_count > 1:
        message += f" on {host_count} hosts"
    first_log = commands[0].log
    return f"{message}. Each rank's log is in {first_log.parent}." if first_log else f"{message}."


def supervise(commands_for: Callable[[int], Sequence[Command]], restarts: int, output: Output) -> Outcome:
    """Runs a job's ranks, and starts them all again after a failure that may not recur.

    Args:
        commands_for: Returns the ranks' commands, given the number of the restart. The first start is number 0.
        restarts: The most times to start again.
        output: Where the ranks' output and the launcher's messages go.

    Returns:
        The outcome of the last start, with `took_a_step` true if it was in any.
    """
    took_a_step = False
    for restart in range(restarts + 1):
        try:
            with _on_stop_signals(_raise_stopped):
                commands = commands_for(restart)
        except _StoppedBetweenAttempts as stop:
            output.info("Stopped. It is safe to start again.")
            warned = stop.signal_number == signal.SIGUSR1
            return Outcome(stopped=True, time_limit_warned=warned, took_a_step=took_a_step)
        except MaxtrnError as error:
            output.record(str(error))
            raise
        output.info(_start_message(commands, restart, restarts))
        outcome = _Attempt(_marked_as_restart(commands, restart), output).run()
        took_a_step = took_a_step or outcome.took_a_step
        if not outcome.error or outcome.stopped or outcome.is_permanent or restart == restarts:
            break
        output.warning(str(outcome.error))
    if outcome.error:
        output.record(str(outcome.error))
    return dataclasses.replace(outcome, took_a_step=took_a_step)
