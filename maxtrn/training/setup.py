"""From a checked config to the parts that a loop needs."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from maxtrn.config.fields import Resume
from maxtrn.config.layouts import Sizes, check_layout, split_batch
from maxtrn.config.presets import Shape
from maxtrn.config.schema import FIELDS, Config
from maxtrn.data.batching.packing import batch_shapes
from maxtrn.errors import InputError
from maxtrn.hardware import processes, runtime
from maxtrn.hardware.environment import RuntimeOptions
from maxtrn.hardware.wiring import Wiring
from maxtrn.inference.scoring import make_evaluator
from maxtrn.kernels.compute import Compute, packs_documents, scans_layers
from maxtrn.models.definition import Arrays
from maxtrn.models.tuned import model_to_train
from maxtrn.objectives.matching import check_objective
from maxtrn.optim.optimizers import make_optimizer
from maxtrn.optim.schedules import make_schedule
from maxtrn.parallel.layout import Layout
from maxtrn.parallel.mesh import find_devices, make_mesh, wiring_of
from maxtrn.planning.plan import routing_advice
from maxtrn.registry import KERNELS, OBJECTIVES
from maxtrn.training.run.directory import profile_folder
from maxtrn.training.state import TrainState, abstract_state
from maxtrn.training.step import make_train_step

_PLACES = ("run.dir", "run.imports", "data.cache_dir", "model.init_from", "lora.base")


def runtime_options(config: Config) -> RuntimeOptions:
    run, mesh = config.run, config.mesh
    folder = str(profile_folder(run.dir)) if config.train.profile_start else None
    return RuntimeOptions(config.train.precision, run.seed, run.compile_cache, mesh.stage, mesh.neuron_cores, folder)


def make_layout(config: Config) -> Layout:
    """Start JAX, and lay `config` out on its devices."""
    data, mesh = config.data, config.mesh
    shares = (
        data.batch_size
        // data.ramp_stages
        // (data.micro_batch_size or 1)
        // ((mesh.stage > 1 and mesh.microbatches) or 1)
    )
    devices = find_devices(mesh, lambda replicas: shares % replicas == 0 and shares > 0, runtime_options(config))
    # Hosts may keep the same files in different places; the data is compared by content.
    shared = (key for key, field in FIELDS.items() if field.metadata["rules"].resume is not Resume.BY_CONTENT)
    processes.check_same({key: operator.attrgetter(key)(config) for key in shared if key not in _PLACES})
    wiring = wiring_of(devices)
    sizes = check_layout(config, len(devices), lambda sizes: not wiring or wiring.routes(sizes))
    if wiring and (problem := wiring.layout_problem(sizes)):
        raise InputError(f"{problem} {routing_advice(config, wiring, len(devices))}")
    runtime.use_compile_cache(config.run.compile_cache)
    return layout_on(config, devices, sizes)


def layout_on(
    config: Config, devices: Sequence[runtime.Device], sizes: Sizes, stand_in: runtime.StandIn | None = None
) -> Layout:
    options = dataclasses.replace(config.mesh, microbatches=split_batch(config, sizes).microbatches)
    wiring = Wiring.of(stand_in.machine) if stand_in and stand_in.machine else wiring_of(devices)
    is_tied = bool(config.model.tie_embeddings)
    return Layout(make_mesh(devices, sizes), options, stand_in=stand_in, tied_table=is_tied, wiring=wiring)


class Setup:
    """The model, objective, optimizer and schedule of `config`, whose `model.vocab_size` is filled in."""

    def __init__(self, config: Config, layout: Layout) -> None:
        data, train, device = config.data, config.train, layout.device
        self.config, self.layout = config, layout
        precision = runtime.best_precision(device) if train.precision == "auto" else train.precision
        # A CPU widens a frozen bf16 matrix to use it, and so would hold it twice.
        self.model = model = model_to_train(config, "fp32" if device.platform == "cpu" else precision)
        self.objective = OBJECTIVES.bind(train.objective, train.options, "train.options")
        check_objective(train.objective, model, config.model.labels)
        self.optimizer = make_optimizer(config.optimizer, model.params)
        self.schedule = make_schedule(config.optimizer, config.steps)
        scan_layers = scans_layers(config, device.platform)
        self.compute = Compute(
            precision, train.remat, scan_layers, config.kernels, train.remat_layers, packed=packs_documents(config)
        )
        self.eval_compute = self.compute
        if train.budget_seconds and precision != "fp32":
            # A budget's score is its result, and so is computed as `maxtrn eval` does it. Some kernels have no fp32.
            others = {name: "auto" for name in KERNELS if getattr(config.kernels, name) != "xla"}
            kernels = dataclasses.replace(config.kernels, **others)  # type: ignore[arg-type]
            self.eval_compute = dataclasses.replace(self.compute, precision="fp32", kernels=kernels)
        self.evaluate = make_evaluator(model, self.objective, layout, self.eval_compute)

        self.split = split_batch(config, layout.mesh.shape)
        self.accumulation = self.split.accumulation
        self.flops_per_token = model.flops_per_token(Shape(**vars(config.model)), data.seq_len)
        self._peak_tflops = config.run.peak_tflops or runtime.peak_tflops(device)

    def passes(self, rows: int | None = None) -> int:
        """How many a step accumulates: for the whole batch, or for a stage of its ramp that has `rows`."""
        data = self.config.data
        if rows is None or data.ramp_stages == 1:
            return self.accumulation
        return max(1, self.accumulation * rows // data.batch_size)

    def make_step(self, gradient_hooks: Sequence[Callable[[Arrays], Arrays]], rows: int | None = None) -> Any:
        """The step for the whole batch, or for a stage of its ramp that has `rows`."""
        return make_train_step(
            self.model,
            self.objective,
            self.optimizer,
            self.layout,
            compute=self.compute,
            accumulation=self.passes(rows),
            clip_norm=self.config.optimizer.clip_norm,
            on_gradients=lambda grads: functools.reduce(lambda so_far, hook: hook(so_far), gradient_hooks, grads),
        )

    def abstract_inputs(self, evaluating: bool = False) -> tuple[TrainState, dict[str, jax.ShapeDtypeStruct]]:
        """The state and a batch, as shapes with their shardings. Evaluation takes one pass's rows at a time."""
        layout, data = self.layout, self.config.data
        count = data.batch_size // (self.accumulation if evaluating else 1)
        shapes = batch_shapes(self.config.train.needs.rows, count, data.seq_len)
        rows = NamedSharding(layout.mesh, layout.spec("batch"))
        batch = {name: jax.ShapeDtypeStruct(*shape, sharding=rows) for name, shape in shapes.items()}
        return abstract_state(self.model, self.optimizer, layout, self.compute.state_dtype), batch

    def mfu(self, tokens_per_second: float) -> float | None:
        """The share of the mesh's peak FLOP/s that the model's own arithmetic takes, if the peak is known."""
        peak = (self._peak_tflops or 0) * 1e12 * self.layout.mesh.size
        return self.flops_per_token * tokens_per_second / peak if peak else None
