"""`maxtrn check` with no `--hardware`: checks the devices that this process has, and a config on them."""

import contextlib
import math
import os
import platform
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxtrn.config.layouts import replicas, split_batch
from maxtrn.config.schema import Config, KernelsConfig, MeshConfig
from maxtrn.data.batching.batch import MISMATCHED
from maxtrn.errors import InputError, TrainingError
from maxtrn.hardware import environment, host, runtime
from maxtrn.kernels import verification
from maxtrn.kernels.backends import sdk
from maxtrn.logs import log
from maxtrn.models.definition import Arrays
from maxtrn.objectives.loss import Batch, Loss
from maxtrn.parallel.layout import Layout
from maxtrn.planning.plan import with_vocabulary
from maxtrn.registry import Rows
from maxtrn.tools.check.program import check_program
from maxtrn.tools.check.report import CheckReport, Finding
from maxtrn.training.fitting import fit_to_memory
from maxtrn.training.gradients import Accumulation, Totals
from maxtrn.training.host_accumulation import jit_with_gradients
from maxtrn.training.setup import Setup, layout_on, make_layout, runtime_options
from maxtrn.training.state import PyTree, TrainState, init_state, shardings_of
from maxtrn.version import __version__

# As of Neuron 2.34. jax-neuronx's own version begins with that of the newest JAX that it is for.
_OLDEST_NEURON_JAX = (0, 10, 0)
_NEWEST_NEURON_JAX = (0, 11, 2)
# For a whole model's gradients. Rounding adds up over its layers, but a fault of the hardware is far larger.
_TOLERANCES = {"fp32": (2e-3, 5e-3), "bf16": (0.08, 0.2), "bf16_sr": (0.08, 0.2), "fp8": (0.3, 0.6)}
_LOSS = "the loss"


def check_here(config: Config) -> CheckReport:
    """Checks the versions, an all-reduce, the run's programs, and a small step's gradients against the CPU's."""
    report = CheckReport()
    versions = sdk.versions()
    named = {"maxtrn": __version__, "python": platform.python_version(), **versions}
    report.add_lines("Versions", ", ".join(f"{name} {version}" for name, version in named.items()))
    try:
        layout = make_layout(config)
    except InputError as error:
        report.add_findings(Finding("The run cannot start here.", str(error)))
        return report

    config = with_vocabulary(config)
    device = layout.device
    devices = f"{layout.mesh.size} x {device.platform} ({runtime.device_name(device)})"
    if jax.process_count() > 1:
        devices += f" in {jax.process_count()} processes"
    report.add_lines("Devices", devices)
    accelerator = host.installed_accelerator()
    if accelerator and device.platform != "cpu":
        machine = environment.local_machine(os.environ)
        variables = environment.defaults(accelerator.vendor, machine, os.environ, runtime_options(config))
        report.add_lines("Environment", *environment.as_shell(variables))
    if device.platform == "neuron":
        report.add_findings(*neuron_findings(versions))

    with _reporting_failure("A collective", report):
        _check_collective(layout, report)
    check_program(_fitted(config, layout, report), report)
    with _reporting_failure("A small step", report):
        _check_gradients(config, layout, report)
    return report


def neuron_findings(versions: dict[str, str]) -> list[Finding]:
    """Returns what is wrong with these packages' `versions`, or with the environment, for a run on Neuron."""

    def release(package: str) -> tuple[int, ...]:
        return tuple(int(part) for part in versions.get(package, "").split(".")[:3] if part.isdecimal())

    findings = []
    newest = release("jax-neuronx") or _NEWEST_NEURON_JAX
    oldest = min(_OLDEST_NEURON_JAX, newest)
    if not oldest <= release("jax") <= newest:
        side = "newer" if release("jax") > newest else "older"
        remedy = f"pip install jax=={'.'.join(map(str, newest))}"
        findings.append(Finding(f"JAX {versions['jax']} is {side} than Neuron supports.", remedy))
    if os.environ.get("NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU") == "1":
        what = "NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU=1 moves every program with no collective to the CPU."
        findings.append(Finding(what, "Unset it: weights are initialised on the host already."))
    return findings


