"""The attention of AWS's kernel library, as Neuron 2.32 documents it. It has not run on a chip.

In Neuron 2.29 the packing bounds had no batch axis. There this fails its trial, and `auto` goes on to `nki`.
"""

import functools
import pkgutil
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.hardware import runtime
from maxtrn.kernels import compute
from maxtrn.kernels.backends import neuron, sdk
from maxtrn.kernels.launch import CUSTOM_CALL, launch, target_chip
from maxtrn.kernels.operation import Backend
from maxtrn.kernels.remat import save_for_backward

_PACKAGE = "nkilib.core.attention"


def _is_in_name_only() -> bool:
    """`check` traces for a chip that is not here, whose compiler comes with the library."""
    return isinstance(compute.device(), runtime.StandIn) and not compute.current().kernels.interpret


def _call(name: str, results: list[jax.ShapeDtypeStruct], *arrays: jax.Array, **options: Any) -> Any:
    """The library's kernel `name`, whose `results` are as AWS documents them."""
    if not _is_in_name_only():
        return launch(pkgutil.resolve_name(f"{_PACKAGE}.{name}:{name}"), *arrays, **options)
    bounds = options["bound_min"], options["bound_max"]
    return jax.custom_batching.sequential_vmap(jax.ffi.ffi_call(CUSTOM_CALL, results))(*arrays, *bounds)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(causal: bool, window: int | None, *arrays: jax.Array) -> jax.Array:
    """q, which is scaled already, k and v are `[batch, heads, head_dim, length]`, as is the result."""
    return _forward(causal, window, *arrays)[0]


def _forward(causal: bool, window: int | None, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> Any:
    batch, heads, width, length = q.shape
    first, after = neuron.document_bounds(segments, segments)
    by_query = jax.ShapeDtypeStruct((batch * heads, neuron.TILE, length // neuron.TILE), jnp.float32)
    # This kernel has the heads folded into the batch, and its own defaults for the scale and the mask.
    out, minus_max, reciprocal = _call(
        "attention_cte",
        [jax.ShapeDtypeStruct((batch * heads, width, length), q.dtype), by_query, by_query],
        *(x.reshape(-1, *x.shape[2:]) for x in (q, k, v.swapaxes(2, 3))),
        scale=1.0,
        causal_mask=causal,
        sliding_window=window,
        tp_q=False,
        tp_k=False,
        tp_out=True,
        cache_softmax=True,
        bound_min=jnp.repeat(first, heads, 0)[..., None],
        bound_max=jnp.repeat(after, heads, 0)[..., None],
    )
    log_sum = -(minus_max + jnp.log(reciprocal)).reshape(batch, heads, neuron.TILE, length // neuron.TILE)
    out = save_for_backward(out.reshape(q.shape).astype(q.dtype))
    return out, (q, k, v, out, save_for_backward(log_sum), first, after)


def _backward(causal: bool, window: int | None, saved: Any, d_out: jax.Array) -> Any:
    *arrays, log_sum, first, after = saved
    gradients = _call(
        "attention_bwd",
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[:3]],
        *arrays,
        d_out,
        log_sum,
        bound_min=first,
        bound_max=after,
        use_causal_mask=causal,
        mixed_precision=True,
        softmax_scale=1.0,
        sliding_window=window,
    )
    return *(gradient.astype(d_out.dtype) for gradient in gradients), None


_attend.defvjp(_forward, _backward)


def _run(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, *, causal: bool, window: int | None) -> Any:
    arrays = (x.astype(compute.operand_dtype()).transpose(0, 2, 3, 1) for x in (q * q.shape[-1] ** -0.5, k, v))
    return _attend(causal, window, *arrays, segments).transpose(0, 3, 1, 2).astype(q.dtype)


def _refusal(q: Any, *others: Any, **options: Any) -> str | None:
    if reason := neuron.attention_refusal(q):
        return reason
    if not (_is_in_name_only() or (sdk.has_aws_nki() and sdk.importable(f"{_PACKAGE}.attention_bwd"))):
        return "AWS's nkilib is not installed; it comes with neuronx-cc"
    if target_chip().target == "trn1":
        return "its packing needs trn2 or later"
    if compute.operand_dtype() != jnp.bfloat16:
        return "it multiplies in bf16, and the run is in fp32"
    if (length := q.shape[1]) % 512 and length not in (128, 256):
        return f"it needs a length of 128, 256 or a multiple of 512, not {length}"
    return None


ATTENTION = Backend(_run, _refusal, needs_its_device=True)
