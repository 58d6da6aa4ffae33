"""What a time budget asks of a config, and the keys that wait for `train.pick`."""

import math
from collections.abc import Mapping
from typing import Any

from maxtrn.config.fields import check_value
from maxtrn.config.layouts import given_sizes, replicas
from maxtrn.config.schema import FIELDS, PICKABLE, Config
from maxtrn.errors import InputError, suggest


def unset_picks(flat: Mapping[str, Any]) -> tuple[str, ...]:
    """The keys of `train.pick` that have no value."""
    keys = check_value("train.pick", FIELDS["train.pick"], flat.get("train.pick", ()))
    if odd := [key for key in keys if key not in PICKABLE]:
        raise InputError(f"train.pick cannot have {odd[0]!r}. {suggest(odd[0], PICKABLE)}")
    follows = "model.embedding_dropout" if flat.get("model.dropout") is not None else None
    return tuple(key for key in keys if flat.get(key) is None and key != follows)


def with_picks(config: Config, values: Mapping[str, Any]) -> Config:
    """`config` with those of `values` that are for it to pick."""
    for key in values.keys() & config.train.pick:
        section, name = key.split(".")
        config = config.replace(section, **{name: values[key]})
    return config


def with_stand_ins(config: Config, unset: tuple[str, ...]) -> Config:
    """Until the keys in `unset` are picked, small values that suit the rest. A model to start from has its shape."""
    model, data, mesh, sizes = config.model, config.data, config.mesh, given_sizes(config.mesh)
    pick = tuple(key for key in unset if not (model.init_from and key.startswith("model.")))
    heads = model.heads or math.lcm(1 if model.width else 4, model.kv_heads or 1, sizes["tensor"])
    rows = replicas(sizes) * (data.micro_batch_size or 1) * data.ramp_stages * (mesh.microbatches or 1)
    stand_ins = {
        "model.layers": max(3, model.value_embeddings, mesh.stage * mesh.stage_repeats),
        "model.width": math.lcm(32 * heads, sizes["fsdp"]),
        "model.heads": heads,
        "data.batch_size": data.batch_size * rows,
    }
    return with_picks(config.replace("train", pick=pick), stand_ins)


def check_budget(config: Config) -> None:
    train, optimizer = config.train, config.optimizer
    if train.pick and not train.budget_seconds:
        raise InputError(f"Set train.budget_seconds, or else give values to {', '.join(train.pick)}.")
    by_steps = {
        "optimizer.decay_steps": optimizer.decay_steps is not None,
        "optimizer.schedule=inverse_sqrt": optimizer.schedule == "inverse_sqrt",
        "optimizer.schedule_options.from_start": optimizer.schedule_options.get("from_start"),
    }
    for setting in filter(by_steps.get, by_steps) if train.budget_seconds else ():
        raise InputError(f"{setting} counts steps. Change it, or use train.steps in place of train.budget_seconds.")
