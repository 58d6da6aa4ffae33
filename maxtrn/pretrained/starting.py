"""Gives a run the shape, the tokenizer and the weights of `model.init_from`."""

import dataclasses

from jax.typing import DTypeLike

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.schema import Config, LoraConfig, ModelConfig
from maxtrn.errors import InputError, listing
from maxtrn.logs import log, warn_once
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.lora import NEW_ROWS, is_factor
from maxtrn.models.tuned import REFERENCE
from maxtrn.parallel.layout import Layout
from maxtrn.pretrained.adapted import AdaptedModel, Unmerged
from maxtrn.pretrained.description import describe_recipe
from maxtrn.pretrained.opening import open_checkpoint, open_model, reopen
from maxtrn.pretrained.resized import Resized
from maxtrn.pretrained.source import ModelSource, Pin
from maxtrn.registry import Rows
from maxtrn.storage import s3
from maxtrn.tokenizers.tokenizer import Tokenizer

# No weight's shape depends on these, so a recipe that sets one has its way.
_ADJUSTABLE = (
    *("dropout", "attention_dropout", "mlp_dropout", "embedding_dropout", "classifier_dropout"),
    *("rope_theta", "rope_scaling", "sliding_window", "labels"),
)
_THE_RUNS_OWN = ("init_from", "add_tokens", "capacity_factor", "balance_weight", "router_z_weight")


def _source(config: Config) -> ModelSource:
    """Opens `model.init_from`, with rows for `model.add_tokens`."""
    source = _stored_source(config)
    rows = _new_token_rows(config, source)
    if not rows:
        return source
    if isinstance(source, AdaptedModel):
        raise InputError(
            f"model.add_tokens cannot extend the adapter {source.name}. Use `convert --merge` on it first."
        )
    return Resized(source, max(source.shape.vocab_size, rows.stop), rows.start, len(rows))


def _new_token_rows(config: Config, source: ModelSource) -> range:
    """Returns the ids that `model.add_tokens` adds to the tokenizer of `source`. A text that is a token needs none."""
    if not config.model.add_tokens:
        return range(0)
    own = source.tokenizer()
    if own is None:
        raise InputError(f"model.add_tokens needs a tokenizer to add to, and {source.name} has none. Copy one there.")
    if own.size > source.shape.vocab_size:
        raise InputError(f"The tokenizer of {source.name} has more tokens than its model, so none can be added.")
    return range(own.size, own.with_tokens(config.model.add_tokens).size)


def _stored_source(config: Config) -> ModelSource:
    """Opens `model.init_from`. A run that has a checkpoint goes on even if the model that it started from is gone."""
    try:
        return open_model(str(config.model.init_from), config.lora.base, describe_recipe(config))
    except InputError as error:
        own = Checkpoint.newest(s3.place(config.run.dir, "run.dir") / "checkpoints")
        if not own or own.metadata.get("config", {}).get("model", {}).get("init_from") != config.model.init_from:
            raise InputError(f"model.init_from: {error}") from None
        warn_once(f"{config.model.init_from} cannot be read, so its shape and tokenizer are the checkpoint's.")
        source = open_checkpoint(own, config.lora.base)
        source.settings = own.metadata["config"]["model"]
        return source


def with_shape(config: Config) -> Config:
    """Returns `config` with the shape and the tokenizer of `model.init_from` in place of its own."""
    source = _source(config)
    recipe = vars(config.model)
    unset = vars(ModelConfig())
    theirs = {**unset, **source.settings}
    if config.train.needs.rows is not Rows.LABELLED:
        theirs["labels"] = ()
    if recipe["dropout"] is not None:
        theirs["embedding_dropout"] = None  # It then follows `dropout`.
    given = {key: value for key, value in recipe.items() if value != unset[key]}
    kept = {key: recipe[key] for key in (*_THE_RUNS_OWN, *(key for key in _ADJUSTABLE if key in given))}
    differing = [key for key in given if given[key] != getattr(source.shape, key)]
    if replaced := [f"model.{key}" for key in differing if key not in (*kept, "name")]:
        warn_once(f"The shape of {config.model.init_from} replaces {', '.join(replaced)}.")
    if moved := [f"model.{key}" for key in differing if key in ("rope_theta", "rope_scaling", "sliding_window")]:
        warn_once(f"The recipe changes {', '.join(moved)} from what {config.model.init_from} was trained with.")
    if isinstance(source, AdaptedModel):
        own = vars(source.settled(config.lora))
        unset_lora = vars(LoraConfig())
        if any(value not in (unset_lora[key], own[key]) for key, value in vars(config.lora).items()):
            warn_once(
                f"The adapter of {config.model.init_from} is trained further, so its lora.* replace the recipe's."
            )
        config = dataclasses.replace(config, lora=source.settled(config.lora))
    elif isinstance(source, Resized) and config.lora.rank:
        rows = _new_token_rows(config, source)
        config = config.replace("lora", new_rows=len(rows), first_new_row=rows.start)
    if source.has_tokenizer:
        config = config.replace("data", tokenizer=config.model.init_from, tokenizer_pattern=None)
    else:
        warn_once(f"{config.model.init_from} has no tokenizer, so data.tokenizer={config.data.tokenizer} is used.")
    return config.replace("model", **{**theirs, **kept})


