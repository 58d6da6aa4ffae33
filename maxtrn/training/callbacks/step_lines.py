"""Words a run's logged steps as Megatron-LM, TorchTitan or MaxText would, for the parsers that read their logs."""

import datetime
import math

from maxtrn.storage.metrics import Row
from maxtrn.training.callbacks.view import TrainerView
from maxtrn.training.run.summaries import device_memory


class StepLines:
    """Makes the log's lines in the format that `train.log_format` names.

    Speeds are for one device, and are means over the steps since the last line. Megatron's loss and its counts of
    skipped steps cover those steps too.
    """

    def __init__(self, trainer: TrainerView) -> None:
        self._trainer = trainer
        self._format = trainer.config.train.log_format
        self._steps: list[Row] = []  # Since the last line.
        self._skipped_before = trainer.progress.skipped_steps

    def add_step(self, metrics: Row) -> None:
        """Counts a step, whether or not it gets a line."""
        self._steps.append(dict(metrics))

    def line(self, row: Row) -> str:
        """Returns the line for a row of `metrics.jsonl`, which is of a step or of a validation."""
        if "val_loss" in row:
            return self._validation(row)
        formats = {"megatron": self._megatron, "torchtitan": self._torchtitan, "maxtext": self._maxtext}
        text = formats[self._format](row)
        self._steps = []
        self._skipped_before = row["skipped_steps"]
        return text

    @property
    def _seconds_per_step(self) -> float:
        return sum(step["step_seconds"] for step in self._steps) / len(self._steps)

    @property
    def _tokens_per_second(self) -> float:
        seconds = sum(step["step_seconds"] for step in self._steps)
        return sum(_tokens_of(step) for step in self._steps) / seconds / self._trainer.layout.mesh.size

    @property
    def _tflops(self) -> float:
        return self._tokens_per_second * self._trainer.setup.flops_per_token / 1e12

    def _megatron(self, row: Row) -> str:
        config = self._trainer.config
        losses = [step["loss"] for step in self._steps if math.isfinite(step["loss"])]
        if not config.train.budget_seconds:
            last_step = config.steps
        elif self._trainer.progress.is_at_end(config):
            last_step = row["step"]
        else:
            last_step = 0  # Under a budget, the last step is unknown until it has come.
        fields = (
            f"iteration {row['step']:8d}/{last_step:8d}",
            f"consumed samples: {row['tokens'] // config.data.seq_len:12d}",
            f"elapsed time per iteration (ms): {self._seconds_per_step * 1000:.1f}",
            f"throughput per GPU (TFLOP/s/GPU): {self._tflops:.1f}",
            f"learning rate: {row['learning_rate']:.6E}",
            f"global batch size: {_tokens_of(row) // config.data.seq_len:5d}",
            f"lm loss: {sum(losses) / len(losses) if losses else math.nan:.6E}",
            "loss scale: 1.0",
            f"grad norm: {row['grad_norm']:.3f}",
            f"number of skipped iterations: {row['skipped_steps'] - self._skipped_before:3d}",
            f"number of nan iterations: {len(self._steps) - len(losses):3d}",
        )
        return f" [{datetime.datetime.now():%Y-%m-%d %H:%M:%S.%f}] {' | '.join(fields)} |"

    def _torchtitan(self, row: Row) -> str:
        mfu = self._trainer.setup.mfu(self._tokens_per_second * self._trainer.layout.mesh.size)
        mfu_text = "N/A" if mfu is None else f"{mfu:.2%}"
        return (
            f"step: {row['step']:2}  loss: {row['loss']:8.5f}  grad_norm: {row['grad_norm']:7.4f}  {self._memory()}  "
            f"tps: {round(self._tokens_per_second):,}  tflops: {self._tflops:,.2f}  mfu: {mfu_text}"
        )

    def _maxtext(self, row: Row) -> str:
        loss = row["loss"]
        return (
            f"completed step: {row['step'] - 1}, seconds: {self._seconds_per_step:.3f}, "
            f"TFLOP/s/device: {self._tflops:.3f}, Tokens/s/device: {self._tokens_per_second:.3f}, "
            f"total_weights: {_tokens_of(row)}, loss: {loss:.3f}, "
            f"lm_loss: {loss:.3f}, perplexity: {_perplexity(loss):.3f}"
        )

    def _validation(self, row: Row) -> str:
        step = row["step"]
        loss = math.nan if row["val_loss"] is None else row["val_loss"]
        perplexity = _perplexity(loss)
        if self._format == "megatron":
            return (
                f" validation loss at iteration {step} | lm loss value: {loss:.6E} | lm loss PPL: {perplexity:.6E} | "
            )
        if self._format == "torchtitan":
            return f"validate step: {step:2}  loss: {loss:7.4f}  {self._memory()}"
        return (
            f"Completed eval after train step {step - 1}, loss={loss:.3f}, perplexity={perplexity:.3f}, "
            f"total_weights={row.get('val_tokens')}"
        )

    def _memory(self) -> str:
        peak, total = device_memory(self._trainer.layout)
        return f"memory: {peak / 2**30:5.2f}GiB({peak / total:.2%})"


def _tokens_of(step: Row) -> int:
    return round(step["tokens_per_second"] * step["step_seconds"])


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))
