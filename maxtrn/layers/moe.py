"""A mixture of SwiGLU experts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels import mlp
from maxtrn.kernels.experts import apply_experts, running_sum
from maxtrn.layers.linear import parameter
from maxtrn.parallel.layout import constrain, gathered, per_device
from maxtrn.parallel.zigzag import from_zigzag, is_zigzag, to_zigzag

_IN, _OUT = ("experts", "embed", "mlp"), ("experts", "mlp", "embed")


class Routing(NamedTuple):
    """How one layer routed each row, `[batch]`. Per row, so that no mesh or micro-batch changes it."""

    balance_loss: jax.Array  # 1 when tokens and probability are spread evenly; up to `experts / k`.
    router_z_loss: jax.Array
    dropped_tokens: jax.Array  # The share of choices that were over capacity.


def expert_capacity(length: int, experts: int, k: int, factor: float) -> int:
    """How many tokens of a row one expert takes."""
    return min(length, math.ceil(factor * length * k / experts))


def _swiglu(x: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
    return mlp.on_one_device(x, *weights)


class MixtureOfExperts(nnx.Module):
    """Each token goes to its `k` likeliest experts, with their probabilities scaled to a sum of 1.

    A lone gate scaled to 1 gives the router no gradient, so it is left as it is unless `scales_lone_gate`.

    With a `capacity_factor`, an expert takes the earliest tokens of a row that choose it and drops the
    rest, which keeps the model causal. Evaluation mode never drops.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        k: int,
        capacity_factor: float | None = None,
        *,
        rngs: nnx.Rngs,
        std: float,
        out_std: float,
        scales_lone_gate: bool = False,
    ) -> None:
        def normal(std: float, *shape: int) -> jax.Array:
            return std * jax.random.normal(rngs.params(), shape)

        self.k, self.capacity_factor, self.scales_gates = k, capacity_factor, k > 1 or scales_lone_gate
        self.deterministic = False  # Flax's `eval()` and `train()` set it.
        self.router = parameter(normal(std, width, experts), ("embed", None))
        self.gate = parameter(normal(std, experts, width, hidden), _IN)
        self.up = parameter(normal(std, experts, width, hidden), _IN)
        self.down = parameter(normal(out_std, experts, hidden, width), _OUT)

    def __call__(self, x: jax.Array, real: jax.Array) -> tuple[jax.Array, Routing]:
        """The output for `x` `[batch, length, width]`. `real` `[batch, length]` is false for padding."""
        tokens, experts = ("batch", "seq", None), self.router.shape[-1]
        x = constrain(x, *tokens)
        # Always fp32: near-ties would otherwise send tokens elsewhere at each precision.
        router = gathered(self.router[...], ("embed", None)).astype(jnp.float32)
        logits = constrain(jnp.matmul(x.astype(jnp.float32), router, precision="highest"), *tokens)
        probabilities = jax.nn.softmax(logits)
        top_k = per_device(lambda scores: jax.lax.top_k(scores, self.k)[1], (tokens,), tokens)
        choices = top_k(jax.lax.stop_gradient(probabilities))
        picks = (choices[..., None] == jnp.arange(experts)) & real[..., None, None]
        gates = (picks * probabilities[:, :, None]).sum(-1)
        if self.scales_gates:
            gates /= jnp.where(real[..., None], gates.sum(-1, keepdims=True), 1)

        kept = wanted = picks.any(2).astype(jnp.float32)
        capacity = None
        if self.capacity_factor and not self.deterministic:
            capacity = expert_capacity(x.shape[1], experts, self.k, self.capacity_factor)
            kept = wanted * (_running_count(wanted) <= capacity)
        choices = jnp.where((picks & (kept[:, :, None] > 0)).any(-1), choices, -1)
        weights = [self.gate[...], self.up[...], self.down[...]]
        mixed = apply_experts(_swiglu, weights, (_IN, _IN, _OUT), x, choices, gates, capacity)

        def mean(values: jax.Array) -> jax.Array:
            # Counted in fp32, because Neuron cannot add integers across devices.
            return (values * real[..., None]).sum(1) / jnp.maximum(real.sum(1, jnp.float32, keepdims=True), 1)

        routing = Routing(
            experts * (mean(wanted) / self.k * mean(probabilities)).sum(-1),
            mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2)[:, 0],
            mean(wanted - kept).sum(-1) / self.k,
        )
        return constrain(mixed, "batch", "residual", "embed"), routing


def _running_count(wanted: jax.Array) -> jax.Array:
    """Along each whole row in its own order, however it is spread among devices."""
    whole = constrain(from_zigzag(wanted, None) if is_zigzag() else wanted, "batch", None, None)
    counts = constrain(running_sum(whole, 1), "batch", None, None)
    return to_zigzag(counts, None) if is_zigzag() else counts
