"""Llama: pre-norm blocks of rotary grouped-query attention and SwiGLU."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.presets import Shape
from maxtrn.kernels import compute
from maxtrn.layers import Attention, Embedding, KVCache, RMSNorm, Rotation, Stack, SwiGLU, probe
from maxtrn.models.base import LanguageModel, whole_rows


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        # Each block adds twice to the residual stream, whose variance should not grow with depth.
        std, out_std = shape.init_std, shape.init_std / (2 * shape.layers) ** 0.5
        self.attention_norm = RMSNorm(shape.width, shape.norm_eps)
        self.attention = Attention(
            shape.width, shape.heads, shape.kv_heads, shape.head_dim, rngs=rngs, std=std, out_std=out_std
        )
        self.mlp_norm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = SwiGLU(shape.width, shape.mlp_width, rngs=rngs, std=std, out_std=out_std)

    def __call__(
        self, x: jax.Array, rotation: Rotation, segments: jax.Array, cache: KVCache | None
    ) -> tuple[jax.Array, KVCache | None]:
        attended, cache = self.attention(self.attention_norm(x), rotation, segments, cache)
        x = x + probe("attention", attended)
        return x + probe("mlp", self.mlp(self.mlp_norm(x))), cache


class Llama(LanguageModel):
    def __init__(self, shape: Shape, *, rngs: nnx.Rngs) -> None:
        self.kv_heads, self.head_dim, self.rope_theta = shape.kv_heads, shape.head_dim, shape.rope_theta

        def table() -> Embedding:
            return Embedding(shape.vocab_size, shape.width, rngs=rngs, std=shape.init_std)

        self.embedding = table()
        self.layers = Stack(lambda rngs: Block(shape, rngs), shape.layers, rngs=rngs)
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        self.head = None if shape.tie_embeddings else table()

    def hidden(
        self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, cache: KVCache | None = None
    ) -> tuple[jax.Array, KVCache | None]:
        """The last layer's normalised output `[batch, length, width]`, and the updated cache."""
        rotation = Rotation.at(positions, self.head_dim, self.rope_theta)
        x = probe("embedding", self.embedding(tokens))
        x, cache = self.layers.scan(lambda block, x, cache: block(x, rotation, segments, cache), x, cache)
        return probe("norm", self.norm(x)), cache

    @property
    def output(self) -> Embedding:
        return self.embedding if self.head is None else self.head

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        return self.output.logits(self.hidden(tokens, positions, segments)[0])

    def losses(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array) -> jax.Array:
        return self.output.losses(self.hidden(tokens, positions, segments)[0], targets)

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
        return 6.0 * (parameters - looked_up) + 12.0 * shape.layers * shape.heads * shape.head_dim * seq_len
