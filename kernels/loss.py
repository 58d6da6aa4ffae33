"""The output head and cross entropy as one operation, so that large logits are never held whole."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.kernels import compute
from maxtrn.kernels.dispatch import Backend, dispatch
from maxtrn.kernels.matmul import product
from maxtrn.parallel.layout import gathered, per_device, shards

_MASKED = -1e30


def cross_entropy(hidden: jax.Array, table: jax.Array, targets: jax.Array) -> jax.Array:
    """The loss in nats `[batch, length]` of `targets` under the logits `hidden @ table.T`.

    Args:
        hidden: `[batch, length, width]`.
        table: `[vocabulary, width]`.
        targets: `[batch, length]` token ids.
    """
    vocabulary, pieces = table.shape[0], shards("vocab")
    padding = -vocabulary % pieces
    table = jnp.pad(gathered(table, ("vocab", "embed")), ((0, padding), (0, 0)))
    ids = jnp.arange(vocabulary + padding)

    def local(hidden: jax.Array, table: jax.Array, targets: jax.Array, ids: jax.Array) -> Any:
        rows = hidden.reshape(-1, hidden.shape[-1])
        real = ids < vocabulary if padding else None
        results = dispatch("loss", rows, table, targets.reshape(-1) - ids[0], real)
        return tuple(result.reshape(*targets.shape, 1) for result in results)

    inputs = (("batch", "seq", None), ("vocab", None), ("batch", "seq"), ("vocab",))
    # Each piece of the vocabulary gives its own log-sum-exp, and the target's logit if it has it.
    log_sums, picked = per_device(local, inputs, ("batch", "seq", "vocab"))(hidden, table, targets, ids)
    return jax.nn.logsumexp(log_sums, axis=-1) - picked.sum(-1)


def _xla(hidden: jax.Array, table: jax.Array, targets: jax.Array, real: jax.Array | None) -> Any:
    """Log-sum-exp of the logits `[tokens]`, and the logit of each target, 0 if it is not in `table`.

    `real` `[vocabulary]` is false for rows of `table` that are padding.
    """
    tokens, width = hidden.shape
    chunks = min(tokens, math.ceil(tokens * len(table) * 4 / (compute.current().kernels.loss_chunk_mib * 2**20)))
    if chunks == 1:
        return _score(hidden, table, targets, real)
    spare = -tokens % chunks
    hidden = jnp.pad(hidden, ((0, spare), (0, 0))).reshape(chunks, -1, width)
    targets = jnp.pad(targets, (0, spare)).reshape(chunks, -1)
    # The backward pass computes each chunk's logits again instead of keeping them all.
    score = jax.checkpoint(lambda chunk: _score(chunk[0], table, chunk[1], real), prevent_cse=False)
    return tuple(result.reshape(-1)[:tokens] for result in jax.lax.map(score, (hidden, targets)))


@jax.custom_vjp
def _score(hidden: jax.Array, table: jax.Array, targets: jax.Array, real: jax.Array | None) -> Any:
    return _score_forward(hidden, table, targets, real)[0]


def _score_forward(hidden: jax.Array, table: jax.Array, targets: jax.Array, real: jax.Array | None) -> Any:
    logits = product("td,vd->tv", hidden, table)
    if real is not None:
        logits = jnp.where(real, logits, _MASKED)
    top = logits.max(-1, keepdims=True)
    exponentials = jnp.exp(logits - top)
    sums = exponentials.sum(-1, keepdims=True)
    index = jnp.clip(targets, 0, len(table) - 1)
    picked = jnp.where(index == targets, jnp.take_along_axis(logits, index[:, None], axis=-1)[:, 0], 0)
    return ((jnp.log(sums) + top)[:, 0], picked), (hidden, table, targets, exponentials, sums)


def _score_backward(saved: Any, cotangents: Any) -> tuple[jax.Array, jax.Array, None, None]:
    hidden, table, targets, exponentials, sums = saved
    d_log_sum, d_picked = (cotangent[:, None] for cotangent in cotangents)
    # A comparison, where autodiff would scatter: one pass over the logits, and safe on Neuron.
    is_target = jnp.arange(len(table)) == targets[:, None]
    d_logits = exponentials * (d_log_sum / sums) + jnp.where(is_target, d_picked, 0)
    return (
        product("tv,vd->td", d_logits, table).astype(hidden.dtype),
        product("tv,td->vd", d_logits, hidden).astype(table.dtype),
        None,
        None,
    )


_score.defvjp(_score_forward, _score_backward)

XLA = Backend(_xla)
