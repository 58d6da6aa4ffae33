"""Processes that cannot outlive whoever started them, even if that one is killed.

Beside each runs a few lines of POSIX shell, so a host or an image needs nothing of ours. They wait on a pipe, whose
other end the system closes when the starter dies, however it dies. SSH, srun and containers all pass that on.
"""

import contextlib
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from maxtrn.hardware.ranks import TETHERED
from maxtrn.hardware.signals import SAME_PRESS_SECONDS

SECONDS_TO_SAVE = 120
# A shell that does as the next line of its input says. No command line then holds a secret, and the login shell
# at the far end of SSH, whichever it is, has nothing to misquote.
SHELL = ("sh", "-c", 'IFS= read -r _line && eval "$_line"')
NOTE = re.compile(r"\x1emaxtrn (\w+) ?([^\x1e\n]*)\n")  # On standard error: for the starter, not for the log.

# The signal comes again and again, since Python drops one that lands in a finaliser, or just before a blocking call.
_FOLLOW = """
_tree() { for _child in $(cat /proc/"$1"/task/*/children || pgrep -P "$1"); do _tree "$_child"; done; echo "$1"; }
_follow() {
  trap '' INT TERM HUP USR1
  while read -r _word; do
    case $_word in TERM) kill -TERM "$1";; KILL) kill -KILL $(_tree "$1"); exit;; *) exit;; esac
  done
  _waited=0
  while kill -0 "$1"; do
    [ $_waited -lt "$2" ] || { kill -KILL $(_tree "$1"); exit; }
    [ $((_waited % 4)) = 0 ] && kill -TERM "$1" && kill -CONT "$1"
    sleep 1; _waited=$((_waited + 1))
  done
}
"""
# The status is a note, as SSH's own is 255 for a signal and a lost host alike.
# The shell leads a process group, which is cleared once it has gone.
# RDMA pins memory, and the soft limit on that may be a login node's, which Slurm hands on.
_KEEP = r"""
_note() { printf '\036maxtrn %s\n' "$*" >&4; }
exec 3<&0 4>&2 </dev/null 2>/dev/null
ulimit -S -l "$(ulimit -H -l)"
(exec "$@" 2>&4 3<&- 4>&-) & _pid=$!
trap '_again=1; kill -TERM $_pid' INT TERM HUP
trap '_again=1; kill -TERM $_pid; _note warned' USR1
trap '' PIPE
_follow $_pid $_grace <&3 >/dev/null 4>&- & _follower=$!
_note started
while _again=; wait $_pid; _status=$?; [ "$_again" ] && [ $_status -gt 128 ]; do _last=$_status; done
[ $_status = 127 ] && _status=${_last:-127}
kill -KILL $_follower
_note exit $_status
(for _ in 1 2 3 4 5 6 7 8 9; do kill -0 $$ && sleep 0.05; done; kill -KILL 0) >/dev/null 3<&- 4>&- &
exit $_status
"""


def note(word: str, text: str = "") -> None:
    """Tell the starter something, if it listens."""
    if os.environ.get(TETHERED):
        with contextlib.suppress(OSError):
            os.write(2, f"\x1emaxtrn {word} {text}\n".encode())


def keeping(argv: Sequence[str], grace: float) -> str:
    """Shell that runs `argv`, obeys the lines TERM and KILL, and gives it `grace` seconds once its input closes."""
    return f"set -- {shlex.join(argv)}; _grace={int(grace)}{_FOLLOW}{_KEEP}"


def as_line(statements: Iterable[str]) -> bytes:
    """Shell of any number of lines, as the one that `SHELL` reads."""
    script = shlex.quote("\n".join(statements)).replace("\n", "'\"$_end\"'")
    return os.fsencode(f"_end=$(printf '\\n_'); _end=${{_end%_}}; eval {script}\n")


@contextlib.contextmanager
def child(argv: Sequence[str], **streams: Any) -> Iterator[subprocess.Popen]:
    """Yields a process on this machine, with streams of its own.

    When the block ends it gets SIGTERM, and time to save.
    """
    theirs, ours = os.pipe()
    process = None
    try:
        script = f'{_FOLLOW}(exec >/dev/null 2>&1; _follow $$ {SECONDS_TO_SAVE} </dev/fd/{theirs} &); exec "$@"'
        env = {name: value for name, value in os.environ.items() if name != TETHERED}
        process = subprocess.Popen(["sh", "-c", script, "sh", *argv], pass_fds=[theirs], env=env, **streams)
        yield process
    finally:
        if process and process.poll() is not None:
            os.write(ours, b"done\n")  # Its number may soon be another's.
        os.close(theirs)
        os.close(ours)
        if process:
            _await(process)


def _await(process: subprocess.Popen) -> None:
    asked_at = time.monotonic()
    interrupted = False
    while process.poll() is None:
        try:
            process.wait(SECONDS_TO_SAVE)
        except subprocess.TimeoutExpired:
            process.kill()
        except KeyboardInterrupt:
            interrupted = True
            if time.monotonic() - asked_at > SAME_PRESS_SECONDS:
                process.kill()
    if interrupted:
        raise KeyboardInterrupt
