"""`model.init_from`: the shape, the tokenizer and the weights that a run starts with."""

import functools
import operator
from pathlib import Path
from typing import Any

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.schema import Config, ModelConfig
from maxtrn.data.tokenizer import Tokenizer
from maxtrn.errors import InputError, listing
from maxtrn.interop.opening import SavedRun, open_model
from maxtrn.interop.source import ModelSource
from maxtrn.logs import log
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.parallel.layout import Layout

# No weight's shape depends on these, so a recipe that sets one has its way.
_ADJUSTABLE = (
    *("dropout", "attention_dropout", "embedding_dropout", "classifier_dropout"),
    *("rope_theta", "rope_scaling", "sliding_window", "labels"),
)
_THE_RUNS_OWN = ("init_from", "capacity_factor", "balance_weight", "router_z_weight")
_warn_once = functools.cache(log.warning)  # A config is checked several times on its way to a run.


def _source(config: Config) -> ModelSource:
    """A run that has a checkpoint goes on even if the model that it started from is gone."""
    try:
        return open_model(str(config.model.init_from))
    except InputError as error:
        own = Checkpoint.newest(Path(config.run.dir, "checkpoints").expanduser())
        if not own or own.metadata.get("config", {}).get("model", {}).get("init_from") != config.model.init_from:
            raise InputError(f"model.init_from: {error}") from None
        _warn_once(f"{config.model.init_from} cannot be read, so its shape and tokenizer are the checkpoint's.")
        source = SavedRun(own)
        source.settings = own.metadata["config"]["model"]
        return source


def with_shape(config: Config) -> Config:
    """`config` with the shape and the tokenizer of `model.init_from` in place of its own."""
    source, recipe, unset = _source(config), vars(config.model), vars(ModelConfig())
    theirs = {**unset, **source.settings}
    if config.train.objective != "classify":
        theirs["labels"] = ()
    if recipe["dropout"] is not None:
        theirs["embedding_dropout"] = None  # It then follows `dropout`.
    given = {key: value for key, value in recipe.items() if value != unset[key]}
    kept = {key: recipe[key] for key in (*_THE_RUNS_OWN, *(key for key in _ADJUSTABLE if key in given))}
    differing = [key for key in given if given[key] != getattr(source.shape, key)]
    if replaced := [f"model.{key}" for key in differing if key not in (*kept, "name")]:
        _warn_once(f"The shape of {config.model.init_from} replaces {', '.join(replaced)}.")
    if moved := [f"model.{key}" for key in differing if key in ("rope_theta", "rope_scaling", "sliding_window")]:
        _warn_once(f"The recipe changes {', '.join(moved)} from what {config.model.init_from} was trained with.")
    if source.has_tokenizer:
        config = config.replace("data", tokenizer=config.model.init_from, tokenizer_pattern=None)
    else:
        _warn_once(f"{config.model.init_from} has no tokenizer, so data.tokenizer={config.data.tokenizer} is used.")
    return config.replace("model", **{**theirs, **kept})


def tokenizer(config: Config) -> Tokenizer | None:
    """That of `model.init_from`, if there is one."""
    return _source(config).tokenizer() if config.model.init_from else None


def weights(config: Config, model: ModelDef, layout: Layout, dtype: Any = None) -> Arrays:
    """Those of `model`'s arrays that `model.init_from` has, on their devices. Only a head may be left to make anew."""
    if not config.model.init_from:
        return {}
    source, like = _source(config), operator.or_(*model.abstract(layout, dtype))
    has = dict(source.arrays)
    if source.shape.labels != config.model.labels:
        has = {name: shape for name, shape in has.items() if not name.startswith("classifier")}
    found = {name: wanted for name, wanted in like.items() if has.get(name) == wanted.shape}
    new, unused = like.keys() - found.keys(), source.arrays.keys() - found.keys()
    if odd := sorted(name for name in new | unused if not model.is_head(name)):
        raise source.mismatch(odd)
    log.info(f"Reading the weights of {source.name}")
    for names, what in ((unused, "Not used, as it is for another task"), (new, "New, and still to be trained")):
        if names:
            log.info(f"{what}: {listing(sorted(names))}")
    return source.place(found)