def _fitted(config: Config, layout: Layout, report: CheckReport) -> Setup:
    """Returns the parts of the run, with the micro-batch and the remat that it would pick here."""
    try:
        with _reporting_failure("The step", report):
            fit = fit_to_memory(config, layout)
            report.add_lines("Devices", *filter(None, [fit.picks, fit.warning]))
            return fit.setup
    except TrainingError as error:
        what, _, remedy = str(error).partition(". ")
        report.add_findings(Finding(f"{what}.", remedy))
    return Setup(config, layout)


@contextlib.contextmanager
def _reporting_failure(what: str, report: CheckReport) -> Iterator[None]:
    try:
        yield
    except (InputError, jax.errors.JaxRuntimeError) as error:
        report.add_findings(Finding(f"{what} failed to compile or run.", " ".join(str(error).split())[:1000]))


def _check_collective(layout: Layout, report: CheckReport) -> None:
    count = layout.mesh.size
    ring = NamedSharding(Mesh(layout.mesh.devices.reshape(-1), ("all",)), PartitionSpec("all"))
    values = np.arange(count * 128, dtype=np.float32).reshape(count, 128) % 251
    summed = jax.shard_map(
        lambda x: jax.lax.psum(x, "all"), mesh=ring.mesh, in_specs=ring.spec, out_specs=PartitionSpec()
    )
    found = jax.jit(summed)(jax.make_array_from_callback(values.shape, ring, values.__getitem__))
    wrong = [shard.device.id for shard in found.addressable_shards if not np.array_equal(shard.data[0], values.sum(0))]
    report.add_lines("Devices", f"an all-reduce over them all is {'wrong' if wrong else 'right'}")
    if wrong:
        report.add_findings(
            Finding(f"An all-reduce gave the wrong sum on the devices {wrong}.", "Check their links and driver.")
        )


