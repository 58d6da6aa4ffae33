"""Handles `train.pick`: the keys that a run with a time budget chooses for itself, once it has measured the machine."""

import math
from collections.abc import Mapping

from maxtrn.config.fields import Names, SettingValues, check_value
from maxtrn.config.layouts import given_sizes, replicas
from maxtrn.config.schema import FIELDS, PICKABLE, Config
from maxtrn.errors import InputError, suggest


def keys_to_pick(settings: SettingValues, is_users_list: bool) -> Names:
    """Return the keys of `train.pick` that have no value in `settings`, which are by dotted key."""
    keys = check_value("train.pick", FIELDS["train.pick"], settings.get("train.pick", ()))
    for key in keys:
        if key not in PICKABLE:
            raise InputError(f"train.pick cannot have {key!r}. {suggest(key, PICKABLE)}")
        if is_users_list and settings.get("model.init_from") and key.startswith(("model.", "optimizer.lr")):
            raise InputError(f"train.pick chooses {key} for training from scratch, not for model.init_from. Remove it.")
    given = {key for key, value in settings.items() if value is not None}
    if "model.dropout" in given:
        given.add("model.embedding_dropout")  # It follows model.dropout.
    if settings.get("model.init_from"):
        given.add("optimizer.lr")  # A rate that is picked for random weights would undo that model's training.
    return tuple(key for key in keys if key not in given)


def with_picks(config: Config, values: Mapping[str, object]) -> Config:
    """Return `config` with `values`, which are by dotted key. Only the keys in its `train.pick` are changed."""
    for key in values.keys() & config.train.pick:
        section, name = key.split(".")
        config = config.replace(section, **{name: values[key]})
    return config


def with_placeholders(config: Config, to_pick: Names) -> Config:
    """Give the keys `to_pick` small values that suit the rest, so that `config` can be checked before the pick."""
    model = config.model
    data = config.data
    mesh = config.mesh
    if model.init_from:  # That model brings its own shape.
        to_pick = tuple(key for key in to_pick if not key.startswith("model."))
    sizes = given_sizes(mesh)
    fewest_heads = 1 if model.width else 4
    heads = model.heads or math.lcm(fewest_heads, model.kv_heads or 1, sizes["tensor"])
    rows = replicas(sizes) * (data.micro_batch_size or 1) * data.ramp_stages * (mesh.microbatches or 1)
    placeholders = {
        "model.layers": max(3, model.value_embeddings, mesh.stage * mesh.stage_repeats),
        "model.width": math.lcm(32 * heads, sizes["fsdp"]),
        "model.heads": heads,
        "data.batch_size": data.batch_size * rows,
    }
    return with_picks(config.replace("train", pick=to_pick), placeholders)


def check_budget(config: Config) -> None:
    """Refuse `train.pick` without a time budget, and a time budget with a schedule that needs a count of steps."""
    optimizer = config.optimizer
    if not config.train.budget_seconds:
        if config.train.pick:
            raise InputError(
                f"train.pick needs train.budget_seconds. Set that, or give values to {', '.join(config.train.pick)}."
            )
        return
    by_steps = {
        "optimizer.decay_steps": optimizer.decay_steps is not None,
        "optimizer.schedule=inverse_sqrt": optimizer.schedule == "inverse_sqrt",
        "optimizer.schedule_options.from_start": optimizer.schedule_options.get("from_start"),
    }
    for setting, is_used in by_steps.items():
        if is_used:
            raise InputError(f"{setting} counts steps. Change it, or use train.steps in place of train.budget_seconds.")
