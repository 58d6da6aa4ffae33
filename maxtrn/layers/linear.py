"""Parameters with logical axes, and the layers that are one matrix: `Linear`, its LoRA `Adapter`, and `Embedding`."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.kernels import compute
from maxtrn.kernels.divergence import Factors
from maxtrn.kernels.loss import capped, cross_entropy, summed_cross_entropy
from maxtrn.kernels.matmul import gathered_as, matmuls, product
from maxtrn.layers.dropout import apply_dropout
from maxtrn.layers.nf4 import Nf4Matrix, with_matrices
from maxtrn.parallel.layout import Axes, active_layout, constrain, dividing, gathered, mesh_axes, per_device


def parameter(value: jax.Array, axes: Axes, *, stays_fp32: bool = False) -> nnx.Param:
    """Returns a trainable array. `axes` has a logical name, or None, for each of its axes, and decides its sharding.

    With `stays_fp32` it is stored in fp32 even where other weights are in bf16, as under `bf16_sr` or LoRA.

    Example:
        >>> self.scale = parameter(jnp.ones(width), ("embed",))
    """
    return nnx.Param(value, logical_axes=tuple(axes), stays_fp32=stays_fp32)


def axes_of(variable: nnx.Variable) -> tuple[str | None, ...]:
    """Returns a variable's logical axes. A variable that names none, as in Flax's own layers, is replicated."""
    unnamed = (None,) * variable.get_value().ndim
    return variable.get_metadata().get("logical_axes", unnamed)


def _matrix_axes(matrix: nnx.Variable | Nf4Matrix) -> tuple[str | None, ...]:
    """Returns the axes of one layer's matrix. Inside a `Stack`, the metadata still has the leading `layers`."""
    return axes_of(matrix.codes if isinstance(matrix, Nf4Matrix) else matrix)[-2:]


class Adapter(nnx.Module):
    """What LoRA adds to the output of a `Linear`: `scale * dropout(x) @ a @ b`.

    Args:
        a: The first factor, `[inputs, rank]`.
        b: The second factor, `[rank, outputs]`.
        scale: The factor on the result.
        rate: The dropout rate.
        key: The random key of the dropout. With None there is no dropout.
    """

    def __init__(self, a: nnx.Param, b: nnx.Param, scale: float, rate: float, key: jax.Array | None) -> None:
        self.a = a
        self.b = b
        self.scale = scale
        self.rate = rate
        self.key = nnx.data(key)
        self.deterministic = False  # Flax's `eval()` and `train()` set it.

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.key is not None and not self.deterministic:
            x = apply_dropout(x, self.rate, self.key)
        (low_rank,) = matmuls(x, [self.a[...]], _matrix_axes(self.a), fp8=False)
        (y,) = matmuls(low_rank * self.scale, [self.b[...]], _matrix_axes(self.b), fp8=False)
        return y


class Linear(nnx.Module):
    """A matrix product, from `[..., inputs]` to `[..., outputs]`.

    Args:
        inputs: The width of the input.
        outputs: The width of the output.
        axes: The logical names of the matrix's two axes. `("embed", "mlp")` makes the layer column-parallel under
            `mesh.tensor`, and `("mlp", "embed")` row-parallel.
        rngs: The source of the initial weights, which are normally distributed.
        std: Their standard deviation. The default is `inputs ** -0.5`.
        bias: Whether to add a learned bias, which starts at zero.

    Example:
        >>> up = Linear(64, 256, ("embed", "mlp"), rngs=nnx.Rngs(0))
        >>> up(jnp.ones((2, 10, 64))).shape
        (2, 10, 256)
    """

    adapter: Adapter | None = None  # `LoraDef.bind` sets it.

    def __init__(
        self, inputs: int, outputs: int, axes: Axes, *, rngs: nnx.Rngs, std: float | None = None, bias: bool = False
    ) -> None:
        if std is None:
            std = inputs**-0.5
        self.kernel = parameter(std * jax.random.normal(rngs.params(), (inputs, outputs)), axes)
        self.bias = parameter(jnp.zeros(outputs), axes[1:]) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        (y,) = project(x, self)
        return y

    @property
    def is_plain(self) -> bool:
        """Whether the layer has no adapter, and its matrix is not quantised."""
        return self.adapter is None and not isinstance(self.kernel, Nf4Matrix)

    def matrix(self) -> jax.Array:
        """Returns the matrix `[inputs, outputs]` that the layer multiplies by, with any adapter added."""
        if self.adapter is None:
            return self.kernel[...]
        return self.kernel[...] + self.adapter.scale * self.adapter.a[...] @ self.adapter.b[...]


