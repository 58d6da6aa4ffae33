"""What to try next, as Optuna's tree-structured Parzen estimator sees it.

The study is rebuilt from the trials each time, so there is one record, and a resumed search proposes what an unbroken
one would have.
"""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from maxtrn.tools.sweep.space import Axis, Point, Range, Space

_AT_RANDOM_FIRST = 6
# The later proposals stand by for when the earlier have been tried, or cannot run.
_MODELLED, _AT_RANDOM = 8, 300


def _distribution(axis: Axis) -> BaseDistribution:
    if not isinstance(axis, Range):
        return CategoricalDistribution(range(len(axis)))  # By place, as a value may be a list or a mapping.
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), axis.log, int(axis.step or 1))
    return FloatDistribution(axis.low, axis.high, axis.log, axis.step)


def proposals(space: Space, tried: Sequence[tuple[Point, float | None]], maximize: bool, seed: int) -> list[Point]:
    """Points not yet `tried`, the most promising first. A score of None is a failure, which the search steers from."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes, seed = space.axes, (seed + 1_000_003 * len(tried)) % 2**32
    distributions = {key: _distribution(axis) for key, axis in axes.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=_AT_RANDOM_FIRST, seed=seed)
    study = optuna.create_study(direction="maximize" if maximize else "minimize", sampler=sampler)
    for point, score in tried:
        given = {key: point[key] if isinstance(axis, Range) else axis.index(point[key]) for key, axis in axes.items()}
        state = optuna.trial.TrialState.PRUNED if score is None else optuna.trial.TrialState.COMPLETE
        study.add_trial(optuna.trial.create_trial(params=given, distributions=distributions, value=score, state=state))
    found: list[Point] = [point for point, _ in tried]
    for count in range(_MODELLED + _AT_RANDOM):
        if count == _MODELLED:
            study.sampler = optuna.samplers.RandomSampler(seed)
        trial = study.ask(distributions)
        drawn: dict[str, Any] = trial.params
        study.tell(trial, state=optuna.trial.TrialState.FAIL)  # Which the sampler learns nothing from.
        point = {
            key: axis.tidy(drawn[key]) if isinstance(axis, Range) else axis[drawn[key]] for key, axis in axes.items()
        }
        if point not in found:
            found.append(point)
    return found[len(tried) :]
