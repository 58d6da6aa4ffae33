"""The transformer that every family is made of. `model.*` and a family's class attributes choose its parts."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.presets import Shape
from maxtrn.errors import InputError
from maxtrn.kernels import compute
from maxtrn.layers import (
    MLP,
    Attention,
    Dropout,
    Embedding,
    KVCache,
    LayerNorm,
    MixtureOfExperts,
    RMSNorm,
    Rotation,
    Stack,
    SwiGLU,
    constrain,
    probe,
    report,
)
from maxtrn.models.base import LanguageModel, whole_rows
from maxtrn.parallel.ordering import balance, in_balanced_order, unbalance


def make_norm(shape: Shape) -> RMSNorm:
    return {"rms": RMSNorm, "layer": LayerNorm}[shape.norm](shape.width, shape.norm_eps)


class Block(nnx.Module):
    def __init__(self, family: type["Transformer"], shape: Shape, rngs: nnx.Rngs) -> None:
        self.post_norm, self.parallel = family.post_norm, shape.parallel_residual
        # Each block adds twice to the residual stream, whose variance should not grow with depth.
        out_std = shape.init_std / (1 if family.post_norm else 2 * shape.layers) ** 0.5
        initial: dict[str, Any] = {"rngs": rngs, "std": shape.init_std, "out_std": out_std}
        self.attention_norm = make_norm(shape)
        self.attention = Attention(
            *(shape.width, shape.heads, shape.kv_heads, shape.head_dim),
            causal=family.causal,
            window=shape.sliding_window or None,
            bias=shape.attention_bias or family.qkv_bias,
            out_bias=shape.attention_bias,
            head_norm_eps=shape.norm_eps if family.head_norm else None,
            dropout=shape.attention_dropout,
            **initial,
        )
        self.mlp_norm = make_norm(shape)
        self.mlp: Any
        if shape.experts:
            routing = shape.experts, shape.experts_per_token, shape.capacity_factor
            self.mlp = MixtureOfExperts(
                shape.width, shape.mlp_width, *routing, scales_lone_gate=family.scales_lone_gate, **initial
            )
        elif shape.activation == "swiglu" and not shape.mlp_bias:
            self.mlp = SwiGLU(shape.width, shape.mlp_width, **initial)
        else:
            self.mlp = MLP(shape.width, shape.mlp_width, shape.activation, bias=shape.mlp_bias, **initial)
        self.dropout = Dropout(shape.dropout, rngs=rngs)

    def __call__(self, x: jax.Array, cache: KVCache | None, rotation: Rotation | None, segments: jax.Array) -> Any:
        attended, cache = self.attention(x if self.post_norm else self.attention_norm(x), rotation, segments, cache)
        y = x + probe("attention", self.dropout(attended))
        y = self.attention_norm(y) if self.post_norm else y
        fed = x if self.parallel else y
        fed = fed if self.post_norm else self.mlp_norm(fed)
        mixed, routing = (
            self.mlp(fed, segments >= 0) if isinstance(self.mlp, MixtureOfExperts) else (self.mlp(fed), None)
        )
        y = y + probe("mlp", self.dropout(mixed))
        return self.mlp_norm(y) if self.post_norm else y, (cache, routing)


class Transformer(LanguageModel):
    """With `model.labels` it has a classifier in place of the head that predicts tokens."""

    heads: ClassVar[tuple[str, ...]] = ("head", "classifier")
    post_norm: ClassVar[bool] = False  # Norms follow each sum, and `norm` the embeddings instead of the last block.
    qkv_bias: ClassVar[bool] = False  # Queries, keys and values have biases even without `model.attention_bias`.
    head_norm: ClassVar[bool] = False  # Each head's queries and keys are normalised.
    scales_lone_gate: ClassVar[bool] = False  # As for `MixtureOfExperts`.

    def __init__(self, shape: Shape, *, rngs: nnx.Rngs) -> None:
        if shape.sliding_window and not self.causal:
            raise InputError(f"model.sliding_window needs a decoder, which {shape.name} is not. Set it to 0.")
        self.kv_heads, self.head_dim, self.rope_theta = shape.kv_heads, shape.head_dim, shape.rope_theta
        self.rotated, self.rope_scaling = int(shape.head_dim * shape.rotary_fraction), tuple(shape.rope_scaling.items())
        self.balance_weight, self.router_z_weight = shape.balance_weight, shape.router_z_weight

        def table(rows: int) -> Any:
            return Embedding(rows, shape.width, rngs=rngs, std=shape.init_std) if rows else None

        self.embedding: Embedding = table(shape.vocab_size)
        self.layers = Stack(lambda rngs: Block(type(self), shape, rngs), shape.layers, rngs=rngs)
        self.norm = make_norm(shape)
        self.head = None if shape.tie_embeddings or shape.labels else table(shape.vocab_size)
        self.positions = None if shape.rotary_fraction else table(shape.max_positions)
        self.token_types = table(shape.token_types)
        self.classifier = table(len(shape.labels))
        self.dropout = Dropout(shape.embedding_dropout, rngs=rngs)
        rate = (0.0 if self.causal else shape.dropout) if shape.classifier_dropout is None else shape.classifier_dropout
        self.classifier_dropout = Dropout(rate if shape.labels else 0.0, rngs=rngs)

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        cache: KVCache | None = None,
        types: jax.Array | None = None,
    ) -> tuple[jax.Array, KVCache | None]:
        """The last layer's normalised output `[batch, length, width]` in the balanced order, and the updated cache."""
        tokens, positions, segments = balance(tokens), balance(positions), balance(segments)
        x = self.embedding(tokens)
        if self.token_types is not None:
            last = len(self.token_types.table[...]) - 1
            x += self.token_types(jnp.zeros_like(tokens) if types is None else jnp.minimum(balance(types), last))
        if self.positions is not None:
            x += self.positions(positions)
        x = probe("embedding", self.dropout(self.norm(x) if self.post_norm else x))
        rotation = (
            Rotation.at(positions, self.rotated, self.rope_theta, dict(self.rope_scaling)) if self.rotated else None
        )
        with in_balanced_order():
            x, (cache, routing) = self.layers.scan(Block.__call__, x, cache, rotation, segments)
        if routing:
            report("balance_loss", routing.balance_loss.mean(0), self.balance_weight)
            report("router_z_loss", routing.router_z_loss.mean(0), self.router_z_weight)
            report("dropped_tokens", routing.dropped_tokens.mean(0))
        return probe("norm", x if self.post_norm else self.norm(x)), cache

    @property
    def output(self) -> Embedding:
        return self.embedding if self.head is None else self.head

    def for_tokens(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """What the output table multiplies `[batch, length, width]`, and the logits' bias."""
        return hidden, None

    def for_labels(self, pooled: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """What the classifier multiplies `[batch, width]`, and the logits' bias."""
        return pooled, None

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        hidden, bias = self.for_tokens(self.hidden(tokens, positions, segments)[0])
        return self.output.logits(unbalance(hidden, None), bias)

    def losses(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array) -> jax.Array:
        hidden, bias = self.for_tokens(self.hidden(tokens, positions, segments)[0])
        return unbalance(self.output.losses(hidden, balance(targets), bias))

    def classify(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, types: jax.Array) -> jax.Array:
        # An encoder sums up a row in its first token. In a decoder, only the last has seen it all.
        place = (segments >= 0).sum(1, jnp.float32, keepdims=True) - 1 if self.causal else 0
        picked = balance(jnp.broadcast_to(jnp.arange(tokens.shape[1]) == place, tokens.shape).astype(jnp.float32))
        hidden = self.hidden(tokens, positions, segments, types=types)[0]
        pooled = constrain((hidden * picked[..., None]).sum(1).astype(hidden.dtype), "batch", "embed")
        pooled, bias = self.for_labels(pooled)
        return self.classifier.logits(self.classifier_dropout(pooled), bias)

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        count = self.layers.count
        empty = jnp.zeros((count, batch, capacity, self.kv_heads, self.head_dim), compute.activation_dtype())
        return KVCache(empty, empty, jnp.zeros((count, batch), jnp.int32))

    def extend(
        self, cache: KVCache, tokens: jax.Array, start: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, KVCache | None]:
        positions, segments = whole_rows(tokens)
        cache = cache._replace(start=jnp.broadcast_to(start, cache.start.shape))
        hidden, updated = self.hidden(tokens, start[:, None] + positions, segments, cache)
        hidden, bias = self.for_tokens(hidden[jnp.arange(len(tokens)), last][:, None])
        return self.output.logits(hidden[:, 0], bias), updated

    @staticmethod
    def flops_per_token(shape: Shape, parameters: int, seq_len: int) -> float:
        # Looking up an embedding is no product. Attention counts in full, masked half too, as is usual.
        rows = shape.token_types + (0 if shape.rotary_fraction else shape.max_positions)
        rows += 0 if shape.tie_embeddings and not shape.labels else shape.vocab_size
        idle = shape.layers * max(0, shape.experts - shape.experts_per_token) * 3 * shape.width * shape.mlp_width
        seen = min(seq_len, shape.sliding_window or seq_len)
        return (
            6.0 * (parameters - rows * shape.width - idle) + 12.0 * shape.layers * shape.heads * shape.head_dim * seen
        )
