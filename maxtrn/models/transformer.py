"""The transformer that every family is made of. `model.*` and a family's class attributes choose its parts."""

from typing import Any, ClassVar, NamedTuple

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
    NGrams,
    RMSNorm,
    Rotation,
    Stack,
    SwiGLU,
    constrain,
    parameter,
    probe,
    report,
)
from maxtrn.layers.ngrams import row_width
from maxtrn.models.base import LanguageModel, whole_rows, written
from maxtrn.parallel.zigzag import from_zigzag, in_zigzag_order, to_zigzag


def make_norm(shape: Shape) -> RMSNorm:
    return {"rms": RMSNorm, "layer": LayerNorm}[shape.norm](shape.width, shape.norm_eps)


class Lookups(NamedTuple):
    """What the blocks take from the tokens directly, each `[batch, length, ...]`."""

    embedded: jax.Array | None
    values: list[jax.Array]


class Memory(NamedTuple):
    """What `extend` keeps: every layer's keys and values, and the tokens `[batch, capacity]`."""

    layers: KVCache
    tokens: jax.Array


class Block(nnx.Module):
    def __init__(self, family: type["Transformer"], shape: Shape, rngs: nnx.Rngs) -> None:
        self.post_norm, self.parallel = family.post_norm, shape.parallel_residual
        # Each block adds twice to the residual stream, whose variance should not grow with depth.
        out_std = 0.0 if shape.zero_init else shape.init_std / (1 if family.post_norm else 2 * shape.layers) ** 0.5
        initial: dict[str, Any] = {"rngs": rngs, "std": shape.init_std, "out_std": out_std}
        self.attention_norm = make_norm(shape)
        self.attention = Attention(
            *(shape.width, shape.heads, shape.kv_heads, shape.head_dim),
            causal=family.causal,
            window=shape.sliding_window or None,
            bias=shape.attention_bias or family.qkv_bias,
            out_bias=shape.attention_bias,
            head_norm_eps=shape.norm_eps if family.head_norm or shape.qk_norm else None,
            dropout=shape.attention_dropout,
            adds_values=bool(shape.value_embeddings),
            **initial,
        )
        self.mlp_norm = make_norm(shape)
        self.mlp: Any
        if shape.experts:
            routing = shape.experts, shape.experts_per_token, shape.capacity_factor
            self.mlp = MixtureOfExperts(
                shape.width, shape.mlp_width, *routing, scales_lone_gate=family.scales_lone_gate, **initial
            )
        elif shape.activation == "swiglu" and not (shape.mlp_bias or shape.mlp_dropout):
            self.mlp = SwiGLU(shape.width, shape.mlp_width, **initial)
        else:
            self.mlp = MLP(
                shape.width,
                shape.mlp_width,
                shape.activation,
                bias=shape.mlp_bias,
                dropout=shape.mlp_dropout,
                **initial,
            )
        self.dropout = Dropout(shape.dropout, rngs=rngs)
        self.mix = parameter(jnp.array([1.0, 0.1]), (None,)) if shape.residual_scalars else None

    def __call__(
        self,
        x: jax.Array,
        cache: KVCache | None,
        rotation: Rotation | None,
        segments: jax.Array,
        lookups: Lookups | None = None,
        *,
        windowed: bool = True,
        table: int = 0,
    ) -> Any:
        if self.mix is not None and lookups:
            # In the stream's own type: fp32 scalars would widen it for every later block.
            kept, added = self.mix[...].astype(x.dtype)
            x = kept * x + added * lookups.embedded
        fed, values = (
            x if self.post_norm else self.attention_norm(x),
            lookups.values[table] if lookups and lookups.values else None,
        )
        attended, cache = self.attention(fed, rotation, segments, cache, values=values, windowed=windowed)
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

        def table(rows: int, std: float = shape.init_std, width: int = shape.width) -> Any:
            return Embedding(rows, width, rngs=rngs, std=std, cap=shape.logit_cap) if rows else None

        self.embedding: Embedding = table(shape.vocab_size)
        self.layers = Stack(lambda rngs: Block(type(self), shape, rngs), shape.layers, rngs=rngs)
        self.norm = make_norm(shape)
        self.head = (
            None
            if shape.tie_embeddings or shape.labels
            else table(shape.vocab_size, 0.0 if shape.zero_init else shape.init_std)
        )
        self.positions = None if shape.rotary_fraction else table(shape.max_positions)
        self.token_types = table(shape.token_types)
        self.classifier = table(len(shape.labels))
        self.dropout = Dropout(shape.embedding_dropout, rngs=rngs)
        rate = (0.0 if self.causal else shape.dropout) if shape.classifier_dropout is None else shape.classifier_dropout
        self.classifier_dropout = Dropout(rate if shape.labels else 0.0, rngs=rngs)
        self.ngrams = NGrams(shape.ngrams, shape.ngram_rows, shape.width, rngs=rngs) if shape.ngrams > 1 else None
        self.embedding_norm = make_norm(shape) if shape.embedding_norm else None
        values = shape.kv_heads * shape.head_dim
        self.values = nnx.List([table(shape.vocab_size, width=values) for _ in range(shape.value_embeddings)])
        self.window_pattern, self.residual_scalars = shape.window_pattern, shape.residual_scalars

    def hidden(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        cache: KVCache | None = None,
        types: jax.Array | None = None,
        hashes: list[jax.Array] | None = None,
    ) -> tuple[jax.Array, KVCache | None]:
        """The last layer's normalised output `[batch, length, width]` in the balanced order, and the updated cache.

        `hashes` are those of `ngrams`, where `tokens` are not the whole row.
        """
        if self.ngrams is not None:
            hashes = [to_zigzag(rows) for rows in hashes or self.ngrams.hashes(tokens, positions)]
        tokens, positions, segments = to_zigzag(tokens), to_zigzag(positions), to_zigzag(segments)
        x = self.embedding(tokens)
        if self.token_types is not None:
            last = len(self.token_types.table[...]) - 1
            x += self.token_types(jnp.zeros_like(tokens) if types is None else jnp.minimum(to_zigzag(types), last))
        if self.positions is not None:
            x += self.positions(positions)
        if self.ngrams is not None and hashes:
            x += self.ngrams(hashes)
        x = x if self.embedding_norm is None else self.embedding_norm(x)
        x = probe("embedding", self.dropout(self.norm(x) if self.post_norm else x))
        lookups = Lookups(x if self.residual_scalars else None, [table(tokens) for table in self.values])
        # Counted back from the last layer, so that it has the pattern's last letter at any depth.
        pattern, tables = self.window_pattern, max(1, len(self.values))
        kinds = [
            {"windowed": pattern[at % len(pattern)] == "S", "table": at % tables} for at in range(-self.layers.count, 0)
        ]
        rotation = (
            Rotation.at(positions, self.rotated, self.rope_theta, dict(self.rope_scaling)) if self.rotated else None
        )
        with in_zigzag_order():
            x, (cache, routing) = self.layers.scan(Block.__call__, x, cache, rotation, segments, lookups, kinds=kinds)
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
        return self.output.logits(from_zigzag(hidden, None), bias)

    def losses(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array) -> jax.Array:
        hidden, bias = self.for_tokens(self.hidden(tokens, positions, segments)[0])
        return from_zigzag(self.output.losses(hidden, to_zigzag(targets), bias))

    def summed_loss(
        self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if type(self).losses is not Transformer.losses:  # A subclass's own losses are the ones to learn from.
            return super().summed_loss(tokens, positions, segments, targets, weights)
        hidden, bias = self.for_tokens(self.hidden(tokens, positions, segments)[0])
        total, losses = self.output.summed_loss(hidden, to_zigzag(targets), to_zigzag(weights), bias)
        return total, from_zigzag(losses)

    def classify(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, types: jax.Array) -> jax.Array:
        # An encoder sums up a row in its first token. In a decoder, only the last has seen it all.
        place = (segments >= 0).sum(1, jnp.float32, keepdims=True) - 1 if self.causal else 0
        picked = to_zigzag(jnp.broadcast_to(jnp.arange(tokens.shape[1]) == place, tokens.shape).astype(jnp.float32))
        hidden = self.hidden(tokens, positions, segments, types=types)[0]
        pooled = constrain((hidden * picked[..., None]).sum(1).astype(hidden.dtype), "batch", "embed")
        pooled, bias = self.for_labels(pooled)
        return self.classifier.logits(self.classifier_dropout(pooled), bias)

    def new_cache(self, batch: int, capacity: int) -> Memory:
        count = self.layers.count
        empty = jnp.zeros((count, batch, capacity, self.kv_heads, self.head_dim), compute.activation_dtype())
        return Memory(KVCache(empty, empty, jnp.zeros((count, batch), jnp.int32)), super().new_cache(batch, capacity))

    def extend(self, cache: Memory, tokens: jax.Array, start: jax.Array, last: jax.Array) -> tuple[jax.Array, Any]:
        positions, segments = whole_rows(tokens)
        positions, layers = (
            start[:, None] + positions,
            cache.layers._replace(start=jnp.broadcast_to(start, cache.layers.start.shape)),
        )
        seen, hashes = written(cache.tokens, tokens, start), None
        if self.ngrams is not None:
            rows = jnp.arange(len(tokens))[:, None]
            hashes = [found[rows, positions] for found in self.ngrams.hashes(seen, whole_rows(seen)[0])]
        hidden, updated = self.hidden(tokens, positions, segments, layers, hashes=hashes)
        hidden, bias = self.for_tokens(hidden[jnp.arange(len(tokens)), last][:, None])
        return self.output.logits(hidden[:, 0], bias), cache._replace(layers=updated or layers, tokens=seen)

    @staticmethod
    def flops_per_token(shape: Shape, parameters: int, seq_len: int) -> float:
        # Looking up an embedding is no product. Attention counts in full, masked half too, as is usual.
        rows = shape.token_types + (0 if shape.rotary_fraction else shape.max_positions)
        rows += 0 if shape.tie_embeddings and not shape.labels else shape.vocab_size
        idle = shape.value_embeddings * shape.vocab_size * shape.kv_heads * shape.head_dim
        idle += (shape.ngrams - 1) * shape.ngram_rows * row_width(shape.width)
        idle += shape.layers * max(0, shape.experts - shape.experts_per_token) * 3 * shape.width * shape.mlp_width
        windows = {"S": min(seq_len, shape.sliding_window or seq_len), "L": seq_len}
        seen = sum(windows[letter] for letter in (shape.window_pattern * shape.layers)[-shape.layers :])
        return 6.0 * (parameters - rows * shape.width - idle) + 12.0 * shape.heads * shape.head_dim * seen
