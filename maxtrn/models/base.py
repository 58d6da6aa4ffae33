"""What the trainer asks of a language model."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.presets import Shape
from maxtrn.errors import InputError
from maxtrn.models.mapping import Architecture


class LanguageModel(nnx.Module):
    """The base of registered models, which are built as `Model(shape, rngs=rngs, **model.options)`.

    Only `__call__` must be written. The other methods have defaults that go through it.
    """

    causal: ClassVar[bool] = True  # False for an encoder, whose tokens also see later ones.
    defaults: ClassVar[Mapping[str, Any]] = {}  # The `model.*` settings in which a registered model is not Llama.
    hugging_face: ClassVar[Architecture | None] = None
    heads: ClassVar[tuple[str, ...]] = ()  # The attributes that one task has and another lacks.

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

    def summed_loss(
        self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The sum of `losses` times `weights` `[batch, length]`, and those losses. Only the sum needs a gradient."""
        losses = self.losses(tokens, positions, segments, targets)
        return (weights * losses).sum(), losses

    def new_cache(self, batch: int, capacity: int) -> Any:
        """An empty memory of `capacity` tokens for `extend`. By default it is the tokens themselves."""
        return jnp.zeros((batch, capacity), jnp.int32)

    def extend(self, cache: Any, tokens: jax.Array, start: jax.Array, last: jax.Array) -> tuple[jax.Array, Any]:
        """Add `tokens` `[batch, length]` to `cache`, each row's at its own index in `start` `[batch]`.

        Returns the logits `[batch, vocabulary]` that follow each row's token `last` `[batch]`, and the new cache.
        """
        cache = written(cache, tokens, start)
        return self(cache, *whole_rows(cache))[jnp.arange(len(cache)), start + last], cache

    def classify(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, types: jax.Array) -> jax.Array:
        """Logits `[batch, labels]` of rows that are one example each. `types` is 1 in a pair's second text."""
        raise InputError(f"{type(self).__name__} has no classify(), so train.objective cannot be classify.")

    @classmethod
    def exported_as(cls, shape: Shape) -> type["LanguageModel"]:
        """The family whose `hugging_face` describes this one at `shape`."""
        return cls

    @staticmethod
    def flops_per_token(shape: Shape, parameters: int, seq_len: int) -> float:
        """FLOPs to train on one token, forward and backward, for MFU."""
        return 6.0 * parameters


def whole_rows(tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Positions and segments for `tokens` `[batch, length]` whose rows are one document each."""
    return jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), jnp.zeros_like(tokens)


def written(rows: jax.Array, tokens: jax.Array, start: jax.Array) -> jax.Array:
    """`rows` `[batch, capacity]` with `tokens` `[batch, length]` put in, each row's at its index in `start`."""
    return jax.vmap(lambda row, new, at: jax.lax.dynamic_update_slice(row, new, (at,)))(rows, tokens, start)
