"""Measures how fast the devices multiply matrices."""

import functools
import math
import time

import jax
import numpy as np

from maxtrn.hardware import processes
from maxtrn.kernels.compute import Compute, running
from maxtrn.kernels.matmul import product
from maxtrn.parallel.layout import Layout

_LAYERS = 8
_TRIES = 12


def measure_speed(layout: Layout, precision: str) -> float:
    """Returns the FLOP/s of all the devices together on a stack of MLPs, at the best of a few tries."""
    rows_per_device, width = (1024, 128) if layout.device.platform == "cpu" else (8192, 2048)
    rows = rows_per_device * layout.mesh.size
    hidden = 4 * width
    by_device = layout.sharding([tuple(layout.mesh.axis_names)])

    @functools.partial(jax.jit, out_shardings=by_device)
    def run(x: jax.Array, weights: jax.Array) -> jax.Array:
        with running(layout, Compute(precision)):
            for _ in range(_LAYERS):
                activations = jax.nn.relu(product("tw,wm->tm", x, weights)) ** 2
                x = x + product("tm,wm->tw", activations, weights)
        return x

    random = np.random.default_rng(0)
    shard = random.standard_normal((rows_per_device, width), np.float32)
    matrix = random.standard_normal((hidden, width), np.float32).T * (0.1 / width)
    x = jax.make_array_from_callback((rows, width), by_device, lambda _: shard)
    weights = jax.make_array_from_callback(matrix.shape, layout.replicated, lambda _: matrix)
    seconds = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        run(x, weights).block_until_ready()
        seconds.append(time.perf_counter() - started)
    microseconds = processes.gather(math.ceil(min(seconds) * 1e6)).max()  # Every process takes the slowest one's.
    flops = _LAYERS * 2 * (2 * rows * width * hidden)
    return float(flops / microseconds * 1e6)
