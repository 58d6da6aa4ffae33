"""The probes: each host's speed and sums by itself, and an all-reduce between hosts."""

import functools
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from maxtrn.config.schema import MeshConfig
from maxtrn.hardware import processes, runtime
from maxtrn.kernels.compute import Compute, running
from maxtrn.kernels.matmul import product
from maxtrn.parallel.mesh import find_devices
from maxtrn.tools.validate import reference
from maxtrn.tools.validate.messages import say
from maxtrn.version import __version__

_TRIES = 9
_SECONDS = 2
_QUEUED = 4


def probe_host(cpu_devices: int | None) -> None:
    """No collective leaves the host, so that none waits for a slower one."""
    devices = find_devices(MeshConfig(cpu_devices=cpu_devices))
    precision = runtime.best_precision(devices[0])
    versions = {"maxtrn": __version__, "python": platform.python_version(), "jax": importlib.metadata.version("jax")}
    found = {"platform": devices[0].platform, "device": runtime.device_name(devices[0]), "devices": len(devices)}
    found |= {"versions": versions, "sums": [_sums(device) for device in devices], "precision": precision}
    say("host", {**found, "tflops": _sustained_tflops(devices, precision)})


def _sustained_tflops(devices: Sequence[runtime.Device], precision: str) -> float:
    """Of one device, while all work. It is a mean over seconds: the best of some tries would hide throttling."""
    size = 1024 if devices[0].platform == "cpu" else 8192
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    matrix = matrix if precision == "fp32" else matrix.astype(jnp.bfloat16)
    by_device = _by_device(devices)
    x = jax.make_array_from_callback((len(devices), size, size), by_device, lambda _: matrix[None])

    @functools.partial(jax.jit, out_shardings=by_device)
    def run(x: jax.Array) -> jax.Array:
        with running(None, Compute(precision)):
            return product("dij,djk->dik", x, x)

    run(x).block_until_ready()
    count = 0
    started = time.perf_counter()
    while (seconds := time.perf_counter() - started) < _SECONDS or not count:
        jax.block_until_ready([run(x) for _ in range(_QUEUED)])
        count += _QUEUED
    return 2 * size**3 * count / seconds / 1e12


def _by_device(devices: Sequence[runtime.Device]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("all",), axis_types=(AxisType.Auto,)), PartitionSpec("all"))


def _loss(first: jax.Array, x: jax.Array, second: jax.Array, targets: jax.Array) -> jax.Array:
    x = x * jax.lax.rsqrt((x**2).mean(1, keepdims=True))
    logits = product("th,hc->tc", jnp.tanh(product("tw,wh->th", x, first)), second)
    return -(jax.nn.log_softmax(logits) * targets).sum(1).mean()


def _sums(device: runtime.Device) -> dict[str, Any]:
    def multiply(pair: jax.Array, precision: str) -> jax.Array:
        with running(None, Compute(precision)):
            return product("ij,jk->ik", pair[0], pair[1])

    pair, (x, first, second, targets) = jax.device_put((reference.whole_numbers(), reference.network()), device)
    run = jax.jit(multiply, static_argnums=1)
    products = {precision: reference.digest(run(pair, precision)) for precision in ("fp32", "bf16")}
    loss, gradient = jax.jit(jax.value_and_grad(_loss))(first, x, second, targets)
    return {"products": products, "network": reference.summary(loss, gradient)}


def probe_links(cpu_devices: int | None, mib: float | None) -> None:
    """All the devices together; then, with three hosts or more, each host with its two neighbours in turn."""
    devices = find_devices(MeshConfig(cpu_devices=cpu_devices))
    count = jax.process_count()
    rank = jax.process_index()
    mib = mib or (8 if devices[0].platform == "cpu" else 256)
    found: dict[str, Any] = {"devices": len(devices), "platform": devices[0].platform, "mib": mib, "links": {}}
    if len(devices) > 1:
        found |= _all_reduce(devices, mib)
    for pairs in ring_rounds(count):
        processes.gather(0)
        for pair in (pair for pair in pairs if rank in pair):
            measured = _all_reduce([device for device in devices if device.process_index in pair], mib)
            found["links"][sum(pair) - rank] = measured["gb_per_second"]
    say("collective", found)


def ring_rounds(count: int) -> list[list[tuple[int, int]]]:
    """Returns each link of a ring of hosts, in rounds in which no host has two."""
    links = [(rank, rank + 1) for rank in range(count - 1)]
    return [links[::2], links[1::2], [(count - 1, 0)]] if count > 2 else []


def _all_reduce(devices: Sequence[runtime.Device], mib: float) -> dict[str, Any]:
    """Returns its bus bandwidth, as NCCL's tests count it, and whether this host's devices got the right sum."""
    count = len(devices)
    length = max(1, int(mib * 2**20) // 4)
    ring = _by_device(devices)
    pattern = (np.arange(length, dtype=np.int32) % 251).astype(np.float32)[None]
    offsets = np.arange(count, dtype=np.float32)[:, None]
    values = jax.make_array_from_callback((count, length), ring, lambda index: pattern + offsets[index])
    summed = jax.shard_map(lambda x: jax.lax.psum(x, "all"), mesh=ring.mesh, in_specs=ring.spec, out_specs=ring.spec)
    run = jax.jit(summed)
    seconds = []
    for _ in range(1 + _TRIES):
        started = time.perf_counter()
        result = run(values).block_until_ready()
        seconds.append(time.perf_counter() - started)
    expected = count * pattern + sum(range(count))
    right = all(np.array_equal(shard.data, expected) for shard in result.addressable_shards)
    return {
        "right": right,
        "gb_per_second": 2 * (count - 1) / count * 4 * length / statistics.median(seconds[1:]) / 1e9,
    }