def _shrunk(config: Config, layout: Layout) -> Config:
    """Returns `config` with few layers and short rows, so that a CPU can follow it, but still on the whole mesh."""
    model = config.model
    sizes = layout.mesh.shape
    stages = sizes["stage"] * config.mesh.stage_repeats if sizes["stage"] > 1 else 1
    length_multiple = 2 * sizes["context"] * sizes["tensor"]
    config = config.replace(
        "model",
        layers=min(model.layers or 0, max(2, stages)),
        vocab_size=min(model.vocab_size or 0, 2048),
        mlp_width=min(model.mlp_width or 0, 128 * sizes["tensor"]),
        expert_width=model.expert_width and min(model.expert_width, 16 * sizes["tensor"]),
        dense_layers=min(model.dense_layers or 0, 1),
    )
    rows = replicas(sizes) * min(2, config.data.batch_size // replicas(sizes))
    length = min(config.data.seq_len, math.ceil(384 / length_multiple) * length_multiple)
    accumulates = split_batch(config, sizes).accumulation > 1 and sizes["stage"] == 1
    config = config.replace("mesh", microbatches=None)
    return config.replace(
        "data", batch_size=rows, micro_batch_size=1 if accumulates else None, ramp_stages=1, seq_len=length
    )


def _check_gradients(config: Config, layout: Layout, report: CheckReport) -> None:
    log.info("Comparing a small step's gradients with the CPU's")
    config = _shrunk(config, layout)
    on_mesh = Setup(config, layout_on(config, list(layout.mesh.devices.flat), layout.mesh.shape, layout.stand_in))
    precision = on_mesh.compute.precision
    plain = config.replace("train", precision=precision).replace("mesh", **vars(MeshConfig()))
    plain = plain.replace("kernels", **vars(KernelsConfig().as_xla()))
    on_cpu = Setup(plain, Layout.alone(runtime.host_device()))

    state = init_state(on_cpu.model, on_cpu.optimizer, on_cpu.layout, config.run.seed, on_cpu.compute.state_dtype)
    weights = jax.device_get((state.params, state.frozen))
    batch = _random_batch(on_mesh)
    found = _loss_and_gradients(on_mesh, weights, batch)
    expected = _loss_and_gradients(on_cpu, weights, batch)
    floor = 1e-4 * max(float(np.linalg.norm(x)) for name, x in expected.items() if name != _LOSS)
    verdict = verification.compare(found, expected, _TOLERANCES[precision], floor)

    shape = f"{config.model.layers} layers, {config.data.batch_size} x {config.data.seq_len} tokens"
    result = verdict.fault or f"agrees with one CPU's to {verdict.difference:.1e}"
    report.add_lines("Gradients", f"a step of {shape} in {precision} {result}")
    if verdict.fault:
        remedy = "Try kernels.*=xla, then mesh.tensor=1, to see which is to blame. Do not train on it as it is."
        report.add_findings(Finding(f"Against the CPU's, a small step {verdict.fault}.", remedy))


def _random_batch(setup: Setup) -> dict[str, np.ndarray]:
    """Returns random tokens, with two documents in each row and padding at the end of the last row."""
    random = np.random.default_rng(0)
    _, like = setup.abstract_inputs()
    rows, length = like["tokens"].shape
    places = np.arange(length)
    cut = random.integers(length, size=(rows, 1))
    ids = random.integers(setup.config.model.vocab_size or 1, size=(2, rows, length))
    values = {
        "tokens": ids[0],
        "targets": ids[1],
        "segments": places >= cut,
        "positions": np.where(places >= cut, places - cut, places),
    }
    batch = {
        name: np.broadcast_to(values.get(name.removeprefix(MISMATCHED), 1), x.shape).astype(x.dtype)
        for name, x in like.items()
    }
    if setup.config.train.needs.rows is Rows.PROMPTS:
        return _with_one_prompt(batch, setup.config.rl.max_tokens)
    padding = (-1, slice(length - length // 8, None))
    batch["segments"][padding] = -1
    if batch["weights"].shape == (rows, length):
        batch["weights"][padding] = 0
    return batch


def _with_one_prompt(batch: dict[str, np.ndarray], max_tokens: int) -> dict[str, np.ndarray]:
    """Returns `batch` as completions of one prompt, which a step may compute only once. The last is half as long."""
    rows, length = batch["tokens"].shape
    prompt_length = max(1, length - max_tokens)
    places = np.arange(length)
    ends = np.full((rows, 1), length - 1)  # A completion's last token is only a target.
    ends[-1] = (prompt_length + length) // 2
    values = {
        "tokens": np.where(places < prompt_length, batch["tokens"][0], batch["tokens"]),
        "positions": places,
        "segments": np.where(places < ends, 0, -1),
        "weights": (places >= prompt_length - 1) & (places < ends),
        "prompt_lengths": prompt_length,
    }
    return {name: np.broadcast_to(values.get(name, x), x.shape).astype(x.dtype) for name, x in batch.items()}


def _loss_and_gradients(setup: Setup, weights: PyTree, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns them under the names that a finding would use. `weights` are the parameters and the frozen arrays."""

    def without_dropout(module: nnx.Module, batch: Batch) -> Loss:
        module.eval()  # Dropout's masks differ between devices.
        return setup.objective(module, batch)

    def named(state: TrainState, totals: Totals, grads: Arrays) -> Arrays:
        gradients = {f"the gradient of {name}": gradient for name, gradient in grads.items()}
        return {_LOSS: totals.loss.total / totals.loss.divisor, **gradients}

    like, batch_like = setup.abstract_inputs()
    step, seed, (params, frozen), placed_batch = jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
        (np.zeros((), np.int32), np.zeros((), np.uint32), weights, batch),
        shardings_of((like.step, like.seed, (like.params, like.frozen), batch_like)),
    )
    accumulation = Accumulation(setup.model, without_dropout, setup.layout, setup.accumulation)
    run = jit_with_gradients(accumulation, setup.compute, named, out_shardings=setup.layout.replicated)
    return jax.device_get(run(TrainState(step, params, frozen, (), seed), placed_batch))
