"""Finds the model that an objective such as `dpo` compares with, or a teacher, when a model is scored."""

from typing import NamedTuple

from maxtrn.checkpoint.saved import despite_pruning
from maxtrn.config.model.teacher import Teacher
from maxtrn.errors import InputError
from maxtrn.inference.placed import PlacedModel, place
from maxtrn.models.definition import Arrays, ModelDef
from maxtrn.models.random_weights import initial_weights
from maxtrn.pretrained.adapted import AdaptedModel, Rounded, on_nf4_base
from maxtrn.pretrained.opening import Name, open_model, reopen
from maxtrn.pretrained.records import RunRecord
from maxtrn.pretrained.resized import Resized
from maxtrn.pretrained.saved_run import protected
from maxtrn.pretrained.source import ModelSource
from maxtrn.pretrained.teaching import check_tokenizer, describe_teacher
from maxtrn.registry import OBJECTIVES

_ASK = "Give --reference MODEL (reference= in Python)"


class Reference(NamedTuple):
    """A reference model on the devices. `name` is what stands for it among the scores."""

    name: str
    definition: ModelDef
    arrays: Arrays
    as_teacher: Teacher | None = None


@despite_pruning
def load_reference(model: PlacedModel, record: RunRecord, objective: str, name: Name | None) -> Reference:
    """Returns the model `name`, or else the one that `model` was compared with in training. It never guesses."""
    if not name and _began_with_random_reference(model):
        if isinstance(model.source, AdaptedModel) and model.source.config.is_quantised:
            return Reference("the run's random base", *place(Rounded(model.source.own), model.layout))
        seed = model.config["run"]["seed"]
        arrays = initial_weights(model.definition, model.layout, seed)
        return Reference(f"the random weights of run.seed={seed}", model.definition, arrays)
    source = _open_named(model, name) if name else _open_recorded(model, record, objective)
    pin = record.reference or {}
    if pin.get("nf4") and (not name or source.pin()["digest"] == pin["digest"]):
        source = on_nf4_base(source)  # The run's reference shared its base.
    with protected(source):
        return Reference(source.location, *place(source, model.layout))


@despite_pruning
def load_teacher(model: PlacedModel, name: Name | None) -> Reference:
    """Returns the model `name`, or else the teacher that `model` was distilled from."""
    pin = model.source.origins.get("teacher") if model.source else None
    if name:
        source = open_model(name)
    elif not (pin and model.source):
        raise InputError(f"The objective compares the model with a teacher, and this model names none. {_ASK}.")
    else:
        try:
            source = reopen(pin, None, model.source.name)
        except InputError:
            raise InputError(f"The run's teacher, {pin['name']}, is gone or has changed. {_ASK}.") from None
    teacher = describe_teacher(source, source.tokenizer())
    if model.tokenizer:
        check_tokenizer(source, model.tokenizer, model.shape.vocab_size)
    with protected(source):
        return Reference(source.location, *place(source, model.layout), teacher)


def _began_with_random_reference(model: PlacedModel) -> bool:
    trained = model.config["train"]["objective"]
    had_reference = trained in OBJECTIVES and OBJECTIVES.needs(trained).reference
    return had_reference and not model.config["model"]["init_from"]


def _open_named(model: PlacedModel, name: Name) -> ModelSource:
    source = open_model(name)
    tokenizer = source.tokenizer()
    if tokenizer and tokenizer.framing.get_vocab() != model.text_tokenizer().framing.get_vocab():
        raise InputError(f"The reference {name} has another tokenizer. Use a model that shares this one's.")
    return source


def _open_recorded(model: PlacedModel, record: RunRecord, objective: str) -> ModelSource:
    base = model.source.base if isinstance(model.source, AdaptedModel) else None
    pin = record.reference
    if not pin:
        example = f", such as its base, {base.location}" if base else ", such as the one that it was tuned from"
        raise InputError(
            f"The objective {objective} compares the model with a reference, and this model names none. "
            f"{_ASK}{example}."
        )
    if base and record.reference_is_base:
        return Resized(base, *pin["resized"]) if "resized" in pin else base
    if "name" not in pin:
        raise InputError(f"The export does not say where the reference of its run is. {_ASK}.")
    checkpoint = model.source.name if model.source and model.source.run else None
    try:
        # A reference that is an adapter has the model's own base, wherever that is now.
        return reopen(pin, None, checkpoint, base.name if base and base.run else None)
    except InputError:
        raise InputError(f"The run's reference, {pin['name']}, is gone or has changed. {_ASK}.") from None
