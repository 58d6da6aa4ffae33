"""What a run knows of itself besides the arrays on its devices."""

import dataclasses
from typing import Any

from maxtrn.config.schema import Config
from maxtrn.storage.s3 import Place

LENGTHS = ("train.steps", "train.budget_seconds")


def length_key(config: Config) -> str:
    """The setting that decides how long the run is."""
    train = config.train
    return "train.budget_seconds" if train.budget_seconds else "train.epochs" if train.epochs else "train.steps"


@dataclasses.dataclass
class Progress:
    """Saved with each checkpoint."""

    step: int = 0
    rows: int = 0  # Consumed: the whole state of the data loader.
    rows_before: int = 0  # Those of them that a job which this run continues had consumed.
    loss: float | None = None
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    train_seconds: float = 0.0  # What a budget has been charged. With none, the steps' own time.
    free_seconds: float = 0.0  # The start-up that a budget was spared, over all starts.
    seconds_a_row: float = 0.0  # Of the slowest recent step under a budget.
    spent_budget: float = 0.0  # The last budget that had no time for another step.
    # Without the first step of each start, which pays for first use of memory and threads.
    steady_seconds: float = 0.0
    steady_tokens: int = 0
    validation: dict[str, Any] = dataclasses.field(default_factory=dict)  # The last evaluation row.
    best_val_loss: float | None = None
    stopped: bool = False  # By `Trainer.stop()`, which holds until the run's length changes.
    changes: list[str] = dataclasses.field(default_factory=list)

    def count(self, rows: int, tokens: int, seconds: float, loss: float, skipped: bool, *, steady: bool) -> None:
        """Add one step. Its time is charged apart from this."""
        self.step += 1
        self.rows += rows
        self.loss = loss
        self.steady_seconds += seconds * steady
        self.steady_tokens += tokens * steady
        self.skipped_steps += skipped
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0

    def used(self, config: Config) -> float:
        """The share of the run that is behind it, by time if it has a budget."""
        budget = config.train.budget_seconds
        return min(1.0, self.train_seconds / budget if budget else self.step / config.steps)

    def is_at_end(self, config: Config) -> bool:
        budget = config.train.budget_seconds
        return max(self.spent_budget, self.train_seconds) >= budget if budget else self.step >= config.steps

    def next_rows(self, config: Config) -> int:
        """The size of the next step's batch, which a ramp makes grow."""
        data = config.data
        stage = 1 + int(self.used(config) / data.ramp_fraction * (data.ramp_stages - 1))
        return data.batch_size // data.ramp_stages * min(stage, data.ramp_stages)

    def result(self, run_dir: Place, seq_len: int, interrupted: bool) -> "Result":
        tokens = self.steady_tokens or (self.rows - self.rows_before) * seq_len
        seconds = self.steady_seconds or self.train_seconds
        bpb = None if self.val_loss is None else self.validation["val_bpb"]
        speed = tokens / seconds if seconds else None
        return Result(run_dir, self.step, self.loss, self.val_loss, bpb, speed, self.train_seconds, interrupted)

    @property
    def val_loss(self) -> float | None:
        """Of the present weights, if they have been validated."""
        return self.validation["val_loss"] if self.validation.get("step") == self.step else None


@dataclasses.dataclass(frozen=True)
class Result:
    """What `Trainer.fit()` returns. `result["loss"]` works as well as `result.loss`."""

    run_dir: Place
    steps: int
    loss: float | None
    val_loss: float | None
    val_bpb: float | None
    tokens_per_second: float | None
    train_seconds: float
    interrupted: bool

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]
