"""Makes requests to a bucket. Failures that may pass are retried, and the others become errors that name their fix."""

import errno
import functools
import logging
import os
import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from maxtrn.errors import InputError, TrainingError
from maxtrn.redaction import redact
from maxtrn.storage.files import JsonObject
from maxtrn.storage.outages import Outage, Service, Unanswered
from maxtrn.storage.outages import patience as patience
from maxtrn.storage.s3.restarts import is_restart

if TYPE_CHECKING:
    import tensorstore

T = TypeVar("T")
Response = dict[str, Any]  # The fields of a reply, as S3's API names them.

_WRONG_KEY_CODES = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "ExpiredToken",
    "InvalidClientTokenId",
)
_RETRY_CODES = (
    *("RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody"),
    *("Throttling", "IDPCommunicationError"),  # From STS, while it renews a role's keys.
)
_CHECK_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or the machine's role."
# From botocore's name for a source of keys to TensorStore's.
_KEY_SOURCES = {
    "env": "environment",
    "shared-credentials-file": "profile",
    "config-file": "profile",
    "iam-role": "imds",
    "container-role": "ecs",
}
_FIXED_KEY_SOURCES = ("env", "shared-credentials-file", "config-file")  # Any other's keys expire, and are fetched anew.

service = Service("S3")
_connect_lock = threading.Lock()

# It logs a traceback each time that keys cannot be renewed, and then either raises the error or has keys that will do.
logging.getLogger("aiobotocore.credentials").addFilter(lambda record: record.levelno != logging.WARNING)


class KeysOutage(Outage):
    """An outage in which a role's keys could not be fetched."""


class Conflict(Exception):
    """The condition of a conditional write did not hold."""


class UnsupportedError(InputError):
    """The store lacks a feature of S3."""


def is_down() -> bool:
    """Returns whether the latest request of this process met an outage."""
    return service.is_down


