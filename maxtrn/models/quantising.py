"""`lora.base_precision=nf4`: which of a model's matrices are quantised, and the two arrays that stand for each."""

import jax.numpy as jnp

from maxtrn.layers import nf4
from maxtrn.models.definition import ModelDef, ParameterInfo
from maxtrn.parallel.layout import BLOCK_AXES

# After the name of a matrix, these name its two parts.
CODES = ".nf4_codes"
SCALES = ".nf4_scales"
INPUTS_PER_ROW = {CODES: 2, SCALES: nf4.BLOCK}


def is_part(name: str) -> bool:
    """Returns whether the array `name` holds the codes or the scales of a matrix."""
    return name.endswith((CODES, SCALES))


def matrix_of(name: str) -> str:
    """Returns the name of the matrix that the array `name` is a part of, or else `name` itself."""
    return name.removesuffix(CODES).removesuffix(SCALES)


def layer_matrices(model: ModelDef) -> list[str]:
    """Returns the matrices of each `Linear` and each expert in the model's stack, or in all of it if it has none."""

    def is_ours(info: ParameterInfo) -> bool:
        return any(axis in BLOCK_AXES for axis in info.axes)  # Flax's own layers name no axes.

    names = [
        name
        for name, info in model.params.items()
        if info.is_matrix and is_ours(info) and not info.stays_fp32 and not model.is_head(name)
        if name.endswith(".kernel") or "experts" in info.axes
    ]
    return [name for name in names if model.params[name].is_stacked] or names


def quantised_matrices(model: ModelDef) -> list[str]:
    """Returns those of the `layer_matrices` whose inputs make whole blocks."""
    return [name for name in layer_matrices(model) if model.params[name].shape[-2] % nf4.BLOCK == 0]


def part_shapes(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the codes and the scales of the matrix `name`, which has `shape`."""
    *leading, inputs, outputs = shape
    return {name + ending: (*leading, inputs // count, outputs) for ending, count in INPUTS_PER_ROW.items()}


def parts_of(name: str, matrix: ParameterInfo) -> dict[str, ParameterInfo]:
    """Describes the codes and the scales of the matrix `name`."""
    shapes = part_shapes(name, matrix.shape)
    scale_axes = (*matrix.axes[:-2], BLOCK_AXES.get(matrix.axes[-2]), matrix.axes[-1])
    return {
        name + CODES: ParameterInfo(shapes[name + CODES], jnp.uint8, matrix.axes),
        name + SCALES: ParameterInfo(shapes[name + SCALES], jnp.float32, scale_axes, stays_fp32=True),
    }
