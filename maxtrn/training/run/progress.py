"""How far a run has come: its counts of steps, rows and seconds, and its results."""

import copy
import dataclasses
from typing import Any, NamedTuple, cast

from maxtrn.checkpoint.metadata import StoredProgress
from maxtrn.config.schema import Config
from maxtrn.storage.files import finite
from maxtrn.storage.metrics import Row
from maxtrn.storage.s3 import Place

_STORED_AS = {"inherited_rows": "rows_before", "seconds_per_row": "seconds_a_row"}


class Ranking(NamedTuple):
    """The validation metric by which a run's best step is chosen."""

    metric: str = "val_loss"
    is_higher_better: bool = False

    @classmethod
    def usual(cls, config: Config) -> "Ranking":
        """Returns the ranking by reward for an objective that learns from rewards, and otherwise by loss."""
        return cls("val_reward", True) if config.train.needs.rewards else cls()

    @property
    def name(self) -> str:
        """The metric in words, such as "validation loss"."""
        return self.metric.replace("val_", "validation ")

    def score(self, row: Row) -> float | None:
        """Returns the metric in a validation's `row`, with its sign turned so that lower is better."""
        value = row.get(self.metric)
        return None if value is None else -value if self.is_higher_better else value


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
        start_val_loss: The validation loss of `model.init_from`, before the first step.
        best_step: The step with the best validation, which `checkpoints/best` holds.
        val_reward: Under `grpo`, which has no validation loss, the mean reward on the validation's prompts.
    """

    run_dir: Place
    steps: int
    loss: float | None
    val_loss: float | None
    val_bpb: float | None
    tokens_per_second: float | None
    train_seconds: float
    interrupted: bool
    start_val_loss: float | None
    best_step: int | None
    val_reward: float | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclasses.dataclass
class Progress:
    """A run's state on the host. It is saved with each checkpoint."""

    step: int = 0
    rows: int = 0  # Rows consumed. This is the whole state of the data loader.
    inherited_rows: int = 0  # Those of them that another job trained on, if this run continues one.
    skipped_rows: int = 0  # Those of them that were passed over, so that the run ends on a whole epoch.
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
    best_score: float | None = None  # The lowest `Ranking.score` of the trained steps.
    best_step: int | None = None  # The step that had it.
    best_validation: Row = dataclasses.field(default_factory=dict)  # And its row of metrics.
    first_validation: Row = dataclasses.field(default_factory=dict)  # That of `model.init_from`, before any step.
    # A job that was taken over without its optimizer's state warms up again after this step, over so many.
    rewarm_after: int = 0
    rewarm_steps: int = 0
    stopped: bool = False  # By `Trainer.stop()`, which holds until the run's length changes.
    stopped_early: bool = False  # By `EarlyStopping`. The run then stands for its best checkpoint.
    ended_on_best: bool = False  # A budget has ended worse than an earlier checkpoint, and so stands for that one.
    changes: list[str] = dataclasses.field(default_factory=list)  # What has changed on resuming, a line each.

    @classmethod
    def from_stored(cls, stored: StoredProgress) -> "Progress":
        values: dict[str, Any] = copy.deepcopy({**stored})
        return cls(**{field.name: values[_STORED_AS.get(field.name, field.name)] for field in dataclasses.fields(cls)})

    def to_stored(self) -> StoredProgress:
        """Returns a copy as JSON values, under the names that checkpoints use."""
        return cast(StoredProgress, finite({_STORED_AS.get(name, name): value for name, value in vars(self).items()}))

    @property
    def has_trained(self) -> bool:
        """Whether this run has taken a step of its own."""
        return self.trained_rows > self.inherited_rows

    @property
    def trained_rows(self) -> int:
        """The rows that steps have taken, with those of any job that this run continues."""
        return self.rows - self.skipped_rows

    @property
    def rewarming(self) -> float:
        """The share of the schedule's rate that the next step takes."""
        return min(1.0, (self.step + 1 - self.rewarm_after) / self.rewarm_steps) if self.rewarm_steps else 1.0

    @property
    def present_validation(self) -> Row:
        """The validation of the present weights, which is empty if they have had none."""
        return self.validation if self.validation.get("step") == self.step else {}

    @property
    def final_validation(self) -> Row:
        """The validation that a run reports as its result."""
        return self.best_validation if self.ended_on_best else self.present_validation

    @property
    def val_loss(self) -> float | None:
        """The validation loss of the present weights, or None if they have not been validated."""
        return self.present_validation.get("val_loss")

    def count(self, rows: int, tokens: int, seconds: float, loss: float, skipped: bool, *, steady: bool) -> None:
        """Adds one step. The run's `Pace` adds to `train_seconds`."""
        self.step += 1
        self.ended_on_best = False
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
        tokens = self.steady_tokens or (self.trained_rows - self.inherited_rows) * seq_len
        seconds = self.steady_seconds or self.train_seconds
        validation = self.final_validation
        return Result(
            run_dir=run_dir,
            steps=self.step,
            loss=self.loss,
            val_loss=validation.get("val_loss"),
            val_bpb=None if validation.get("val_loss") is None else validation["val_bpb"],
            tokens_per_second=tokens / seconds if seconds else None,
            train_seconds=self.train_seconds,
            interrupted=interrupted,
            start_val_loss=self.first_validation.get("val_loss"),
            best_step=self.best_step,
            val_reward=validation.get("val_reward"),
        )