class Bucket:
    """A connection to one bucket. Keys, region and endpoint are found as the AWS command line finds them.

    Use `connect`, which shares connections, to get one.

    Args:
        name: The bucket's name.
        prefix: What the first request lists.
        is_proven: Whether the same settings have worked before. If not, a first request that gets no keys or no answer
            is not repeated, because a wrong setting is far more often its cause than an outage.

    Attributes:
        has_served_tensorstore: Whether a request of TensorStore's, which finds its keys for itself, has succeeded.
    """

    def __init__(self, name: str, prefix: str, is_proven: bool) -> None:
        try:
            import s3fs
        except ImportError:
            raise InputError(f"s3://{name} needs the package s3fs. Run: pip install 'maxtrn[s3]'") from None
        from fsspec.asyn import sync

        self.name = name
        self.endpoint = ""
        self.has_served_tensorstore = False
        self._is_proven = is_proven
        self._key_source = ""
        self._context: tensorstore.Context | None = None
        self._context_lock = threading.Lock()
        patience()  # Refuse a bad value now, and not in the middle of an outage.
        settings = {"connect_timeout": 5, "read_timeout": 60, "max_pool_connections": 32}

        def list_one() -> Response:
            # Each attempt has a new client, since one that has found no keys never looks again.
            self.files = s3fs.S3FileSystem(
                use_listings_cache=False,
                skip_instance_cache=True,
                config_kwargs={**settings, "retries": {"mode": "standard", "total_max_attempts": 2}},
            )
            self.files.retries = 1  # `patiently` does the rest.
            self.endpoint = self.files.s3.meta.endpoint_url
            return self.files.call_s3("list_objects_v2", Bucket=name, Prefix=prefix, MaxKeys=1)

        try:
            response = self.call(prefix, list_one) if is_proven else self._call_once(prefix, list_one)
        except KeysOutage as outage:
            raise TrainingError(f"Cannot use s3://{name} ({outage}). Try again, or check the role.") from None
        except Outage as outage:
            if isinstance(outage, Unanswered) or not self.endpoint:
                raise InputError(
                    f"Cannot reach s3://{name} at {redact(self.endpoint)} ({outage}). "
                    "Check the network, and AWS_ENDPOINT_URL."
                ) from None
            response = self.call(prefix, list_one)
        self._is_proven = True
        self._key_source = sync(self.files.loop, self.files.session.get_credentials).method
        headers = response["ResponseMetadata"]["HTTPHeaders"]
        region = headers.get("x-amz-bucket-region") or self.files.s3.meta.region_name
        self._region = "us-east-1" if region in (None, "aws-global") else region

    def request(self, method: str, key: str, /, **arguments: object) -> Response:
        """Calls the `method` of S3's API, such as `put_object`, with retries. `key` is only used in messages."""
        return self.call(key, lambda: self.files.call_s3(method, Bucket=self.name, **arguments))

    def call(self, key: str, attempt: Callable[[], T]) -> T:
        """Calls `attempt`, which uses `self.files` on the object `key`, with retries and with its errors explained."""
        return service.patiently(f"s3://{self.name}/{key}", lambda: self._call_once(key, attempt))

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

    @property
    def context(self) -> "tensorstore.Context":
        """The TensorStore context that has this connection's source of keys and its limits on retries."""
        with self._context_lock:
            if self._context is None:
                self._context = self._new_context()
            return self._context

    def discard_context(self, context: "tensorstore.Context | None") -> None:
        """Has `context` replaced, unless another thread has done so. TensorStore keeps the keys that it first found."""
        with self._context_lock:
            if self._context is context:
                self._context = None

    def _new_context(self) -> "tensorstore.Context":
        import tensorstore

        # Without these, TensorStore waits for ever on a connection that has gone silent.
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            os.environ.setdefault("TENSORSTORE_CA_BUNDLE", bundle)
        retries = {"max_retries": 1, "initial_delay": "100ms", "max_delay": "1s"}
        # If TensorStore is left to search for keys, it prints an error for each place that has none.
        keys = {"type": _KEY_SOURCES.get(self._key_source, "default")}
        return tensorstore.Context({"aws_credentials": keys, "s3_request_retries": retries})

    @property
    def renews_keys(self) -> bool:
        """Whether the keys are a role's, which are fetched anew before they expire."""
        return self._key_source not in ("", *_FIXED_KEY_SOURCES)

    @property
    def may_fall_to_unsigned(self) -> bool:
        """Whether a denial of TensorStore's request may only mean that it could not fetch its keys just then.

        When it has to search for keys and finds none, it sends its requests unsigned. It always can use a web identity.
        """
        is_usable = self.has_served_tensorstore or self._key_source == "assume-role-with-web-identity"
        return is_usable and self._key_source not in _KEY_SOURCES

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
            if status == 416:
                return EOFError(url)
            if (status >= 500 and status not in (501, 507)) or status in (408, 429) or code in _RETRY_CODES:
                return Outage(f"HTTP {status}, {code}")
            if code == "ExpiredToken" and self.renews_keys:
                return KeysOutage("the role's keys have expired")
            if code in _WRONG_KEY_CODES:
                return InputError(f"S3 refuses the keys for {url} ({code}). {_CHECK_KEYS}")
            if status in (401, 403):
                return InputError(f"S3 denies access to {url} ({code}). {_CHECK_KEYS} Then check the bucket's policy.")
            error_class = UnsupportedError if status == 501 else InputError
            return error_class(f"S3 refuses a request for {url} (HTTP {status}, {code}). Check the store and the URL.")
        if self._is_failure_to_fetch_keys(cause):
            return KeysOutage("the role's keys cannot be fetched")
        if isinstance(cause, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return InputError(f"There are no keys, or only one of the two, for {url}. {_CHECK_KEYS}")
        lost = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        if isinstance(cause, (*lost, aiohttp.ClientError, ConnectionError, TimeoutError)):
            return Unanswered(type(cause).__name__)
        if isinstance(cause, exceptions.BotoCoreError | ValueError):
            reason = redact(str(cause)).partition("\n")[0][:200]
            return InputError(f"Cannot use {url}: {reason}. Check the AWS_* variables and ~/.aws/config.")
        return error  # Such as a full local disk.

    def _is_failure_to_fetch_keys(self, error: BaseException) -> bool:
        from botocore import exceptions

        if isinstance(error, exceptions.CredentialRetrievalError):
            return self._is_proven or error.kwargs.get("provider") == "container-role"
        # botocore has no class for keys that have already expired when they come.
        are_stale = isinstance(error, RuntimeError) and "still expired" in str(error)
        # It finds no keys at all when a machine's metadata service does not answer.
        return are_stale or (self._is_proven and isinstance(error, exceptions.NoCredentialsError))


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
            connections[name] = Bucket(name, prefix, is_proven=bool(connections) or is_restart())
        return connections[name]
