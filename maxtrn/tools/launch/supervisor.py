"""Watching a job's ranks: passing on signals, ending them all when one fails, and starting them again."""

import contextlib
import dataclasses
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from maxtrn.errors import EXIT_STOPPED, InputError, MaxtrnError
from maxtrn.hardware import signals
from maxtrn.hardware.watchdog import PULSE_SECONDS
from maxtrn.logs import log
from maxtrn.storage.s3 import restarts as restarting
from maxtrn.tools.launch import causes, running
from maxtrn.tools.launch.commands import Command
from maxtrn.tools.launch.running import Process, Result

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
# A rank that is still loading Python has no handler yet.
_STOPPED = (EXIT_STOPPED, *(128 + number for number in _STOPPING))
_SETTLING_SECONDS = 15  # For the rank at fault to say so, when only those that lost it have.
_RESEND_SECONDS, _ENDING_SECONDS = 4, 3
_MISSED_PULSES = 4
# From such a line on, the terminal gets no more of a rank: the launcher says what went wrong, once.
_LAST_WORDS = re.compile(rf"error: |Thread 0x|Current thread 0x|[EF]\d{{4}} .*(coordination|{causes.JAX_ABORT})")


class Output:
    """Rank 0 goes to the terminal as it is. The merged log has the other ranks' lines too, after `[rank N]`."""

    def __init__(self, merged: Path | None) -> None:
        self._file, self._lock = running.open_log(merged) if merged else None, threading.Lock()
        self.muted = False

    def line(self, rank: int, stream: str, text: str) -> None:
        self.keep(f"[rank {rank}] {text}" if rank else text)
        self.muted |= rank == 0 and stream == "stderr" and bool(_LAST_WORDS.match(text))
        if rank == 0 and (stream == "stdout" or not self.muted):
            with contextlib.suppress(OSError, ValueError):  # A closed terminal must not cost the run.
                print(text, file=getattr(sys, stream), flush=True)

    def say(self, text: str, *, warning: bool = False) -> None:
        (log.warning if warning else log.info)(text)
        self.keep(f"[launch] {text}")

    def keep(self, text: str) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            if self._file:
                self._file.write(f"{text}\n")

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # What a full disk did not take is tried once more.
                self._file.close()


@dataclasses.dataclass(frozen=True)
class Ending:
    """How one start of a job ended: done, `stopped` by a signal, or with an `error`."""

    stopped: bool = False
    error: MaxtrnError | None = None
    is_final: bool = False  # Starting again would only repeat the error.
    warned: bool = False  # By SIGUSR1, which Slurm sends before the time limit.
    stepped: bool = False  # Whether training got under way, in this start or an earlier one.


class _Signalled(KeyboardInterrupt):
    """Between two starts, when there is nothing to save. Its argument is the signal."""


def _interrupt(number: int, frame: Any) -> None:
    raise _Signalled(number)


def _on_signals(handler: Callable[[int, Any], None]) -> contextlib.AbstractContextManager[Any]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return signals.handling({one: handler for one in _STOPPING if not (one == signal.SIGHUP and under_nohup)})


