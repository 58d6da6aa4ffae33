"""Builds what a checked config describes: the layout, model, objective, optimizer and step. No weights are made."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding

from maxtrn.config.fields import Resume
from maxtrn.config.layouts import Sizes, check_layout, given_sizes, split_batch
from maxtrn.config.model.counting import count_parameters
from maxtrn.config.presets import Shape, lookup
from maxtrn.config.schema import FIELDS, Config
from maxtrn.config.vendors import for_vendor
from maxtrn.data.batching.batch import batch_shapes
from maxtrn.errors import InputError
from maxtrn.hardware import processes, runtime
from maxtrn.hardware.environment import RuntimeOptions
from maxtrn.hardware.wiring import Wiring
from maxtrn.inference.scoring import make_evaluator
from maxtrn.kernels.compute import Compute, packs_documents, scans_layers
from maxtrn.models.definition import Arrays
from maxtrn.models.tuned import model_to_train
from maxtrn.objectives.loss import Batch
from maxtrn.objectives.matching import check_objective
from maxtrn.optim.optimizers import make_optimizer
from maxtrn.optim.schedules import make_schedule
from maxtrn.parallel.layout import Layout
from maxtrn.parallel.mesh import find_devices, make_mesh, wiring_of
from maxtrn.planning.plan import routing_advice
from maxtrn.registry import KERNELS, MODELS, OBJECTIVES, Rows
from maxtrn.training.run.directory import profile_folder
from maxtrn.training.state import TrainState, abstract_state
from maxtrn.training.step import TrainStep, make_train_step, programs_of

GradientHook = Callable[[Arrays], Arrays]

# Hosts may keep the same files in different places, so these keys may differ between processes.
_PATH_KEYS = ("run.dir", "run.imports", "data.cache_dir", "model.init_from", "lora.base")
_LEAST_SHARDED_PARAMETERS = 4_000_000


def runtime_options(config: Config) -> RuntimeOptions:
    """Returns the settings that an accelerator's runtime must be given before JAX starts."""
    run = config.run
    folder = str(profile_folder(run.dir)) if config.train.profile_start else None
    return RuntimeOptions(
        config.train.precision, run.seed, run.compile_cache, config.mesh.stage, config.mesh.neuron_cores, folder
    )


def for_this_machine(config: Config) -> Config:
    """Returns `config` with `mesh.on_gpus` applied, if this machine will train on GPUs. JAX is not started."""
    accelerator = runtime.accelerator_in_use()
    return for_vendor(config, accelerator.vendor) if accelerator else config


def make_layout(config: Config) -> Layout:
    """Starts JAX, and lays `config` out on its devices."""
    data = config.data
    pipeline_microbatches = (config.mesh.microbatches or 1) if config.mesh.stage > 1 else 1
    most_replicas = data.batch_size // data.ramp_stages // (data.micro_batch_size or 1) // pipeline_microbatches

    def suits(replicas: int) -> bool:
        if config.train.needs.rows is Rows.PROMPTS:
            return False  # Sampling waits for memory, and each more replica on a CPU would read all the weights again.
        return most_replicas > 0 and most_replicas % replicas == 0

    runtime.reuse_freed_memory()
    devices = find_devices(config.mesh, suits, runtime_options(config))
    _check_same_settings(config)
    wiring = wiring_of(devices)
    laid_out = config.replace("mesh", fsdp=-1) if _shards_over_cores(config, devices) else config
    sizes = check_layout(laid_out, len(devices), lambda sizes: not wiring or wiring.routes(sizes))
    if wiring and (problem := wiring.layout_problem(sizes)):
        raise InputError(f"{problem} {routing_advice(config, wiring, len(devices))}")
    runtime.use_compile_cache(config.run.compile_cache)
    return layout_on(config, devices, sizes)


def _shards_over_cores(config: Config, devices: Sequence[runtime.Device]) -> bool:
    """Returns whether a CPU's devices, which share one memory, should hold one copy of the state between them.

    That is so unless the user has chosen a mesh, or the model is so small that copies are cheaper than the gathers. A
    model of the user's own may have sizes that the devices do not divide.
    """
    mesh = config.mesh
    is_open = not (mesh.data or mesh.cpu_devices or mesh.zero1) and max(given_sizes(mesh).values()) == 1
    models = config.models
    are_built_in = all(MODELS.is_built_in(lookup(model.name)[0]) for model in models)
    is_one_cpu = devices[0].platform == "cpu" and jax.process_count() == 1
    return is_one_cpu and is_open and are_built_in and sum(map(count_parameters, models)) >= _LEAST_SHARDED_PARAMETERS


def layout_on(
    config: Config, devices: Sequence[runtime.Device], sizes: Sizes, stand_in: runtime.StandIn | None = None
) -> Layout:
    """Lays `config` out on a mesh of `sizes`. With `stand_in`, programs are traced as if for that chip."""
    options = dataclasses.replace(config.mesh, microbatches=split_batch(config, sizes).microbatches)
    wiring = Wiring.of(stand_in.machine) if stand_in and stand_in.machine else wiring_of(devices)
    is_tied = bool(config.model.tie_embeddings)
    return Layout(make_mesh(devices, sizes), options, stand_in=stand_in, tied_table=is_tied, wiring=wiring)


