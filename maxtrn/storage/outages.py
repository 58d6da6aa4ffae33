"""Waits out an outage of S3, of the source of its keys, or of the Hugging Face Hub."""

import math
import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from maxtrn.errors import InputError, TrainingError
from maxtrn.logs import log

T = TypeVar("T")

_PATIENCE_VARIABLE = "MAXTRN_S3_PATIENCE"
_SEPARATE_OUTAGES_SECONDS = 300  # Failures that are further apart than this are not one outage.


class Outage(Exception):
    """A request failed in a way that may pass, so it is worth repeating."""


class Unanswered(Outage):
    """An outage in which the server gave no reply at all."""


def patience() -> float:
    """Returns for how many seconds the requests to a service that has once answered are retried."""
    text = os.environ.get(_PATIENCE_VARIABLE) or "900"
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", text):
        raise InputError(f"{_PATIENCE_VARIABLE}={text:.40} must be a number of seconds, as in 900.")
    return float(text)


class Service:
    """The outages of one service. Many requests meet the same outage, and share one warning and one time limit.

    Args:
        name: What a message calls the service, at the start of a sentence.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        # These are times on the monotonic clock.
        self._started: float | None = None  # None while the service is up.
        self._last_failure = 0.0
        self._last_warning = -math.inf

    @property
    def is_down(self) -> bool:
        """Whether the latest request of this process met an outage."""
        return self._started is not None

    def patiently(self, what: object, attempt: Callable[[], T], before_retry: Callable[[], None] = lambda: None) -> T:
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
                if self._started is None or now - self._last_failure > _SEPARATE_OUTAGES_SECONDS:
                    self._started = now
                self._last_failure = now
                failing_since = min(failing_since, self._started or now)  # Another thread may have just reset it.
                if now - failing_since >= patience():
                    raise TrainingError(
                        f"{self._name} has failed for {now - failing_since:.0f} s, at {what} ({outage}). Run the "
                        f"command again when it is back, or raise {_PATIENCE_VARIABLE}."
                    ) from None
                if now - self._last_warning > 60:
                    self._last_warning = now
                    log.warning(
                        f"{self._name} is failing, at {what} ({outage}). Trying again for up to {patience():g} s."
                    )
            else:
                self._started = None
                return result
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 10)
            before_retry()
