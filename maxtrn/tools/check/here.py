"""Checking the devices that this process has, and a config on them."""

import math
import os
import platform
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtrn.config.layouts import replicas, split_batch
from maxtrn.config.schema import Config, KernelsConfig, MeshConfig
from maxtrn.errors import InputError
from maxtrn.hardware import environment, host, runtime
from maxtrn.kernels import trial
from maxtrn.kernels.backends import sdk
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.objectives.loss import Loss
from maxtrn.parallel.layout import Layout
from maxtrn.planning.plan import with_vocabulary
from maxtrn.tools.check.program import check_program
from maxtrn.tools.check.report import Finding, Report
from maxtrn.training.gradients import Accumulation
from maxtrn.training.host_accumulation import with_gradients
from maxtrn.training.setup import Setup, layout_on, make_layout, runtime_options
from maxtrn.training.state import TrainState, init_state, shardings_of
from maxtrn.version import __version__

# As of Neuron 2.34. jax-neuronx's own version begins with the newest JAX that it is for.
OLDEST_NEURON_JAX, NEWEST_NEURON_JAX = (0, 10, 0), (0, 11, 2)
# Of a whole model's gradients. Rounding adds up over its layers, but a fault of the hardware's is far larger.
_TOLERANCES = {"fp32": (2e-3, 5e-3), "bf16": (0.08, 0.2), "bf16_sr": (0.08, 0.2), "fp8": (0.3, 0.6)}


def check_here(config: Config) -> Report:
    report, versions = Report(), sdk.versions()
    named = {"maxtrn": __version__, "python": platform.python_version(), **versions}
    report.say("Versions", ", ".join(f"{name} {version}" for name, version in named.items()))
    try:
        layout = make_layout(config)
    except InputError as error:
        report.note(Finding("The run cannot start here.", str(error)))
        return report
    device, config = layout.device, with_vocabulary(config)
    processes = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    report.say("Devices", f"{layout.mesh.size} x {device.platform} ({runtime.device_name(device)}){processes}")
    if (accelerator := host.installed_accelerator()) and device.platform != "cpu":
        used = environment.defaults(
            accelerator.vendor, environment.local_machine(os.environ), os.environ, runtime_options(config)
        )
        report.say("Environment", *environment.as_shell(used))
    if device.platform == "neuron":
        report.note(*neuron_findings(versions))
    _attempt("A collective", report, lambda: _check_collective(layout, report))
    check_program(Setup(config, layout), report)
    _attempt("A small step", report, lambda: _check_gradients(config, layout, report))
    return report


def neuron_findings(versions: dict[str, str]) -> list[Finding]:
    def release(name: str) -> tuple[int, ...]:
        return tuple(int(part) for part in versions.get(name, "").split(".")[:3] if part.isdecimal())

    found, newest = [], release("jax-neuronx") or NEWEST_NEURON_JAX
    oldest = min(OLDEST_NEURON_JAX, newest)
    if not oldest <= release("jax") <= newest:
        side, wanted = "newer" if release("jax") > newest else "older", ".".join(map(str, newest))
        found.append(Finding(f"JAX {versions['jax']} is {side} than Neuron supports.", f"pip install jax=={wanted}"))
    if os.environ.get("NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU") == "1":
        what = "NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU=1 moves every program with no collective to the CPU."
        found.append(Finding(what, "Unset it: weights are initialised on the host already."))
    return found


def _attempt(what: str, report: Report, work: Callable[[], None]) -> None:
    try:
        work()
    except (InputError, jax.errors.JaxRuntimeError) as error:
        report.note(Finding(f"{what} failed to compile or run.", " ".join(str(error).split())[:1000]))


def _check_collective(layout: Layout, report: Report) -> None:
    count = layout.mesh.size
    ring = NamedSharding(Mesh(layout.mesh.devices.reshape(-1), ("all",)), PartitionSpec("all"))
    values = np.arange(count * 128, dtype=np.float32).reshape(count, 128) % 251
    summed = jax.shard_map(
        lambda x: jax.lax.psum(x, "all"), mesh=ring.mesh, in_specs=ring.spec, out_specs=PartitionSpec()
    )
    found = jax.jit(summed)(jax.make_array_from_callback(values.shape, ring, values.__getitem__))
    wrong = [shard.device.id for shard in found.addressable_shards if not np.array_equal(shard.data[0], values.sum(0))]
    report.say("Devices", f"an all-reduce over them all is {'wrong' if wrong else 'right'}")
    if wrong:
        report.note(
            Finding(f"An all-reduce gave the wrong sum on the devices {wrong}.", "Check their links and driver.")
        )


