"""The upper limits of counts and sizes. Each is well above what any real job has, and stops a slip of the keyboard."""

import math
from collections.abc import Mapping

from maxtrn.errors import InputError

MAX_COUNT = 10**12  # Of an interval or a cap, which takes no memory. A huge one is a common way to say "never".
MAX_SECONDS = 10**9
MAX_LAYERS = 2**12
MAX_WIDTH = 2**17
MAX_HEADS = 2**12
MAX_EXPERTS = 2**14
MAX_VOCABULARY = 2**24
MAX_POSITIONS = 2**30
MAX_SEQ_LEN = 2**24
MAX_ROWS = 2**20
MAX_NEW_TOKENS = 2**20  # That are generated for one prompt.
MAX_SHOTS = 2**10  # The solved examples before a benchmark's question.
MAX_DEVICES = 2**20
MAX_CPU_DEVICES = 2**12  # In one process. Each has threads of its own.

MAX_BATCH_TOKENS = 2**33
MAX_PARAMETERS = 10**14


def check_product(factors: Mapping[str, int], most: int, unit: str) -> None:
    """Refuses settings, given by their keys, whose product is over `most` of `unit`."""
    product = math.prod(factors.values())
    if product > most:
        named = " x ".join(f"{key}={factor}" for key, factor in factors.items() if factor > 1)
        raise InputError(f"{named} is {product:,} {unit}, and the limit is {most:,}. Lower one of them.")
