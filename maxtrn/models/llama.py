"""Llama: pre-norm blocks of rotary grouped-query attention and SwiGLU, or a mixture of SwiGLU experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.presets import Shape
from maxtrn.kernels import compute
from maxtrn.layers import (
    Attention,
    Embedding,
    KVCache,
    MixtureOfExperts,
    RMSNorm,
    Rotation,
    Stack,
    SwiGLU,
    probe,
    report,
)
from maxtrn.models.base import LanguageModel, whole_rows
from maxtrn.parallel.ordering import balance, in_balanced_order, unbalance


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        # Each block adds twice to the residual stream, whose variance should not grow with depth.
        std, out_std = shape.init_std, shape.init_std / (2 * shape.layers) ** 0.5
        self.attention_norm = RMSNorm(shape.width, shape.norm_eps)
        self.attention = Attention(
            shape.width, shape.heads, shape.kv_heads, shape.head_dim, rngs=rngs, std=std, out_std=out_std
        )
        self.mlp_norm = RMSNorm(shape.width, shape.norm_eps)
        sizes = {"width": shape.width, "hidden": shape.mlp_width, "rngs": rngs, "std": std, "out_std": out_std}
        routing = {"experts": shape.experts, "k": shape.experts_per_token, "capacity_factor": shape.capacity_factor}
        self.mlp: Any = MixtureOfExperts(**sizes, **routing) if shape.experts else SwiGLU(**sizes)  # type: ignore[arg-type]

    def __call__(self, x: jax.Array, cache: KVCache | None, rotation: Rotation, segments: jax.Array) -> Any:
        attended, cache = self.attention(self.attention_norm(x), rotation, segments, cache)
        x = x + probe("attention", attended)
        normed = self.mlp_norm(x)
        mixed, routing = (
            self.mlp(normed, segments >= 0) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(normed), None)
        )
        return x + probe("mlp", mixed), (cache, routing)


class Llama(LanguageModel):
    def __init__(self, shape: Shape, *, rngs: nnx.Rngs) -> None:
        self.kv_heads, self.head_dim, self.rope_theta = shape.kv_heads, shape.head_dim, shape.rope_theta
        self.balance_weight, self.router_z_weight = shape.balance_weight, shape.router_z_weight

        def table() -> Embedding:
            return Embedding(shape.vocab_size, shape.width, rngs=rngs, std=shape.init_std)

        self.embedding = table()
        self.layers = Stack(lambda rngs: Block(shape, rngs), shape.layers, rngs=rngs)
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.head = None if shape.tie_embeddings else table()

    def hidden(
        self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        """The last layer's normalised output `[batch, length, width]` in the balanced order, and the updated cache."""
        tokens, positions, segments = balance(tokens), balance(positions), balance(segments)
        x = probe("embedding", self.embedding(tokens))
        rotation = Rotation.at(positions, self.head_dim, self.rope_theta)
        with in_balanced_order():
            x, (cache, routing) = self.layers.scan(Block.__call__, x, cache, rotation, segments)
        if routing:
            report("balance_loss", routing.balance_loss.mean(0), self.balance_weight)
            report("router_z_loss", routing.router_z_loss.mean(0), self.router_z_weight)
            report("dropped_tokens", routing.dropped_tokens.mean(0))
        return probe("norm", self.norm(x)), cache

    @property
    def output(self) -> Embedding:
        return self.embedding if self.head is None else self.head

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        return self.output.logits(unbalance(self.hidden(tokens, positions, segments)[0], None))

    def losses(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array) -> jax.Array:
        return unbalance(self.output.losses(self.hidden(tokens, positions, segments)[0], balance(targets)))

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        empty = jnp.zeros(
            (self.layers.count, batch, capacity, self.kv_heads, self.head_dim), compute.activation_dtype()
        )
        return KVCache(empty, empty, jnp.zeros(self.layers.count, jnp.int32))

    def extend(
        self, cache: KVCache, tokens: jax.Array, start: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, KVCache | None]:
        positions, segments = whole_rows(tokens)
        cache = cache._replace(start=jnp.full_like(cache.start, start))
        hidden, updated = self.hidden(tokens, start + positions, segments, cache)
        return self.output.logits(hidden[:, last]), updated

    @staticmethod
    def flops_per_token(shape: Shape, parameters: int, seq_len: int) -> float:
        # Looking up an embedding is no product. Attention counts in full, masked half too, as is usual.
        looked_up = 0 if shape.tie_embeddings else shape.vocab_size * shape.width
        idle = shape.layers * max(0, shape.experts - shape.experts_per_token) * 3 * shape.width * shape.mlp_width
        return 6.0 * (parameters - looked_up - idle) + 12.0 * shape.layers * shape.heads * shape.head_dim * seq_len