def small(config: Config, layout: Layout) -> Config:
    """`config` with few layers and short rows, so that a CPU can follow it, but still on the whole mesh."""
    model, sizes = config.model, layout.mesh.shape
    stages = sizes["stage"] * config.mesh.stage_repeats if sizes["stage"] > 1 else 1
    pieces = 2 * sizes["context"] * sizes["tensor"]
    config = config.replace(
        "model",
        layers=min(model.layers or 0, max(2, stages)),
        vocab_size=min(model.vocab_size or 0, 2048),
        mlp_width=min(model.mlp_width or 0, 128 * sizes["tensor"]),
    )
    rows = replicas(sizes) * min(2, config.data.batch_size // replicas(sizes))
    length = min(config.data.seq_len, math.ceil(384 / pieces) * pieces)
    accumulates = split_batch(config, sizes).accumulation > 1 and sizes["stage"] == 1
    return config.replace("mesh", microbatches=None).replace(
        "data", batch_size=rows, micro_batch_size=1 if accumulates else None, ramp_stages=1, seq_len=length
    )


def _check_gradients(config: Config, layout: Layout, report: Report) -> None:
    log.info("Comparing a small step's gradients with the CPU's")
    config = small(config, layout)
    there = Setup(config, layout_on(config, list(layout.mesh.devices.flat), layout.mesh.shape, layout.stand_in))
    precision = there.compute.precision
    plain = config.replace("train", precision=precision).replace("mesh", **vars(MeshConfig()))
    plain = plain.replace("kernels", **vars(KernelsConfig().as_xla()))
    here = Setup(plain, Layout.alone(runtime.host_device()))
    state = init_state(here.model, here.optimizer, here.layout, config.run.seed, here.compute.state_dtype)
    weights, batch = jax.device_get((state.params, state.frozen)), _random_batch(there)
    found, expected = (_gradients(setup, weights, batch) for setup in (there, here))
    floor = 1e-4 * max(float(np.linalg.norm(x)) for name, x in expected.items() if name != "the loss")
    verdict = trial.compare(found, expected, _TOLERANCES[precision], floor)
    shape = f"{config.model.layers} layers, {config.data.batch_size} x {config.data.seq_len} tokens"
    result = verdict.fault or f"agrees with one CPU's to {verdict.difference:.1e}"
    report.say("Gradients", f"a step of {shape} in {precision} {result}")
    if verdict.fault:
        remedy = "Try kernels.*=xla, then mesh.tensor=1, to see which is to blame. Do not train on it as it is."
        report.note(Finding(f"Against the CPU's, a small step {verdict.fault}.", remedy))


def _random_batch(setup: Setup) -> dict[str, np.ndarray]:
    random, like = np.random.default_rng(0), setup.abstract_inputs()[1]
    rows, length = like["tokens"].shape
    places, cut = np.arange(length), random.integers(length, size=(rows, 1))
    ids = random.integers(setup.config.model.vocab_size or 1, size=(2, rows, length))
    values = {
        "tokens": ids[0],
        "targets": ids[1],
        "segments": places >= cut,
        "positions": np.where(places >= cut, places - cut, places),
    }
    batch = {name: np.broadcast_to(values.get(name, 1), x.shape).astype(x.dtype) for name, x in like.items()}
    padding = (-1, slice(length - length // 8, None))
    batch["segments"][padding] = -1
    if batch["weights"].shape == (rows, length):
        batch["weights"][padding] = 0
    return batch


def _gradients(setup: Setup, weights: Any, batch: Any) -> dict[str, Any]:
    def objective(module: Any, batch: Any) -> Any:
        module.eval()  # Dropout's masks differ between devices.
        return setup.objective(module, batch)

    def named(state: TrainState, loss: Loss, grads: Arrays) -> Arrays:
        return {"the loss": loss.total / loss.divisor, **{f"the gradient of {name}": x for name, x in grads.items()}}

    like, rows = setup.abstract_inputs()
    step, seed, weights, batch = jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
        (np.zeros((), np.int32), np.zeros((), np.uint32), weights, batch),
        shardings_of((like.step, like.seed, (like.params, like.frozen), rows)),
    )
    stages = Accumulation(setup.model, objective, setup.layout, setup.accumulation)
    run = with_gradients(stages, setup.compute, named, out_shardings=setup.layout.replicated)
    return jax.device_get(run(TrainState(step, weights[0], weights[1], (), seed), batch))
