"""How fast the devices multiply."""

import functools
import math
import time

import jax
import numpy as np

from maxtrn.hardware import processes
from maxtrn.kernels.compute import Compute, running
from maxtrn.kernels.matmul import product
from maxtrn.parallel.layout import Layout

_DEPTH, _TRIES = 8, 12


def measure_speed(layout: Layout, precision: str) -> float:
    """FLOP/s of all the devices together on a stack of MLPs, at the best of a few tries."""
    rows, width = (1024, 128) if layout.device.platform == "cpu" else (8192, 2048)
    by_device = layout.sharding([tuple(layout.mesh.axis_names)])

    @functools.partial(jax.jit, out_shardings=by_device)
    def run(x: jax.Array, weights: jax.Array) -> jax.Array:
        with running(layout, Compute(precision)):
            for _ in range(_DEPTH):
                x = x + product("tm,wm->tw", jax.nn.relu(product("tw,wm->tm", x, weights)) ** 2, weights)
        return x

    random = np.random.default_rng(0)
    own, matrix = (random.standard_normal((count, width), np.float32) for count in (rows, 4 * width))
    x = jax.make_array_from_callback((rows * layout.mesh.size, width), by_device, lambda _: own)
    weights = jax.make_array_from_callback(matrix.T.shape, layout.replicated, lambda _: matrix.T * (0.1 / width))
    seconds = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        run(x, weights).block_until_ready()
        seconds.append(time.perf_counter() - started)
    microseconds = processes.gather(math.ceil(min(seconds) * 1e6)).max()
    return float(_DEPTH * 16 * width**2 * len(x) / microseconds * 1e6)
