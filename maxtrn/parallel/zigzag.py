"""The order of tokens that gives each device of `mesh.context` equal work.

Late tokens attend to more than early ones. So a row is cut into two pieces for each device, and
device d takes the d-th piece from the start and the d-th from the end.
"""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.errors import InputError
from maxtrn.parallel.layout import active_layout, per_device, shards

_balanced = jax.make_user_context(False)


@contextlib.contextmanager
def in_zigzag_order() -> Iterator[None]:
    """Tell the layers traced in this block that their inputs have been through `to_zigzag`.

    A model that does so reorders a few integers once. In any other, each attention layer reorders its own.
    """
    with _balanced(True):
        yield


def is_zigzag() -> bool:
    return _balanced.value


def to_zigzag(x: jax.Array, *rest: str | None) -> jax.Array:
    """`x` `[batch, length, *rest]` in the balanced order. With no context parallelism, `x` itself."""
    return _reorder(x, rest, back=False)


def from_zigzag(x: jax.Array, *rest: str | None) -> jax.Array:
    """The inverse of `to_zigzag`."""
    return _reorder(x, rest, back=True)


def _reorder(x: jax.Array, rest: tuple[str | None, ...], back: bool) -> jax.Array:
    if (count := shards("seq")) == 1:
        return x
    if x.shape[1] % (2 * count):
        raise InputError(
            f"With mesh.context={count}, a row's length must be a multiple of {2 * count}, not {x.shape[1]}."
        )
    # The pieces do not move round a ring, which is the only permute that Neuron can route.
    local = _by_gathering if active_layout.value.device.platform == "neuron" else _by_permutes
    axes = ("batch", "seq", *rest)
    return per_device(functools.partial(local, count=count, back=back), (axes,), axes)(x)


def _by_permutes(x: jax.Array, count: int, back: bool) -> jax.Array:
    """One device's part `x` `[batch, length, ...]` of the row in the other order."""
    # A device's two pieces are one even and one odd, in either order, so each kind is one permutation.
    moves = [[(d, min(2 * d + odd, 2 * count - 1 - 2 * d - odd)) for d in range(count)] for odd in (0, 1)]

    def swap(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        even_first = jax.lax.axis_index("context") % 2 == 0
        return [jnp.where(even_first, a, b), jnp.where(even_first, b, a)]

    pieces = swap(*jnp.split(x, 2, axis=1)) if back else jnp.split(x, 2, axis=1)
    pairs = [[pair[::-1] for pair in move] for move in moves] if back else moves
    pieces = [jax.lax.ppermute(piece, "context", move) for piece, move in zip(pieces, pairs, strict=True)]
    return jnp.concatenate(pieces if back else swap(*pieces), axis=1)


def _by_gathering(x: jax.Array, count: int, back: bool) -> jax.Array:
    """The same, for which each device holds the whole row for a moment."""
    balanced = np.stack([np.arange(count), np.arange(2 * count - 1, count - 1, -1)], axis=1).ravel()
    wanted = jnp.asarray((np.argsort(balanced) if back else balanced).reshape(count, 2))[jax.lax.axis_index("context")]
    row, size = jax.lax.all_gather(x, "context", axis=1, tiled=True), x.shape[1] // 2
    return jnp.concatenate([jax.lax.dynamic_slice_in_dim(row, piece * size, size, axis=1) for piece in wanted], axis=1)
