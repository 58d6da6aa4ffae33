"""Decides whether a column or a key that maxtrn does not read may be left unread.

Ids and other metadata may. Text or a mask may not, because the user would then train on something else than they mean.
"""

import difflib
import functools
import re
from collections.abc import Iterator

from maxtrn.storage.files import JsonValue

_METADATA_WORDS = """
    id ids idx index uid uuid guid hash sha key name names source sources src origin dataset subset split url link
    path file filename license licence language lang locale date time timestamp created updated model models
    generator author annotator category categories class domain topic topics subject tag tags type kind level
    difficulty quality score scores rating ratings rank length count num version meta metadata info service services
    unnamed subcategory subtopic subdomain
""".split()
_MASK_WORDS = "mask masks masked loss train trainable training learn weight weights labels skip ignore".split()
# What a column of text is usually called. One word in such a column is text too.
_TEXT_NAMES = """
    prompt instruction question query input context completion response output answer chosen rejected system text
    content value messages conversations history reasoning thinking thought rationale document documents passage
    sentence premise hypothesis tools functions problem solution explanation hint code choices options word a b c d e
""".split()
# Two words, a call or an equation, or a run of a script that has no spaces.
_PROSE = re.compile(r"\w\W*\s\W*\w|\w[(=]\S|[\u0e00-\u0eff\u3040-\u9fff]{4}")


def texts_in(value: JsonValue) -> Iterator[str]:
    """Yields the strings in a value, at any depth. Of a turn, that is not its role."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "from", "type", "id"):
                yield from texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)


def may_be_mask(name: str, value: JsonValue) -> bool:
    """Returns whether a value may say which parts of a row are not to be learned."""
    is_flags = isinstance(value, list) and len(value) > 1 and all(item in (0, 1, -100) for item in value)
    if value is None or _kind(name) == "metadata":
        return False
    skips_nothing = value is False and _words(name)[0] in ("skip", "ignore")
    return is_flags or (_kind(name) == "mask" and not skips_nothing)


def texts_to_learn(name: str, value: JsonValue, any_word: bool = False) -> list[str]:
    """Returns the texts in a value that may be meant for the model. With `any_word`, a single word may be one."""
    kind = _kind(name)
    if kind == "metadata":
        return []
    texts = [text for text in texts_in(value) if text.strip()]
    # Several words side by side may be the choices of a question.
    is_text = kind == "text" or any_word or (isinstance(value, list) and len(texts) > 1)
    return texts if is_text else [text for text in texts if _PROSE.search(text)]


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache(maxsize=1024)
def _kind(name: str) -> str:
    """Returns what a column's name suggests: `metadata`, `mask`, `text` or `unknown`."""
    words = _words(name)
    if not words or words[-1] in _METADATA_WORDS or words[0] in ("score", "num", "n", "label", "meta", "metadata"):
        return "metadata"
    if any(word in _MASK_WORDS for word in words):
        return "mask"
    return "text" if difflib.get_close_matches("_".join(words), _TEXT_NAMES, n=1, cutoff=0.8) else "unknown"
