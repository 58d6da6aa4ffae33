"""Makes requests to a bucket. Failures that may pass are retried, and the others become errors that name their fix."""

import dataclasses
import errno
import functools
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log
from maxtrn.redaction import redact
from maxtrn.storage.files import JsonObject
from maxtrn.storage.s3.restarts import is_restart

if TYPE_CHECKING:
    import tensorstore

T = TypeVar("T")
Response = dict[str, Any]  # The fields of a reply, as S3's API names them.

_PATIENCE_VARIABLE = "MAXTRN_S3_PATIENCE"
_WRONG_KEY_CODES = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "ExpiredToken",
    "InvalidClientTokenId",
)
_RETRY_CODES = ("RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody")
_CHECK_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the machine's role."
# From botocore's name for a source of keys to TensorStore's.
_KEY_SOURCES = {
    "env": "environment",
    "shared-credentials-file": "profile",
    "config-file": "profile",
    "iam-role": "imds",
}
_SEPARATE_OUTAGES_SECONDS = 300  # Failures that are further apart than this are not one outage.


@dataclasses.dataclass
class _OutageTimes:
    """Times on the monotonic clock. Many requests meet the same outage, and share one warning and one time limit."""

    started: float | None = None  # None while the store is up.
    last_failure: float = 0.0
    last_warning: float = -math.inf


_outage = _OutageTimes()
_connect_lock = threading.Lock()


class Outage(Exception):
    """A request failed in a way that may pass, so it is worth repeating."""


class _Unanswered(Outage):
    """An outage in which the store gave no reply at all."""


class Conflict(Exception):
    """The condition of a conditional write did not hold."""


class UnsupportedError(InputError):
    """The store lacks a feature of S3."""


def patience() -> float:
    """Returns for how many seconds the requests to a store that has once answered are retried."""
    text = os.environ.get(_PATIENCE_VARIABLE) or "900"
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", text):
        raise InputError(f"{_PATIENCE_VARIABLE}={text:.40} must be a number of seconds, as in 900.")
    return float(text)


def is_down() -> bool:
    """Returns whether the latest request of this process met an outage."""
    return _outage.started is not None


def patiently(what: object, attempt: Callable[[], T], before_retry: Callable[[], None] = lambda: None) -> T:
    """Calls `attempt` until it does not raise `Outage`, with growing pauses, and returns its result.

    Args:
        what: The object that is being read or written, for messages.
        attempt: Makes the request.
        before_retry: Is called before each repeat, and may raise an error to give up.

    Raises:
        TrainingError: The outage has lasted for `patience()` seconds.
    """
    failing_since = math.inf
    pause = 0.25
    while True:
        try:
            result = attempt()
        except Outage as outage:
            now = time.monotonic()
            if _outage.started is None or now - _outage.last_failure > _SEPARATE_OUTAGES_SECONDS:
                _outage.started = now
            _outage.last_failure = now
            failing_since = min(failing_since, _outage.started or now)  # Another thread may have just reset it.
            if now - failing_since >= patience():
                raise TrainingError(
                    f"S3 has failed for {now - failing_since:.0f} s, at {what} ({outage}). Run the command again when "
                    f"it is back, or raise {_PATIENCE_VARIABLE}."
                ) from None
            if now - _outage.last_warning > 60:
                _outage.last_warning = now
                log.warning(f"S3 is failing, at {what} ({outage}). Trying again for up to {patience():g} s.")
        else:
            _outage.started = None
            return result
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, 10)
        before_retry()


