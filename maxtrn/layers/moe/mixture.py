"""A mixture of gated MLPs, as the layer of every family that has experts."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels.experts import apply_experts, running_sum
from maxtrn.kernels.matmul import product
from maxtrn.layers.auxiliary import record_statistic, report, running_state
from maxtrn.layers.configs import MLPConfig, MLPSizes
from maxtrn.layers.linear import Linear, parameter
from maxtrn.layers.mlp import ACTIVATIONS, DenseConfig
from maxtrn.layers.moe.router import BiasUpdate, RouterConfig, shares
from maxtrn.layers.nf4 import with_matrices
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
        max_expert_load: The choices of the fullest expert, over an even share. It is from 1 to `experts / k`.
    """

    balance_loss: jax.Array
    router_z_loss: jax.Array
    dropped_tokens: jax.Array
    max_expert_load: jax.Array


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """GPT-OSS's activation. Its inputs are clamped at `limit`, and `alpha` makes its sigmoid steeper."""

    limit: float = 7.0
    alpha: float = 1.702

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate = jnp.minimum(gate, self.limit)
        return (jnp.clip(up, -self.limit, self.limit) + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


class MixtureOfExperts(nnx.Module):
    """Sends each token to its `k` best experts, and adds up their outputs, weighted by their gates.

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
        scales_lone_gate: Whether to scale the gate to 1 even when `k` is 1, if `router_config` leaves that open.
        router_config: How the experts are chosen, and what their gates are. The default is `RouterConfig()`.
        activation: `swiglu`, `geglu` or a `ClampedSwiGLU`.
        bias: Whether the router's logits and the experts' three products have learned biases.
        expert_scales: Whether each expert's gate is multiplied by a learned scale.
        shared_hidden: The hidden units of a shared expert, which every token goes to. With 0 there is none.
        shared_gate: Whether the shared expert's output is multiplied by the sigmoid of a projection of the input.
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
        router_config: RouterConfig | None = None,
        activation: str | ClampedSwiGLU = "swiglu",
        bias: bool = False,
        expert_scales: bool = False,
        shared_hidden: int = 0,
        shared_gate: bool = False,
    ) -> None:
        def normal(std: float, *shape: int) -> jax.Array:
            return std * jax.random.normal(rngs.params(), shape)

        rules = router_config or RouterConfig()
        if scales_lone_gate and rules.normalize_gates is None:
            rules = dataclasses.replace(rules, normalize_gates=True)
        self.k = k
        self.capacity_factor = capacity_factor
        self.router_config = rules
        self.activation = activation
        self.deterministic = False  # Flax's `eval()` and `train()` set it.
        self.router = parameter(normal(std, width, experts), ("embed", None), stays_fp32=True)
        self.gate = parameter(normal(std, experts, width, hidden), _UP_AXES)
        self.up = parameter(normal(std, experts, width, hidden), _UP_AXES)
        self.down = parameter(normal(out_std, experts, hidden, width), _DOWN_AXES)

        self.router_bias = parameter(jnp.zeros(experts), (None,), stays_fp32=True) if bias else None
        self.gate_bias = parameter(jnp.zeros((experts, hidden)), ("experts", "mlp")) if bias else None
        self.up_bias = parameter(jnp.zeros((experts, hidden)), ("experts", "mlp")) if bias else None
        self.down_bias = parameter(jnp.zeros((experts, width)), ("experts", "embed")) if bias else None
        self.expert_scales = parameter(jnp.ones(experts), (None,)) if expert_scales else None
        update = BiasUpdate(rules.bias_rate)
        self.selection_bias = running_state(jnp.zeros(experts), (None,), update) if rules.selection_bias else None

        dense_activation = activation if isinstance(activation, str) else "swiglu"
        shared = DenseConfig(width=width, hidden=shared_hidden, std=std, out_std=out_std, activation=dense_activation)
        self.shared = shared.build(rngs) if shared_hidden else None
        has_shared_gate = shared_hidden and shared_gate
        self.shared_gate = Linear(width, 1, ("embed", None), rngs=rngs, std=std) if has_shared_gate else None

    def __call__(
        self, x: jax.Array, is_token: jax.Array, router_input: jax.Array | None = None
    ) -> tuple[jax.Array, Routing]:
        """Returns the output for `x` `[batch, length, width]`, and the router's losses, for the caller to `report`.

        `is_token` `[batch, length]` is false for padding. The router reads `router_input` in place of `x`, if given.
        """
        experts = self.router.shape[-1]
        x = constrain(x, *_TOKEN_AXES)
        logits = self._router_logits(x if router_input is None else constrain(router_input, *_TOKEN_AXES))
        scores = self.router_config.scores(logits)
        choices, is_chosen = self._choose(scores, is_token)
        gates = self.router_config.gates(scores, is_chosen, self.k)  # [batch, length, experts]
        if self.expert_scales is not None:
            gates *= self.expert_scales[...]

        chosen = is_chosen.astype(jnp.float32)
        accepted = chosen
        capacity = None
        if self.capacity_factor and not self.deterministic:
            capacity = expert_capacity(x.shape[1], experts, self.k, self.capacity_factor)
            accepted = chosen * (_running_count(chosen) <= capacity)
        y = self._routed_output(x, choices, accepted, gates * accepted, capacity)
        if self.shared is not None:
            y += self._shared_output(x)

        if self.selection_bias is not None and self.router_config.bias_rate:
            record_statistic(self.selection_bias, chosen.sum(1))
        load = experts / self.k * _row_mean(chosen, is_token)  # [batch, experts], and 1 for an even share.
        return y, Routing(
            balance_loss=(load * _row_mean(shares(scores), is_token)).sum(-1),
            router_z_loss=_row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2, is_token)[:, 0],
            dropped_tokens=_row_mean(chosen - accepted, is_token).sum(-1) / self.k,
            max_expert_load=load.max(-1),
        )

    def _router_logits(self, x: jax.Array) -> jax.Array:
        """Returns `[batch, length, experts]`, always in fp32: otherwise each precision would break near-ties anew."""
        router = gathered(self.router[...], ("embed", None)).astype(jnp.float32)
        logits = jnp.matmul(x.astype(jnp.float32), router, precision="highest")
        return constrain(logits if self.router_bias is None else logits + self.router_bias[...], *_TOKEN_AXES)

    def _choose(self, scores: jax.Array, is_token: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns what `RouterConfig.choose` does. In its booleans, padding chooses no expert."""
        if self.selection_bias is not None:
            scores += self.selection_bias[...]
        choose = per_device(lambda scores: self.router_config.choose(scores, self.k), (_TOKEN_AXES,), _TOKEN_AXES)
        choices, is_chosen = choose(jax.lax.stop_gradient(scores))
        return choices, is_chosen & is_token[..., None]

    def _routed_output(
        self, x: jax.Array, choices: jax.Array, accepted: jax.Array, gates: jax.Array, capacity: int | None
    ) -> jax.Array:
        """Returns the sum of the experts' outputs. The arguments are those of `apply_experts`."""
        weights = {"gate": self.gate, "up": self.up, "down": self.down}
        if self.gate_bias is not None and self.up_bias is not None:
            weights |= {"gate_bias": self.gate_bias, "up_bias": self.up_bias}
        apply = functools.partial(apply_experts, self._activate, capacity=capacity)
        y = with_matrices(apply, weights, x, choices, accepted, gates, is_per_device=True)
        y = constrain(y, "batch", "residual", "embed")
        if self.down_bias is not None:
            # Inside an expert, each shard of `mesh.tensor` would add it again.
            biases = product("ble,ew->blw", gates, gathered(self.down_bias[...], (None, "embed")))
            y += constrain(biases.astype(y.dtype), "batch", "residual", "embed")
        return y

    def _activate(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if isinstance(self.activation, str):
            return ACTIVATIONS[self.activation](gate) * up
        return self.activation(gate, up)

    def _shared_output(self, x: jax.Array) -> jax.Array:
        assert self.shared is not None
        y = self.shared(x)
        if self.shared_gate is None:
            return y
        return y * constrain(jax.nn.sigmoid(self.shared_gate(x)), "batch", "residual", None).astype(y.dtype)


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
    router_config: RouterConfig = dataclasses.field(default_factory=RouterConfig)
    activation: str | ClampedSwiGLU = "swiglu"
    bias: bool = False
    expert_scales: bool = False
    shared_hidden: int = 0
    shared_gate: bool = False
    balance_weight: float = 0.0
    router_z_weight: float = 0.0

    def build(self, rngs: nnx.Rngs) -> "ReportingExperts":
        return ReportingExperts(self, rngs)

    def flops(self, length: int) -> float:
        unused_parameters = (self.experts - self.k) * 3 * self.width * self.hidden
        return 2.0 * (self.parameter_count - unused_parameters)

    def sizes(self) -> MLPSizes:
        return MLPSizes(self.hidden, True, self.experts, self.k, self.capacity_factor, self.shared_hidden)


class ReportingExperts(MixtureOfExperts):
    """`MixtureOfExperts` as a `FeedForward`. It reports the router's losses, and returns only the output."""

    def __init__(self, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        arguments = dict(vars(config))
        self.balance_weight = arguments.pop("balance_weight")
        self.router_z_weight = arguments.pop("router_z_weight")
        super().__init__(**arguments, rngs=rngs)

    def __call__(  # type: ignore[override]
        self, x: jax.Array, is_token: jax.Array, router_input: jax.Array | None = None
    ) -> jax.Array:
        y, routing = super().__call__(x, is_token, router_input)
        report("balance_loss", routing.balance_loss, self.balance_weight)
        report("router_z_loss", routing.router_z_loss, self.router_z_weight)
        report("dropped_tokens", routing.dropped_tokens)
        report("max_expert_load", routing.max_expert_load)
        return y
