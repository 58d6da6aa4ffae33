"""Zigzag order: the order of tokens that gives each device of `mesh.context` equal work.

Under a causal mask, late tokens attend to more keys than early ones. So a row is cut into two pieces for each device,
and device d takes the d-th piece from the start and the d-th from the end. With two devices, the pieces 0, 1, 2, 3
become 0, 3 on the first device and 1, 2 on the second.
"""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.errors import InputError
from maxtrn.parallel.layout import active_layout, per_device, shards

_is_zigzag = jax.make_user_context(False)


@contextlib.contextmanager
def in_zigzag_order() -> Iterator[None]:
    """Tell the layers traced in this block that their inputs have been through `to_zigzag`.

    A model that uses this reorders only its token ids, once. In any other model, each attention layer has to reorder
    its own queries, keys and values.
    """
    with _is_zigzag(True):
        yield


def is_zigzag() -> bool:
    """Returns whether the code being traced is inside `in_zigzag_order`."""
    return _is_zigzag.value


def to_zigzag(x: jax.Array, *rest: str | None) -> jax.Array:
    """Put the tokens of `x` `[batch, length, ...]` in zigzag order. Without context parallelism this does nothing.

    `rest` are the logical axes of `x` after the first two.
    """
    return _reorder(x, rest, inverse=False)


def from_zigzag(x: jax.Array, *rest: str | None) -> jax.Array:
    """Put tokens that are in zigzag order back in their natural order."""
    return _reorder(x, rest, inverse=True)


def _reorder(x: jax.Array, rest: tuple[str | None, ...], inverse: bool) -> jax.Array:
    devices = shards("seq")
    if devices == 1:
        return x
    if x.shape[1] % (2 * devices):
        raise InputError(
            f"With mesh.context={devices}, a row's length must be a multiple of {2 * devices}, not {x.shape[1]}."
        )
    # The only permute that Neuron can route is a ring, and the pieces do not move round one.
    reorder = _by_gathering if active_layout.value.device.platform == "neuron" else _by_permutes
    axes = ("batch", "seq", *rest)
    return per_device(functools.partial(reorder, devices=devices, inverse=inverse), (axes,), axes)(x)


def _by_permutes(x: jax.Array, devices: int, inverse: bool) -> jax.Array:
    """Exchange one device's tokens `x` `[batch, length, ...]` for those that it has in the other order.

    In both orders a device holds one even-numbered and one odd-numbered piece. So one permute moves all the even
    pieces, and another all the odd ones.
    """

    def send(piece: jax.Array, parity: int) -> jax.Array:
        moves = []
        for device in range(devices):
            number = 2 * device + parity
            zigzag_device = min(number, 2 * devices - 1 - number)
            moves.append((zigzag_device, device) if inverse else (device, zigzag_device))
        return jax.lax.ppermute(piece, "context", moves)

    def swap_on_odd_devices(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        """In zigzag order, an odd device holds its odd piece first."""
        is_even = jax.lax.axis_index("context") % 2 == 0
        return [jnp.where(is_even, a, b), jnp.where(is_even, b, a)]

    pieces = jnp.split(x, 2, axis=1)
    if inverse:
        pieces = swap_on_odd_devices(*pieces)
    pieces = [send(piece, parity) for parity, piece in enumerate(pieces)]
    if not inverse:
        pieces = swap_on_odd_devices(*pieces)
    return jnp.concatenate(pieces, axis=1)


def _by_gathering(x: jax.Array, devices: int, inverse: bool) -> jax.Array:
    """Do the same as `_by_permutes` with an all-gather, so that each device briefly holds the whole row."""
    order = np.stack([np.arange(devices), np.arange(2 * devices - 1, devices - 1, -1)], axis=1).ravel()
    if inverse:
        order = np.argsort(order)
    own_pieces = jnp.asarray(order.reshape(devices, 2))[jax.lax.axis_index("context")]
    row = jax.lax.all_gather(x, "context", axis=1, tiled=True)
    size = x.shape[1] // 2
    pieces = [jax.lax.dynamic_slice_in_dim(row, piece * size, size, axis=1) for piece in own_pieces]
    return jnp.concatenate(pieces, axis=1)
