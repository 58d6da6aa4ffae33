"""The output head and cross entropy as one operation, so that large logits are never held whole."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.config.schema import KernelsConfig
from maxtrn.kernels import compute
from maxtrn.kernels.dispatch import choose
from maxtrn.kernels.matmul import gathered_as, product, summed_products
from maxtrn.kernels.operation import Backend, Operation, Passes
from maxtrn.parallel.layout import Axes, mesh_axes, own_part, per_device, shards

_MASKED = -1e30
# cuBLAS has its fast kernels only for sizes that are multiples of this, which GPT-2's vocabulary is not.
_GPU_ALIGNMENT = 8

Pair = tuple[jax.Array, jax.Array]


def capped(logits: jax.Array, cap: float) -> jax.Array:
    """`logits` squashed to lie within `cap` of 0. A `cap` of 0 is none."""
    return cap * jnp.tanh(logits / cap) if cap else logits


@jax.named_scope("loss")
def cross_entropy(hidden: jax.Array, table: jax.Array, targets: jax.Array, cap: float = 0.0) -> jax.Array:
    """The loss in nats `[batch, length]` of `targets` under the logits `capped(hidden @ table.T, cap)`.

    Args:
        hidden: `[batch, length, width]`.
        table: `[vocabulary, width]`.
        targets: `[batch, length]` token ids.
    """
    head = _ShardedHead(hidden, table, targets, cap)

    def local(*arrays: jax.Array) -> Any:
        results = head.backend(*head.own_arrays(*arrays), **head.options)
        return tuple(result.reshape(*arrays[2].shape, 1) for result in results)

    # Each piece of the vocabulary gives its own log-sum-exp, and the target's logit if it has it.
    log_sums, picked = per_device(local, head.axes, head.piece_axes)(*head.arrays)
    return jax.nn.logsumexp(log_sums, axis=-1) - picked.sum(-1)


@jax.named_scope("loss")
def summed_cross_entropy(
    hidden: jax.Array, table: jax.Array, targets: jax.Array, weights: jax.Array, cap: float = 0.0
) -> Pair:
    """The sum of `cross_entropy` times `weights` `[batch, length]`, and the losses. Only the sum has a gradient.

    With the weights known, a chunk's gradients can be made while its logits are at hand. `cross_entropy` has to make
    the logits again, which is a fourth product with the table.
    """
    head, weights = _ShardedHead(hidden, table, targets, cap), jax.lax.stop_gradient(weights)
    softmax = head.backend.passes
    if softmax is None or head.chunks == 1:
        losses = cross_entropy(hidden, table, targets, cap)
        return (weights * losses).sum(), jax.lax.stop_gradient(losses)

    def local(weights: jax.Array, *arrays: jax.Array) -> Pair:
        how = _How(softmax, cap, head.chunks, mesh_axes("vocab"))
        share, losses = _summed(how, *head.own_arrays(*arrays), weights.reshape(-1))
        return share.reshape(1, 1, 1), jax.lax.stop_gradient(losses).reshape(weights.shape)

    run = per_device(local, (head.token_axes, *head.axes), [head.piece_axes, head.token_axes])
    shares, losses = run(weights, *head.arrays)
    return shares.sum(), jax.lax.stop_gradient(losses)


class _ShardedHead:
    """The loss's arrays, how the mesh divides them, and the back end for one device's part."""

    def __init__(self, hidden: jax.Array, table: jax.Array, targets: jax.Array, cap: float) -> None:
        self._vocabulary, pieces = len(table), shards("vocab")
        self._padding = -len(table) % (pieces * (_GPU_ALIGNMENT if compute.device().platform == "gpu" else 1))
        table = jnp.pad(gathered_as(table, ("vocab", "embed"), compute.operand_dtype()), ((0, self._padding), (0, 0)))
        self.arrays = hidden, table, targets, jnp.arange(len(table))
        # Devices that do not share the vocabulary can share the tokens instead.
        vocab = "vocab" if pieces > 1 else None
        self.token_axes: Axes = ("batch", "seq" if pieces > 1 else "residual")
        self.piece_axes: Axes = (*self.token_axes, vocab)
        self.axes: list[Axes] = [(*self.token_axes, None), (vocab, None), self.token_axes, (vocab,)]
        self.options: dict[str, Any] = {"cap": cap} if cap else {}  # A kernel with no cap still serves other models.
        shapes = jax.eval_shape(self.own_arrays, *map(own_part, self.arrays, self.axes))
        self.backend: Backend = choose(LOSS, *shapes, **self.options)
        self.chunks = _chunk_count(*shapes[:2])

    def own_arrays(self, hidden: jax.Array, table: jax.Array, targets: jax.Array, ids: jax.Array) -> Any:
        """What a back end takes, from one device's part of `arrays`."""
        real = ids < self._vocabulary if self._padding else None
        return hidden.reshape(-1, hidden.shape[-1]), table, targets.reshape(-1) - ids[0], real


