"""cuDNN's flash attention, through JAX's own binding. It has not run on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from maxtrn.hardware import runtime
from maxtrn.kernels import compute
from maxtrn.kernels.attention import visible_keys
from maxtrn.kernels.operation import Backend

# Packing is a mask `[batch, length, length]` in bf16. cuDNN's packed layout would need none, but its workspace
# grows with the most documents that a row could have, and the step does not know that.
_MOST_MASK_BYTES = 2**31


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array,
    *,
    causal: bool,
    window: int | None,
    implementation: Any = "cudnn",
) -> jax.Array:
    def run(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
        # The causal half is left to cuDNN, which then skips its tiles.
        mask = visible_keys(segments, slice(None), slice(None), False, window)[:, None]
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, implementation=implementation)

    return _unbatched(run, *(x.astype(compute.operand_dtype()) for x in (q, k, v)), segments).astype(q.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unbatched(run: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`run`, for one lane of any `vmap` at a time. JAX's own rule cannot take a mask that the heads share."""
    return sequential_vmap(run)(*arrays)


def _forward(run: Callable[..., jax.Array], *arrays: jax.Array) -> Any:
    structures = []

    def with_residuals(*arrays: jax.Array) -> Any:
        out, backward = jax.vjp(lambda *real: run(*real, arrays[3]), *arrays[:3])
        residuals, structure = jax.tree.flatten(backward)
        structures.append(structure)  # It holds a program, and so differs from one trace to the next.
        return out, residuals

    out, residuals = sequential_vmap(with_residuals)(*arrays)
    return out, jax.tree.unflatten(structures[0], residuals)


def _backward(run: Callable[..., jax.Array], backward: Any, d_out: jax.Array) -> Any:
    return *sequential_vmap(lambda backward, d_out: backward(d_out))(backward, d_out), None


_unbatched.defvjp(_forward, _backward)


def _refusal(q: Any, *others: Any, **options: Any) -> str | None:
    device, (batch, length, _, width) = compute.device(), q.shape
    chip, capability = runtime.chip_of(device), str(getattr(device, "compute_capability", "8.0"))
    if device.platform != "gpu" or capability.startswith("gfx") or (chip and chip.vendor != "cuda"):
        return "it needs an NVIDIA GPU"
    if compute.operand_dtype() != jnp.bfloat16 or float(capability) < 8:
        return "it needs bf16, on a GPU of compute capability 8 or more"
    if width % 8 or width > 128 or length % 2:
        return f"it needs rows of even length, and heads of a multiple of 8 up to 128, not {length} and {width}"
    if 2 * batch * length**2 > _MOST_MASK_BYTES:
        return f"the mask of {batch} rows of {length:,} tokens would pass {_MOST_MASK_BYTES >> 30} GiB"
    return "cuDNN is not here; on the GPU, auto will try it" if isinstance(device, runtime.StandIn) else None


ATTENTION = Backend(attend, _refusal)
