"""A mixture of SwiGLU experts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels import mlp
from maxtrn.kernels.experts import apply_experts, running_sum
from maxtrn.layers.auxiliary import report
from maxtrn.layers.configs import MLPConfig, MLPSizes
from maxtrn.layers.linear import parameter
from maxtrn.parallel.layout import constrain, gathered, per_device
from maxtrn.parallel.zigzag import from_zigzag, is_zigzag, to_zigzag

_UP_AXES = ("experts", "embed", "mlp")
_DOWN_AXES = ("experts", "mlp", "embed")
_TOKEN_AXES = ("batch", "seq", None)


def expert_capacity(length: int, experts: int, k: int, factor: float) -> int:
    """Returns how many tokens one expert takes from a row of `length` tokens, each of which chooses `k` experts."""
    return min(length, math.ceil(factor * length * k / experts))


class Routing(NamedTuple):
    """How a router behaved. Each value is `[batch]`, computed row by row so that no mesh or micro-batch changes it.

    Attributes:
        balance_loss: 1 when tokens and probability are spread evenly over the experts, and at most `experts / k`.
        router_z_loss: The mean square of the log-sum-exp of the router's logits.
        dropped_tokens: The share of the choices that were over an expert's capacity.
    """

    balance_loss: jax.Array
    router_z_loss: jax.Array
    dropped_tokens: jax.Array


class MixtureOfExperts(nnx.Module):
    """Sends each token to its `k` most probable experts, and adds up their outputs, weighted by their gates.

    A token's gates are the router's probabilities for its chosen experts, scaled to a sum of 1.

    Args:
        width: The width of the residual stream.
        hidden: The number of hidden units in each expert.
        experts: The number of experts.
        k: How many experts each token goes to.
        capacity_factor: If given, an expert takes at most this many times its even share of a row. It takes the
            earliest tokens and drops the rest, which keeps the model causal. Evaluation mode never drops.
        rngs: The source of the initial weights.
        std: The standard deviation of the initial router, `gate` and `up` matrices.
        out_std: That of the `down` matrices.
        scales_lone_gate: Whether to scale the gate to 1 even when `k` is 1. The router then gets no gradient from it.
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

        self.k = k
        self.capacity_factor = capacity_factor
        self.scales_gates = k > 1 or scales_lone_gate
        self.deterministic = False  # Flax's `eval()` and `train()` set it.
        self.router = parameter(normal(std, width, experts), ("embed", None))
        self.gate = parameter(normal(std, experts, width, hidden), _UP_AXES)
        self.up = parameter(normal(std, experts, width, hidden), _UP_AXES)
        self.down = parameter(normal(out_std, experts, hidden, width), _DOWN_AXES)

    def __call__(self, x: jax.Array, is_token: jax.Array) -> tuple[jax.Array, Routing]:
        """Returns the output for `x` `[batch, length, width]`, and the router's losses, for the caller to `report`.

        `is_token` `[batch, length]` is false for padding.
        """
        experts = self.router.shape[-1]
        x = constrain(x, *_TOKEN_AXES)
        logits = self._router_logits(x)
        probabilities = jax.nn.softmax(logits)

        top_k = per_device(lambda scores: jax.lax.top_k(scores, self.k)[1], (_TOKEN_AXES,), _TOKEN_AXES)
        choices = top_k(jax.lax.stop_gradient(probabilities))  # [batch, length, k]
        one_hot = (choices[..., None] == jnp.arange(experts)) & is_token[..., None, None]  # [batch, length, k, experts]
        gates = (one_hot * probabilities[:, :, None]).sum(-1)
        if self.scales_gates:
            gates /= jnp.where(is_token[..., None], gates.sum(-1, keepdims=True), 1)

        chosen = one_hot.any(2).astype(jnp.float32)  # [batch, length, experts], 1 where the token chose the expert.
        accepted = chosen
        capacity = None
        if self.capacity_factor and not self.deterministic:
            capacity = expert_capacity(x.shape[1], experts, self.k, self.capacity_factor)
            accepted = chosen * (_running_count(chosen) <= capacity)
        is_accepted = (one_hot & (accepted[:, :, None] > 0)).any(-1)
        choices = jnp.where(is_accepted, choices, -1)

        weights = [self.gate[...], self.up[...], self.down[...]]
        y = apply_experts(_run_expert, weights, (_UP_AXES, _UP_AXES, _DOWN_AXES), x, choices, gates, capacity)

        balance = _row_mean(chosen, is_token) / self.k * _row_mean(probabilities, is_token)
        balance_loss = experts * balance.sum(-1)
        router_z_loss = _row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2, is_token)[:, 0]
        dropped_tokens = _row_mean(chosen - accepted, is_token).sum(-1) / self.k
        return constrain(y, "batch", "residual", "embed"), Routing(balance_loss, router_z_loss, dropped_tokens)

    def _router_logits(self, x: jax.Array) -> jax.Array:
        """Returns `[batch, length, experts]`, always in fp32: otherwise each precision would break near-ties anew."""
        router = gathered(self.router[...], ("embed", None)).astype(jnp.float32)
        return constrain(jnp.matmul(x.astype(jnp.float32), router, precision="highest"), *_TOKEN_AXES)


