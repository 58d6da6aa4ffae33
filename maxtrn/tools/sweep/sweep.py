"""A sweep from start to end: refusing what cannot work, then running what is not yet done."""

import dataclasses
import random
import shlex
import statistics
import time
from pathlib import Path

from maxtrn.config.loading import find_recipe
from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.tools.sweep import runs
from maxtrn.tools.sweep.ledger import Ledger, as_csv, figure, ledger_of
from maxtrn.tools.sweep.record import DONE, LEDGER, RECORD, REFUSED, UNFINISHED, Record, Run, Trial
from maxtrn.tools.sweep.scores import Score
from maxtrn.tools.sweep.space import Point, Space, overrides_of, text_of, with_point
from maxtrn.tools.sweep.vetting import vet

MOST_TRIALS, MOST_SEEDS, DEFAULT_TRIALS = 1000, 100, 20


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `maxtrn sweep`."""

    config: str
    overrides: list[str]
    seeds: int | None = None
    trials: int | None = None
    score: str | None = None
    maximize: bool | None = None
    timeout: float | None = None
    retry: bool = False


class Sweep:
    """Making one checks the request, and writes nothing."""

    def __init__(self, request: Request) -> None:
        # Whether a file is of a kind that `maxtrn train` reads is for the vetting to say.
        path = Path(request.config).expanduser()
        self._request, self._recipe = request, path if path.is_file() else find_recipe(request.config)
        self._recipe_seen = self._recipe.read_bytes()
        space = Space.parse(request.overrides)
        listed = space.axes.get("run.seed", [])
        if not isinstance(listed, list) or (listed and request.seeds):
            raise InputError("Give the seeds as a count, with --seeds 3, or as a list, with run.seed=4,5,6.")
        self._space = space = Space(space.fixed, {key: axis for key, axis in space.axes.items() if key != "run.seed"})
        # How many trials a search makes. A grid has None.
        self._searched = request.trials or (DEFAULT_TRIALS if space.has_ranges else None)
        count = len(listed) or request.seeds or 1
        self._check_size(count)
        self._points = space.grid() if space.size <= MOST_TRIALS else self._sample()
        self._verdicts = vet(request.config, [self._overrides(point) for point in self._points])
        self._check_values()
        self._base = base = next(verdict for verdict in self._verdicts if not verdict.refusal)
        self._seeds = listed or [(base.seed + more) % 2**32 for more in range(count)]
        if "val_" in (request.score or "val_") and not all(one.validates or one.refusal for one in self._verdicts):
            raise InputError("There is nothing to validate on. Set data.valid or data.holdout, or use --score loss.")
        if "://" in base.run_dir:
            raise InputError(f"run.dir={base.run_dir} is a URL. Give a folder on a local or mounted file system.")
        # The recipe's own run.dir is left to `maxtrn train`.
        is_named = any(override.startswith("run.dir=") for override in space.fixed)
        folder = Path(base.run_dir).expanduser().resolve()
        self._folder = folder if is_named else folder.parent / f"{folder.name}-sweep"
        if not (self._folder / RECORD).exists():
            Score.choose(request.score, request.maximize, [])
            if not space.axes and count == 1:
                raise InputError(
                    "There is nothing to sweep. List values, as in optimizer.lr=1e-3,3e-3, or give --seeds."
                )
        self.stopped = False

    def _check_size(self, seeds: int) -> None:
        trials = self._searched or self._space.size
        if self._searched and not self._space.axes:
            raise InputError("--trials needs something to search, as in optimizer.lr=1e-4:1e-2:log.")
        if trials > MOST_TRIALS:
            raise InputError(f"That is {trials:,} trials, and the limit is {MOST_TRIALS:,}. Search fewer: --trials 50.")
        if seeds > MOST_SEEDS:
            raise InputError(f"That is {seeds:,} seeds, and the limit is {MOST_SEEDS}.")

    def _sample(self) -> list[Point]:
        """Points to check of a space that has too many, among which every listed value is."""
        listed, shuffle = self._space.listed, random.Random(0).sample
        count = max(200, *map(len, listed.values()))
        columns = [shuffle((values * count)[:count], count) for values in listed.values()]
        return [dict(zip(listed, values, strict=True)) for values in zip(*columns, strict=True)]

    def _check_values(self) -> None:
        """A value may clash with some of another key's, but one that works with none is a mistake."""
        pairs = list(zip(self._points, self._verdicts, strict=True))
        if all(verdict.refusal for verdict in self._verdicts):
            raise InputError(self._verdicts[0].refusal)
        for key, values in self._space.listed.items():
            for value in values:
                if all(refusals := [verdict.refusal for point, verdict in pairs if point[key] == value]):
                    raise InputError(f"No trial can have {key}={text_of(key, value)}. {refusals[0]}")

    def _overrides(self, point: Point) -> list[str]:
        # A sample costs a compilation, and no one would read it.
        return ["train.sample_tokens=0", *self._space.fixed, *overrides_of(point)]

    def run(self) -> Ledger:
        """Ctrl-C and SIGTERM end it early and set `stopped`."""
        with Record.opened(self._folder) as self._record:
            data = {name: digest for verdict in self._verdicts for name, digest in verdict.data.items()}
            self._record.admit(self._base.settings, list(self._space.axes), data)
            self._score()
            kind = f"A search of {self._searched}" if self._searched else f"A grid of {len(self._points)}"
            varied, seeds = ", ".join(self._space.axes) or "nothing", ", ".join(map(str, self._seeds))
            log.info(f"{kind} in {self._folder}. Varied: {varied}. Seeds: {seeds}.")
            self._passed_over = 0
            try:
                if self._searched:
                    self._search(self._searched)
                else:
                    self._grid()
            except KeyboardInterrupt:
                self.stopped = True
            if self._passed_over:
                log.info(f"Runs that failed before: {self._passed_over}. --retry runs them again.")
            return self._save()

    def _score(self) -> Score:
        return Score.choose(self._request.score, self._request.maximize, self._record.trials)

    def _save(self) -> Ledger:
        self._record.save()
        ledger = ledger_of(self._record, self._score())
        self._record.write(LEDGER, as_csv(ledger))
        return ledger

    def _grid(self) -> None:
        # A seed at a time, so that a machine's slow spell widens the spreads and does not favour a trial.
        plan = [(seed, *pair) for seed in self._seeds for pair in zip(self._points, self._verdicts, strict=True)]
        for place, (seed, point, verdict) in enumerate(plan, 1):
            self._attempt(point, seed, f"{place}/{len(plan)}", verdict.refusal)

    def _search(self, wanted: int) -> None:
        from maxtrn.tools.sweep.search import proposals

        tried: list[tuple[Point, float | None]] = []
        earlier = [self._space.point_of(trial.settings, self._base.settings) for trial in self._record.trials]
        waiting = [point for point in earlier if point is not None]
        while waiting or len(tried) < wanted:
            if not waiting:
                found = proposals(self._space, tried, self._score().maximize, self._seeds[0])
                verdicts = vet(self._request.config, [self._overrides(point) for point in found], until_sound=True)
                if not verdicts or verdicts[-1].refusal:
                    log.info(f"The search ends after {len(tried)} trials: it finds no other values that can run.")
                    return
                waiting.append(found[len(verdicts) - 1])
            point, count = waiting.pop(0), len(self._seeds)
            total = max(wanted, len(tried) + 1 + len(waiting)) * count
            for place, seed in enumerate(self._seeds, len(tried) * count + 1):
                trial = self._attempt(point, seed, f"{place}/{total}")
            scores = [] if any(run.failed for run in trial.runs) else self._score().of_all(trial)
            tried.append((point, statistics.fmean(scores) if scores else None))

    def _attempt(self, point: Point, seed: int, place: str, refusal: str | None = None) -> Trial:
        """Run one seed of a trial, unless it has ended before."""
        trial = self._record.trial_of(with_point(self._base.settings, point))
        run = trial.run_of(seed)
        if run.status == UNFINISHED or (run.failed and self._request.retry):
            log.info(f"[{place}] trial {trial.number}, seed {seed}: {shlex.join(overrides_of(point))}".rstrip(": "))
            if refusal:
                run.status, run.cause = REFUSED, refusal
                log.info(f"  {run.status}: {run.cause}")
            else:
                self._train(trial, run, point)
        else:
            self._passed_over += run.failed
        return trial

    def _train(self, trial: Trial, run: Run, point: Point) -> None:
        self._follow_recipe(point, trial)
        run.status, run.cause = UNFINISHED, None
        run.commits = list(dict.fromkeys(filter(None, [*run.commits, runs.commit_of(self._recipe)])))
        self._save()
        arguments = [self._request.config, *self._overrides(point), f"run.seed={run.seed}"]
        run_dir, started = self._record.run_dir(trial, run.seed), time.monotonic()
        run.status, run.cause, run.summary = runs.train(arguments, run_dir, self._request.timeout)
        self._save()
        score = self._score()
        if run.status == DONE:
            log.info(f"  {score.name} {figure(score.of(run))}, in {time.monotonic() - started:,.0f} s")
        else:
            log.info(f"  {run.status}: {run.cause} See {run_dir / runs.OUTPUT}")

    def _follow_recipe(self, point: Point, trial: Trial) -> None:
        """Each run reads the recipe anew, so an edit would change the later trials unseen."""
        if (source := self._recipe.read_bytes() if self._recipe.is_file() else b"") != self._recipe_seen:
            (verdict,) = vet(self._request.config, [self._overrides(point)])
            if verdict.refusal or verdict.settings != trial.settings:
                raise InputError(f"{self._recipe} changed during the sweep. Undo that, and run the command again.")
            self._recipe_seen = source
