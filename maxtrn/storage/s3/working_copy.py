"""Keeps the plain files of a run directory that is on S3 in a local folder, and uploads them as they change.

Logs and metrics are appended to, and an S3 object cannot be.
"""

import contextlib
import shutil
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from maxtrn.errors import InputError, MaxtrnError, TrainingError
from maxtrn.logs import log
from maxtrn.storage.files import cache_home, fingerprint, make_folder, write_text
from maxtrn.storage.s3 import client, lease
from maxtrn.storage.s3.urls import Url, for_each

SEND_SECONDS = 30.0

_Versions = dict[Path, tuple[int, int]]  # Each file's size and time of last change.


class WorkingCopy:
    """The local folder that stands in for a run directory on S3.

    Args:
        url: The run directory.
        job: An id that all the processes of this job share.
        is_first: Whether this is the job's first process, which holds the lease and writes the run's shared files.

    Attributes:
        home: The local folder of all processes with this `url`. The caller locks it against this host's other jobs.
        folder: Where this process writes.
        lease: The lock that keeps other hosts' jobs out.
        is_open: Whether the `opened` block is running.
    """

    def __init__(self, url: Url, job: str, is_first: bool) -> None:
        self._url = url
        self._is_first = is_first
        self.home = cache_home() / "runs" / fingerprint(url.connection.endpoint, str(url))
        self.folder = self.home / ("first" if is_first else uuid.uuid4().hex)
        self.lease = lease.Lease(url, job)
        self.is_open = False
        self._sent: _Versions = {}
        self._send_lock = threading.Lock()

    @contextlib.contextmanager
    def opened(self, names: Sequence[str]) -> Iterator[None]:
        """Creates `folder` for the block, and at its end uploads what has changed and deletes the folder.

        The first process also holds the lease, starts with the run's existing files `names`, and uploads every
        `SEND_SECONDS`. The others start with an empty folder, so they upload only files of their own.
        """
        with contextlib.ExitStack() as stack:
            shutil.rmtree(self.folder, ignore_errors=True)
            make_folder(self.folder, "MAXTRN_CACHE")
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            if self._is_first:
                self.lease.acquire(self._local_lock_id())
                stack.enter_context(_ending_with(self.lease.release))
                stack.enter_context(_repeating(self.lease.renew, lease.BEAT_SECONDS))
                existing = [entry.url for entry in self._url.walk(deep=False) if entry.url.name in names]
                for_each(lambda url: url.download(self.folder / url.name), existing)
            self._sent = self._versions()
            self.is_open = True
            stack.callback(setattr, self, "is_open", False)
            stack.enter_context(_ending_with(self.send))
            if self._is_first:
                stack.enter_context(_repeating(self.send, SEND_SECONDS))
            yield

    def send(self) -> None:
        """Uploads the files that have changed, and deletes the objects of those that are gone."""
        try:
            with self._send_lock:
                if self.is_open:
                    self._send_changes()
        except InputError as error:
            # All processes refuse bad input together, but only this one has met the error. So it is a failure.
            raise TrainingError(str(error)) from None

    def _send_changes(self) -> None:
        versions = self._versions()
        if versions == self._sent:
            return
        if self._is_first:
            self.lease.check()
        # `summary.json` says that the run is done, so it is deleted before any upload, and uploaded after all others.
        for path in self._sent.keys() - versions.keys():
            self._url_of(path).unlink()
        changed = [path for path in versions if versions[path] != self._sent.get(path)]
        for path in sorted(changed, key=lambda path: path.name == "summary.json"):
            self._url_of(path).write_bytes(path.read_bytes())  # Read in one go, since it may be growing.
        self._sent = versions

    def _url_of(self, path: Path) -> Url:
        return self._url / path.relative_to(self.folder).as_posix()

    def _versions(self) -> _Versions:
        stats = {path: path.stat() for path in self.folder.rglob("[!.]*") if path.is_file()}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}

    def _local_lock_id(self) -> str:
        """Returns an id for `home` on this host, which stays the same from one job to the next."""
        path = self.home / "seat"
        if not path.exists():
            write_text(path, uuid.uuid4().hex)
        return fingerprint(socket.gethostname(), path.read_text())


@contextlib.contextmanager
def _repeating(work: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `work` every `seconds` in a thread, during the block.

    Failures are ignored. The next save meets the same failure, and is able to stop the run.
    """
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            with contextlib.suppress(MaxtrnError, OSError):
                work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        if not client.is_down():
            thread.join()


@contextlib.contextmanager
def _ending_with(work: Callable[[], None]) -> Iterator[None]:
    """Calls `work` when the block ends. After an error, that neither hides the error nor waits out an outage."""
    try:
        yield
    except BaseException as error:
        if not client.is_down():
            try:
                work()
            except (MaxtrnError, OSError) as second_error:
                if str(second_error) not in str(error):  # The user need not read the same message twice.
                    log.warning(str(second_error))
        raise
    work()
