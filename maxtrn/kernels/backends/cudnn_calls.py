"""One call to cuDNN's flash attention, forward or backward. It has been compiled for GPUs, but not run on one.

`jax.nn.dot_product_attention` cannot serve. It has no packed layout and no backward pass by itself, it rounds the
log-sum-exp to bf16, and under a `vmap` its residuals crash XLA. So this binds the two primitives beneath it.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

# Added to a hidden score. cuDNN subtracts such scores from each other, so it must be far from overflow.
_HIDDEN = -(2.0**41)


class Mask(NamedTuple):
    """The arrays that tell cuDNN which keys each query sees. Results outside the lengths are left undefined.

    With `starts`, the rows are read as one, in which each sequence has a slot: there are as many slots as `starts`,
    a multiple of the rows. The used ones come first, in order, and the others have the length 0.
    """

    visible: jax.Array | None = None  # `[rows, queries, keys]`. cuDNN reads all of it, and skips no tile for it.
    query_lengths: jax.Array | None = None  # `[rows]`, or `[slots]`.
    key_lengths: jax.Array | None = None
    starts: jax.Array | None = None  # `[slots]`: the first token of each sequence, counted through all the rows.


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *, causal: bool, window: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """The output, shaped as `q` `[rows, length, heads, dim]`, and the fp32 log-sum-exp `[rows, length, heads]`."""

    def call(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> tuple[jax.Array, jax.Array]:
        operands, settings = _arguments(q, k, v, mask, causal, window)
        out, log_sum = _binding()._dot_product_attention_fwd_p.bind(*operands, **settings, is_training=True)
        by_token = log_sum.swapaxes(1, 2)
        return out, by_token if mask.starts is None else _from_slots(by_token, mask.starts, len(q))

    # Replicas and pipeline stages are lanes of a `vmap`, which the primitives have no rule for. A device has one lane.
    return sequential_vmap(call)(q, k, v, mask)


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mask,
    log_sum: jax.Array,
    out: jax.Array,
    d_out: jax.Array,
    *,
    causal: bool,
    window: int | None = None,
) -> tuple[jax.Array, ...]:
    """dq, dk and dv. `log_sum` and `out` are over all of each query's keys, which may be more than these."""

    def call(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *results: jax.Array) -> tuple[jax.Array, ...]:
        log_sum, out, d_out = results
        operands, settings = _arguments(q, k, v, mask, causal, window)
        by_head = (log_sum if mask.starts is None else _to_slots(log_sum, mask.starts)).swapaxes(1, 2)
        return tuple(_binding()._dot_product_attention_bwd_p.bind(*operands, by_head, out, d_out, **settings))

    return sequential_vmap(call)(q, k, v, mask, log_sum, out, d_out)


def _binding() -> ModuleType:
    """It is private to JAX. Imported this late, a release that moves it fails the kernel's trial and nothing else."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def _arguments(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, causal: bool, window: int | None
) -> tuple[list[jax.Array], dict[str, object]]:
    """The operands and the settings that both primitives take."""
    binding, unused = _binding(), jnp.zeros(0, q.dtype)
    bias = None if mask.visible is None else jnp.where(mask.visible, 0, _HIDDEN).astype(q.dtype)[:, None]
    lengths = [mask.query_lengths, mask.key_lengths]
    offsets: list[jax.Array | None] = [None, None]
    if mask.starts is not None:
        # Offsets count elements. JAX 0.10 works out those of the keys wrongly for grouped queries, so they are ours.
        # XLA reads them flat, and takes the count of slots from their shape.
        starts = jnp.pad(mask.starts, (0, len(q)), constant_values=len(q) * q.shape[1]).reshape(len(q), -1)
        offsets = [starts * x.shape[2] * x.shape[3] for x in (q, k)]
    kinds = ["PADDING"] * (mask.query_lengths is not None) + ["CAUSAL"] * causal
    settings = {
        "scale": q.shape[-1] ** -0.5,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),  # Whether there is a bias, and whether it needs a gradient.
        "mask_type": binding.MaskType["_".join(kinds) or "NO_MASK"],
        "layout": binding.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }
    if jax.__version_info__ >= (0, 12):
        settings |= {"score_mod_name": None, "score_mod_jaxpr": None}  # No function of ours changes the scores.
    page_tables = [None, None]
    return [q, k, v, *(unused if x is None else x for x in (bias, *lengths, *offsets, *page_tables))], settings


def _from_slots(log_sum: jax.Array, starts: jax.Array, rows: int) -> jax.Array:
    """`[slots, length, heads]`, where each sequence begins its slot, to `[rows, length, heads]`."""
    length = log_sum.shape[1]
    tokens = jnp.arange(rows * length).reshape(rows, length)
    slots = (starts <= tokens[..., None]).sum(-1) - 1
    return log_sum.at[slots, tokens - starts[slots]].get(mode="clip")


def _to_slots(log_sum: jax.Array, starts: jax.Array) -> jax.Array:
    """The inverse of `_from_slots`."""
    _, length, heads = log_sum.shape
    return log_sum.reshape(-1, heads).at[starts[:, None] + jnp.arange(length)].get(mode="clip")
