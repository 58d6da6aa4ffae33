"""Running commands side by side, so that each has a result and none is left behind."""

import collections
import contextlib
import dataclasses
import io
import os
import resource
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from maxtrn.errors import InputError
from maxtrn.hardware import tether
from maxtrn.storage.files import make_folder
from maxtrn.tools.launch import variables
from maxtrn.tools.launch.commands import Command

OnLine = Callable[[int, str, str], None]  # Of the rank, "stdout" or "stderr", and the line without its end.

POLL_SECONDS = 0.02
_KEPT_LINES, _LONGEST_LINE = 20_000, 2**20
_QUIET_SECONDS = 5  # After which a stream is taken to be held open by something that a command left running.
_UNANSWERED_SECONDS = 20
_HANDSHAKES = 8  # With one host at once. sshd drops connections beyond ten.


@dataclasses.dataclass(frozen=True)
class Result:
    """`status` is as a shell gives it, so 128 + N after signal N. It is None if the command's end was never heard of:
    the host or container was lost or, unless it `started`, never reached.

    `stdout`, `stderr`, and `output` with both, are the last 20,000 lines; the command's log has them all.
    """

    rank: int
    command: Command
    status: int | None
    stdout: str
    output: str
    seconds: float
    started: bool
    timed_out: bool = False
    ended_by_us: bool = False  # For a time-out, or since another failed.
    stderr: str = ""

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.timed_out


class Process:
    """A command under way. What it prints is read as it comes, with secrets hidden."""

    def __init__(self, rank: int, command: Command, on_line: OnLine | None = None) -> None:
        self.rank, self.command, self._on_line = rank, command, on_line
        self.notes: dict[str, str] = {}
        self.began = self.heard_at = self.noted_at = time.monotonic()
        self.ended_at: float | None = None
        self.ended_by_us = self.timed_out = False
        self._hide = variables.hiding([os.environ, *command.environments])
        self._lines = {name: collections.deque[str](maxlen=_KEPT_LINES) for name in ("stdout", "stderr", "output")}
        self._lock = threading.Lock()
        argv, lines = command.transport(), command.input()
        self._log = open_log(command.log) if command.log else io.StringIO()
        try:
            # In a session of its own, so that Ctrl-C reaches the starter alone.
            pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            self._child = subprocess.Popen(argv, start_new_session=True, **pipes)
        except OSError as error:
            self._log.close()
            advice = "Install it, or put it on PATH" if isinstance(error, FileNotFoundError) else "See `ulimit -a`"
            raise InputError(f"Cannot run {argv[0]}: {error.strerror}. {advice}.") from None
        self._readers = [threading.Thread(target=self._read, args=[name], daemon=True) for name in ("stdout", "stderr")]
        for reader in self._readers:
            reader.start()
        self._send(lines)

    def is_done(self) -> bool:
        if self.ended_at is None:
            is_gone = self._child.poll() is not None
            is_quiet = time.monotonic() - self.heard_at > _QUIET_SECONDS
            is_read = not any(reader.is_alive() for reader in self._readers)
            if (is_gone and is_read) or (is_quiet and (is_gone or "exit" in self.notes)):
                self.cut()
        return self.ended_at is not None

    def signal(self, name: str) -> None:
        """Send the command "TERM", or it and all that it has started "KILL"."""
        if "exit" not in self.notes and not self.is_done():
            self._send(f"{name}\n".encode())

    def cut(self) -> None:
        """Give up the connection. Whatever is still at its far end sees that, and ends itself."""
        if self.ended_at is None:
            self.ended_at = self.noted_at if "exit" in self.notes else time.monotonic()
            self._send(b"KILL\n")
            with contextlib.suppress(OSError):
                self._child.stdin.close()  # type: ignore[union-attr]
            if self._child.poll() is None:
                with contextlib.suppress(OSError):
                    os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait()
            with self._lock, contextlib.suppress(OSError):  # What a full disk did not take is tried once more.
                self._log.close()

    def result(self) -> Result:
        status = int(self.notes["exit"]) if "exit" in self.notes else None
        with self._lock:
            texts = {name: "".join(lines) for name, lines in self._lines.items()}
        seconds, started = (self.ended_at or time.monotonic()) - self.began, "started" in self.notes
        return Result(
            self.rank,
            self.command,
            status,
            **texts,
            seconds=seconds,
            started=started,
            timed_out=self.timed_out,
            ended_by_us=self.ended_by_us,
        )

    def _send(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self._child.stdin.write(content)  # type: ignore[union-attr]
            self._child.stdin.flush()  # type: ignore[union-attr]

    def _read(self, name: str) -> None:
        with getattr(self._child, name) as stream:
            if name == "stdout" and self.command.raw_stdout:
                with self.command.raw_stdout.open("wb") as file:
                    while chunk := stream.read1(_LONGEST_LINE):
                        self.heard_at = time.monotonic()
                        file.write(chunk)
                return
            begun = ""  # A line that a note came in the middle of.
            while chunk := stream.readline(_LONGEST_LINE):
                self.heard_at, line = time.monotonic(), begun + chunk.decode(errors="replace")
                if found := name == "stderr" and tether.NOTE.search(line):
                    self.noted_at, begun = self.heard_at, line[: found.start()]
                    self.notes[found[1]] = found[2]
                elif name == "stdout" or "exit" not in self.notes:  # After that, it is only srun or the like.
                    begun = ""
                    self._keep(name, line)
            if begun:
                self._keep(name, begun)

    def _keep(self, name: str, line: str) -> None:
        line = self._hide(line)
        text = line.removesuffix("\n")
        with self._lock:
            self._lines["output"].append(f"{text}\n")
            self._lines[name].append(line)
            if self.command.log and not self._log.closed:
                with contextlib.suppress(OSError):  # A full disk here must not stall the command.
                    self._log.write(f"{text}\n")
        if self._on_line:
            self._on_line(self.rank, name, text)


def open_log(path: Any) -> IO[str]:
    make_folder(path.parent, "the logs' folder")
    try:
        return path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"Cannot write the log {path}: {error.strerror}. Choose another place for it.") from None


