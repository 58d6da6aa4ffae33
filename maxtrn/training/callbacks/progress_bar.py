"""Shows a run's progress: as a bar in a terminal or a notebook, and as plain lines anywhere else."""

import collections
import datetime
import html
import statistics
import sys
import time

from maxtrn.logs import FILE_ONLY, log
from maxtrn.storage.metrics import TASK_PREFIX, Row, describe_task_score, is_task_score
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.callbacks.step_lines import StepLines
from maxtrn.training.callbacks.view import TrainerView

_REFRESH_SECONDS = 0.25
_RECENT_STEPS = 25  # The speed that is shown is their median.


class ProgressDisplay(Callback):
    """Shows the loss, the tokens a second, the MFU and the time left. `train.log` always gets the plain lines."""

    def __init__(self) -> None:
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._recent: collections.deque[Row] = collections.deque(maxlen=_RECENT_STEPS)
        self._shown_at = 0.0
        self._step_lines: StepLines | None = None  # Set if the lines are in another trainer's format.

    def on_fit_start(self, trainer: TrainerView) -> None:
        self._recent.clear()
        self._step_lines = StepLines(trainer) if trainer.config.train.log_format != "maxtrn" else None
        if _in_notebook():
            self._bar = _NotebookBar(trainer.config.train.budget_seconds or trainer.config.steps)
        elif sys.stderr.isatty():
            self._bar = _TerminalBar()

    def on_step_end(self, trainer: TrainerView, metrics: Row) -> None:
        self._recent.append(dict(metrics))
        if self._step_lines:
            self._step_lines.add_step(metrics)
        if self._bar and time.monotonic() - self._shown_at > _REFRESH_SECONDS:
            self._shown_at = time.monotonic()
            self._bar.show(trainer.progress.fraction_done(trainer.config), self._step_text(trainer))

    def on_log(self, trainer: TrainerView, row: Row) -> None:
        if self._step_lines:
            log.info(self._step_lines.line(row))
        elif "val_loss" in row:
            log.info(_validation_text(row))
        else:
            log.info(self._step_text(trainer), extra=FILE_ONLY if self._bar else None)
        for name in filter(is_task_score, row):
            count = row.get(f"{name.rpartition('/')[0]}/rows")
            score = f"{name.removeprefix(TASK_PREFIX)} {describe_task_score(row, name)}"
            log.info(f"step {row['step']}  {score}, on {count} rows")

    def on_fit_end(self, trainer: TrainerView) -> None:
        bar = self._bar
        self._bar = None
        if bar:
            if self._recent:
                bar.show(trainer.progress.fraction_done(trainer.config), self._step_text(trainer))
            bar.close()

    def _step_text(self, trainer: TrainerView) -> str:
        last = self._recent[-1]
        usual_seconds = statistics.median(metrics["step_seconds"] for metrics in self._recent)
        to_usual_speed = last["step_seconds"] / usual_seconds
        speed = f"{last['tokens_per_second'] * to_usual_speed:,.0f} tokens/s"
        mfu = "n/a" if last["mfu"] is None else f"{last['mfu'] * to_usual_speed:.1%}"
        budget = trainer.config.train.budget_seconds
        if budget:
            step = str(last["step"])
            seconds_left = max(0, budget - trainer.progress.train_seconds)
        else:
            step = f"{last['step']}/{trainer.config.steps}"
            seconds_left = (trainer.config.steps - last["step"]) * usual_seconds
        left = datetime.timedelta(seconds=round(seconds_left))
        if "completions/mean_length" in last:  # A loss on rewards stays near 0 however well the run goes.
            reward = f"reward {_figure(last['reward'])}  " if "reward" in last else ""
            length = f"{last['completions/mean_length']:.1f} tokens, {last['completions/clipped_ratio']:.0%} cut off"
            return f"step {step}  {reward}loss {last['loss']:.4f}  {length}  {usual_seconds:.2f} s a step  {left} left"
        return f"step {step}  loss {last['loss']:.4f}  {speed}  MFU {mfu}  {left} left"


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4f}"


def _validation_text(row: Row) -> str:
    if "val_reward" in row and row["val_loss"] is None:
        return f"step {row['step']}  validation reward {_figure(row['val_reward'])}"
    text = f"step {row['step']}  validation loss {_figure(row['val_loss'])}"
    if row["val_bpb"] is not None:
        text += f", {row['val_bpb']:.4f} bits per byte"
    if row.get("val_accuracy") is not None:
        text += f", accuracy {row['val_accuracy']:.4f}"
    elif row.get("val_margin") is not None:
        text += f", margin {row['val_margin']:.4f}"
    return text


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class _TerminalBar:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        self._bar = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, soft_wrap=False),
            auto_refresh=False,  # A refresh thread would compete with the step for the cores.
            redirect_stdout=sys.stdout.isatty(),
            expand=True,
        )
        self._task = self._bar.add_task("", total=1)
        self._bar.start()

    def show(self, fraction: float, text: str) -> None:
        self._bar.update(self._task, completed=fraction, description=text, refresh=True)

    def close(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """A bar in plain HTML, which needs no widget extension and survives in the saved notebook."""

    def __init__(self, total: float) -> None:
        from IPython.display import display

        self._total = total
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, fraction: float, text: str) -> None:
        bar = f'<progress value="{fraction * self._total:.0f}" max="{self._total:.0f}"></progress>'
        self._handle.update({"text/html": f"{bar} <code>{html.escape(text)}</code>", "text/plain": text}, raw=True)

    def close(self) -> None:
        pass
