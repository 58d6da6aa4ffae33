"""What the trainer asks of a language model."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.presets import Shape


class LanguageModel(nnx.Module):
    """The base of registered models, which are built as `Model(shape, rngs=rngs, **model.options)`.

    Only `__call__` must be written. The other methods have defaults that go through it.
    """

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        """Logits `[batch, length, vocabulary]` for the token after each of `tokens`.

        All three arguments are `[batch, length]` integers. `positions` counts from 0 in each segment,
        and a token may attend only to earlier ones with the same value in `segments`. Padding has -1.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a __call__(tokens, positions, segments).")

    def losses(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array) -> jax.Array:
        """Cross entropy of `targets` in nats, `[batch, length]`."""
        log_probabilities = jax.nn.log_softmax(self(tokens, positions, segments).astype(jnp.float32))
        is_target = jnp.arange(log_probabilities.shape[-1]) == targets[..., None]
        return -jnp.where(is_target, log_probabilities, 0).sum(-1)

    def new_cache(self, batch: int, capacity: int) -> Any:
        """An empty memory of `capacity` tokens for `extend`. By default it is the tokens themselves."""
        return jnp.zeros((batch, capacity), jnp.int32)

    def extend(self, cache: Any, tokens: jax.Array, start: jax.Array, last: jax.Array) -> tuple[jax.Array, Any]:
        """Add `tokens` `[batch, length]` to `cache` at index `start`.

        Returns the logits `[batch, vocabulary]` that follow `tokens[:, last]`, and the new cache.
        """
        cache = jax.lax.dynamic_update_slice_in_dim(cache, tokens, start, axis=1)
        return self(cache, *whole_rows(cache))[:, start + last], cache

    @staticmethod
    def flops_per_token(shape: Shape, parameters: int, seq_len: int) -> float:
        """FLOPs to train on one token, forward and backward, for MFU."""
        return 6.0 * parameters


def whole_rows(tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Positions and segments for `tokens` `[batch, length]` whose rows are one document each."""
    return jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), jnp.zeros_like(tokens)
