"""From a checked config to the parts that a loop needs."""

import dataclasses
from collections.abc import Callable

import optax

from maxtrn.config.checking import check_batch
from maxtrn.config.presets import Shape
from maxtrn.config.schema import Config
from maxtrn.hardware import runtime
from maxtrn.kernels.compute import Compute
from maxtrn.models.definition import ModelDef
from maxtrn.objectives.loss import Objective
from maxtrn.optim.optimizers import make_optimizer
from maxtrn.optim.schedules import make_schedule
from maxtrn.parallel.layout import Layout
from maxtrn.parallel.mesh import make_mesh
from maxtrn.registry import OBJECTIVES


def make_layout(config: Config) -> Layout:
    data = config.data
    layout = Layout(make_mesh(config.mesh, data.batch_size // (data.micro_batch_size or 1)))
    check_batch(data.batch_size, layout.shards("batch"))
    runtime.use_compile_cache(config.run.compile_cache)
    return layout


@dataclasses.dataclass(frozen=True)
class Setup:
    model: ModelDef
    objective: Objective
    optimizer: optax.GradientTransformationExtraArgs
    schedule: Callable[[int], float]
    compute: Compute
    accumulation: int
    flops_per_token: float
    peak_flops: float | None  # Of the whole mesh, a second.

    @classmethod
    def create(cls, config: Config, layout: Layout) -> "Setup":
        """`config.model.vocab_size` must be filled in."""
        data, train, device = config.data, config.train, layout.device
        model = ModelDef.from_config(config.model)
        rows = data.batch_size // layout.shards("batch")
        fitting = (n for n in range(1, rows + 1) if rows % n == 0 and rows // n <= (data.micro_batch_size or rows))
        tflops = config.run.peak_tflops or runtime.peak_tflops(device)
        return cls(
            model=model,
            objective=OBJECTIVES.bind(train.objective, train.options, "train.options"),
            optimizer=make_optimizer(config.optimizer, model.params),
            schedule=make_schedule(config.optimizer, train.steps),
            compute=Compute(
                runtime.best_precision(device) if train.precision == "auto" else train.precision,
                train.remat,
                # Neuron and CPUs run unrolled layers faster.
                device.platform == "gpu" if train.scan_layers is None else train.scan_layers,
                config.kernels,
            ),
            accumulation=next(fitting),
            flops_per_token=model.module_type.flops_per_token(
                Shape(**vars(config.model)), model.parameter_count, data.seq_len
            ),
            peak_flops=tflops * 1e12 * layout.mesh.size if tflops else None,
        )
