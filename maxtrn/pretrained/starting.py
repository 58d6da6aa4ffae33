"""Gives a run the shape, the tokenizer and the weights of `model.init_from`."""

import contextlib
import dataclasses

from jax.typing import DTypeLike

from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.checking import bpe_size
from maxtrn.config.schema import Config
from maxtrn.errors import InputError, listing
from maxtrn.logs import log, warn_once
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.lora import NEW_ROWS, is_factor, vocabulary_arrays
from maxtrn.models.quantising import CODES, matrix_of, part_shapes
from maxtrn.models.tuned import REFERENCE
from maxtrn.parallel.layout import Layout
from maxtrn.pretrained.adapted import AdaptedModel, Unmerged
from maxtrn.pretrained.description import describe_recipe
from maxtrn.pretrained.opening import open_checkpoint, open_model
from maxtrn.pretrained.resized import Resized
from maxtrn.pretrained.shaping import with_shape_of
from maxtrn.pretrained.source import ModelSource, Pin
from maxtrn.pretrained.teaching import borrowed_tokenizer
from maxtrn.storage import hub, s3
from maxtrn.storage.buckets import described_copy
from maxtrn.storage.files import fingerprint
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import SubwordTokenizer, Tokenizer


class AbsentModel(InputError):
    """`model.init_from` cannot be opened on this machine."""


def open_start(config: Config) -> ModelSource:
    """Opens `model.init_from`, with rows for the tokens that the run adds to it."""
    source = _stored_source(config)
    return _with_rows(source, _new_token_rows(config, source))


def _with_rows(source: ModelSource, rows: range) -> ModelSource:
    if not rows:
        return source
    if isinstance(source, AdaptedModel):
        raise InputError(
            f"Neither model.add_tokens nor data.tokenizer can add tokens to the adapter {source.name}. "
            "Use `convert --merge` on it first."
        )
    return Resized(source, max(source.shape.vocab_size, rows.stop), rows.start, len(rows))


def _new_token_rows(config: Config, source: ModelSource) -> range:
    """Returns the ids that `model.add_tokens` and `data.tokenizer` add to the tokenizer of `source`."""
    if not (config.model.add_tokens or _has_other_tokenizer(config, source)):
        return range(0)
    own = source.tokenizer()
    if own is None:
        raise InputError(f"model.add_tokens needs a tokenizer to add to, and {source.name} has none. Copy one there.")
    size = _extended(config, source, own).with_tokens(config.model.add_tokens).size
    if size > own.size > source.shape.vocab_size:
        raise InputError(f"The tokenizer of {source.name} has more tokens than its model, so none can be added.")
    return range(own.size, size) if size > own.size else range(0)


def _has_other_tokenizer(config: Config, source: ModelSource) -> bool:
    """Returns whether the user has named a tokenizer, for a model that has its own."""
    name = config.data.tokenizer
    trained_with = source.run["data"]["tokenizer"] if source.run else None
    # A file of the name that a run was trained with may have changed since, and these two have none.
    is_own = name == config.model.init_from or (name == trained_with and (name == "bytes" or bpe_size(name)))
    return source.has_tokenizer and "data.tokenizer" in config.given and not is_own


def _extended(config: Config, source: ModelSource, own: Tokenizer) -> Tokenizer:
    """Returns `own`, the model's tokenizer, or else the user's if that gives each of its tokens the same id."""
    if not _has_other_tokenizer(config, source):
        return own
    name = config.data.tokenizer
    if name == "bytes" and own.definition is None:
        return own
    problem = "it is another kind of tokenizer"
    if name != "bytes" and not bpe_size(name):
        named = read_tokenizer(described_copy(name, "data.tokenizer"), config.data.tokenizer_pattern)
        ids = named.library().get_vocab()
        moved = [token for token, index in own.library().get_vocab().items() if ids.get(token) != index]
        if not moved:
            conventions = dataclasses.replace(own.conventions, config=own.conventions.config | named.conventions.config)
            ends = named if "eos_token" in named.conventions.config else own
            return SubwordTokenizer(named.library(), ends.bos, ends.eos, conventions)
        problem = f"{len(moved):,} of the model's {own.size:,} tokens are missing from it, or have other ids"
    raise InputError(
        f"data.tokenizer={name} does not extend the tokenizer of {source.name}: {problem}. "
        "Leave data.tokenizer out, and name any new tokens in model.add_tokens."
    )


def _stored_source(config: Config) -> ModelSource:
    """Opens `model.init_from`. A run that has a checkpoint goes on even if the model that it started from is gone."""
    try:
        return open_model(_at_its_commit(config), config.lora.base, describe_recipe(config))
    except (InputError, hub.UnreachableError) as error:
        own = _own_checkpoint(config)
        if not own:
            if isinstance(error, hub.UnreachableError):
                raise
            raise AbsentModel(f"model.init_from: {error}") from None
        warn_once(f"{config.model.init_from} cannot be read, so its shape and tokenizer are the checkpoint's.")
        source = open_checkpoint(own, config.lora.base)
        source.settings = own.metadata["config"]["model"]
        return source