def chunk_bytes(kernels: KernelsConfig, platform: str) -> float:
    """The most logits to hold at once. Each chunk costs a pass over the table, but Neuron has little room."""
    return (kernels.loss_chunk_mib or (128 if platform == "neuron" else 512)) * 2**20


def _chunk_count(hidden: Any, table: Any) -> int:
    tokens, most = hidden.shape[0], chunk_bytes(compute.current().kernels, compute.device().platform)
    return min(tokens, math.ceil(tokens * table.shape[0] * 4 / most))


class _How(NamedTuple):
    softmax: Passes
    cap: float
    chunks: int
    vocabulary_axes: tuple[str, ...] = ()  # Of the mesh.


def in_chunks(
    softmax: Passes, hidden: jax.Array, table: jax.Array, targets: jax.Array, real: jax.Array | None, cap: float = 0.0
) -> Pair:
    """Log-sum-exp of the logits `[tokens]`, and the logit of each target, 0 if it is not in `table`.

    `real` `[vocabulary]` is false for rows of `table` that are padding. `softmax.forward(logits, targets)` gives
    those two and what it would keep; `softmax.backward(kept, targets, d_log_sum, d_picked)`, the logits' gradient.
    """
    how = _How(softmax, cap, _chunk_count(hidden, table))
    return (_score_whole if how.chunks == 1 else _score_in_chunks)(how, hidden, table, targets, real)


def _score(how: _How, hidden: jax.Array, table: jax.Array, targets: jax.Array, real: Any) -> tuple[Pair, Any]:
    """The log-sum-exp and the target's logit of one chunk, and what `_gradients` needs."""
    logits = capped(product("td,vd->tv", hidden, table), how.cap)
    log_sum, picked, kept = how.softmax.forward(logits if real is None else jnp.where(real, logits, _MASKED), targets)
    return (log_sum, picked), (hidden, table, targets, kept, logits if how.cap else None)


def _gradients(how: _How, saved: Any, cotangents: Pair) -> Pair:
    """Those of one chunk's `hidden` and of the table, in fp32."""
    hidden, table, targets, kept, logits = saved
    d_logits = how.softmax.backward(kept, targets, *cotangents)
    if how.cap:
        d_logits *= 1 - (logits / how.cap) ** 2
    return product("tv,vd->td", d_logits, table), summed_products(d_logits, hidden)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _score_whole(how: _How, hidden: jax.Array, table: jax.Array, targets: jax.Array, real: Any) -> Pair:
    return _score(how, hidden, table, targets, real)[0]


def _score_whole_backward(how: _How, saved: Any, cotangents: Pair) -> Any:
    d_hidden, d_table = _gradients(how, saved, cotangents)
    return d_hidden.astype(saved[0].dtype), d_table.astype(saved[1].dtype), None, None


_score_whole.defvjp(_score, _score_whole_backward)


