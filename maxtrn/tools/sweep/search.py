"""Proposes the next point of a search, with Optuna's tree-structured Parzen estimator (TPE).

The study is rebuilt from the trials for each proposal. So `sweep.json` is the only record, and a resumed search
proposes what an uninterrupted one would have.
"""

from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from maxtrn.tools.sweep.settings import Point
from maxtrn.tools.sweep.space import Axis, Range, Space

_STARTUP_TRIALS = 6  # TPE draws this many at random before it uses its model.
# Several points are drawn each time, because the first may have been tried, or be unable to run.
_TPE_DRAWS = 8
_RANDOM_DRAWS = 300


def _distribution(axis: Axis) -> BaseDistribution:
    if not isinstance(axis, Range):
        return CategoricalDistribution(range(len(axis)))  # By index, since a value may be a list or a mapping.
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), axis.log, int(axis.step or 1))
    return FloatDistribution(axis.low, axis.high, axis.log, axis.step)


def proposals(space: Space, tried: Sequence[tuple[Point, float | None]], maximize: bool, seed: int) -> list[Point]:
    """Returns points that have not been tried, the most promising first.

    Args:
        space: The search space.
        tried: Each earlier point and its score. None stands for a failure, which the search moves away from.
        maximize: Whether a higher score is better.
        seed: The seed of the search.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = (seed + 1_000_003 * len(tried)) % 2**32
    distributions = {key: _distribution(axis) for key, axis in space.axes.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=_STARTUP_TRIALS, seed=seed)
    study = optuna.create_study(direction="maximize" if maximize else "minimize", sampler=sampler)
    for point, score in tried:
        params = {
            key: point[key] if isinstance(axis, Range) else axis.index(point[key]) for key, axis in space.axes.items()
        }
        state = TrialState.PRUNED if score is None else TrialState.COMPLETE
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score, state=state))

    points = [point for point, _ in tried]
    for count in range(_TPE_DRAWS + _RANDOM_DRAWS):
        if count == _TPE_DRAWS:
            study.sampler = optuna.samplers.RandomSampler(seed)
        draw = study.ask(distributions)
        params = draw.params
        study.tell(draw, state=TrialState.FAIL)  # The sampler ignores failed trials, so this draw does not sway it.
        point = {
            key: axis.rounded(params[key]) if isinstance(axis, Range) else axis[params[key]]
            for key, axis in space.axes.items()
        }
        if point not in points:
            points.append(point)
    return points[len(tried) :]
