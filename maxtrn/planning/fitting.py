"""The least that must change for a plan to fit, with its mesh as it is."""

import itertools
from typing import Any

from maxtrn.config.layouts import divisors, replicas
from maxtrn.planning.choices import REMATS
from maxtrn.planning.plan import Plan


def overrides_to_fit(plan: Plan) -> list[str]:
    """Returns the fewest overrides that make `plan` fit, and of those the fastest. None change what is learned.

    The list is empty if it takes another mesh.
    """
    config = plan.config
    work = plan.work
    shares = divisors(config.data.batch_size // replicas(work.sizes))
    choices: dict[str, list[Any]] = {
        "train.remat": list(REMATS[REMATS.index(config.train.remat) + 1 :]),
        "train.remat_layers": [None] * (config.train.remat_layers is not None),
        "data.micro_batch_size": [rows for rows in shares if rows < work.split.rows],
        "mesh.microbatches": divisors(work.split.microbatches)[:-1],
        "mesh.zero1": [True] if work.sizes["data"] > 1 and not config.mesh.zero1 else [],
    }
    for count in range(1, len(choices) + 1):
        fitting = []
        for keys in itertools.combinations(choices, count):
            for values in itertools.product(*(choices[key] for key in keys)):
                changed = config
                for (section, _, name), value in zip((key.partition(".") for key in keys), values, strict=True):
                    changed = changed.replace(section, **{name: value})
                if (other := Plan(changed, work.subject, work.sizes, plan.machine, plan.nodes)).fits:
                    told = [f"{key}={value}" for key, value in zip(keys, values, strict=True)]
                    fitting.append((round(other.step_seconds, 9), -other.work.split.rows, told))
        if fitting:
            return min(fitting)[-1]
    return []
