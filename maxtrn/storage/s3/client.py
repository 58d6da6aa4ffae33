"""The connection to a bucket: which failures are waited out, and what the others are called."""

import functools
import math
import os
import random
import re
import threading
import time
import types
from collections.abc import Callable
from typing import Any, TypeVar

from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.redaction import redact
from maxtrn.storage.s3 import restarts

T = TypeVar("T")

_PATIENCE = "MAXTRN_S3_PATIENCE"
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "ExpiredToken", "InvalidClientTokenId")
_PASSING = ("RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody")
_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the machine's role."
# Where keys come from, in botocore's words and in TensorStore's.
_KEY_SOURCES = {
    "env": "environment",
    "shared-credentials-file": "profile",
    "config-file": "profile",
    "iam-role": "imds",
}
_FORGOTTEN_SECONDS = 300
# Many requests meet the same outage, and share one warning and one allowance of patience.
_outage = types.SimpleNamespace(since=None, seen=0.0, warned=-math.inf)
_connecting = threading.Lock()


class Outage(Exception):
    """A failure that may pass."""


class Conflict(Exception):
    """The condition of a write did not hold."""


class UnsupportedError(InputError):
    """The store lacks a feature of S3."""


def patience() -> float:
    """The seconds for which a store that has once answered may then fail."""
    text = os.environ.get(_PATIENCE) or "900"
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", text):
        raise InputError(f"{_PATIENCE}={text:.40} must be a number of seconds, as in 900.")
    return float(text)


def is_down() -> bool:
    """Whether the latest request of this process met an outage."""
    return _outage.since is not None


def patiently(what: object, attempt: Callable[[], T], before_retry: Callable[[], None] = lambda: None) -> T:
    """The result of `attempt`, which is made again for as long as it raises `Outage` and patience lasts."""
    started, pause = math.inf, 0.25
    while True:
        try:
            result, _outage.since = attempt(), None
            return result
        except Outage as outage:
            now = time.monotonic()
            if _outage.since is None or now - _outage.seen > _FORGOTTEN_SECONDS:
                _outage.since = now
            started, _outage.seen = min(started, _outage.since or now), now
            if now - started >= patience():
                raise TrainingError(
                    f"S3 has failed for {now - started:.0f} s, at {what} ({outage}). Run the command again when it "
                    f"is back, or raise {_PATIENCE}."
                ) from None
            if now - _outage.warned > 60:
                _outage.warned = now
                log.warning(f"S3 is failing, at {what} ({outage}). Trying again for up to {patience():g} s.")
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, 10)
        before_retry()


