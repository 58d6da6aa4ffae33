"""Parameters with logical axes, the two layers that are one matrix, and a matrix's adapter."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels import compute
from maxtrn.kernels.loss import capped, cross_entropy, summed_cross_entropy
from maxtrn.kernels.matmul import gathered_as, matmuls, product
from maxtrn.layers.dropout import dropped
from maxtrn.parallel.layout import Axes, active_layout, constrain, dividing, gathered, mesh_axes, per_device


def parameter(value: jax.Array, axes: Axes) -> nnx.Param:
    """A trainable array, with a logical name (or None) for each of its axes."""
    return nnx.Param(value, logical_axes=tuple(axes))


def axes_of(variable: nnx.Variable) -> tuple[str | None, ...]:
    """A variable's logical axes. One that names none, as in Flax's own layers, is replicated."""
    return variable.get_metadata().get("logical_axes", (None,) * variable.get_value().ndim)


class Adapter(nnx.Module):
    """What LoRA adds to a `Linear`: `scale * dropout(x) @ a @ b`. With no `key` there is no dropout."""

    def __init__(self, a: nnx.Param, b: nnx.Param, scale: float, rate: float, key: jax.Array | None) -> None:
        self.a, self.b, self.scale, self.rate, self.key = a, b, scale, rate, nnx.data(key)
        self.deterministic = False  # Flax's `eval()` and `train()` set it.

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.key is not None and not self.deterministic:
            x = dropped(x, self.rate, self.key)
        (narrow,) = matmuls(x, [self.a[...]], axes_of(self.a)[-2:], fp8=False)
        return matmuls(narrow * self.scale, [self.b[...]], axes_of(self.b)[-2:], fp8=False)[0]


class Linear(nnx.Module):
    """`[..., inputs] -> [..., outputs]`.

    `axes=("embed", "mlp")` makes it column-parallel, and `("mlp", "embed")` row-parallel. The initial
    weights are normal with deviation `std`, by default `inputs ** -0.5`.
    """

    adapter: Adapter | None = None

    def __init__(
        self, inputs: int, outputs: int, axes: Axes, *, rngs: nnx.Rngs, std: float | None = None, bias: bool = False
    ) -> None:
        std = inputs**-0.5 if std is None else std
        self.kernel = parameter(std * jax.random.normal(rngs.params(), (inputs, outputs)), axes)
        self.bias = parameter(jnp.zeros(outputs), axes[1:]) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(x, self)[0]


def project(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """Each of `layers`, which have the same axes, applied to `x`. It moves less between devices than a call to each."""
    axes = axes_of(layers[0].kernel)[-2:]
    outputs = matmuls(x, [layer.kernel[...] for layer in layers], axes)
    outputs = [y + layer.adapter(x) if layer.adapter else y for y, layer in zip(outputs, layers, strict=True)]
    return [
        y if layer.bias is None else y + gathered(layer.bias[...], axes[1:]).astype(y.dtype)
        for y, layer in zip(outputs, layers, strict=True)
    ]


class Embedding(nnx.Module):
    """A `[vocabulary, width]` table, for the way in, the way out, or both. A `cap` bounds its logits smoothly."""

    def __init__(self, vocab_size: int, width: int, *, rngs: nnx.Rngs, std: float = 0.02, cap: float = 0.0) -> None:
        self.cap = cap
        self.table = parameter(std * jax.random.normal(rngs.params(), (vocab_size, width)), ("vocab", "embed"))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """`[batch, length] -> [batch, length, width]`."""
        table = gathered_as(self.table[...], ("vocab", "embed"), compute.activation_dtype())
        tokens = constrain(tokens, "batch", "seq")
        if compute.current().kernels.one_hot_embedding:
            one_hot = (tokens[..., None] == jnp.arange(len(table))).astype(compute.operand_dtype())
            # Neuron's compiler turns a product with one-hot rows back into a gather, if it can see that they are.
            rows = product("blv,vd->bld", jax.lax.optimization_barrier(one_hot), table)
        elif compute.device().platform == "neuron" and "layers" not in axes_of(self.table):
            rows = _rows_by_device(table, tokens)
        else:
            rows = table[tokens]
        found = constrain(rows.astype(compute.activation_dtype()), "batch", "seq", "embed")
        return constrain(found, "batch", "residual", "embed")

    def logits(self, hidden: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """`[..., width] -> [..., vocabulary]`, in fp32, plus any `bias` `[vocabulary]`."""
        logits = matmuls(hidden, [self.table[...].T], ("embed", "vocab"), fp8=False)[0].astype(jnp.float32)
        return capped(logits if bias is None else logits + bias, self.cap)

    def losses(self, hidden: jax.Array, targets: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """Cross entropy in nats `[batch, length]`, without holding large logits whole."""
        return cross_entropy(*self._with_bias(hidden, bias), targets, self.cap)

    def summed_loss(
        self, hidden: jax.Array, targets: jax.Array, weights: jax.Array, bias: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The sum of `losses` times `weights`, and those losses with no gradient. It is quicker to train on."""
        return summed_cross_entropy(*self._with_bias(hidden, bias), targets, weights, self.cap)

    def _with_bias(self, hidden: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """`hidden` and the table, such that their product has `bias` added."""
        if bias is None:
            return hidden, self.table[...]
        # The bias is one more column of the table, met by a 1. Empty ones keep a width that the mesh divides.
        layout, table = active_layout.value, gathered(self.table[...], ("vocab", "embed"))
        more = math.gcd(table.shape[1], layout.mesh.size if layout else 1)
        first = jnp.arange(more) == 0
        hidden = jnp.concatenate([hidden, jnp.broadcast_to(first, (*hidden.shape[:-1], more))], axis=-1)
        table = jnp.concatenate([table, bias[:, None] * first], axis=1)
        # The gradient is split where the two were joined, so that axis must not be cut among devices.
        return hidden, constrain(table, *dividing(table, ("vocab", None)))


def _rows_by_device(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """`table[tokens]`, with each device looking in its own part of the vocabulary and the results added.

    Left to itself XLA moves the gradient's rows by permutes, which Neuron cannot route.
    """
    vocabulary = dividing(table, ("vocab", None))[0]

    def look_up(part: jax.Array, tokens: jax.Array) -> jax.Array:
        axes = mesh_axes("vocab") if vocabulary else ()
        places = tokens - (jax.lax.axis_index(axes) * len(part) if axes else 0)
        is_here = (places >= 0) & (places < len(part))
        rows = jnp.where(is_here[..., None], part[jnp.where(is_here, places, 0)], 0)
        return rows.astype(compute.activation_dtype())[None]

    parts = per_device(look_up, ((vocabulary, None), ("batch", "seq")), (vocabulary, "batch", "seq", None))
    return parts(table, tokens).sum(0, dtype=compute.activation_dtype())
