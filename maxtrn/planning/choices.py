"""The micro-batches and remat that a run may pick from when its step does not fit, in the order that it tries them.

A run, `maxtrn plan`, `check` and `launch` all take their order from here, so that they describe the same step.
"""

import itertools
from collections.abc import Collection, Mapping

from maxtrn.config.layouts import divisors, replicas
from maxtrn.config.schema import MEMORY_KEYS, Config
from maxtrn.hardware.chips import Machine
from maxtrn.planning import timing
from maxtrn.planning.traffic import traffic_by_axis
from maxtrn.planning.workload import Workload
from maxtrn.registry import OBJECTIVES, Rows

REMATS = ("none", "light", "selective", "full")  # From the one that saves the most for the backward pass.
# These only rank a CPU's choices. Reading the weights and adding to their gradients takes as long as this many tokens
# do, and the element-wise work that any remat repeats takes this share of a step.
_CPU_TOKENS_PER_PASS = 64
_CPU_ELEMENT_WISE_SHARE = 0.05


def open_keys(config: Config) -> list[str]:
    """Returns those of `MEMORY_KEYS` that a run may pick, because the user has given them no value."""
    return [key for key in MEMORY_KEYS if key not in config.given or config.value(key) is None]


def follows_micro_batch(config: Config) -> str | None:
    """Names what would differ by more than rounding with another micro-batch, if anything would."""
    if config.train.precision == "fp8":
        return "FP8's scales"
    rows = config.train.needs.rows
    compares = rows is Rows.PAIRS or rows.is_judged or config.train.needs.rewards
    if compares and OBJECTIVES.is_built_in(config.train.objective):  # These turn dropout off.
        return None
    rates = [rate for name, rate in (vars(config.model) | config.model.options).items() if name.endswith("dropout")]
    return "dropout's masks" if any(rates) or (config.lora.rank and config.lora.dropout) else None


def choices(
    work: Workload, machine: Machine | None, keys: Collection[str], before: Mapping[str, object] | None = None
) -> list[Workload]:
    """Returns `work` and each way to need less memory by changing `keys`, from the one that a run likes best.

    That is `work` itself, and then the fastest. If the micro-batch changes the result, it is the last thing to change.

    Args:
        work: The step as it is configured.
        machine: Where it runs, or None for a CPU.
        keys: Some of `MEMORY_KEYS`.
        before: Their values when the run was last saved. Going on with those makes a resume exact.
    """
    config = work.config
    sizes = [config.data.micro_batch_size]
    if "data.micro_batch_size" in keys:
        rows = config.data.batch_size // replicas(work.sizes) // config.data.ramp_stages
        sizes += [size for size in divisors(rows) if size < work.split.rows]
    remats = REMATS[REMATS.index(work.remat) :] if "train.remat" in keys else [work.remat]
    found = [
        work.with_config(config.replace("data", micro_batch_size=size).replace("train", remat=remat))
        for size, remat in itertools.product(sizes, remats)
    ]
    found[0] = work
    before = before or {}
    earlier_size = before.get("data.micro_batch_size", sizes[0])
    kept_size = earlier_size if earlier_size in sizes else sizes[0]
    must_keep_size = bool(follows_micro_batch(config))

    def order(one: Workload) -> tuple[float, ...]:
        changes_result = must_keep_size and one.config.data.micro_batch_size != kept_size
        is_new = any(one.config.value(key) != before.get(key) for key in MEMORY_KEYS)
        # Of two that are equally fast, the one with larger micro-batches uses the chip better.
        return changes_result, one is not work, is_new, _cost(one, machine), -one.split.rows, REMATS.index(one.remat)

    return sorted(found, key=order)


def overrides_between(config: Config, other: Config) -> list[str]:
    """Returns the overrides of `MEMORY_KEYS` that turn `config` into `other`."""
    return [f"{key}={other.value(key)}" for key in MEMORY_KEYS if other.value(key) != config.value(key)]


def _cost(work: Workload, machine: Machine | None) -> float:
    """Returns a step's seconds by estimate, or on a CPU a figure in proportion to them."""
    if machine:
        return round(timing.step_seconds(work, timing.seconds_by_kind(work, traffic_by_axis(work), machine)), 9)
    overhead = _CPU_TOKENS_PER_PASS / work.tokens + _CPU_ELEMENT_WISE_SHARE * work.recomputed
    return sum(work.flops()) * (1 + overhead)
