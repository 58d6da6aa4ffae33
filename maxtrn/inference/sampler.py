"""Continues sequences of token ids, one token at a time."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from maxtrn.errors import InputError
from maxtrn.hardware.programs import Program
from maxtrn.kernels.compute import Compute, running
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.parallel.layout import Layout

Weights = tuple[Arrays, Arrays]  # The trained arrays, and the frozen ones.
Cache = Any  # Whatever the model's `new_cache` returns.


@functools.partial(jax.jit, static_argnames=("model", "layout", "compute", "capacity"), donate_argnames="cache")
def _extend(
    model: ModelDef,
    layout: Layout | None,
    compute: Compute,
    capacity: int,
    weights: Weights,
    cache: Cache,
    tokens: jax.Array,
    start: jax.Array,
    last: jax.Array,
) -> tuple[jax.Array, Cache]:
    """Runs the model's `extend`, on a new cache of `capacity` tokens if `cache` is None."""
    with running(layout and layout.for_any_rows(), compute):
        module = model.bind(*weights)
        return module.extend(module.new_cache(len(tokens), capacity) if cache is None else cache, tokens, start, last)


def sampling_program(model: ModelDef, weights: Weights, compute: Compute, layout: Layout, capacity: int) -> Program:
    """Returns the program that takes one token into a new cache."""
    start = np.zeros(1, np.int32)
    extend = jax.jit(functools.partial(_extend, model, layout, compute, capacity))
    return Program(extend, (weights, None, start[None], start, start), {})


def _on_host(logits: jax.Array) -> np.ndarray:
    """Returns all of `logits` on the host. Every process draws the same token, so each needs them all."""
    return np.asarray(logits if logits.is_fully_addressable else process_allgather(logits, tiled=True), np.float64)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """How a token is drawn. `top_k` 0 and `top_p` 1 keep every token, and `temperature` 0 takes the likeliest."""

    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0):
            raise InputError(f"temperature and top_k must be 0 or more, not {self.temperature} and {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def narrowed(self, logits: np.ndarray) -> np.ndarray:
        """`logits` `[vocabulary]`, with minus infinity for the tokens that `top_k`, and then `top_p`, rule out."""
        if 0 < self.top_k < len(logits):
            logits = np.where(logits >= np.partition(logits, -self.top_k)[-self.top_k], logits, -np.inf)
        if self.top_p < 1:
            ranked = np.sort(logits)[::-1]
            mass = np.exp((ranked - ranked[0]) / self.temperature).cumsum()
            logits = np.where(logits >= ranked[mass.searchsorted(self.top_p * mass[-1])], logits, -np.inf)
        return logits

    def draw(self, logits: np.ndarray, random: np.random.Generator) -> int:
        """Returns the index of a token that is drawn from `logits` `[vocabulary]`."""
        if self.temperature:
            # The largest of the logits plus Gumbel noise is a draw from their softmax.
            logits = self.narrowed(logits) + self.temperature * random.gumbel(size=len(logits))
        return int(logits.argmax())


def power_of_two(length: int) -> int:
    """Rounds `length` up to a power of two. Lengths are padded to these, so that few are ever compiled."""
    return 1 << (length - 1).bit_length()


def sample(
    model: ModelDef,
    weights: Weights,
    compute: Compute,
    prompts: Sequence[Sequence[int]],
    *,
    capacity: int,
    allowed: np.ndarray,
    sampler: Sampler,
    seeds: Sequence[int | Sequence[int] | None],
    layout: Layout | None = None,
) -> Iterator[list[int]]:
    """Yields the next token after each of `prompts`, without end, drawn from the ids in `allowed`.

    The model sees at most `capacity` tokens. A row whose cache is full starts again from its last half.
    """
    extend = functools.partial(_extend, model, layout, compute, capacity, weights)
    randoms = [np.random.default_rng(seed) for seed in seeds]
    windows = [list(ids[-capacity:]) for ids in prompts]
    cache = None
    while True:
        last = np.array([len(window) - 1 for window in windows], np.int32)
        if cache is None:
            # Padding comes after a row's own tokens, which never see it, and is written over as the row grows.
            padded = min(capacity, power_of_two(int(last.max()) + 1))
            tokens = np.array([window + [0] * (padded - len(window)) for window in windows], np.int32)
            logits, cache = extend(None, tokens, 0 * last, last)
        else:
            logits, cache = extend(cache, np.array([window[-1:] for window in windows], np.int32), last, 0 * last)
        for window, scores, random in zip(windows, _on_host(logits)[:, allowed], randoms, strict=True):
            window.append(int(allowed[sampler.draw(scores, random)]))
            if len(window) > capacity:
                window[:] = window[-max(1, capacity // 2) :]
                cache = None
        yield [window[-1] for window in windows]
