"""Commands whose standard output or standard error takes nothing."""

import os
import subprocess
import sys

import pytest

from maxtrn import logs

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def run(redirection, *arguments, **options):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "maxtrn", *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize(
    ("redirection", "arguments", "words"),
    [
        (">/dev/full", ["--version"], "No space left"),
        (">/dev/full", ["config", "--help"], "No space left"),
        (">&-", ["config", "list"], "it is closed"),
        ("", ["config", "show", "base"], "Broken pipe"),
    ],
)
def test_lost_results_give_one_message_and_status_1(redirection, arguments, words):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed_pipe:
        done = run(redirection, *arguments, stdout=closed_pipe)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("error: Could not write to standard output") and words in line


def test_a_full_standard_error_leaves_the_status_as_it_is():
    assert run("2>/dev/full", "no-such-verb").returncode == 2


def test_a_run_does_not_wait_for_a_pipe_that_nobody_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_STALL_SECONDS", 0.01)
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb", 0) as unread, os.fdopen(writer, "w") as stderr, logs.logging_to(tmp_path / "log"):
        monkeypatch.setattr(sys, "stderr", stderr)
        for _ in range(2000):
            logs.log.info("x" * 999)
        shown = unread.read(2**22).count(b"\n")
        logs.log.info("again")
        assert unread.read(999).decode().endswith(f"only train.log has {2000 - shown:,} lines.\nagain\n")
    assert len((tmp_path / "log").read_text().splitlines()) == 2001


def test_a_log_that_cannot_be_written_is_mentioned_once(tmp_path, capsys):
    (path := tmp_path / "train.log").symlink_to("/dev/full")
    with logs.logging_to(path):
        logs.log.info("one")
        logs.log.info("two")
    warning = f"warning: Could not write to {path}: No space left on device. That log will lack lines."
    assert capsys.readouterr().err.splitlines() == ["one", warning, "two"]