def tokenizer(config: Config) -> Tokenizer | None:
    """Returns the tokenizer of `model.init_from`, if there is one."""
    return _source(config).tokenizer() if config.model.init_from else None


def weights(
    config: Config, model: ModelDef, layout: Layout, dtype: DTypeLike | None = None
) -> tuple[Arrays, dict[str, Pin]]:
    """Returns those of `model`'s arrays that `model.init_from` has, on their devices, and the run's origins.

    Only a head or an adapter may be left to make anew. The origins go in each checkpoint: `base` pins the model whose
    frozen `arrays` are left out of it, and `reference` the one that the objective compares with.
    """
    if not config.model.init_from:
        if config.lora.rank or config.train.needs.rows.has_replies:
            log.warning("model.init_from is not set, so this tunes a model of random weights.")
        return {}, {}
    start = _source(config)
    source = Unmerged(start) if isinstance(start, AdaptedModel) else start
    params, frozen = model.abstract(layout, dtype)
    like = params | frozen
    has = dict(source.arrays)
    if isinstance(source, Resized):
        has |= {name: info.shape for name, info in model.params.items() if name.endswith(NEW_ROWS)}
    if source.shape.labels != config.model.labels:
        has = {name: shape for name, shape in has.items() if not name.startswith("classifier")}
    found = {name: wanted for name, wanted in like.items() if has.get(name.removeprefix(REFERENCE)) == wanted.shape}
    new = {name for name in like.keys() - found.keys() if not name.startswith(REFERENCE) and not is_factor(name)}
    unused = source.arrays.keys() - found.keys()
    if odd := sorted(name for name in new | unused if not model.is_head(name)):
        raise source.mismatch(odd)
    if not config.model.labels and (stuck := sorted(new & model.frozen.keys())):
        raise InputError(
            f"{source.name} lacks {listing(stuck)}, which adapters would leave random. "
            "Start from a model with an output head, or set lora.rank=0."
        )
    log.info(f"Reading the weights of {source.name}")
    if unused:
        log.info(f"Not used, as it is for another task: {listing(sorted(unused))}")
    if new:
        log.info(f"New, and still to be trained: {listing(sorted(new))}")
    origins = _origins(config, start, [name for name in found if name in model.frozen])
    return source.place(found), origins


def _origins(config: Config, start: ModelSource, frozen: list[str]) -> dict[str, Pin]:
    """Returns the pins of the models that the run will go on needing. `frozen` were read from `start`."""
    base = start.base if isinstance(start, AdaptedModel) else start
    adapters_own = start.own.arrays if isinstance(start, AdaptedModel) else {}
    from_base = [name for name in frozen if name.removeprefix(REFERENCE) not in adapters_own]
    left_out = [name for name in from_base if config.lora.rank or name.startswith(REFERENCE)]
    origins = {}
    if base and left_out:
        origins["base"] = {**base.pin(), "arrays": left_out}
    reference = base if config.train.reference == "base" else start
    if config.train.needs.reference and reference:
        origins["reference"] = reference.pin()
    return origins


def position(config: Config) -> tuple[int, int, list[str]]:
    """Returns the step and the count of rows that a new run starts from, and any line to say what it takes over."""
    if not config.train.continue_job:
        return 0, 0, []
    if config.train.budget_seconds:
        raise InputError("train.continue_job needs a schedule by steps. Set train.steps, and no train.budget_seconds.")
    if not config.model.init_from:
        raise InputError("train.continue_job needs the job's checkpoint. Set model.init_from, or leave it out.")
    source = _source(config)
    batch = config.data.batch_size
    if source.job is None:
        raise InputError(f"{source.name} holds weights, and no job's step. Set train.continue_job=false.")
    step, samples = source.job
    if step >= config.steps:
        raise InputError(
            f"{source.name} is at step {step:,}, so train.steps={config.steps} leaves it none. "
            "Set train.steps to the whole job's length, or train.continue_job=false."
        )
    counted = f" (it holds no count, so {batch:,} a step)" if samples is None else ""
    samples = step * batch if samples is None else samples
    order = "" if source.run else "; the order of the samples, so some come again and some later"
    line = (
        f"train.continue_job: {source.name} gives the weights, step {step:,} of the schedule and {samples:,} samples"
        f"{counted}. Not carried over: the optimizer's moments, which start from zero; the random state{order}."
    )
    return step, samples, [line] if step else []


def borrowed(checkpoint: Checkpoint, config: Config, like: Arrays) -> tuple[Arrays, dict[str, Pin]]:
    """Returns the frozen arrays among `like` that `checkpoint` left out, and its origins as they are now."""
    origins = checkpoint.metadata.get("origins", {})
    if not (pin := origins.get("base")):
        return {}, origins
    base = reopen(pin, config.lora.base, config.run.dir)
    if lacking := set(pin["arrays"]) - like.keys():
        raise base.mismatch(sorted(lacking))
    moved = {key: {**one, "name": base.location} for key, one in origins.items() if one["digest"] == pin["digest"]}
    return base.place({name: like[name] for name in pin["arrays"]}), origins | moved