def _own_checkpoint(config: Config) -> Checkpoint | None:
    """Returns the run's newest checkpoint, if it has one that began with this `model.init_from`."""
    own = Checkpoint.newest(s3.place(config.run.dir, "run.dir") / "checkpoints")
    is_same = own and own.metadata.get("config", {}).get("model", {}).get("init_from") == config.model.init_from
    return own if is_same else None


def _at_its_commit(config: Config) -> str:
    """Returns `model.init_from`. If the run began with that from the Hub, it names the commit that it had then."""
    name = str(config.model.init_from)
    if hub.is_name(name):
        with contextlib.suppress(InputError, OSError):  # Only training needs `run.dir`, and it reports this itself.
            if (own := _own_checkpoint(config)) and (start := own.metadata["origins"].get("start")):
                return start["name"]
    return name


def with_shape(config: Config) -> Config:
    """Returns `config` with the shape and the tokenizer of `model.init_from` in place of its recipe's."""
    stored = _stored_source(config)
    rows = _new_token_rows(config, stored)
    shaped = with_shape_of(_with_rows(stored, rows), config, rows)
    if stored.has_tokenizer and not _has_other_tokenizer(config, stored):
        pattern = config.data.tokenizer_pattern if "data.tokenizer_pattern" in config.given else None
        shaped = shaped.replace("data", tokenizer=config.model.init_from, tokenizer_pattern=pattern)
    return dataclasses.replace(shaped, given=config.given)


def tokenizer(config: Config) -> Tokenizer | None:
    """Returns the tokenizer of `model.init_from`, or the user's extension of it. It is None if the model has none.

    A student that starts from scratch may have its teacher's.
    """
    if not config.model.init_from:
        return borrowed_tokenizer(config)
    source = _stored_source(config)
    own = source.tokenizer()
    return own and _extended(config, source, own)


def weights(
    config: Config, start: ModelSource | None, model: ModelDef, layout: Layout, dtype: DTypeLike | None = None
) -> tuple[Arrays, dict[str, Pin]]:
    """Returns those of `model`'s arrays that `start` has, on their devices, and the run's origins.

    `start` is from `open_start`, or None if there is no `model.init_from`.

    Only a head or an adapter may be left to make anew. The origins go in each checkpoint: `base` pins the model whose
    frozen `arrays` are left out of it, and `reference` the one that the objective compares with.
    """
    if not start:
        if config.lora.rank or (config.train.needs.rows.is_dialogue and not config.teacher):
            log.warning("model.init_from is not set, so this tunes a model of random weights.")
        return {}, {}
    source = Unmerged(start) if isinstance(start, AdaptedModel) else start
    params, frozen = model.abstract(layout, dtype)
    like = params | frozen
    has = dict(source.arrays)
    if isinstance(source, Resized):
        has |= {name: info.shape for name, info in model.params.items() if name.endswith(NEW_ROWS)}
    for name in [name for name in has if name + CODES in like]:
        has |= part_shapes(name, has[name])
    if source.shape.labels != config.model.labels:
        has = {name: shape for name, shape in has.items() if not name.startswith("classifier")}
    found = {name: wanted for name, wanted in like.items() if has.get(name.removeprefix(REFERENCE)) == wanted.shape}
    new = {name for name in like.keys() - found.keys() if not name.startswith(REFERENCE) and not is_factor(name)}
    unused = source.arrays.keys() - found.keys() - set(map(matrix_of, found))
    if odd := sorted(name for name in new | unused if not model.is_head(name)):
        if config.model.name == start.shape.name:
            raise source.mismatch(odd)
        raise InputError(
            f"The weights of {source.name} do not fit model.name={config.model.name}: {listing(odd, 8)} differ. "
            "Start from a model with the same parameters, or leave model.name out."
        )
    if not config.model.labels and (stuck := sorted(new & model.frozen.keys())):
        raise InputError(
            f"{source.name} lacks {listing(stuck)}, which adapters or train.freeze would leave random. "
            "Start from a model with an output head, or train all the weights."
        )
    if isinstance(source, Resized) and config.train.freeze:
        tables = vocabulary_arrays(ModelDef.from_config(source.shape))
        if held := [name for name in tables if not {name, name + NEW_ROWS} & model.params.keys()]:
            log.warning(f"train.freeze also holds the new tokens' rows of {listing(held)}, which are untrained.")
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
    origins: dict[str, Pin] = {}
    if hub.is_name(start.location):  # It names a commit, which stands for the weights without their being read.
        origins["start"] = {"name": start.location, "digest": fingerprint(start.location)}
    if base and left_out:
        origins["base"] = {**base.pin(), "arrays": left_out}
    reference = base if config.train.reference == "base" else start
    if config.has_reference and reference:
        origins["reference"] = {**reference.pin(), **({"nf4": True} if config.lora.is_quantised else {})}
    return origins
