"""For tests of data that other tools have written."""

from hypothesis import strategies as st

import maxtrn
from maxtrn.data.corpus import prepare
from maxtrn.data.streams import documents
from maxtrn.pretrained.resolving import resolve


def corpus_of(train, *overrides):
    return prepare(resolve(maxtrn.load_config("base", [f"data.train={train}", "data.holdout=0", *overrides])))


def documents_of(parts, window=2**16):
    return [ids.tolist() for part in parts for ids in documents(part.content, window)]


@st.composite
def damaged(draw, content):
    """`content` cut short, lengthened, or with one byte changed."""
    at, kind = draw(st.integers(0, len(content) - 1)), draw(st.integers(0, 5))
    if kind < 2:
        return content + bytes(draw(st.integers(1, 64))) if kind else content[:at]
    return content[:at] + bytes([content[at] ^ draw(st.integers(1, 255))]) + content[at + 1 :]
