"""Rotary position embeddings (RoPE)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.config.model.rope import FACTOR_LISTS, ORIGINAL_LENGTH, yarn_gain
from maxtrn.errors import InputError
from maxtrn.kernels import compute


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """The cosines and sines for one batch, each `[batch, length, 1, rotated width / 2]`."""

    cos: jax.Array
    sin: jax.Array
    interleaved: bool = dataclasses.field(default=False, metadata={"static": True})

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates the start of each head of `x` `[batch, length, heads, head_dim]`, and leaves the rest as it is."""
        half = self.cos.shape[-1]
        rest = [] if 2 * half == x.shape[-1] else [2 * half]
        if self.interleaved:
            part, *unrotated = jnp.split(x, rest, axis=-1)
            first, second = jnp.unstack(part.reshape(*x.shape[:-1], half, 2), axis=-1)
            rotated = [jnp.stack(self._turn(first, second), axis=-1).reshape(part.shape)]
        else:
            first, second, *unrotated = jnp.split(x, [half, *rest], axis=-1)
            rotated = self._turn(first, second)
        return jnp.concatenate([*rotated, *unrotated], axis=-1).astype(x.dtype)

    def _turn(self, first: jax.Array, second: jax.Array) -> list[jax.Array]:
        return [first * self.cos - second * self.sin, second * self.cos + first * self.sin]


@dataclasses.dataclass(frozen=True, order=True)
class RotaryConfig:
    """Describes rotary positions. It is ordered because it is a key of `Context.rotations`, and JAX sorts keys.

    Attributes:
        width: How many values at the start of each head are rotated.
        theta: The base of the frequencies.
        scaling_type: The `rope_type` of `model.rope_scaling`.
        scaling_numbers: Its other keys and their values, as sorted pairs.
        interleaved: Whether each value is paired with its neighbour. If not, a value in the first half of the rotated
            part is paired with one in the second half, as in most of Transformers' models.
    """

    width: int
    theta: float = 10_000.0
    scaling_type: str = "default"
    scaling_numbers: tuple[tuple[str, Any], ...] = ()
    interleaved: bool = False

    def __post_init__(self) -> None:
        for key, value in self.scaling_numbers:
            if key in FACTOR_LISTS and len(value) != self.width // 2:
                raise InputError(
                    f"model.rope_scaling has {len(value)} numbers in {key}, and needs {self.width // 2}: "
                    "one for each pair of values that is rotated."
                )

    @classmethod
    def scaled(cls, width: int, theta: float, scaling: Mapping[str, Any], interleaved: bool = False) -> "RotaryConfig":
        """Returns the config for a `scaling` that is spelt as `model.rope_scaling` is."""
        numbers = {key: tuple(value) if isinstance(value, list) else value for key, value in scaling.items()}
        numbers.pop("rope_type", None)
        return cls(width, theta, scaling.get("rope_type", "default"), tuple(sorted(numbers.items())), interleaved)

    def rotation_at(self, positions: jax.Array, segments: jax.Array | None = None) -> Rotation:
        """Returns the rotation for `positions` `[batch, length]`.

        `longrope` depends on the length of each document, which `segments` tell. Without them, a row is one document.
        """
        frequencies: jax.Array | np.ndarray = self.frequencies()
        if self.scaling_type == "longrope":
            segments = jnp.zeros_like(positions) if segments is None else segments
            is_long = _in_longer_document(positions, segments, dict(self.scaling_numbers)[ORIGINAL_LENGTH])
            frequencies = jnp.where(is_long[:, :, None, None], self.frequencies(is_long=True), frequencies)
        angles = positions[:, :, None, None] * frequencies
        gain = self._gain()
        return Rotation(compute.once(gain * jnp.cos(angles)), compute.once(gain * jnp.sin(angles)), self.interleaved)

    def frequencies(self, is_long: bool = False) -> np.ndarray:
        """Returns the radians by which each pair turns from one position to the next, `[width / 2]`.

        Most scaling divides the low frequencies by `factor`. Those that turn many times within the original context
        length are kept, and those in between are interpolated.
        """
        numbers = dict(self.scaling_numbers)
        pairs = np.arange(self.width // 2)
        unscaled = self.theta ** -(2 * pairs / self.width)
        share_kept = np.zeros(len(pairs))
        if self.scaling_type == "longrope":
            return (unscaled / numbers["long_factor" if is_long else "short_factor"]).astype(np.float32)
        if self.scaling_type == "proportional":
            unscaled[int(numbers.get("partial_rotary_factor", 1) * self.width // 2) :] = 0
        elif self.scaling_type == "llama3":
            turns = numbers[ORIGINAL_LENGTH] * unscaled / math.tau
            share_kept = np.interp(turns, (numbers["low_freq_factor"], numbers["high_freq_factor"]), (0, 1))
        elif self.scaling_type == "yarn":
            first = max(self._pair_that_turns(numbers.get("beta_fast", 32)), 0)
            last = min(self._pair_that_turns(numbers.get("beta_slow", 1)), self.width - 1)
            if numbers.get("truncate", True):
                first = math.floor(first)
                last = math.ceil(last)
            share_kept = 1 - np.clip((pairs - first) / ((last - first) or 1e-3), 0, 1)
        return (unscaled * (share_kept + (1 - share_kept) / numbers.get("factor", 1))).astype(np.float32)

    def _pair_that_turns(self, turns: float) -> float:
        """Returns the (fractional) index of the pair that makes `turns` turns within the original context length."""
        original_length = dict(self.scaling_numbers)[ORIGINAL_LENGTH]
        return self.width / 2 * math.log(original_length / (turns * math.tau), self.theta)

    def _gain(self) -> float:
        """Returns the factor on the rotated values, which only `yarn` and `longrope` have."""
        numbers = dict(self.scaling_numbers)
        if "attention_factor" in numbers:
            return numbers["attention_factor"]
        if self.scaling_type == "longrope":
            return math.sqrt(1 + math.log(max(numbers["factor"], 1), numbers[ORIGINAL_LENGTH]))
        if self.scaling_type != "yarn":
            return 1.0
        factor = numbers["factor"]
        if "mscale" in numbers and "mscale_all_dim" in numbers:
            return yarn_gain(factor, numbers["mscale"]) / yarn_gain(factor, numbers["mscale_all_dim"])
        return yarn_gain(factor)


def _in_longer_document(positions: jax.Array, segments: jax.Array, length: int) -> jax.Array:
    """Returns whether each token's document has more than `length` tokens. All the arrays are `[batch, tokens]`.

    A row has room for only a few such documents, so they are found one at a time. That takes only maxima along the
    row, and so works on tokens in any order, on any mesh.
    """

    def mark_one_more(is_marked: jax.Array, _: None) -> tuple[jax.Array, None]:
        segment = jnp.where((positions >= length) & ~is_marked, segments, -1).max(1, keepdims=True)
        return is_marked | (segments == segment), None

    most_documents = max(1, positions.shape[1] // (length + 1))
    return jax.lax.scan(mark_one_more, jnp.zeros_like(segments, bool), length=most_documents)[0]
