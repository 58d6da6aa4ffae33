"""NF4, the 4-bit type of QLoRA: its arithmetic, and a frozen matrix that is widened only while it is multiplied.

Each block of 64 consecutive inputs of one output is divided by its largest magnitude, the block's *scale*. Each value
is then replaced by the index of the nearest of 16 levels, its *code*. The blocks, levels and rounding are those of
bitsandbytes, without its second quantisation of the scales.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxtrn.kernels import compute
from maxtrn.parallel.layout import Axes, active_layout

Array = TypeVar("Array", jax.Array, np.ndarray)
Tree = Any  # Any pytree of arrays.

BLOCK = 64  # The values that share a scale.
BYTES_PER_VALUE = 1 / 2 + 4 / BLOCK
# Quantiles of the normal distribution, scaled to end at -1 and 1.
LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_MIDPOINTS = (LEVELS[:-1] + LEVELS[1:]) / 2


def scales_of(matrix: Array, library: ModuleType) -> Array:
    """Returns the fp32 scales `[..., inputs / 64, outputs]` of `matrix`. `library` is NumPy or `jax.numpy`."""
    return library.abs(_grouped(matrix.astype(np.float32), BLOCK)).max(-2)


def codes_of(matrix: Array, library: ModuleType) -> Array:
    """Returns the codes of `matrix`, as bytes `[..., inputs / 2, outputs]`. An even input has the high four bits."""
    matrix = matrix.astype(np.float32)
    inverses = 1 / library.maximum(scales_of(matrix, library), np.finfo(np.float32).tiny)
    scaled = (_grouped(matrix, BLOCK) * inverses[..., None, :]).reshape(matrix.shape)
    codes = library.zeros_like(scaled, np.uint8)
    for midpoint in _MIDPOINTS:
        codes += scaled > midpoint
    pairs = _grouped(codes, 2)
    return pairs[..., 0, :] << 4 | pairs[..., 1, :]


def levels_of(codes: Array, library: ModuleType) -> Array:
    """Returns the fp32 levels `[..., inputs, outputs]` that the bytes `codes` stand for."""
    pairs = codes[..., None, :] >> np.array([[4], [0]], np.uint8)
    indexes = pairs.reshape(*codes.shape[:-2], -1, codes.shape[-1])
    if library is np:
        return LEVELS[indexes & 15]  # type: ignore[return-value]
    # Each bit halves the choice. Unlike a look-up in a table, that needs no gather, which is slow on accelerators.
    # The first choice is made by products: `where` would broadcast the levels, and a scan would keep those arrays.
    is_odd = (indexes & 1).astype(np.float32)
    is_even = 1 - is_odd
    choices = [is_even * even + is_odd * odd for even, odd in LEVELS.reshape(-1, 2)]
    for bit in (2, 4, 8):
        is_set = (indexes & bit) != 0
        choices = [library.where(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def _grouped(matrix: Array, size: int) -> Array:
    """Reshapes `[..., inputs, outputs]` to `[..., inputs / size, size, outputs]`."""
    return matrix.reshape(*matrix.shape[:-2], -1, size, matrix.shape[-1])


class Nf4Matrix(nnx.Module):
    """A frozen matrix `[..., inputs, outputs]` in NF4. `LoraDef.bind` puts it in the place of a layer's parameter.

    As with a parameter, `matrix[...]` gives its values. They would be saved for the backward pass, so maxtrn's own
    layers go through `with_matrices` instead.
    """

    def __init__(self, codes: nnx.Param, scales: nnx.Param) -> None:
        self.codes = codes
        self.scales = scales

    def __getitem__(self, index: Any) -> jax.Array:
        return _widened(self.codes[...], self.scales[...], self.axes)[index]

    @property
    def axes(self) -> Axes:
        """The matrix's logical axes. Inside a `Stack` they have no `layers`."""
        return self.codes.get_metadata()["logical_axes"][-self.codes.get_value().ndim :]