class Bucket:
    """Keys, region and endpoint are found as the AWS command line finds them."""

    def __init__(self, name: str, prefix: str) -> None:
        try:
            import s3fs
        except ImportError:
            raise InputError(f"s3://{name} needs the package s3fs. Run: pip install 'maxtrn[s3]'") from None
        self.name = name
        patience()
        settings = {"connect_timeout": 5, "read_timeout": 60, "max_pool_connections": 32}
        self.files = s3fs.S3FileSystem(
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={**settings, "retries": {"mode": "standard", "total_max_attempts": 2}},
        )
        self.files.retries = 1  # `patiently` does the rest.
        self.endpoint = ""
        listing = functools.partial(self.files.call_s3, "list_objects_v2", Bucket=name, Prefix=prefix, MaxKeys=1)
        # No answer to the first request is far more often a wrong address than an outage, so it is not waited out.
        ask = self.do if restarts.is_restart() else self.once
        try:
            meta = ask(prefix, lambda: self.files.s3.meta)
            self.endpoint = meta.endpoint_url
            first = ask(prefix, listing)
        except Outage as outage:
            if not (self.endpoint and str(outage).startswith("HTTP ")):
                raise InputError(
                    f"Cannot reach s3://{name} at {redact(self.endpoint)} ({outage}). "
                    "Check the network, and AWS_ENDPOINT_URL."
                ) from None
            first = self.do(prefix, listing)
        region = first["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or meta.region_name
        self._region = "us-east-1" if region in (None, "aws-global") else region

    def request(self, method: str, key: str, /, **arguments: Any) -> Any:
        """One call of S3's API. `key` is for messages."""
        return self.do(key, lambda: self.files.call_s3(method, Bucket=self.name, **arguments))

    def do(self, key: str, attempt: Callable[[], T]) -> T:
        return patiently(f"s3://{self.name}/{key}", lambda: self.once(key, attempt))

    def once(self, key: str, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except Exception as error:
            raise self._explained(error, f"s3://{self.name}/{key}") from None

    def kvstore(self, key: str) -> dict[str, Any]:
        """TensorStore's own way to the folder `key`, to be opened in `context`."""
        spec = {"driver": "s3", "bucket": self.name, "path": f"{key}/", "aws_region": self._region}
        is_aws = re.fullmatch(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com", self.endpoint)
        return spec if is_aws else {**spec, "endpoint": self.endpoint.rstrip("/")}

    @functools.cached_property
    def context(self) -> Any:
        import tensorstore
        from fsspec.asyn import sync

        # Without these a connection that has gone silent is waited on for ever.
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            os.environ.setdefault("TENSORSTORE_CA_BUNDLE", bundle)
        # Left to search for keys, it prints an error for each place that has none.
        found = sync(self.files.loop, self.files.session.get_credentials).method
        retries = {"max_retries": 1, "initial_delay": "100ms", "max_delay": "1s"}
        keys = {"type": _KEY_SOURCES.get(found, "default")}
        return tensorstore.Context({"aws_credentials": keys, "s3_request_retries": retries})

    def _explained(self, error: Exception, url: str) -> Exception:
        """In our own words, since a server's may quote the key that it refused."""
        import aiohttp
        from botocore import exceptions

        cause: Any = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
        if isinstance(cause, exceptions.ClientError):
            code = str(cause.response.get("Error", {}).get("Code"))
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code == "NoSuchBucket":
                where = redact(self.endpoint)
                return InputError(f"There is no bucket {self.name} at {where}. Create it, or correct its name.")
            if status == 404 and code != "NoSuchUpload":
                return FileNotFoundError(2, "No such object", url)
            if status == 412:
                return Conflict(url)
            if (status >= 500 and status not in (501, 507)) or status in (408, 429) or code in _PASSING:
                return Outage(f"HTTP {status}, {code}")
            if code in _WRONG_KEYS:
                return InputError(f"S3 refuses the keys for {url} ({code}). {_KEYS}")
            if status in (401, 403):
                return InputError(f"S3 denies access to {url} ({code}). {_KEYS} Then check the bucket's policy.")
            kind = UnsupportedError if status == 501 else InputError
            return kind(f"S3 refuses a request for {url} (HTTP {status}, {code}). Check the store and the URL.")
        if isinstance(cause, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return InputError(f"There are no keys, or only one of the two, for {url}. {_KEYS}")
        lost = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        if isinstance(cause, (*lost, aiohttp.ClientError, ConnectionError, TimeoutError)):
            return Outage(type(cause).__name__)
        if isinstance(cause, exceptions.BotoCoreError | ValueError):
            reason = redact(str(cause)).partition("\n")[0][:200]
            return InputError(f"Cannot use {url}: {reason}. Check the AWS_* variables and ~/.aws/config.")
        return error  # Such as a full local disk.


@functools.cache
def _connections(environment: tuple[tuple[str, str], ...]) -> dict[str, Bucket]:
    """A notebook may correct its keys, and must then get a new connection."""
    return {}


def connect(name: str, prefix: str) -> Bucket:
    """The bucket `name`. Its first use lists `prefix`, which may be all that the keys are allowed."""
    with _connecting:
        known = _connections(tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))))
        if name not in known:
            known[name] = Bucket(name, prefix)
        return known[name]