def wait(until: Callable[[], object], seconds: float | None = None) -> bool:
    """Whether `until()` came true in time."""
    began = time.monotonic()
    while not until():
        if seconds is not None and time.monotonic() - began > seconds:
            return False
        time.sleep(POLL_SECONDS)
    return True


def all_done(processes: Sequence[Process]) -> bool:
    return sum(process.is_done() for process in processes) == len(processes)


def end(processes: Sequence[Process], grace: float) -> None:
    """SIGTERM, then SIGKILL after `grace` seconds. A host that answers neither is given up."""
    try:
        for name, seconds in (("TERM", grace), ("KILL", _UNANSWERED_SECONDS)):
            for process in processes:
                process.ended_by_us |= "exit" not in process.notes and not process.is_done()
                process.signal(name)
            wait(lambda: all_done(processes), seconds)
    finally:
        for process in processes:
            process.cut()


def _allow_files(commands: int) -> None:
    """Each command takes three pipes and a log, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 4 * commands + 256):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


@contextlib.contextmanager
def started(commands: Sequence[Command], on_line: OnLine | None = None) -> Iterator[list[Process]]:
    """The commands, under way. All are gone when the block ends."""
    processes: list[Process] = []
    by_host: dict[str, list[Process]] = collections.defaultdict(list)
    _allow_files(len(commands))
    try:
        for rank, command in enumerate(commands):
            earlier = by_host[str(command.host)]
            if command.host.via == "ssh" and len(earlier) >= _HANDSHAKES:
                wait(lambda one=earlier[-_HANDSHAKES]: one.notes or one.is_done(), _UNANSWERED_SECONDS)  # type: ignore[misc]
            processes.append(Process(rank, command, on_line))
            earlier.append(processes[-1])
        yield processes
    finally:
        end(processes, max((command.grace for command in commands), default=0))


def run(
    commands: Sequence[Command],
    *,
    timeout: float | None = None,
    together: bool = False,
    on_line: OnLine | None = None,
    until: Callable[[], object] = lambda: False,
) -> list[Result]:
    """Run all at once, and give each one's result, in order. A command that fails raises nothing.

    Commands that work `together` are all ended once one fails. All are also ended once `until()` is true.
    `on_line` is called from other threads.
    """
    with started(commands, on_line) as processes:

        def has_failed() -> bool:
            return together and any(one.is_done() and one.notes.get("exit") != "0" for one in processes)

        if not wait(lambda: all_done(processes) or has_failed() or until(), timeout):
            for process in processes:
                process.timed_out = "exit" not in process.notes and not process.is_done()
        elif has_failed():
            wait(lambda: all_done(processes), 2)  # The one that is at fault may be the slower to exit.
    return [process.result() for process in processes]
