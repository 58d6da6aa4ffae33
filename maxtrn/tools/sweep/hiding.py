"""Hides a sweep's secrets, and the strings of `data.options`, in a way that still tells its trials apart."""

import dataclasses
import functools
import hashlib
import json
import secrets
from collections.abc import Iterable
from typing import Any

from maxtrn.redaction import (
    hide_source_strings,
    redact_log,
    redact_setting,
    redact_settings,
    secrets_in,
    source_strings,
)
from maxtrn.tools.sweep.settings import Settings

_SHORTEST_SECRET = 8  # Replacing a shorter value would garble a message.


@functools.cache
def _tag(text: str, salt: str) -> str:
    """Returns 8 hex digits. The hash is salted and slow, as for a password, so each guess at `text` is costly."""
    return hashlib.scrypt(json.dumps(text).encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=4).hex()


@dataclasses.dataclass
class Hider:
    """Turns settings into the form in which a sweep records, compares and shows them.

    A string of `data.options` becomes `***` and a tag, as in `***5f3a09c1`. What is known to be a secret has no part in
    the tag, so nothing of it is kept, and a sweep goes on after its key has been replaced.

    Attributes:
        salt: The sweep's own, so that a tag means nothing elsewhere.
        tagged: The varied keys whose values differ only in a secret. There the secret does count towards the tag.
    """

    salt: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))
    tagged: list[str] = dataclasses.field(default_factory=list)

    def hide(self, value: Any, key: str = "") -> Any:
        """Returns settings or a point, or else the value of `key`, as the sweep records them."""
        if isinstance(value, dict):
            return {redact_settings(name): self.hide(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, key) for item in value]
        shown = redact_settings(value, key)
        is_tagged = any(f"{key}.".startswith(f"{tagged}.") for tagged in self.tagged)
        identity = value if is_tagged else redact_setting(key, value)
        return shown if identity == shown else f"{shown}{_tag(identity, self.salt)}"

    def tell_apart(self, key: str, values: Iterable[Any]) -> None:
        """Sees to it that no two of the `values` of a varied `key` are recorded alike."""
        distinct = {json.dumps(value): value for value in values}
        if len({json.dumps(self.hide(value, key)) for value in distinct.values()}) < len(distinct):
            self.tagged.append(key)


def redact_message(message: str, settings: Settings) -> str:
    """Hides the secrets in an error message, which may also quote those of `settings`, or their `data.options`."""
    message = hide_source_strings(message, source_strings(settings))
    keys = sorted((key for key in secrets_in(settings) if len(key) >= _SHORTEST_SECRET), key=len, reverse=True)
    return redact_log(redact_log(message, keys))
