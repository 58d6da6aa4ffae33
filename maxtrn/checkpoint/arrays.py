"""How the arrays of a state are named in a checkpoint, and divided between its two items."""

from collections.abc import Mapping
from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")
ArrayLike = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def named_arrays(tree: object) -> dict[str, ArrayLike]:
    """Returns the leaves of `tree` by dotted path, so that a checkpoint depends on no library's classes."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def item_of(name: str) -> str:
    """Returns the Orbax item that holds the array `name`. The weights have their own, so they can be read alone."""
    return "model" if name.startswith(("params.", "frozen.")) else "optimizer"


def by_item(arrays: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Groups values by the item of the array that each is named for."""
    items: dict[str, dict[str, T]] = {}
    for name, array in arrays.items():
        items.setdefault(item_of(name), {})[name] = array
    return items


def describe(array: ArrayLike) -> str:
    """Returns the type and shape as the metadata gives them, as in "float32[2, 4]"."""
    return f"{array.dtype}{list(array.shape)}"


def is_random_key(array: ArrayLike) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