def _run_expert(x: jax.Array, weights: Sequence[jax.Array]) -> jax.Array:
    return mlp.on_one_device(x, *weights)


def _row_mean(values: jax.Array, is_token: jax.Array) -> jax.Array:
    """Returns the mean `[batch, n]` of `values` `[batch, length, n]` over each row's tokens, without the padding."""
    # The tokens are counted in fp32, because Neuron cannot add integers across devices.
    counts = is_token.sum(1, jnp.float32, keepdims=True)
    return (values * is_token[..., None]).sum(1) / jnp.maximum(counts, 1)


def _running_count(chosen: jax.Array) -> jax.Array:
    """Returns the cumulative sum along each whole row, in reading order, however the row is spread among devices."""
    in_order = from_zigzag(chosen, None) if is_zigzag() else chosen
    whole_rows = constrain(in_order, "batch", None, None)
    counts = constrain(running_sum(whole_rows, 1), "batch", None, None)
    return to_zigzag(counts, None) if is_zigzag() else counts


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsConfig(MLPConfig):
    """Describes experts as a layer's MLP. The fields are `MixtureOfExperts`'s arguments, and these two.

    Attributes:
        balance_weight: The weight in the loss of the router's balancing loss.
        router_z_weight: The weight of its z-loss.
    """

    width: int
    hidden: int
    experts: int
    k: int
    std: float
    out_std: float
    capacity_factor: float | None = None
    scales_lone_gate: bool = False
    balance_weight: float = 0.0
    router_z_weight: float = 0.0

    def build(self, rngs: nnx.Rngs) -> "ReportingExperts":
        return ReportingExperts(self, rngs)

    def flops(self, length: int) -> float:
        unused_parameters = (self.experts - self.k) * 3 * self.width * self.hidden
        return 2.0 * (self.parameter_count - unused_parameters)

    def sizes(self) -> MLPSizes:
        return MLPSizes(self.hidden, True, self.experts, self.k, self.capacity_factor)


class ReportingExperts(MixtureOfExperts):
    """`MixtureOfExperts` as a `FeedForward`. It reports the router's losses, and returns only the output."""

    def __init__(self, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        arguments = dict(vars(config))
        self.balance_weight = arguments.pop("balance_weight")
        self.router_z_weight = arguments.pop("router_z_weight")
        super().__init__(**arguments, rngs=rngs)

    def __call__(self, x: jax.Array, is_token: jax.Array) -> jax.Array:  # type: ignore[override]
        y, routing = super().__call__(x, is_token)
        report("balance_loss", routing.balance_loss, self.balance_weight)
        report("router_z_loss", routing.router_z_loss, self.router_z_weight)
        report("dropped_tokens", routing.dropped_tokens)
        return y
