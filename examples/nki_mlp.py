"""A recipe that brings an NKI kernel of its own: the SwiGLU MLP, fused so that its hidden values never reach HBM.

    maxtrn check examples/nki_mlp.py --hardware trn2.3xlarge    # compares it with XLA, on any machine
    maxtrn train examples/nki_mlp.py kernels.interpret=True

It has run in the interpreter, and never on a chip. On a Trainium, leave `kernels.interpret` out.
"""

from typing import Any

import jax
import nki
import nki.isa as nisa
import nki.language as nl
from ml_collections import ConfigDict

import maxtrn
from maxtrn.configs import base
from maxtrn.kernels import mlp
from maxtrn.kernels.launch import launch, nki_refusal

TILE = 128  # Partitions.
BANK = 512  # The most columns of one product.


@nki.jit
def fused_mlp(x_t: Any, gate: Any, up: Any, down: Any) -> Any:
    """The MLP of `x_t` `[width, tokens]`, in that shape. With tokens as columns, nothing needs a transpose."""
    width, tokens = x_t.shape
    inputs, hiddens = width // TILE, gate.shape[1] // TILE
    out_t = nl.ndarray(x_t.shape, dtype=x_t.dtype, buffer=nl.shared_hbm)
    gates = nl.ndarray((TILE, inputs, hiddens * TILE), dtype=gate.dtype, buffer=nl.sbuf)
    ups = nl.ndarray(gates.shape, dtype=up.dtype, buffer=nl.sbuf)
    downs = nl.ndarray((TILE, hiddens, width), dtype=down.dtype, buffer=nl.sbuf)
    for i in range(inputs):
        nisa.dma_copy(dst=gates[:, i, :], src=gate[nl.ds(i * TILE, TILE), :])
        nisa.dma_copy(dst=ups[:, i, :], src=up[nl.ds(i * TILE, TILE), :])
    for h in range(hiddens):
        nisa.dma_copy(dst=downs[:, h, :], src=down[nl.ds(h * TILE, TILE), :])
    # The physical cores take turns at the tokens.
    for left in range(nl.program_id(0) * BANK, tokens, nl.num_programs(0) * BANK):
        size = min(BANK, tokens - left)
        x = nl.ndarray((TILE, inputs, size), dtype=x_t.dtype, buffer=nl.sbuf)
        hidden = nl.ndarray((TILE, hiddens, size), dtype=x_t.dtype, buffer=nl.sbuf)
        for i in range(inputs):
            nisa.dma_copy(dst=x[:, i, :], src=x_t[nl.ds(i * TILE, TILE), nl.ds(left, size)])
        for h in range(hiddens):
            gated = nl.ndarray((TILE, size), dtype=nl.float32, buffer=nl.psum)
            linear = nl.ndarray((TILE, size), dtype=nl.float32, buffer=nl.psum)
            columns = nl.ds(h * TILE, TILE)
            for i in range(inputs):
                nisa.nc_matmul(dst=gated, stationary=gates[:, i, columns], moving=x[:, i, :], accumulate=i > 0)
                nisa.nc_matmul(dst=linear, stationary=ups[:, i, columns], moving=x[:, i, :], accumulate=i > 0)
            active = nl.ndarray((TILE, size), dtype=nl.float32, buffer=nl.sbuf)
            nisa.activation(dst=active, op=nl.silu, data=gated)
            nisa.tensor_tensor(dst=hidden[:, h, :], data1=active, data2=linear, op=nl.multiply)
        for i in range(inputs):
            total, rows = nl.ndarray((TILE, size), dtype=nl.float32, buffer=nl.psum), nl.ds(i * TILE, TILE)
            for h in range(hiddens):
                nisa.nc_matmul(dst=total, stationary=downs[:, h, rows], moving=hidden[:, h, :], accumulate=h > 0)
            done = nl.ndarray((TILE, size), dtype=x_t.dtype, buffer=nl.sbuf)
            nisa.tensor_copy(dst=done, src=total)
            nisa.dma_copy(dst=out_t[rows, nl.ds(left, size)], src=done)
    return out_t


def refusal(x: Any, gate: Any, up: Any, down: Any) -> str | None:
    """Why the kernel cannot take these shapes. `auto` then goes on to the next back end."""
    if gate.shape[0] % TILE or gate.shape[1] % TILE:
        return f"it needs widths that are multiples of {TILE}"
    if 3 * gate.size * gate.dtype.itemsize > TILE * 128 * 1024:
        return "its weights must fit in SBUF"
    return nki_refusal()


@maxtrn.register_kernel("mlp", "fused", refusal)
@jax.custom_vjp
def swiglu(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    return launch(fused_mlp, x.reshape(-1, x.shape[-1]).T, gate, up, down).T.reshape(x.shape)


def backward(arrays: Any, d_out: jax.Array) -> Any:
    """XLA computes the hidden values again. A second kernel could take its place."""
    out, gradients = jax.vjp(mlp.on_one_device, *arrays)
    return gradients(d_out.astype(out.dtype))


swiglu.defvjp(lambda *arrays: (swiglu(*arrays), arrays), backward)


def get_config() -> ConfigDict:
    config = base.get_config()
    config.run.dir = "runs/nki_mlp"
    config.kernels.mlp = "fused"
    # The interpreter is slow, so this is only a few small steps.
    config.model.layers = 1
    config.data.batch_size = 4
    config.data.holdout_max_tokens = 256
    config.train.steps = 5
    config.train.sample_tokens = 0
    return config
