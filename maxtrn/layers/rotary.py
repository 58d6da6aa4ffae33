"""Rotary position embeddings (RoPE)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.kernels import compute


class Rotation(NamedTuple):
    """The cosines and sines for one batch, each `[batch, length, 1, rotated width / 2]`."""

    cos: jax.Array
    sin: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """Rotates `x` `[batch, length, heads, head_dim]`.

        As in Transformers, a value in the first half of the rotated part is paired with one in the second half. The
        values after the rotated part are left as they are.
        """
        half = self.cos.shape[-1]
        cuts = [half] if 2 * half == x.shape[-1] else [half, 2 * half]
        first, second, *unrotated = jnp.split(x, cuts, axis=-1)
        rotated = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate([*rotated, *unrotated], axis=-1).astype(x.dtype)


@dataclasses.dataclass(frozen=True, order=True)
class RotaryConfig:
    """Describes rotary positions. It is ordered because it is a key of `Context.rotations`, and JAX sorts keys.

    Attributes:
        width: How many values at the start of each head are rotated.
        theta: The base of the frequencies.
        scaling_type: The `rope_type` of `model.rope_scaling`.
        scaling_numbers: Its other keys and their values, as sorted pairs.
    """

    width: int
    theta: float = 10_000.0
    scaling_type: str = "default"
    scaling_numbers: tuple[tuple[str, float], ...] = ()

    @classmethod
    def scaled(cls, width: int, theta: float, scaling: Mapping[str, str | float]) -> "RotaryConfig":
        """Returns the config for a `scaling` that is spelt as `model.rope_scaling` is."""
        numbers = sorted((key, float(value)) for key, value in scaling.items() if key != "rope_type")
        return cls(width, theta, str(scaling.get("rope_type", "default")), tuple(numbers))

    def rotation_at(self, positions: jax.Array) -> Rotation:
        """Returns the rotation for `positions` `[batch, length]`."""
        angles = positions[:, :, None, None] * self._frequencies()
        gain = self._gain()
        return Rotation(compute.once(gain * jnp.cos(angles)), compute.once(gain * jnp.sin(angles)))

    def _frequencies(self) -> np.ndarray:
        """Returns the radians by which each pair turns from one position to the next, `[width / 2]`.

        Scaling divides the low frequencies by `factor`. Those that turn many times within the original context
        length are kept, and those in between are interpolated.
        """
        numbers = dict(self.scaling_numbers)
        unscaled = self.theta ** -(np.arange(0, self.width, 2) / self.width)
        if self.scaling_type == "llama3":
            turns = numbers["original_max_position_embeddings"] * unscaled / math.tau
            share_kept = np.interp(turns, (numbers["low_freq_factor"], numbers["high_freq_factor"]), (0, 1))
        elif self.scaling_type == "yarn":
            first = max(math.floor(self._pair_that_turns(numbers.get("beta_fast", 32))), 0)
            last = min(math.ceil(self._pair_that_turns(numbers.get("beta_slow", 1))), self.width - 1)
            ramp = (np.arange(self.width // 2) - first) / ((last - first) or 1e-3)
            share_kept = 1 - np.clip(ramp, 0, 1)
        else:
            share_kept = np.zeros(self.width // 2)
        return (unscaled * (share_kept + (1 - share_kept) / numbers.get("factor", 1))).astype(np.float32)

    def _pair_that_turns(self, turns: float) -> float:
        """Returns the (fractional) index of the pair that makes `turns` turns within the original context length."""
        original_length = dict(self.scaling_numbers)["original_max_position_embeddings"]
        return self.width / 2 * math.log(original_length / (turns * math.tau), self.theta)

    def _gain(self) -> float:
        """Returns the factor on the rotated values, which only YaRN has."""
        if self.scaling_type != "yarn":
            return 1.0
        numbers = dict(self.scaling_numbers)
        return numbers.get("attention_factor", 1 + 0.1 * math.log(max(numbers["factor"], 1)))