def with_matrices(
    function: Callable[..., Tree],
    matrices: Mapping[Any, nnx.Variable | Nf4Matrix],
    x: jax.Array,
    *others: Tree,
    is_per_device: bool = False,
) -> Tree:
    """Returns `function(values, x, *others)`, where `values` has the array of each of `matrices`.

    One that is in NF4 is widened when `x` is ready, and is not saved. The backward pass widens it again when the
    gradient is ready, and repeats as much of `function` as it needs: for a plain product, nothing.
    `is_per_device` says that `function` calls `per_device`.
    """
    quantised = {key: matrix for key, matrix in matrices.items() if isinstance(matrix, Nf4Matrix)}
    plain = {key: matrix[...] for key, matrix in matrices.items() if key not in quantised}
    if not quantised:
        return function(plain, x, *others)
    axes = {key: matrix.axes for key, matrix in quantised.items()}
    keys = list(matrices)

    def apply(parts: Tree, x: jax.Array, plain: Tree, *others: Tree) -> Tree:
        values = plain | {key: _widened(codes, scales, axes[key]) for key, (codes, scales) in parts.items()}
        return function({key: values[key] for key in keys}, x, *others)

    def forward(parts: Tree, x: jax.Array, *rest: Tree) -> Tree:
        return apply(*_not_before(parts, x), *rest)

    def backward(saved: Tree, gradient: Tree) -> Tree:
        parts, *arguments = saved
        parts, gradient = _not_before(parts, gradient)
        _, pull_back = jax.vjp(lambda *arguments: apply(parts, *arguments), *arguments)
        return None, *pull_back(gradient)

    parts = {key: (matrix.codes[...], matrix.scales[...]) for key, matrix in quantised.items()}
    layout = active_layout.value
    if is_per_device and layout and (layout.in_replica or layout.shards("stage") > 1):
        # Under the `vmap` over replicas or stages, JAX cannot differentiate a `shard_map` inside a custom derivative.
        return jax.checkpoint(forward)(parts, x, plain, *others)
    call = jax.custom_vjp(forward)
    call.defvjp(lambda *arguments: (forward(*arguments), arguments), backward)
    return call(parts, x, plain, *others)


def _not_before(parts: Tree, ready: Tree) -> tuple[Tree, Tree]:
    """Returns both arguments, such that `parts` cannot be read until `ready` has been computed.

    Widening needs nothing but weights. So XLA would do it once for both passes, ahead of any loop, and hold them all.
    """
    if compute.device().platform != "cpu":
        parts, ready = jax.lax.optimization_barrier((parts, ready))
        return jax.lax.stop_gradient(parts), ready
    # A CPU drops barriers before it orders the operations, so it is given a dependence that it cannot see through.
    first = jax.tree.leaves(ready)[0]
    value = first[(0,) * first.ndim]
    never = (value > 1) & (value < 0)
    return jax.tree.map(lambda part: jnp.where(never, 0, part), parts), ready


@jax.named_scope("linear")
def _widened(codes: jax.Array, scales: jax.Array, axes: Axes) -> jax.Array:
    """Returns one layer's matrix in the type of a product's operands. Each device widens the shard that it stores."""
    levels = levels_of(codes, jnp)
    layout = active_layout.value
    if layout is None or layout.mesh.size == 1:
        return (levels * jnp.repeat(scales, BLOCK, -2)).astype(compute.operand_dtype())
    stored = layout.place_parameter("a parameter", levels.shape, axes)
    # Where shards meet inside a block, each takes all the scales. XLA would pass them on by permutes, which Neuron
    # cannot route.
    is_aligned = scales.shape[-2] % layout.size(stored[-2]) == 0
    by_block = layout.sharding(stored if is_aligned else [*stored[:-2], (), stored[-1]])
    repeated = jnp.repeat(jax.lax.with_sharding_constraint(scales, by_block), BLOCK, -2)
    levels = jax.lax.with_sharding_constraint(levels, layout.sharding(stored))
    matrix = levels * jax.lax.with_sharding_constraint(repeated, by_block)
    return jax.lax.with_sharding_constraint(matrix.astype(compute.operand_dtype()), layout.sharding(stored))
