"""What a run knows of itself besides the arrays on its devices."""

import dataclasses
from pathlib import Path
from typing import Any


@dataclasses.dataclass
class Progress:
    """Saved with each checkpoint."""

    step: int = 0
    rows: int = 0  # Consumed: the whole state of the data loader.
    loss: float | None = None
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    train_seconds: float = 0.0
    # Without the first step of each start, which pays for first use of memory and threads.
    steady_seconds: float = 0.0
    steady_tokens: int = 0
    validation: dict[str, Any] = dataclasses.field(default_factory=dict)  # The last evaluation row.
    best_val_loss: float | None = None
    changes: list[str] = dataclasses.field(default_factory=list)

    @property
    def val_loss(self) -> float | None:
        """Of the present weights, if they have been validated."""
        return self.validation["val_loss"] if self.validation.get("step") == self.step else None


@dataclasses.dataclass(frozen=True)
class Result:
    """What `Trainer.fit()` returns. `result["loss"]` works as well as `result.loss`."""

    run_dir: Path
    steps: int
    loss: float | None
    val_loss: float | None
    val_bpb: float | None
    tokens_per_second: float | None
    train_seconds: float
    interrupted: bool

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]
