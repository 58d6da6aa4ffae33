"""One job to a prefix. S3 has no lock that goes when its process does, so the holder keeps renewing an object."""

import contextlib
import itertools
import json
import socket
import time
from typing import Any

from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.storage.s3 import client, restarts
from maxtrn.storage.s3.urls import Url

BEAT_SECONDS, LEASE_SECONDS = 5.0, 30.0


def in_use(folder: object, where: str = "") -> InputError:
    return InputError(
        f"Another process{where} is using the run directory {folder}. Wait for it, stop it, or set another run.dir."
    )


class Lease:
    """`job` is the same in all of a job's processes. One of them acquires and renews, and any may check."""

    def __init__(self, folder: Url, job: str) -> None:
        self._url, self._job = folder / ".lock", job
        self._beats, self._etag, self._seat = itertools.count(), "", ""
        self._is_conditional = True

    def acquire(self, seat: str) -> None:
        """`seat` names a local lock that the caller holds, so an earlier holder from there is known to be dead."""
        self._seat = seat
        etag, holder = self._read()
        if etag and holder.get("seat") != seat:
            log.info(f"{self._url.parent} is locked. Waiting up to {LEASE_SECONDS:g} s to see if its job is alive.")
            lapse, give_up = time.monotonic() + LEASE_SECONDS, time.monotonic() + restarts.lock_seconds()
            while (now := self._read()[0]) and (now != etag or time.monotonic() < lapse):
                if now != etag:
                    if time.monotonic() >= give_up:
                        raise in_use(self._url.parent, f", on {holder.get('host')!s:.80},")
                    etag, lapse = now, time.monotonic() + LEASE_SECONDS
                time.sleep(min(1.0, BEAT_SECONDS))
            etag = now
        self._etag = etag
        # The second look is for a store that ignores conditions.
        if not self.renew() or self._read()[1].get("job") != self._job:
            raise in_use(self._url.parent)

    def renew(self) -> bool:
        """Whether the lock was still this job's to renew."""
        holder = {"job": self._job, "host": socket.gethostname(), "seat": self._seat, "beat": next(self._beats)}
        condition = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
        if not self._is_conditional:
            if self._read()[0] != self._etag:
                return False
            condition = {}
        url = self._url
        try:
            answer = url.connection.request("put_object", url.key, Key=url.key, Body=json.dumps(holder), **condition)
            self._etag = answer["ETag"]
        except client.UnsupportedError:
            if not self._is_conditional:
                raise
            self._is_conditional = False
            return self.renew()
        except (client.Conflict, FileNotFoundError):
            etag, found = self._read()  # A write whose answer was lost fails its own condition when it is sent again.
            if found.get("job") != self._job:
                return False
            self._etag = etag
        return True

    def check(self) -> None:
        """A job that was cut off for longer than the lease may have been replaced, and must then write no more."""
        if (holder := self._read()[1]).get("job") != self._job:
            how = f"A job on {holder.get('host')!s:.80} has taken over" if holder else "The lock is gone from"
            raise TrainingError(f"{how} {self._url.parent}, so this one stopped. Give each job its own run.dir.")

    def release(self) -> None:
        if self._read()[1].get("job") == self._job:
            self._url.unlink()

    def _read(self) -> tuple[str, dict[str, Any]]:
        """The lock's ETag and its content, both empty if there is none."""
        if entry := self._url.entry():
            with contextlib.suppress(FileNotFoundError):
                try:
                    return entry.etag, {**json.loads(self._url.read_bytes())}
                except (ValueError, TypeError):
                    return entry.etag, {}
        return "", {}