def _check_same_settings(config: Config) -> None:
    """Refuses processes whose settings differ. Their data is compared later, by its content."""
    settings = {}
    for key, field in FIELDS.items():
        if key not in _PATH_KEYS and field.metadata["rules"].resume is not Resume.BY_CONTENT:
            settings[key] = config.value(key)
    processes.check_same(settings)


class Setup:
    """The parts of a run that hold no arrays.

    Args:
        config: A resolved config, whose `model.vocab_size` is filled in.
        layout: From `make_layout` or `layout_on`.

    Attributes:
        compute: How the training step computes. `eval_compute` is the same for validation.
        evaluate: Scores weights on batches, as `inference.scoring.Evaluator` describes.
        split: How the batch is divided into accumulation passes and pipeline micro-batches.
        accumulation: The number of passes that a step takes over the whole batch.
        flops_per_token: The FLOPs of training on one token.
    """

    def __init__(self, config: Config, layout: Layout) -> None:
        train = config.train
        device = layout.device
        self.config = config
        self.layout = layout
        precision = runtime.best_precision(device) if train.precision == "auto" else train.precision
        # A CPU widens a frozen bf16 matrix to use it, and so would hold it twice.
        self.model = model_to_train(config, "fp32" if device.platform == "cpu" else precision)
        self.objective = OBJECTIVES.bind(train.objective, train.options, "train.options")
        if train.needs.rows is Rows.PROMPTS and "rl" in inspect.signature(self.objective).parameters:
            self.objective = functools.partial(self.objective, rl=config.rl)
        check_objective(train.objective, self.model, config.model.labels)
        self.optimizer = make_optimizer(config.optimizer, self.model.params)
        self.schedule = make_schedule(config.optimizer, config.steps)

        scan_layers = scans_layers(config, device.platform)
        self.compute = Compute(
            precision, train.remat, scan_layers, config.kernels, train.remat_layers, packed=packs_documents(config)
        )
        # A budget's score is its result, and so is computed in fp32, as `maxtrn eval` computes it.
        self.eval_compute = _in_fp32(self.compute) if train.budget_seconds else self.compute
        self.evaluate = make_evaluator(self.model, self.objective, layout, self.eval_compute)

        self.split = split_batch(config, layout.mesh.shape)
        self.accumulation = self.split.accumulation
        self.flops_per_token = self.model.flops_per_token(Shape(**vars(config.model)), config.data.seq_len)
        self._peak_tflops = config.run.peak_tflops or runtime.peak_tflops(device)

    @property
    def rows_per_pass(self) -> int:
        """The rows that all the devices take at once. Validation's batches have as many."""
        return self.config.data.batch_size // self.accumulation

    def passes(self, rows: int | None = None) -> int:
        """Returns how many passes a step accumulates: for the whole batch, or for `rows` of the batch ramp."""
        data = self.config.data
        if rows is None or data.ramp_stages == 1:
            return self.accumulation
        return max(1, self.accumulation * rows // data.batch_size)

    def make_step(self, gradient_hooks: Sequence[GradientHook], rows: int | None = None) -> TrainStep:
        """Returns the training step for the whole batch, or for `rows` of the batch ramp."""

        def on_gradients(grads: Arrays) -> Arrays:
            for hook in gradient_hooks:
                grads = hook(grads)
            return grads

        return make_train_step(
            self.model,
            self.objective,
            self.optimizer,
            self.layout,
            compute=self.compute,
            accumulation=self.passes(rows),
            clip_norm=self.config.optimizer.clip_norm,
            on_gradients=on_gradients,
        )

    def compile_step(self) -> jax.stages.Compiled:
        """Compiles the training step from shapes alone. It must be one program, as it is everywhere but on Neuron."""
        (program,) = programs_of(self.make_step([]), *self.abstract_inputs(), learning_rate=np.float32(0)).values()
        return program.trace().lower().compile()

    def abstract_state(self) -> TrainState:
        """Returns the state as shapes with their shardings."""
        return abstract_state(self.model, self.optimizer, self.layout, self.compute.state_dtype)

    def abstract_inputs(self, evaluating: bool = False) -> tuple[TrainState, Batch]:
        """Returns the state and a batch for training or for evaluation, as shapes with their shardings."""
        data = self.config.data
        rows = self.rows_per_pass if evaluating else data.batch_size
        shapes = batch_shapes(self.config.train.needs.rows, rows, data.seq_len)
        sharding = NamedSharding(self.layout.mesh, self.layout.spec("batch"))
        batch = {name: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for name, (shape, dtype) in shapes.items()}
        return self.abstract_state(), batch  # type: ignore[return-value]

    def mfu(self, tokens_per_second: float) -> float | None:
        """Returns the model's FLOP/s at this speed as a share of the mesh's peak, or None if the peak is unknown."""
        peak = (self._peak_tflops or 0) * 1e12 * self.layout.mesh.size
        return self.flops_per_token * tokens_per_second / peak if peak else None


def _in_fp32(compute: Compute) -> Compute:
    if compute.precision == "fp32":
        return compute
    # A kernel that was asked for by name may have no fp32.
    automatic = {name: "auto" for name in KERNELS if getattr(compute.kernels, name) != "xla"}
    kernels = dataclasses.replace(compute.kernels, **automatic)  # type: ignore[arg-type]
    return dataclasses.replace(compute, precision="fp32", kernels=kernels)
