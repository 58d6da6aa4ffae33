"""The transformer that every built-in family is made of.

To read Llama's forward pass, start at `Transformer.__call__` and go down to the end of `Block`. The parts behind an
`if` are options of other families, or speedrun techniques, and Llama leaves them all off.
"""

import dataclasses
import math
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.model.rope import longest_short_document
from maxtrn.config.presets import Shape
from maxtrn.errors import InputError
from maxtrn.kernels.attention import cache_was_empty
from maxtrn.kernels.divergence import Factors
from maxtrn.layers import Context, Dropout, Embedding, LayerConfig, RMSNorm, constrain, parameter, probe
from maxtrn.layers.configs import MixerCache
from maxtrn.layers.grouping import Group, find_groups, find_kinds
from maxtrn.layers.ngrams import NGrams
from maxtrn.layers.norm import NORMS
from maxtrn.layers.stack import MixedStack
from maxtrn.models.base import LanguageModel, SharedPrompts, in_each_row, whole_rows, write_tokens
from maxtrn.models.layer_configs import default_layer_configs, refuse_default_block_settings, training_flops
from maxtrn.models.mapping import Weight, for_groups
from maxtrn.models.remembering import by_shape
from maxtrn.parallel.zigzag import from_zigzag, in_zigzag_order, to_zigzag


class Tokens(NamedTuple):
    """A model's input. Each array is `[batch, length]`, and `LanguageModel.__call__` describes the first three."""

    ids: jax.Array
    positions: jax.Array
    segments: jax.Array
    types: jax.Array | None = None  # 1 in the second text of a pair.
    ngram_hashes: Sequence[jax.Array] = ()


class Head(NamedTuple):
    """The parts of the logits `inputs @ table.T + bias`. They stay apart so that a loss need not hold the logits."""

    table: Embedding
    inputs: jax.Array
    bias: jax.Array | None = None


class DecodingCache(NamedTuple):
    layers: list[MixerCache]  # For each group of layers, their caches, stacked.
    tokens: jax.Array  # `[batch, capacity]`


