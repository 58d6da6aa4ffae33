"""A run's logged steps in the words of Megatron-LM, TorchTitan or MaxText, for the parsers that read those."""

import datetime
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from maxtrn.training.run import summaries

if TYPE_CHECKING:
    from maxtrn.training.trainer import Trainer

Row = Mapping[str, Any]


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 20))


class StepLines:
    """Speeds are means over the steps since the last line, and for one device. So are Megatron's loss and counts."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._format = trainer, trainer.config.train.log_format
        self._steps: list[Row] = []
        self._skipped = trainer.progress.skipped_steps
        self._seconds = self._tokens = math.nan  # Of a step; and a second, for one device.

    def count(self, metrics: Row) -> None:
        self._steps.append(dict(metrics))

    def line(self, row: Row) -> str:
        """For a row of `metrics.jsonl`, of a step or of a validation."""
        if "val_loss" in row:
            return self._validation(row, math.nan if row["val_loss"] is None else row["val_loss"])
        seconds = sum(step["step_seconds"] for step in self._steps)
        tokens = sum(step["tokens_per_second"] * step["step_seconds"] for step in self._steps)
        self._seconds, self._tokens = seconds / len(self._steps), tokens / seconds / self._trainer.layout.mesh.size
        text = {"megatron": self._megatron, "torchtitan": self._torchtitan, "maxtext": self._maxtext}[self._format](row)
        self._steps, self._skipped = [], row["skipped_steps"]
        return text

    @property
    def _tflops(self) -> float:
        return self._tokens * self._trainer.setup.flops_per_token / 1e12

    def _megatron(self, row: Row) -> str:
        config = self._trainer.config
        losses = [step["loss"] for step in self._steps if math.isfinite(step["loss"])]
        # Under a budget there is no last step to count up to, until it has come.
        is_open = config.train.budget_seconds and not self._trainer.progress.is_at_end(config)
        total = 0 if is_open else row["step"] if config.train.budget_seconds else config.steps
        fields = (
            f"iteration {row['step']:8d}/{total:8d}",
            f"consumed samples: {row['tokens'] // config.data.seq_len:12d}",
            f"elapsed time per iteration (ms): {self._seconds * 1000:.1f}",
            f"throughput per GPU (TFLOP/s/GPU): {self._tflops:.1f}",
            f"learning rate: {row['learning_rate']:.6E}",
            f"global batch size: {round(row['tokens_per_second'] * row['step_seconds'] / config.data.seq_len):5d}",
            f"lm loss: {sum(losses) / len(losses) if losses else math.nan:.6E}",
            "loss scale: 1.0",
            f"grad norm: {row['grad_norm']:.3f}",
            f"number of skipped iterations: {row['skipped_steps'] - self._skipped:3d}",
            f"number of nan iterations: {len(self._steps) - len(losses):3d}",
        )
        return f" [{datetime.datetime.now():%Y-%m-%d %H:%M:%S.%f}] {' | '.join(fields)} |"

    def _torchtitan(self, row: Row) -> str:
        mfu = self._trainer.setup.mfu(self._tokens * self._trainer.layout.mesh.size)
        return (
            f"step: {row['step']:2}  loss: {row['loss']:8.5f}  grad_norm: {row['grad_norm']:7.4f}  {self._memory()}  "
            f"tps: {round(self._tokens):,}  tflops: {self._tflops:,.2f}  mfu: {'N/A' if mfu is None else f'{mfu:.2%}'}"
        )

    def _maxtext(self, row: Row) -> str:
        loss, tokens = row["loss"], round(row["tokens_per_second"] * row["step_seconds"])
        return (
            f"completed step: {row['step'] - 1}, seconds: {self._seconds:.3f}, TFLOP/s/device: {self._tflops:.3f}, "
            f"Tokens/s/device: {self._tokens:.3f}, total_weights: {tokens}, loss: {loss:.3f}, "
            f"lm_loss: {loss:.3f}, perplexity: {_perplexity(loss):.3f}"
        )

    def _validation(self, row: Row, loss: float) -> str:
        step, perplexity = row["step"], _perplexity(loss)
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
        peak, limit = summaries.memory(self._trainer)
        return f"memory: {peak / 2**30:5.2f}GiB({peak / limit:.2%})"