def project(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """Applies each of `layers`, which must have the same axes, to `x`.

    This sends less between devices than calling each layer, because the gradients of `x` are added up first.
    """
    axes = _matrix_axes(layers[0].kernel)
    kernels = {index: layer.kernel for index, layer in enumerate(layers)}
    products = with_matrices(lambda values, x: matmuls(x, list(values.values()), axes), kernels, x)
    outputs = []
    for layer, y in zip(layers, products, strict=True):
        if layer.adapter is not None:
            y += layer.adapter(x)
        if layer.bias is not None:
            y += gathered(layer.bias[...], axes[1:]).astype(y.dtype)
        outputs.append(y)
    return outputs


class Embedding(nnx.Module):
    """A `[vocab_size, width]` table. It embeds tokens, and it can serve as the output head that predicts them.

    Args:
        vocab_size: The number of rows.
        width: The width of a row.
        rngs: The source of the initial weights, which are normally distributed.
        std: Their standard deviation.
        cap: If it is not 0, logits become `cap * tanh(logit / cap)`.

    Example:
        >>> table = Embedding(256, 64, rngs=nnx.Rngs(0))
        >>> table.logits(table(jnp.array([[1, 2, 3]]))).shape
        (1, 3, 256)
    """

    def __init__(self, vocab_size: int, width: int, *, rngs: nnx.Rngs, std: float = 0.02, cap: float = 0.0) -> None:
        self.cap = cap
        self.table = parameter(std * jax.random.normal(rngs.params(), (vocab_size, width)), ("vocab", "embed"))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns the rows `[batch, length, width]` of `tokens` `[batch, length]`."""
        table = gathered_as(self.table[...], ("vocab", "embed"), compute.activation_dtype())
        tokens = constrain(tokens, "batch", "seq")
        if compute.current().kernels.one_hot_embedding:
            one_hot = (tokens[..., None] == jnp.arange(len(table))).astype(compute.operand_dtype())
            # Neuron's compiler turns a product with one-hot rows back into a gather, if it can see that they are.
            rows = product("blv,vd->bld", jax.lax.optimization_barrier(one_hot), table)
        elif compute.device().platform == "neuron" and "layers" not in axes_of(self.table):
            rows = _look_up_on_each_device(table, tokens)
        else:
            rows = table[tokens]
        rows = constrain(rows.astype(compute.activation_dtype()), "batch", "seq", "embed")
        return constrain(rows, "batch", "residual", "embed")

    def logits(self, hidden: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        """Returns the fp32 logits `[..., vocab_size]` of `hidden` `[..., width]`, plus any `bias` `[vocab_size]`."""
        (logits,) = matmuls(hidden, [self.table[...].T], ("embed", "vocab"), fp8=False)
        logits = logits.astype(jnp.float32)
        if bias is not None:
            logits += bias
        return capped(logits, self.cap)

    def losses(
        self, hidden: jax.Array, targets: jax.Array, bias: jax.Array | None = None, temperature: float = 1.0
    ) -> jax.Array:
        """Returns the cross entropy of `targets` in nats, `[batch, length]`, under the logits over `temperature`.

        Large logits are never held whole.
        """
        hidden, table = self._fold_in_bias(hidden, bias)
        # To divide the head's input and the cap is to divide the capped logits.
        hidden = hidden if temperature == 1 else hidden / temperature
        return cross_entropy(hidden, table, targets, self.cap / temperature)

    def summed_loss(
        self, hidden: jax.Array, targets: jax.Array, weights: jax.Array, bias: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the sum of `losses` times `weights`, and those losses with no gradient.

        It is quicker to train on than `losses`, because the logits need not be computed again in the backward pass.
        """
        hidden, table = self._fold_in_bias(hidden, bias)
        return summed_cross_entropy(hidden, table, targets, weights, self.cap)

    def factors(self, hidden: jax.Array, bias: jax.Array | None = None) -> Factors:
        """Returns the logits of `hidden` `[batch, length, width]`, plus any `bias`, without multiplying them out."""
        return Factors(*self._fold_in_bias(hidden, bias), self.cap)

    def _fold_in_bias(self, hidden: jax.Array, bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Returns `hidden` and the table, widened so that their product includes `bias`."""
        if bias is None:
            return hidden, self.table[...]
        # The bias becomes one more column of the table, and is multiplied by a column of ones. Columns of zeros
        # follow, so that the mesh still divides the width.
        layout = active_layout.value
        table = gathered(self.table[...], ("vocab", "embed"))
        added_columns = math.gcd(table.shape[1], layout.mesh.size if layout else 1)
        is_bias_column = jnp.arange(added_columns) == 0
        ones = jnp.broadcast_to(is_bias_column, (*hidden.shape[:-1], added_columns))
        hidden = jnp.concatenate([hidden, ones], axis=-1)
        table = jnp.concatenate([table, bias[:, None] * is_bias_column], axis=1)
        # The gradient is split where the two were joined, so that axis must not be divided among devices.
        return hidden, constrain(table, *dividing(table, ("vocab", None)))


def _look_up_on_each_device(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns `table[tokens]`. Each device looks in its own part of the vocabulary, and the results are added.

    Left to itself, XLA moves the rows of the gradient by permutes, which Neuron cannot route.
    """
    vocab_axis = dividing(table, ("vocab", None))[0]

    def look_up(part: jax.Array, tokens: jax.Array) -> jax.Array:
        axes = mesh_axes("vocab") if vocab_axis else ()
        first_id = jax.lax.axis_index(axes) * len(part) if axes else 0
        indexes = tokens - first_id
        is_here = (indexes >= 0) & (indexes < len(part))
        rows = jnp.where(is_here[..., None], part[jnp.where(is_here, indexes, 0)], 0)
        return rows.astype(compute.activation_dtype())[None]

    look_up_everywhere = per_device(look_up, ((vocab_axis, None), ("batch", "seq")), (vocab_axis, "batch", "seq", None))
    return look_up_everywhere(table, tokens).sum(0, dtype=compute.activation_dtype())
