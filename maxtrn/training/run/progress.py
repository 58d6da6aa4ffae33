"""How far a run has come: its counts of steps, rows and seconds, and its results."""

import copy
import dataclasses
from typing import Any

from maxtrn.checkpoint.metadata import StoredProgress
from maxtrn.config.schema import Config
from maxtrn.storage.files import finite
from maxtrn.storage.metrics import Row
from maxtrn.storage.s3 import Place


def length_key(config: Config) -> str:
    """Returns the name of the setting that decides how long the run is."""
    if config.train.budget_seconds:
        return "train.budget_seconds"
    return "train.epochs" if config.train.epochs else "train.steps"


@dataclasses.dataclass(frozen=True)
class Result:
    """What `Trainer.fit()` returns. `result["loss"]` works as well as `result.loss`.

    Attributes:
        run_dir: The run's folder, which `maxtrn.load` opens.
        steps: The number of steps taken, over all the starts of the run.
        loss: The last step's training loss, in nats a token.
        val_loss: The validation loss of the present weights, or None if they have not been validated.
        val_bpb: The same in bits per byte.
        tokens_per_second: The mean speed, without the first step of each start.
        train_seconds: What a time budget has been charged, or else the sum of the steps' times.
        interrupted: Whether Ctrl-C stopped the run before its end.
    """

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


@dataclasses.dataclass
class Progress:
    """A run's state on the host. It is saved with each checkpoint."""

    step: int = 0
    rows: int = 0  # Rows consumed. This is the whole state of the data loader.
    inherited_rows: int = 0  # Those of them that another job consumed, if this run continues one.
    loss: float | None = None
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    train_seconds: float = 0.0  # What a time budget has been charged. Without one, the steps' own time.
    free_seconds: float = 0.0  # The start-up time that a budget has not been charged, over all starts.
    seconds_per_row: float = 0.0  # Of the slowest recent step under a budget.
    spent_budget: float = 0.0  # The last `train.budget_seconds` that had no time for another step.
    # These two leave out the first step of each start, which pays for the first use of memory and threads.
    steady_seconds: float = 0.0
    steady_tokens: int = 0
    validation: Row = dataclasses.field(default_factory=dict)  # The last validation's row of metrics.
    best_val_loss: float | None = None
    stopped: bool = False  # By `Trainer.stop()`, which holds until the run's length changes.
    changes: list[str] = dataclasses.field(default_factory=list)  # What has changed on resuming, a line each.

    @classmethod
    def from_stored(cls, stored: StoredProgress) -> "Progress":
        return cls(
            step=stored["step"],
            rows=stored["rows"],
            inherited_rows=stored["rows_before"],
            loss=stored["loss"],
            skipped_steps=stored["skipped_steps"],
            skipped_in_a_row=stored["skipped_in_a_row"],
            train_seconds=stored["train_seconds"],
            free_seconds=stored["free_seconds"],
            seconds_per_row=stored["seconds_a_row"],
            spent_budget=stored["spent_budget"],
            steady_seconds=stored["steady_seconds"],
            steady_tokens=stored["steady_tokens"],
            validation=copy.deepcopy(stored["validation"]),
            best_val_loss=stored["best_val_loss"],
            stopped=stored["stopped"],
            changes=list(stored["changes"]),
        )

    def to_stored(self) -> StoredProgress:
        """Returns a copy as JSON values, under the names that checkpoints use."""
        stored = StoredProgress(
            step=self.step,
            rows=self.rows,
            rows_before=self.inherited_rows,
            loss=self.loss,
            skipped_steps=self.skipped_steps,
            skipped_in_a_row=self.skipped_in_a_row,
            train_seconds=self.train_seconds,
            free_seconds=self.free_seconds,
            seconds_a_row=self.seconds_per_row,
            spent_budget=self.spent_budget,
            steady_seconds=self.steady_seconds,
            steady_tokens=self.steady_tokens,
            validation=self.validation,
            best_val_loss=self.best_val_loss,
            stopped=self.stopped,
            changes=self.changes,
        )
        return finite(stored)

    @property
    def val_loss(self) -> float | None:
        """The validation loss of the present weights, or None if they have not been validated."""
        return self.validation["val_loss"] if self.validation.get("step") == self.step else None

    def count(self, rows: int, tokens: int, seconds: float, loss: float, skipped: bool, *, steady: bool) -> None:
        """Adds one step. The run's `Pace` adds to `train_seconds`."""
        self.step += 1
        self.rows += rows
        self.loss = loss
        if steady:
            self.steady_seconds += seconds
            self.steady_tokens += tokens
        if skipped:
            self.skipped_steps += 1
            self.skipped_in_a_row += 1
        else:
            self.skipped_in_a_row = 0

    def fraction_done(self, config: Config) -> float:
        """Returns the share of the run that is done, from 0 to 1: by time if it has a budget, and else by steps."""
        budget = config.train.budget_seconds
        return min(1.0, self.train_seconds / budget if budget else self.step / config.steps)

    def is_at_end(self, config: Config) -> bool:
        """Returns whether the steps are done, or the time budget is spent."""
        budget = config.train.budget_seconds
        if budget:
            return max(self.spent_budget, self.train_seconds) >= budget
        return self.step >= config.steps

    def next_rows(self, config: Config) -> int:
        """Returns the size of the next step's batch, which grows during a batch ramp."""
        data = config.data
        stage = 1 + int(self.fraction_done(config) / data.ramp_fraction * (data.ramp_stages - 1))
        return data.batch_size // data.ramp_stages * min(stage, data.ramp_stages)

    def result(self, run_dir: Place, seq_len: int, interrupted: bool) -> Result:
        # A run of one step has no steady ones.
        tokens = self.steady_tokens or (self.rows - self.inherited_rows) * seq_len
        seconds = self.steady_seconds or self.train_seconds
        return Result(
            run_dir=run_dir,
            steps=self.step,
            loss=self.loss,
            val_loss=self.val_loss,
            val_bpb=None if self.val_loss is None else self.validation["val_bpb"],
            tokens_per_second=tokens / seconds if seconds else None,
            train_seconds=self.train_seconds,
            interrupted=interrupted,
        )
