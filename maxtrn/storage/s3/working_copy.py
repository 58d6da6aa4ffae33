"""A run's plain files are appended to, which an object cannot be. They are written here and sent as they change."""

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


@contextlib.contextmanager
def _repeating(work: Callable[[], object], seconds: float) -> Iterator[None]:
    """A failure here is left for the next save to meet, which can stop the run."""

    def repeat() -> None:
        while not ended.wait(seconds):
            with contextlib.suppress(MaxtrnError, OSError):
                work()

    ended, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        if not client.is_down():
            thread.join()


class WorkingCopy:
    """The local `folder` that stands for `url`. `home` is where the caller keeps its own machine's other jobs out."""

    def __init__(self, url: Url, job: str, is_first: bool) -> None:
        self._url, self._is_first = url, is_first
        self.home = cache_home() / "runs" / fingerprint(url.connection.endpoint, str(url))
        self.folder = self.home / ("first" if is_first else uuid.uuid4().hex)
        self.lease = lease.Lease(url, job)
        self.is_open = False
        self._sent: dict[Path, tuple[int, int]] = {}
        self._sending = threading.Lock()

    @contextlib.contextmanager
    def opened(self, names: Sequence[str]) -> Iterator[None]:
        """The first process takes the lease, and fetches `names`. The others start empty, and send only their own."""
        with contextlib.ExitStack() as stack:
            shutil.rmtree(self.folder, ignore_errors=True)
            make_folder(self.folder, "MAXTRN_CACHE")
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            if self._is_first:
                self.lease.acquire(self._seat())
                stack.push(_finally(self.lease.release))
                stack.enter_context(_repeating(self.lease.renew, lease.BEAT_SECONDS))
                there = [entry.url for entry in self._url.walk(deep=False) if entry.url.name in names]
                for_each(lambda url: url.download(self.folder / url.name), there)
            self._sent, self.is_open = self._stamps(), True
            stack.callback(setattr, self, "is_open", False)
            stack.push(_finally(self.send))
            if self._is_first:
                stack.enter_context(_repeating(self.send, SEND_SECONDS))
            yield

    def send(self) -> None:
        """Make the bucket match the folder. `summary.json` says that all is done, so it goes first and comes last."""
        try:
            with self._sending:
                if self.is_open and (now := self._stamps()) != self._sent:
                    self._send(now)
        except InputError as error:  # The job's other processes do not meet it, so they cannot refuse together.
            raise TrainingError(str(error)) from None

    def _send(self, now: dict[Path, tuple[int, int]]) -> None:
        if self._is_first:
            self.lease.check()
        for path in self._sent.keys() - now.keys():
            self._object(path).unlink()
        changed = [path for path in now if now[path] != self._sent.get(path)]
        for path in sorted(changed, key=lambda path: path.name == "summary.json"):
            self._object(path).write_bytes(path.read_bytes())  # Read at once, since it may be growing.
        self._sent = now

    def _object(self, path: Path) -> Url:
        return self._url / path.relative_to(self.folder).as_posix()

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        found = {path: path.stat() for path in self.folder.rglob("[!.]*") if path.is_file()}
        return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in found.items()}

    def _seat(self) -> str:
        if not (path := self.home / "seat").exists():
            write_text(path, uuid.uuid4().hex)
        return fingerprint(socket.gethostname(), path.read_text())


def _finally(work: Callable[[], None]) -> Callable[..., None]:
    """On the way out of an error, `work` neither hides that error nor waits for a store that is down."""

    def leave(kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            work()
        elif not client.is_down():
            try:
                work()
            except (MaxtrnError, OSError) as second:
                if str(second) not in str(error):
                    log.warning(str(second))

    return leave