class Transformer(LanguageModel):
    """A model in three parts: `embed`, `blocks` and `apply_head`. Training, scoring and sampling all go through them.

    A family is a subclass. It may set the attributes below, override `layer_configs` to choose each layer's mixer and
    MLP, and override any of the three parts. If it overrides `__call__`, training and sampling go through that, and so
    hold all the logits and keep no cache. With `model.labels`, a classifier replaces the head that predicts tokens.

    Attributes:
        block: The family's own block, if it has one. It is built and called as `Block` is.
        accepts: The settings of the default block that the family's own block implements too. It refuses the rest.
        post_norm: Whether the default block normalises after each sum. `norm` then acts on the embeddings.
        qkv_bias: Whether the queries, keys and values have biases even without `model.attention_bias`.
        head_norm: Whether each head's queries and keys are normalised even without `model.qk_norm`.
        scales_lone_gate: As for `MixtureOfExperts`.

    Example:
        >>> @maxtrn.register_model("every_fourth_unrotated")
        ... class Family(Transformer):
        ...     @classmethod
        ...     def layer_configs(cls, shape):
        ...         layers = super().layer_configs(shape)
        ...         layers[3::4] = [layer.with_mixer(rotary=None) for layer in layers[3::4]]
        ...         return layers
    """

    heads: ClassVar[tuple[str, ...]] = ("head", "classifier")
    block: ClassVar[Callable[..., nnx.Module] | None] = None
    accepts: ClassVar[tuple[str, ...]] = ()
    post_norm: ClassVar[bool] = False
    qkv_bias: ClassVar[bool] = False
    head_norm: ClassVar[bool] = False
    scales_lone_gate: ClassVar[bool] = False

    def __init__(self, shape: Shape, *, rngs: nnx.Rngs) -> None:
        if shape.sliding_window and not self.causal:
            raise InputError(f"model.sliding_window needs a decoder, which {shape.name} is not. Set it to 0.")
        if self.block is not None:
            refuse_default_block_settings(shape, self.accepts)

        def table(rows: int, std: float = shape.init_std, width: int = shape.width) -> Embedding:
            return Embedding(rows, width, rngs=rngs, std=std, cap=shape.logit_cap)

        # The parts draw their random keys in this order, so another order would give a seed other initial weights.
        self.embedding = table(shape.vocab_size)
        self.configs = tuple(self.layer_configs(shape))
        self.layers = MixedStack(lambda config, rngs: self.make_block(config, shape, rngs), self.configs, rngs=rngs)
        self.norm = make_norm(shape)
        has_own_head = not shape.tie_embeddings and not shape.labels
        self.head = table(shape.vocab_size, 0.0 if shape.zero_init else shape.init_std) if has_own_head else None
        self.positions = None if shape.rotary_fraction else table(shape.max_positions)
        self.token_types = table(shape.token_types) if shape.token_types else None
        self.classifier = table(len(shape.labels)) if shape.labels else None
        self.dropout = Dropout(shape.embedding_dropout, rngs=rngs)
        self.classifier_dropout = Dropout(_classifier_dropout_rate(shape, self.causal), rngs=rngs)
        self.ngrams = NGrams(shape.ngrams, shape.ngram_rows, shape.width, rngs=rngs) if shape.ngrams > 1 else None
        self.embedding_norm = make_norm(shape) if shape.embedding_norm else None
        value_width = shape.kv_heads * shape.head_dim
        self.values = nnx.List([table(shape.vocab_size, width=value_width) for _ in range(shape.value_embeddings)])
        self.residual_scalars = shape.residual_scalars
        self.longest_short_document = longest_short_document(shape.rope_scaling)

    @classmethod
    def layer_configs(cls, shape: Shape) -> list[LayerConfig]:
        """Returns the mixer and the MLP of each layer, from first to last."""
        attributes = ("causal", "post_norm", "qkv_bias", "head_norm", "scales_lone_gate")
        return default_layer_configs(shape, **{name: getattr(cls, name) for name in attributes})

    @classmethod
    def make_block(cls, config: LayerConfig, shape: Shape, rngs: nnx.Rngs) -> nnx.Module:
        """Returns one layer with random weights."""
        default = PostNormBlock if cls.post_norm else Block
        return (cls.block or default)(config, shape, rngs=rngs)

    @classmethod
    def weights_by_group(cls, shape: Shape, weights: Sequence[Weight]) -> list[Weight]:
        """Returns `weights`, which name the arrays of any layer, for the groups in which the layers are stored.

        A family whose layers may have unlike parameters must pass its list through this.
        """
        return for_groups(weights, _groups(cls, shape))

    @classmethod
    def flops_per_token(cls, shape: Shape, parameters: int, seq_len: int) -> float:
        return training_flops(shape, cls.layer_configs(shape), parameters, seq_len)

    def losses(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array) -> jax.Array:
        head = self.apply_head(self.hidden_states(Tokens(tokens, positions, segments)))
        return from_zigzag(head.table.losses(head.inputs, to_zigzag(targets), head.bias))

    def summed_loss(
        self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, targets: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        head = self.apply_head(self.hidden_states(Tokens(tokens, positions, segments)))
        total, losses = head.table.summed_loss(head.inputs, to_zigzag(targets), to_zigzag(weights), head.bias)
        return total, from_zigzag(losses)

    def log_probabilities(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        targets: jax.Array,
        temperature: float = 1.0,
        shared: SharedPrompts | None = None,
    ) -> jax.Array:
        # `longrope` rotates a prompt's tokens by the length of the whole row, which each completion changes.
        if shared is None or tokens.shape[1] > (self.longest_short_document or math.inf):
            head = self.apply_head(self.hidden_states(Tokens(tokens, positions, segments)))
            return -from_zigzag(head.table.losses(head.inputs, to_zigzag(targets), head.bias, temperature))

        # As in sampling, each prompt fills a cache once. Its last token goes with the completion, which it predicts.
        start = shared.lengths - 1
        prompts = tokens[:: shared.copies, : -shared.max_tokens]
        cache = self.new_cache(len(prompts), tokens.shape[1])
        _, cache = self._extended(cache, prompts, jnp.zeros(len(prompts), jnp.int32), start[:: shared.copies] - 1)
        by_layer = jax.tree.map(lambda array: jnp.repeat(array, shared.copies, axis=1), cache.layers)
        cache = DecodingCache(by_layer, jnp.repeat(cache.tokens, shared.copies, axis=0))

        places = start[:, None] + jnp.arange(shared.max_tokens)
        new_tokens, new_targets = (jnp.take_along_axis(array, places, 1) for array in (tokens, targets))
        hidden, _ = self._extended(cache, new_tokens, start, (segments >= 0).sum(1) - shared.lengths)
        head = self.apply_head(hidden)
        losses = head.table.losses(head.inputs, new_targets, head.bias, temperature)
        return write_tokens(jnp.zeros(tokens.shape, losses.dtype), -losses, start)

    def classify(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, types: jax.Array) -> jax.Array:
        # An encoder sums up a row in its first token. In a decoder, only the last token has seen the whole row.
        index = (segments >= 0).sum(1, jnp.float32, keepdims=True) - 1 if self.causal else 0
        is_summary = jnp.broadcast_to(jnp.arange(tokens.shape[1]) == index, tokens.shape)
        hidden = self.hidden_states(Tokens(tokens, positions, segments, types))
        pooled = (hidden * to_zigzag(is_summary.astype(jnp.float32))[..., None]).sum(1).astype(hidden.dtype)
        head = self.apply_classifier(constrain(pooled, "batch", "embed"))
        return head.table.logits(self.classifier_dropout(head.inputs), head.bias)

    def classify_segments(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array, count: int) -> jax.Array:
        following = jnp.pad(segments[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
        is_summary = segments != following if self.causal else positions == 0
        summarised = to_zigzag(jnp.where(is_summary, segments, -1))
        hidden = self.hidden_states(Tokens(tokens, positions, segments))
        picks = (summarised[..., None] == jnp.arange(count)).astype(hidden.dtype)  # [batch, length, count]
        pooled = jnp.einsum("blc,blw->bcw", picks, hidden, precision="highest")
        head = self.apply_classifier(constrain(pooled.reshape(-1, pooled.shape[-1]), "batch", "embed"))
        return head.table.logits(self.classifier_dropout(head.inputs), head.bias).reshape(len(tokens), count, -1)

    def apply_classifier(self, pooled: jax.Array) -> Head:
        """Returns what makes the logits of the classes from `pooled` `[batch, width]`."""
        assert self.classifier is not None, "Only a model with model.labels has a classifier."
        return Head(self.classifier, pooled)

    def new_cache(self, batch: int, capacity: int) -> DecodingCache:
        def for_group(layers: tuple[int, ...]) -> MixerCache:
            one_layer = self.configs[layers[0]].mixer.init_cache(batch, capacity)
            return jax.tree.map(lambda array: jax.lax.broadcast(array, (len(layers),)), one_layer)

        caches = [for_group(group.layers) for group in self.layers.groups]
        return DecodingCache(caches, super().new_cache(batch, capacity))

    def extend(
        self, cache: DecodingCache, tokens: jax.Array, start: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, DecodingCache]:
        hidden, cache = self._extended(cache, tokens, start, last)
        head = self.apply_head(in_each_row(hidden, last)[:, None])
        return head.table.logits(head.inputs[:, 0], head.bias), cache

    def _filled(self, tokens: jax.Array, last: jax.Array, capacity: int) -> tuple[jax.Array, DecodingCache]:
        with cache_was_empty(True):
            return super()._filled(tokens, last, capacity)

    def _extended(
        self, cache: DecodingCache, tokens: jax.Array, start: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, DecodingCache]:
        """Does what `extend` does, but returns the head's input for every new token, `[batch, length, width]`."""
        offsets, _ = whole_rows(tokens)
        inputs = Tokens(tokens, start[:, None] + offsets, segments=jnp.where(offsets <= last[:, None], 0, -1))
        all_tokens = write_tokens(cache.tokens, tokens, start)
        if self.ngrams is not None:  # An n-gram may begin among the tokens of an earlier call.
            hashes = self.ngrams.hashes(all_tokens, *whole_rows(all_tokens))
            inputs = inputs._replace(ngram_hashes=[in_each_row(table, inputs.positions) for table in hashes])
        hidden, caches = self.blocks(self.embed(inputs), inputs, cache.layers)
        return hidden, DecodingCache(caches, all_tokens)

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        head = self.apply_head(self.hidden_states(Tokens(tokens, positions, segments)))
        return head.table.logits(from_zigzag(head.inputs, None), head.bias)

    def logit_factors(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> Factors:
        head = self.apply_head(self.hidden_states(Tokens(tokens, positions, segments)))
        return head.table.factors(head.inputs, head.bias)

    def hidden_states(self, tokens: Tokens) -> jax.Array:
        """Returns the input of the head, `[batch, length, width]`. Under `mesh.context` it is in zigzag order."""
        if self.ngrams is not None:
            tokens = tokens._replace(ngram_hashes=self.ngrams.hashes(tokens.ids, tokens.positions, tokens.segments))
        tokens = jax.tree.map(to_zigzag, tokens)
        hidden, _ = self.blocks(self.embed(tokens), tokens)
        return hidden

    def embed(self, tokens: Tokens) -> jax.Array:
        """Returns the residual stream `[batch, length, width]` that enters the first layer."""
        x = self.embedding(tokens.ids)
        if self.token_types is not None:
            types = jnp.zeros_like(tokens.ids) if tokens.types is None else tokens.types
            x += self.token_types(jnp.minimum(types, len(self.token_types.table[...]) - 1))
        if self.positions is not None:
            x += self.positions(tokens.positions)
        if self.ngrams is not None:
            x += self.ngrams(tokens.ngram_hashes)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x)
        if self.post_norm:
            x = self.norm(x)
        return probe("embedding", self.dropout(x))

    def blocks(
        self, x: jax.Array, tokens: Tokens, caches: list[MixerCache] | None = None
    ) -> tuple[jax.Array, list[MixerCache]]:
        """Passes `x` through every layer and the final norm. Returns the result, and the updated `caches`.

        The layers run scanned, unrolled or as a pipeline, as the config says.
        """
        context = self.make_context(x, tokens)
        extras = self.layer_extras(x, tokens)
        groups = self.layers.groups
        inputs = [
            (cache, jax.tree.map(lambda *arrays: jnp.stack(arrays), *(extras[layer] for layer in group.layers)))
            for group, cache in zip(groups, caches or [None] * len(groups), strict=True)
        ]
        with in_zigzag_order():
            x, caches = self.layers.scan(_apply_block, x, inputs, context, carried=self._carried_shapes(x, caches))
        if not self.post_norm:
            x = self.norm(x)
        return probe("norm", x), caches

    def make_context(self, embeddings: jax.Array, tokens: Tokens) -> Context:
        """Returns what all the layers share. It is computed once, before the first of them."""
        extras = {f"values.{index}": table(tokens.ids) for index, table in enumerate(self.values)}
        if self.residual_scalars:
            extras["embeddings"] = embeddings
        rotaries = sorted({config.mixer.rotary for config in self.configs if config.mixer.rotary is not None})
        rotations = {rotary: rotary.rotation_at(tokens.positions, tokens.segments) for rotary in rotaries}
        return Context(tokens.positions, tokens.segments, rotations, extras)

    def layer_extras(self, embeddings: jax.Array, tokens: Tokens) -> list[dict[str, jax.Array]]:
        """Returns, for each layer, the `[batch, ...]` arrays that it alone finds in `context.extras`, by name."""
        return [{}] * len(self.configs)

    def _carried_shapes(self, x: jax.Array, caches: list[MixerCache] | None) -> dict[str, Any]:
        shapes: dict[str, Any] = {}
        for index, group in enumerate(self.layers.groups):
            cache = None if caches is None else jax.tree.map(_one_layers_shape, caches[index])
            for mixer in dict.fromkeys(self.configs[layer].mixer for layer in group.layers):
                shapes |= mixer.carried_shapes(len(x), x.shape[1], cache)
        return shapes

    def apply_head(self, hidden: jax.Array) -> Head:
        """Returns what makes the logits of the tokens from `hidden` `[batch, length, width]`."""
        return Head(self.embedding if self.head is None else self.head, hidden)


@by_shape
def _groups(family: type[Transformer], shape: Shape) -> tuple[Group, ...]:
    kinds = find_kinds(lambda config, rngs: family.make_block(config, shape, rngs), family.layer_configs(shape))
    return find_groups(kinds)


def _one_layers_shape(stacked: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(stacked.shape[1:], stacked.dtype)


def _apply_block(
    block: Any,
    x: jax.Array,
    layer_input: tuple[MixerCache, dict[str, jax.Array]],
    context: Context,
    carried: MutableMapping[str, Any],
) -> tuple[jax.Array, MixerCache]:
    cache, extras = layer_input
    return block(x, dataclasses.replace(context, extras=context.extras | extras, carried=carried), cache)


class Block(nnx.Module):
    """The default layer. It adds the mixer's output to the residual stream, and then the MLP's.

    Each of the two reads the stream through a norm of its own. The mixer is named `attention`, whatever it is.
    """

    def __init__(self, config: LayerConfig, shape: Shape, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = make_norm(shape)
        self.attention = config.mixer.build(rngs)
        self.mlp_norm = make_norm(shape)
        self.mlp = config.mlp.build(rngs)
        self.dropout = Dropout(shape.dropout, rngs=rngs)
        self.parallel_residual = shape.parallel_residual
        self.mix = parameter(jnp.array([1.0, 0.1]), (None,)) if shape.residual_scalars else None

    def __call__(self, x: jax.Array, context: Context, cache: MixerCache) -> tuple[jax.Array, MixerCache]:
        """Returns the new residual stream for `x` `[batch, length, width]`, and the mixer's updated cache."""
        x = self.mix_with_embeddings(x, context)
        attended, cache = self.attention(self.attention_norm(x), context, cache)
        y = x + probe("attention", self.dropout(attended))
        transformed = self.mlp(self.mlp_norm(x if self.parallel_residual else y), context.is_token)
        return y + probe("mlp", self.dropout(transformed)), cache

    def mix_with_embeddings(self, x: jax.Array, context: Context) -> jax.Array:
        """Returns `x`, or with `model.residual_scalars` a learned mix of `x` and the embeddings."""
        if self.mix is None:
            return x
        # The scalars take the stream's type. In fp32 they would widen it for every later layer.
        stream_weight, embedding_weight = self.mix[...].astype(x.dtype)
        return stream_weight * x + embedding_weight * context.extras["embeddings"]


class PostNormBlock(Block):
    """The default layer with `post_norm`, as in BERT. Each norm acts on the stream after a sum."""

    def __call__(self, x: jax.Array, context: Context, cache: MixerCache) -> tuple[jax.Array, MixerCache]:
        x = self.mix_with_embeddings(x, context)
        attended, cache = self.attention(x, context, cache)
        y = self.attention_norm(x + probe("attention", self.dropout(attended)))
        transformed = self.mlp(x if self.parallel_residual else y, context.is_token)
        return self.mlp_norm(y + probe("mlp", self.dropout(transformed))), cache


def make_norm(shape: Shape) -> RMSNorm:
    """Returns the norm of the residual stream that `model.norm` names."""
    return NORMS[shape.norm](shape.width, shape.norm_eps)


def _classifier_dropout_rate(shape: Shape, causal: bool) -> float:
    if not shape.labels:
        return 0.0
    if shape.classifier_dropout is not None:
        return shape.classifier_dropout
    return 0.0 if causal else shape.dropout