def _loop_over_chunks(
    how: _How, arrays: Any, by_token: Any = (), cotangents: Callable[[Pair, Any], Pair] | None = None
) -> tuple[Pair, Any]:
    """Score `arrays`, which are `(hidden, table, targets, real)`, a chunk of tokens at a time.

    Returns the scores, and the gradients of `hidden` and `table` if there is `cotangents(scores, by_token)` to give
    those of each chunk's scores.
    """
    hidden, table, targets, real = arrays
    tokens, chunks = len(hidden), how.chunks
    narrow_table = table.astype(compute.operand_dtype())  # Once, and not in every turn of the loop.

    def split(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, -tokens % chunks), *[(0, 0)] * (x.ndim - 1)]).reshape(chunks, -1, *x.shape[1:])

    def one_chunk(d_table: Any, chunk: Any) -> Any:
        own_hidden, own_targets, own_by_token = chunk
        scores, saved = _score(how, own_hidden, narrow_table, own_targets, real)
        if cotangents is None:
            return None, (scores, None)
        d_hidden, own_d_table = _gradients(how, saved, cotangents(scores, own_by_token))
        return d_table + own_d_table, (scores, d_hidden.astype(hidden.dtype))

    zeros = None if cotangents is None else jnp.zeros(table.shape, jnp.float32)
    d_table, by_chunk = jax.lax.scan(one_chunk, zeros, jax.tree.map(split, (hidden, targets, by_token)))
    scores, d_hidden = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:tokens], by_chunk)
    return scores, None if d_table is None else (d_hidden, d_table.astype(table.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _score_in_chunks(how: _How, *arrays: Any) -> Pair:
    return _loop_over_chunks(how, arrays)[0]


def _score_in_chunks_backward(how: _How, arrays: Any, cotangents: Pair) -> Any:
    return *_loop_over_chunks(how, arrays, cotangents, lambda scores, own: own)[1], None, None


_score_in_chunks.defvjp(lambda how, *arrays: (_score_in_chunks(how, *arrays), arrays), _score_in_chunks_backward)


def _whole_log_sum(how: _How, log_sum: jax.Array) -> jax.Array:
    """Over the whole vocabulary, from that over this device's piece."""
    return jax.nn.logsumexp(jax.lax.all_gather(log_sum, how.vocabulary_axes), 0) if how.vocabulary_axes else log_sum


def _share_and_losses(how: _How, scores: Pair, weights: jax.Array) -> Pair:
    """Each piece of the vocabulary knows the whole sum, and gives an equal share of it."""
    log_sum, picked = scores
    losses = _whole_log_sum(how, log_sum) - jax.lax.psum(picked, how.vocabulary_axes)
    return (weights * losses).sum() / math.prod(map(jax.lax.axis_size, how.vocabulary_axes)), losses


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(how: _How, hidden: jax.Array, table: jax.Array, targets: jax.Array, real: Any, weights: jax.Array) -> Pair:
    return _share_and_losses(how, _loop_over_chunks(how, (hidden, table, targets, real))[0], weights)


def _summed_forward(how: _How, *arrays_and_weights: Any) -> tuple[Pair, Pair]:
    def cotangents(scores: Pair, weights: jax.Array) -> Pair:
        return weights * jnp.exp(scores[0] - _whole_log_sum(how, scores[0])), -weights

    *arrays, weights = arrays_and_weights
    scores, gradients = _loop_over_chunks(how, arrays, weights, cotangents)
    return _share_and_losses(how, scores, weights), gradients


def _summed_backward(how: _How, gradients: Pair, cotangents: Pair) -> Any:
    return *((cotangents[0] * gradient).astype(gradient.dtype) for gradient in gradients), None, None, None


_summed.defvjp(_summed_forward, _summed_backward)


def _forward(logits: jax.Array, targets: jax.Array) -> Any:
    if compute.device().platform == "gpu":
        top, sums = _top_and_sums_in_one_pass(logits)
        exponentials = jnp.exp(logits - top)
    else:
        top = logits.max(-1, keepdims=True)
        exponentials = jnp.exp(logits - top)
        sums = exponentials.sum(-1, keepdims=True)
    if compute.device().platform == "neuron":
        # There a gather from the logits has faulted at run time, on valid ids.
        picked = _at_targets(logits, targets, logits.shape[1]).sum(-1)
    else:
        index = jnp.clip(targets, 0, logits.shape[1] - 1)
        picked = jnp.where(index == targets, jnp.take_along_axis(logits, index[:, None], axis=-1)[:, 0], 0)
    return (jnp.log(sums) + top)[:, 0], picked, (exponentials, sums)


def _top_and_sums_in_one_pass(logits: jax.Array) -> Pair:
    """Each row's largest logit, and the sum of `exp(logit - largest)`. On a GPU, reading them costs more than `exp`."""

    def combine(first: Pair, second: Pair) -> Pair:
        top = jnp.maximum(first[0], second[0])
        return top, first[1] * jnp.exp(first[0] - top) + second[1] * jnp.exp(second[0] - top)

    top, sums = jax.lax.reduce((logits, jnp.ones_like(logits)), (jnp.float32(_MASKED), jnp.float32(0)), combine, (1,))
    return top[:, None], sums[:, None]


def _backward(kept: Any, targets: jax.Array, d_log_sum: jax.Array, d_picked: jax.Array) -> jax.Array:
    exponentials, sums = kept
    # A comparison, where autodiff would scatter: one pass over the logits.
    return exponentials * (d_log_sum[:, None] / sums) + _at_targets(d_picked[:, None], targets, exponentials.shape[1])


def _at_targets(values: jax.Array, targets: jax.Array, vocabulary: int) -> jax.Array:
    return jnp.where(jnp.arange(vocabulary) == targets[:, None], values, 0)


def _example(random: np.random.Generator, hidden: Any, table: Any, targets: Any, real: Any) -> Any:
    size, width = table.shape
    rows = size - (real is not None and size > 1)
    # Some targets belong to the other pieces of a sharded vocabulary.
    ids = random.integers(-rows // 4, rows + rows // 4 + 1, targets.shape)
    values = random.standard_normal(hidden.shape, np.float32)
    values[0] *= 40  # The exponentials of its logits overflow.
    return (
        values,
        random.standard_normal(table.shape, np.float32) * 2 * width**-0.5,
        np.where(ids >= rows, ids + size - rows, ids),
        np.arange(size) < rows,
    )


LOSS = Operation("loss", ("tokens width", "vocab width", "tokens", "vocab"), _example)
_SOFTMAX = Passes(_forward, _backward)
XLA = Backend(functools.partial(in_chunks, _SOFTMAX), passes=_SOFTMAX)
