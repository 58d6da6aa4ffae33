"""`train.pick`: a model, a batch and a rate for a time budget and this machine's speed."""

import dataclasses
import functools
import math
import operator
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.layouts import clashes, replicas
from maxtrn.config.presets import Shape, fill_sizes
from maxtrn.config.schema import Config
from maxtrn.data.corpus import Corpus
from maxtrn.errors import InputError
from maxtrn.hardware import processes
from maxtrn.kernels.compute import Compute, running
from maxtrn.kernels.matmul import product
from maxtrn.parallel.layout import Layout

# `docs/budget.md` says where these come from.
_EFFICIENCY = 0.4  # Of a whole step, against the probe.
_TOKENS_A_WEIGHT = 8.0
_WIDTHS = (32, 48, 64, 96, 128, 192, *range(256, 1024, 128), *range(1024, 8193, 256))
_WIDTH_A_LAYER = 64


def for_any_mesh(config: Config) -> Config:
    """`config`, with a batch that is still to be picked out of the devices' way."""
    more = 2**10 * 3**2 * 5 * 7 if "data.batch_size" in config.train.pick else 1
    return config.replace("data", batch_size=config.data.batch_size * more)


def measure_speed(layout: Layout, precision: str) -> float:
    """FLOP/s of all the devices together on a small MLP, at the best of a few tries."""
    rows, width = (1024, 128) if layout.device.platform == "cpu" else (8192, 2048)
    depth, by_device = 8, layout.sharding([tuple(layout.mesh.axis_names)])

    @functools.partial(jax.jit, out_shardings=by_device)
    def run(x: jax.Array, weights: jax.Array) -> jax.Array:
        with running(layout, Compute(precision)):
            for _ in range(depth):
                x = x + product("tm,wm->tw", jax.nn.relu(product("tw,wm->tm", x, weights)) ** 2, weights)
        return x

    random = np.random.default_rng(0)
    own, matrix = random.standard_normal((rows, width), np.float32), random.normal(0, 0.1 / width, (width, 4 * width))
    x = jax.make_array_from_callback((rows * layout.mesh.size, width), by_device, lambda _: own)
    weights = jax.make_array_from_callback(matrix.shape, layout.replicated, lambda _: matrix.astype(jnp.float32))
    seconds = []
    for _ in range(12):
        started = time.perf_counter()
        run(x, weights).block_until_ready()
        seconds.append(time.perf_counter() - started)
    microseconds = processes.gather(math.ceil(min(seconds) * 1e6)).max()
    return float(depth * 16 * width**2 * len(x) / microseconds * 1e6)


def _with(config: Config, values: Mapping[str, Any]) -> Config:
    """`config` with those of `values` that are for it to pick."""
    for key in config.train.pick:
        if key in values:
            config = config.replace(key.partition(".")[0], **{key.partition(".")[2]: values[key]})
    return config


def _shapes(config: Config, sizes: Mapping[str, int]) -> Iterator[Config]:
    """Each model that keeps the sizes given, and that the mesh can run."""
    model, pick = config.model, config.train.pick
    unset = dict.fromkeys(f"model.{name}" for name in ("kv_heads", "head_dim", "mlp_width"))
    for width in _WIDTHS if "model.width" in pick else [model.width or 0]:
        head = 32 if width <= 192 else 64 if width <= 512 else 128
        heads = next(
            count for count in range(max(1, round(width / head)), 0, -1) if width % (2 * count) == 0 or count == 1
        )
        for layers in range(1, 2 * width // _WIDTH_A_LAYER + 3) if "model.layers" in pick else [model.layers]:
            sized = _with(config, {**unset, "model.layers": layers, "model.width": width, "model.heads": heads})
            try:
                sized = dataclasses.replace(sized, model=fill_sizes(sized.model))
            except InputError:
                continue
            if not any(clashes(for_any_mesh(sized), sizes)):
                yield sized


def _weights_a_token(config: Config) -> float:
    """The weights that a token is multiplied by; attention's own products count as more."""
    shape = Shape(**vars(config.model))
    mlp = (
        (3 if shape.activation == "swiglu" else 2) * shape.mlp_width * min(shape.experts or 1, shape.experts_per_token)
    )
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    block = shape.width * (mlp + attention) + 2 * shape.heads * shape.head_dim * config.data.seq_len
    return shape.layers * block + shape.width * shape.vocab_size


def sized_for(config: Config, flops: float, sizes: Mapping[str, int]) -> tuple[Config, float]:
    """`config` with its picks for a run of `flops` in all on a mesh of `sizes`, and the tokens that it should see."""
    wanted = math.sqrt(flops / 6 / _TOKENS_A_WEIGHT)

    def misfit(one: Config) -> float:
        shape = Shape(**vars(one.model))
        return (
            math.log(_weights_a_token(one) / wanted) ** 2
            + 0.3 * math.log(shape.width / shape.layers / _WIDTH_A_LAYER) ** 2
        )

    if not (best := min(_shapes(config, sizes), key=misfit, default=None)):
        raise InputError("No model suits both the sizes given and the mesh. Set model.width and model.heads too.")
    tokens, data, width = flops / 6 / _weights_a_token(best), config.data, best.model.width or 0
    unit = math.lcm(replicas(sizes) * data.ramp_stages * (config.mesh.microbatches or 1), data.micro_batch_size or 1)
    batch = 1024 * (tokens / 6e5) ** 0.5
    rows = unit * max(1, round(batch / data.seq_len / unit))
    picks = {"data.batch_size": rows, "optimizer.lr": float(f"{0.1 / math.sqrt(width):.2g}"), "model.ngram_rows": 4096}
    return _with(best, picks), tokens


def pick(config: Config, corpus: Corpus, layout: Layout, checkpoints: Path) -> tuple[Config, str]:
    """`config` with the keys of `train.pick` filled in, and a line that says how. A run keeps what it first picked."""
    with processes.together():
        found = Checkpoint.newest(checkpoints)
    if found and (saved := found.metadata.get("config")):
        pairs = (key.split(".") for key in config.train.pick)
        config = _with(
            config, {f"{section}.{name}": saved[section][name] for section, name in pairs if name in saved[section]}
        )
        why = "as when the run began"
    else:
        speed = measure_speed(layout, config.train.precision)
        config, tokens = sized_for(config, speed * _EFFICIENCY * (config.train.budget_seconds or 0), layout.mesh.shape)
        why = f"for the {speed / 1e9:,.0f} GFLOP/s measured, and so about {tokens:.1e} tokens"
    return config, " ".join(f"{key}={operator.attrgetter(key)(config)}" for key in config.train.pick) + f", {why}"
