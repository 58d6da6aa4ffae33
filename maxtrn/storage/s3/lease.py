"""Keeps a second job out of a run directory on S3.

S3 has no lock that is released when its process dies. So the holder rewrites the object `.lock` every `BEAT_SECONDS`,
and a lock that has not changed for `LEASE_SECONDS` may be taken over.
"""

import itertools
import json
import math
import socket
import threading
import time

from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.storage.files import JsonError, JsonObject, parse_json
from maxtrn.storage.s3 import client, restarts
from maxtrn.storage.s3.urls import Url

BEAT_SECONDS = 5.0
LEASE_SECONDS = 30.0
_TRUSTED_SHARE = 1 / 3  # For this much of a lease after the lock was seen to be held, it is not read again.


def in_use(folder: object, where: str = "") -> InputError:
    """Returns the error for a run directory that another job holds. `where` may say on which host."""
    return InputError(
        f"Another process{where} is using the run directory {folder}. Wait for it, stop it, or set another run.dir."
    )


class Lease:
    """The lock of one run directory. One of a job's processes acquires and renews it, and any of them may check it.

    Args:
        folder: The run directory.
        job: An id that all the processes of this job share.
    """

    def __init__(self, folder: Url, job: str) -> None:
        self._url = folder / ".lock"
        self._job = job
        self._beats = itertools.count()  # Makes each write differ, so that the ETag changes.
        self._etag = ""
        self._local_lock_id = ""
        self._has_conditional_writes = True
        self._held_at = -math.inf  # By the wall clock, which unlike the monotonic one runs on in a suspended machine.
        self._check_lock = threading.Lock()

    def acquire(self, local_lock_id: str) -> None:
        """Takes the lock, or raises `InputError` if a live job has it.

        Args:
            local_lock_id: Identifies a lock on this host's disk that the caller holds. An earlier holder with the same
                id must be dead, so there is no need to wait for its lease to run out.
        """
        self._local_lock_id = local_lock_id
        etag, holder = self._read()
        if etag and holder.get("seat") != local_lock_id:
            etag = self._wait_for_expiry(etag, holder)
        self._etag = etag
        # The lock is read back because a store may ignore the condition of a write.
        if not self.renew() or not self._is_held():
            raise in_use(self._url.parent)

    def _wait_for_expiry(self, etag: str, holder: JsonObject) -> str:
        """Waits until the lock is gone or has stopped changing, and returns its ETag then."""
        log.info(f"{self._url.parent} is locked. Waiting up to {LEASE_SECONDS:g} s to see if its job is alive.")
        expiry = time.monotonic() + LEASE_SECONDS
        give_up = time.monotonic() + restarts.lock_seconds()
        while True:
            latest, _ = self._read()
            if not latest or (latest == etag and time.monotonic() >= expiry):
                return latest
            if latest != etag:
                if time.monotonic() >= give_up:
                    raise in_use(self._url.parent, f", on {holder.get('host')!s:.80},")
                etag = latest
                expiry = time.monotonic() + LEASE_SECONDS
            time.sleep(min(1.0, BEAT_SECONDS))

    def renew(self) -> bool:
        """Rewrites the lock unless another job has written it since, and returns whether this job still holds it."""
        began = time.time()
        is_held = self._rewrite()
        self._held_at = began if is_held else -math.inf
        return is_held

    def _rewrite(self) -> bool:
        holder = {
            "job": self._job,
            "host": socket.gethostname(),
            "seat": self._local_lock_id,
            "beat": next(self._beats),
        }
        condition = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
        if not self._has_conditional_writes:
            if self._read()[0] != self._etag:
                return False
            condition = {}
        url = self._url
        try:
            response = url.connection.request("put_object", url.key, Key=url.key, Body=json.dumps(holder), **condition)
            self._etag = response["ETag"]
        except client.UnsupportedError:
            if not self._has_conditional_writes:
                raise
            self._has_conditional_writes = False
            return self._rewrite()
        except (client.Conflict, FileNotFoundError):
            etag, found = self._read()  # A write whose answer was lost fails its own condition when it is sent again.
            if found.get("job") != self._job:
                return False
            self._etag = etag
        return True

    def check(self) -> None:
        """Raises `TrainingError` if this job has lost the lock, as it may when it is cut off for a whole lease.

        It seldom makes a request, so every retry of a save can call it, even while the store is overloaded.
        """
        with self._check_lock:
            now = time.time()
            if 0 <= now - self._held_at < _TRUSTED_SHARE * LEASE_SECONDS:
                return
            _, holder = self._read()
            if holder.get("job") != self._job:
                how = f"A job on {holder.get('host')!s:.80} has taken over" if holder else "The lock is gone from"
                raise TrainingError(f"{how} {self._url.parent}, so this one stopped. Give each job its own run.dir.")
            # Only a renewal proves that no takeover is near, so the process that renews and commits trusts no read.
            if not self._etag:
                self._held_at = now

    def release(self) -> None:
        """Deletes the lock, if it is still this job's."""
        self._held_at = -math.inf
        if self._is_held():
            self._url.unlink()

    def _is_held(self) -> bool:
        _, holder = self._read()
        return holder.get("job") == self._job

    def _read(self) -> tuple[str, JsonObject]:
        """Returns the lock's ETag and its content. Both are empty if there is no lock."""
        try:
            etag = self._url.stat().etag
            content = self._url.read_bytes()
        except FileNotFoundError:
            return "", {}
        try:
            return etag, parse_json(content, str(self._url))
        except JsonError:
            return etag, {}
