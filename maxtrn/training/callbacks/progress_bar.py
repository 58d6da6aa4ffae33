"""Showing progress: a bar in a terminal or a notebook, and plain lines anywhere else."""

import collections
import datetime
import html
import statistics
import sys
import time
from typing import TYPE_CHECKING, Any

from maxtrn.logs import FILE_ONLY, log
from maxtrn.training.callbacks.base import Callback
from maxtrn.training.callbacks.step_lines import StepLines

if TYPE_CHECKING:
    from maxtrn.training.trainer import Trainer

_REFRESH_SECONDS = 0.25


class _TerminalBar:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        # Drawn only when told to: a refresh thread would compete with the step for the cores.
        self._bar = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, soft_wrap=False),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            expand=True,
        )
        self._task = self._bar.add_task("", total=1)
        self._bar.start()

    def show(self, share: float, text: str) -> None:
        self._bar.update(self._task, completed=share, description=text, refresh=True)

    def close(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """Plain HTML, which needs no widget extension and survives in the saved notebook."""

    def __init__(self, total: float) -> None:
        from IPython.display import display

        self._total = total
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, share: float, text: str) -> None:
        bar = f'<progress value="{share * self._total:.0f}" max="{self._total:.0f}"></progress>'
        bar += f" <code>{html.escape(text)}</code>"
        self._handle.update({"text/html": bar, "text/plain": text}, raw=True)

    def close(self) -> None:
        pass


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def scores_text(loss: float | None, bpb: float | None) -> str:
    return f"loss {'n/a' if loss is None else f'{loss:.4f}'}" + ("" if bpb is None else f", {bpb:.4f} bits per byte")


class ProgressDisplay(Callback):
    """Loss, tokens a second, MFU and time left. `train.log` gets the plain lines in any case."""

    def __init__(self) -> None:
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=25)
        self._shown_at = 0.0
        self._lines: StepLines | None = None

    def on_fit_start(self, trainer: "Trainer") -> None:
        self._recent.clear()
        self._lines = StepLines(trainer) if trainer.config.train.log_format != "maxtrn" else None
        if _in_notebook():
            self._bar = _NotebookBar(trainer.config.train.budget_seconds or trainer.config.steps)
        elif sys.stderr.isatty():
            self._bar = _TerminalBar()

    def on_step_end(self, trainer: "Trainer", metrics: dict[str, Any]) -> None:
        self._recent.append(dict(metrics))
        if self._lines:
            self._lines.count(metrics)
        if self._bar and time.monotonic() - self._shown_at > _REFRESH_SECONDS:
            self._shown_at = time.monotonic()
            self._bar.show(trainer.progress.used(trainer.config), self._text(trainer))

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        if self._lines:
            log.info(self._lines.line(row))
        elif "val_loss" in row:
            classes = "" if row.get("val_accuracy") is None else f", accuracy {row['val_accuracy']:.4f}"
            log.info(f"step {row['step']}  validation {scores_text(row['val_loss'], row['val_bpb'])}{classes}")
        else:
            log.info(self._text(trainer), extra=FILE_ONLY if self._bar else None)

    def on_fit_end(self, trainer: "Trainer") -> None:
        bar, self._bar = self._bar, None
        if bar:
            if self._recent:
                bar.show(trainer.progress.used(trainer.config), self._text(trainer))
            bar.close()

    def _text(self, trainer: "Trainer") -> str:
        last, steps = self._recent[-1], trainer.config.steps
        seconds = statistics.median(metrics["step_seconds"] for metrics in self._recent)
        scale = last["step_seconds"] / seconds
        mfu = "n/a" if last["mfu"] is None else f"{last['mfu'] * scale:.1%}"
        budget = trainer.config.train.budget_seconds
        to_go = max(0, budget - trainer.progress.train_seconds) if budget else (steps - last["step"]) * seconds
        left, place = datetime.timedelta(seconds=round(to_go)), f"{last['step']}" + ("" if budget else f"/{steps}")
        speed = f"{last['tokens_per_second'] * scale:,.0f} tokens/s"
        return f"step {place}  loss {last['loss']:.4f}  {speed}  MFU {mfu}  {left} left"