class _Start:
    """The ranks, from their start to their end."""

    def __init__(self, commands: Sequence[Command], output: Output) -> None:
        self._commands, self._output = commands, output
        self._signals: list[tuple[int, float]] = []
        self._frozen: Process | None = None
        self._forced = False

    def run(self) -> Ending:
        self._output.muted = False
        with _on_signals(self._note), running.started(self._commands, self._output.line) as processes:
            self._watch(processes)
            running.end(processes, 0 if self._forced or self._frozen else _ENDING_SECONDS)
        return dataclasses.replace(
            self._judge([process.result() for process in processes]),
            warned=any(number == signal.SIGUSR1 for number, _ in self._signals)
            or any("warned" in process.notes for process in processes),
            stepped=any("stepped" in process.notes for process in processes),
        )

    def _note(self, number: int, frame: Any) -> None:
        self._signals.append((number, time.monotonic()))

    def _watch(self, processes: Sequence[Process]) -> None:
        """Until all have ended, or those that are left can do no more."""
        told_at = failed_at = 0.0
        awake_since = looked_at = time.monotonic()
        while not running.all_done(processes):
            time.sleep(5 * running.POLL_SECONDS)
            now = time.monotonic()
            if now - looked_at > _MISSED_PULSES * PULSE_SECONDS:
                awake_since = now  # After Ctrl-Z, what the ranks have said meanwhile is still to be read.
            looked_at = now
            failed = [one.result() for one in processes if one.is_done() and one.notes.get("exit") != "0"]
            failed_at = failed_at or (now if failed else 0.0)
            if any(map(_is_at_fault, failed)) or (failed and now - failed_at > _SETTLING_SECONDS):
                return
            if (self._signals or any(one.status in _STOPPED for one in failed)) and now - told_at > _RESEND_SECONDS:
                if not (told_at or failed):
                    self._output.say("Waiting for the ranks to save. Ctrl-C now leaves without.")
                told_at = now
                for process in processes:
                    process.signal("TERM")
            self._forced = self._has_no_patience(now)
            self._frozen = next((one for one in processes if _is_frozen(one, awake_since, bool(failed))), None)
            if self._forced or self._frozen:
                return

    def _has_no_patience(self, now: float) -> bool:
        first_at = self._signals[0][1] if self._signals else now
        later = [number for number, at in self._signals if at - first_at > signals.SAME_PRESS_SECONDS]
        return signal.SIGINT in later or now - first_at > self._commands[0].grace

    def _judge(self, results: Sequence[Result]) -> Ending:
        if not (cause := causes.first_failure([one for one in results if _is_at_fault(one)] or results)):
            return Ending()
        stopped = bool(self._signals) or any(one.status in _STOPPED and not one.ended_by_us for one in results)
        if self._forced:
            return Ending(True, MaxtrnError("The ranks were ended before they had saved. The last checkpoint stands."))
        if stopped and not _is_at_fault(cause):
            return Ending(stopped=True)
        if frozen := self._frozen:
            where = f"Rank {frozen.rank} on {frozen.command.host} stopped answering"
            phase = frozen.notes["pulse"].split()[0]
            return Ending(stopped, MaxtrnError(f"{where} in the {phase} phase: it is frozen, or its host is cut off."))
        kind = InputError if cause.status == InputError.exit_status else MaxtrnError
        text = f"{causes.explain(cause)}\nIts log is {cause.command.log}."
        return Ending(stopped, kind(text), is_final=kind is InputError or causes.DIVERGED in causes.message(cause))


def _is_frozen(process: Process, since: float, is_missed: bool) -> bool:
    """Its own watchdog cannot act then. Once it `is_missed` by another rank, a short silence is enough."""
    phase, _, limit = process.notes.get("pulse", "exit").partition(" ")
    if phase == "exit" or "exit" in process.notes or process.is_done():
        return False
    silence = time.monotonic() - max(process.noted_at, since)
    return silence > (0 if is_missed else float(limit)) + _MISSED_PULSES * PULSE_SECONDS


def _is_at_fault(result: Result) -> bool:
    return not (result.ok or result.status in _STOPPED or causes.only_followed(result))


def supervise(commands_for: Callable[[int], Sequence[Command]], restarts: int, output: Output) -> Ending:
    """Run `commands_for(0)`, and after each failure that may not recur, `commands_for(1)` and so on."""
    stepped = False
    for restart in range(restarts + 1):
        try:
            with _on_signals(_interrupt):
                commands = commands_for(restart)
        except _Signalled as signalled:
            output.say("Stopped. It is safe to start again.")
            return Ending(stopped=True, warned=signalled.args[0] == signal.SIGUSR1, stepped=stepped)
        except MaxtrnError as error:
            output.keep(f"[launch] {error}")
            raise
        if restart or restarting.is_restart():
            told = {restarting.FAILURES: str(restart)} if restart else {restarting.STOPS: "1"}
            commands = [dataclasses.replace(command, env={**command.env, **told}) for command in commands]
        hosts = len({str(command.host) for command in commands})
        spread = f"{len(commands)} process{'es' * (len(commands) > 1)}" + f" on {hosts} hosts" * (hosts > 1)
        which = f"Restart {restart} of {restarts}, from the last checkpoint:" if restart else "Starting"
        output.say(f"{which} {spread}. Each rank's log is in {commands[0].log and commands[0].log.parent}.")
        ending = _Start(commands, output).run()
        stepped |= ending.stepped
        if not ending.error or ending.stopped or ending.is_final or restart == restarts:
            break
        output.say(str(ending.error), warning=True)
    if ending.error:
        output.keep(f"[launch] {ending.error}")
    return dataclasses.replace(ending, stepped=stepped)
