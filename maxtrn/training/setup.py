"""From a checked config to the parts that a loop needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from maxtrn.config.checking import check_batch
from maxtrn.config.presets import Shape
from maxtrn.config.schema import Config
from maxtrn.hardware import runtime
from maxtrn.kernels.compute import Compute
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.optim.optimizers import make_optimizer
from maxtrn.optim.schedules import make_schedule
from maxtrn.parallel.layout import Layout
from maxtrn.parallel.mesh import make_mesh
from maxtrn.registry import OBJECTIVES
from maxtrn.training.evaluation import make_evaluator
from maxtrn.training.step import make_train_step


def make_layout(config: Config) -> Layout:
    data = config.data
    layout = Layout(make_mesh(config.mesh, data.batch_size // (data.micro_batch_size or 1)))
    check_batch(data.batch_size, layout.shards("batch"))
    runtime.use_compile_cache(config.run.compile_cache)
    return layout


class Setup:
    """The model, objective, optimizer and schedule of `config`, whose `model.vocab_size` is filled in."""

    def __init__(self, config: Config, layout: Layout) -> None:
        data, train, device = config.data, config.train, layout.device
        self.layout = layout
        self.model = model = ModelDef.from_config(config.model)
        self.objective = OBJECTIVES.bind(train.objective, train.options, "train.options")
        self.optimizer = make_optimizer(config.optimizer, model.params)
        self.schedule = make_schedule(config.optimizer, train.steps)
        precision = runtime.best_precision(device) if train.precision == "auto" else train.precision
        # Neuron and CPUs run unrolled layers faster.
        scan_layers = device.platform == "gpu" if train.scan_layers is None else train.scan_layers
        self.compute = Compute(precision, train.remat, scan_layers, config.kernels)
        self.evaluate = make_evaluator(model, self.objective, layout, self.compute)

        rows = data.batch_size // layout.shards("batch")
        most = data.micro_batch_size or rows
        self.accumulation = next(count for count in range(1, rows + 1) if rows % count == 0 and rows // count <= most)
        self._clip_norm = config.optimizer.clip_norm
        self._flops = model.module_type.flops_per_token(
            Shape(**vars(config.model)), model.parameter_count, data.seq_len
        )
        self._peak_tflops = config.run.peak_tflops or runtime.peak_tflops(device)

    def make_step(self, gradient_hooks: Sequence[Callable[[Arrays], Arrays]]) -> Any:
        return make_train_step(
            self.model,
            self.objective,
            self.optimizer,
            self.layout,
            compute=self.compute,
            accumulation=self.accumulation,
            clip_norm=self._clip_norm,
            on_gradients=lambda grads: functools.reduce(lambda so_far, hook: hook(so_far), gradient_hooks, grads),
        )

    def mfu(self, tokens_per_second: float) -> float | None:
        """The share of the mesh's peak FLOP/s that the model's own arithmetic takes, if the peak is known."""
        peak = (self._peak_tflops or 0) * 1e12 * self.layout.mesh.size
        return self._flops * tokens_per_second / peak if peak else None