class Bucket:
    """A connection to one bucket. Keys, region and endpoint are found as the AWS command line finds them.

    Use `connect`, which shares connections, to get one.
    """

    def __init__(self, name: str, prefix: str) -> None:
        try:
            import s3fs
        except ImportError:
            raise InputError(f"s3://{name} needs the package s3fs. Run: pip install 'maxtrn[s3]'") from None
        self.name = name
        patience()  # Refuse a bad value now, and not in the middle of an outage.
        settings = {"connect_timeout": 5, "read_timeout": 60, "max_pool_connections": 32}
        self.files = s3fs.S3FileSystem(
            use_listings_cache=False,
            skip_instance_cache=True,
            config_kwargs={**settings, "retries": {"mode": "standard", "total_max_attempts": 2}},
        )
        self.files.retries = 1  # `patiently` does the rest.
        self.endpoint = ""
        list_one = functools.partial(self.files.call_s3, "list_objects_v2", Bucket=name, Prefix=prefix, MaxKeys=1)
        # No answer to the first request is far more often a wrong address than an outage, so it is not retried.
        first_call = self.call if is_restart() else self._call_once
        try:
            meta = first_call(prefix, lambda: self.files.s3.meta)
            self.endpoint = meta.endpoint_url
            response = first_call(prefix, list_one)
        except Outage as outage:
            if isinstance(outage, _Unanswered) or not self.endpoint:
                raise InputError(
                    f"Cannot reach s3://{name} at {redact(self.endpoint)} ({outage}). "
                    "Check the network, and AWS_ENDPOINT_URL."
                ) from None
            response = self.call(prefix, list_one)
        region = response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or meta.region_name
        self._region = "us-east-1" if region in (None, "aws-global") else region

    def request(self, method: str, key: str, /, **arguments: object) -> Response:
        """Calls the `method` of S3's API, such as `put_object`, with retries. `key` is only used in messages."""
        return self.call(key, lambda: self.files.call_s3(method, Bucket=self.name, **arguments))

    def call(self, key: str, attempt: Callable[[], T]) -> T:
        """Calls `attempt`, which uses `self.files` on the object `key`, with retries and with its errors explained."""
        return patiently(f"s3://{self.name}/{key}", lambda: self._call_once(key, attempt))

    def _call_once(self, key: str, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except Exception as error:
            raise self._explain(error, f"s3://{self.name}/{key}") from None

    def kvstore(self, key: str) -> JsonObject:
        """Returns TensorStore's spec for the folder `key`. Open it with `context`."""
        spec = {"driver": "s3", "bucket": self.name, "path": f"{key}/", "aws_region": self._region}
        is_aws = re.fullmatch(r"https://s3([.-][a-z0-9-]+)?\.amazonaws\.com", self.endpoint)
        return spec if is_aws else {**spec, "endpoint": self.endpoint.rstrip("/")}

    @functools.cached_property
    def context(self) -> "tensorstore.Context":
        """The TensorStore context that has this connection's source of keys and its limits on retries."""
        import tensorstore
        from fsspec.asyn import sync

        # Without these, TensorStore waits for ever on a connection that has gone silent.
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            os.environ.setdefault("TENSORSTORE_CA_BUNDLE", bundle)
        # If TensorStore is left to search for keys, it prints an error for each place that has none.
        key_source = sync(self.files.loop, self.files.session.get_credentials).method
        retries = {"max_retries": 1, "initial_delay": "100ms", "max_delay": "1s"}
        keys = {"type": _KEY_SOURCES.get(key_source, "default")}
        return tensorstore.Context({"aws_credentials": keys, "s3_request_retries": retries})

    def _explain(self, error: Exception, url: str) -> Exception:
        """Returns the error to raise for `error`. A server's own message is left out: it may quote a secret key."""
        import aiohttp
        from botocore import exceptions

        cause = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
        if isinstance(cause, exceptions.ClientError):
            code = str(cause.response.get("Error", {}).get("Code"))
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code == "NoSuchBucket":
                where = redact(self.endpoint)
                return InputError(f"There is no bucket {self.name} at {where}. Create it, or correct its name.")
            if status == 404 and code != "NoSuchUpload":
                return FileNotFoundError(errno.ENOENT, "No such object", url)
            if status == 412:
                return Conflict(url)
            if (status >= 500 and status not in (501, 507)) or status in (408, 429) or code in _RETRY_CODES:
                return Outage(f"HTTP {status}, {code}")
            if code in _WRONG_KEY_CODES:
                return InputError(f"S3 refuses the keys for {url} ({code}). {_CHECK_KEYS}")
            if status in (401, 403):
                return InputError(f"S3 denies access to {url} ({code}). {_CHECK_KEYS} Then check the bucket's policy.")
            error_class = UnsupportedError if status == 501 else InputError
            return error_class(f"S3 refuses a request for {url} (HTTP {status}, {code}). Check the store and the URL.")
        if isinstance(cause, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return InputError(f"There are no keys, or only one of the two, for {url}. {_CHECK_KEYS}")
        lost = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        if isinstance(cause, (*lost, aiohttp.ClientError, ConnectionError, TimeoutError)):
            return _Unanswered(type(cause).__name__)
        if isinstance(cause, exceptions.BotoCoreError | ValueError):
            reason = redact(str(cause)).partition("\n")[0][:200]
            return InputError(f"Cannot use {url}: {reason}. Check the AWS_* variables and ~/.aws/config.")
        return error  # Such as a full local disk.


@functools.cache
def _connections(environment: tuple[tuple[str, str], ...]) -> dict[str, Bucket]:
    """Returns the connections made under these `AWS_*` variables. A notebook that corrects its keys gets new ones."""
    return {}


def connect(name: str, prefix: str) -> Bucket:
    """Returns the connection to the bucket `name`. Its first use lists `prefix`, which may be all that keys allow."""
    environment = tuple(sorted((key, value) for key, value in os.environ.items() if key.startswith("AWS_")))
    with _connect_lock:
        connections = _connections(environment)
        if name not in connections:
            connections[name] = Bucket(name, prefix)
        return connections[name]
