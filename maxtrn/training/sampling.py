"""Continuing a sequence, a token at a time."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.parallel.layout import Layout


@functools.partial(jax.jit, static_argnames=("model", "layout", "compute", "capacity"), donate_argnames="cache")
def _extend(
    model: ModelDef,
    layout: Layout | None,
    compute: Compute,
    capacity: int,
    weights: Any,
    cache: Any,
    tokens: Any,
    start: Any,
    last: Any,
) -> Any:
    with running(layout and layout.for_any_rows(), compute):
        module = model.bind(*weights)
        return module.extend(module.new_cache(1, capacity) if cache is None else cache, tokens, start, last)


def _on_host(logits: jax.Array) -> np.ndarray:
    """Every process draws the same token, so each needs all the logits."""
    return np.asarray(logits if logits.is_fully_addressable else process_allgather(logits, tiled=True), np.float64)


def sample(
    model: ModelDef,
    weights: tuple[Arrays, Arrays],
    compute: Compute,
    prompt: Sequence[int],
    *,
    capacity: int,
    allowed: np.ndarray,
    temperature: float,
    seed: int,
    layout: Layout | None = None,
) -> Iterator[int]:
    """Tokens after `prompt`, without end, drawn from the ids in `allowed`.

    The model sees at most `capacity` tokens. When its cache is full it starts again from the last half.
    """
    extend = functools.partial(_extend, model, layout, compute, capacity, weights)
    random, window, cache = np.random.default_rng(seed), list(prompt[-capacity:]), None
    while True:
        if cache is None:
            # Padded to a power of two, so that few lengths are ever compiled.
            padded = min(capacity, 1 << (len(window) - 1).bit_length())
            logits, cache = extend(
                None, np.array([window + [0] * (padded - len(window))], np.int32), 0, len(window) - 1
            )
        else:
            logits, cache = extend(cache, np.array([window[-1:]], np.int32), len(window) - 1, 0)
        scores = _on_host(logits)[0, allowed]
        if temperature:
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            scores = scores + temperature * random.gumbel(size=len(scores))
        window.append(int(allowed[scores.argmax()]))
        yield window[-1]
        if len(window) > capacity:
            window, cache = window[-max(1, capacity // 2) :], None
