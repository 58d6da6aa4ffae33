"""Transformers' `config.json` and our `model.*` settings, each from the other."""

from collections.abc import Mapping
from typing import Any

from maxtrn.config.fields import Resume, check_value
from maxtrn.config.presets import Shape
from maxtrn.config.rope import check_scaling
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError, listing
from maxtrn.models.mapping import REQUIRED, Architecture, Rotary
from maxtrn.registry import MODELS

CLASSIFIER = "ForSequenceClassification"
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# For every family: keys that may have only this value, or null.
_FIXED = {
    **dict.fromkeys(("quantization_config", "per_layer_config", "original_max_position_embeddings")),
    **{"is_encoder_decoder": False, "add_cross_attention": False, "pruned_heads": {}},
}
_ROTARY_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
_INERT = (
    *("model_type", "architectures", "id2label", "label2id", "num_labels", "problem_type", "finetuning_task"),
    *("transformers_version", "transformers.js_config", "dtype", "torch_dtype", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_past", "gradient_checkpointing", "attn_implementation"),
    *("chunk_size_feed_forward", "task_specific_params", "tokenizer_class", "sep_token_id", "torchscript"),
    "is_causal",  # Once it is known to be the family's own.
    *TOKEN_KEYS,
)


def family_of(config: Mapping[str, Any]) -> tuple[str, Architecture]:
    """The registered model that reads `config`. A user's own comes before a built-in one."""
    known = {form.model_type: (name, form) for name in MODELS if (form := _own_architecture(name))}
    if not isinstance(kind := config.get("model_type"), str) or kind not in known:
        raise InputError(
            f"the architecture {listing(_classes(config)) or 'it describes'} has the model_type {kind!r}, which maxtrn "
            f"does not have. It has {listing(sorted(known))}. For a family of your own, import the file that registers "
            "it: run.imports=FILE to train, and else --import FILE."
        )
    return known[kind]


def _own_architecture(name: str) -> Architecture | None:
    """A subclass may have changed what the model computes, so it does not inherit its base's files."""
    return vars(MODELS.get(name)).get("hugging_face")


def _classes(config: Mapping[str, Any]) -> list[Any]:
    names = config.get("architectures") or []
    return names if isinstance(names, list) else [names]


def task_of(config: Mapping[str, Any], form: Architecture) -> str:
    """The end of the class's name, as in ForCausalLM. With no head, it is Model."""
    known = {form.stem.lower() + end.lower(): end for end in (*form.language_models, CLASSIFIER, "Model")}
    name = next(iter(_classes(config)), form.stem + form.language_models[0])
    if str(name).lower() not in known:
        classes = listing(form.stem + end for end in known.values())
        raise InputError(f"maxtrn does not have the architecture {name!r}. Of this family it has {classes}.")
    return known[str(name).lower()]


def unknown_keys(config: Mapping[str, Any], form: Architecture) -> list[str]:
    """The keys that mean nothing to maxtrn, and that Transformers' class for the family does not read either."""
    rotary = (*_ROTARY_KEYS, form.rotary.theta_key, form.rotary.fraction_key) if form.rotary else ()
    known = {*form.options, *form.fixed, *form.inert, *_FIXED, *_INERT, *rotary}
    return [key for key, value in config.items() if key not in known and value is not None and key[:1] != "_"]


def read_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model.*` settings that `config` stands for."""
    name, form = family_of(config)
    task = task_of(config, form)
    for key, only in {**_FIXED, "is_causal": MODELS.get(name).causal, **form.fixed}.items():
        if config.get(key) not in (None, only):
            raise _unimplemented(key, config[key], [only])
    settings: dict[str, Any] = {"name": name, "options": {}}
    for key, option in form.options.items():
        value = config.get(key, option.default)
        if value is REQUIRED or (value is None and option.default is REQUIRED):
            raise InputError(f"{key} is missing. Add it.")
        if option.values and value not in list(option.values):
            raise _unimplemented(key, value, list(option.values))
        value = option.null if value is None else option.values[value] if option.values else value
        if field := FIELDS.get(f"model.{option.ours}"):
            settings[option.ours] = check_value(key, field, value)
        else:
            settings["options"][option.ours] = value
    if form.rotary:
        settings |= _read_rotary(config, form.rotary, settings.get("max_positions"))
    try:
        settings |= form.read(config)
    except (TypeError, ValueError) as error:
        raise InputError(f"a value has the wrong type ({error}). Correct it.") from None
    return {**settings, "labels": _read_labels(config) if task == CLASSIFIER else ()}


def _unimplemented(key: str, value: Any, known: list[Any]) -> InputError:
    instead = "Use a model without it." if known in ([None], [{}]) else f"It has {', '.join(map(repr, known))}."
    return InputError(f"{key} is {value!r:.80}, which maxtrn does not implement. {instead}")


def _read_labels(config: Mapping[str, Any]) -> tuple[str, ...]:
    if config.get("problem_type") not in (None, "single_label_classification"):
        raise _unimplemented("problem_type", config["problem_type"], ["single_label_classification"])
    try:
        names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
        labels = tuple(str(names[str(index)]) for index in range(len(names)))
    except (KeyError, TypeError):
        raise InputError("id2label does not number its classes from 0. Correct it.") from None
    if len(labels) < 2:
        raise InputError("id2label has one label, which means regression. maxtrn does not implement that.")
    return labels


def _read_rotary(config: Mapping[str, Any], rotary: Rotary, context: int | None) -> dict[str, Any]:
    """Transformers 5 keeps it all in `rope_parameters`. Earlier releases have keys of their own."""
    groups = {key: config[key] for key in ("rope_parameters", "rope_scaling") if config.get(key) is not None}
    if odd := [key for key, group in groups.items() if not isinstance(group, dict)]:
        raise InputError(f"{odd[0]} is not a JSON object. Correct it.")
    settings: dict[str, Any] = {}
    numbers = {
        "rope_theta": ("rope_theta", rotary.theta_key, rotary.theta),
        "rotary_fraction": ("partial_rotary_factor", rotary.fraction_key, rotary.fraction),
    }
    for ours, (key, older, default) in numbers.items():
        found = {f"{name}.{key}": group.get(key) for name, group in groups.items()}
        found |= {name: config.get(name) for name in (key, older) if name}
        field = FIELDS[f"model.{ours}"]
        found = {name: check_value(name, field, value) for name, value in found.items() if value is not None}
        settings[ours] = _agreed(found, default)
    if settings["rotary_fraction"] != 1 and not (rotary.fraction_key and settings["rotary_fraction"]):
        raise _unimplemented("partial_rotary_factor", settings["rotary_fraction"], [rotary.fraction])
    scalings = {
        name: check_scaling({**group, "rope_theta": None, "partial_rotary_factor": None}, name, context)
        for name, group in groups.items()
    }
    # Model cards say to add a `rope_scaling` to the file, beside whatever plain rotation it has.
    scaled = {name: scaling for name, scaling in scalings.items() if scaling.get("factor")}
    return {**settings, "rope_scaling": _agreed(scaled, {})}


def _agreed(found: Mapping[str, Any], default: Any) -> Any:
    first = next(iter(found.values()), default)
    if any(value != first for value in found.values()):
        told = " but ".join(f"{name} is {value}" for name, value in found.items())
        raise InputError(f"{told}. Releases of Transformers differ in which they follow, so remove the wrong one.")
    return first


def write_config(shape: Shape, form: Architecture) -> dict[str, Any]:
    """The `config.json` of `shape`, or an error if reading that would give another model."""
    task = CLASSIFIER if shape.labels else form.language_models[0]
    config: dict[str, Any] = {"architectures": [form.stem + task], "model_type": form.model_type}
    config |= {key: value for key, value in form.fixed.items() if value is not None}
    for key, option in form.options.items():
        value = getattr(shape, option.ours, shape.options.get(option.ours, option.default))
        if option.values:
            value = next((theirs for theirs, ours in option.values.items() if ours == value), option.default)
        config[key] = None if value == option.null else value
    scaling = shape.rope_scaling if shape.rope_scaling.get("factor") else {}
    if rotary := form.rotary:
        # In both spellings: Transformers 4 would pass over `rope_parameters`, and use a base of 10,000.
        numbers = {"rope_theta": shape.rope_theta}
        if rotary.fraction_key:
            numbers["partial_rotary_factor"] = config[rotary.fraction_key] = shape.rotary_fraction
        config |= {**numbers, rotary.theta_key: shape.rope_theta, "rope_scaling": scaling or None}
        config["rope_parameters"] = {"rope_type": "default", **scaling, **numbers}
    if shape.labels:
        config["id2label"] = {str(index): label for index, label in enumerate(shape.labels)}
        config["label2id"] = {label: index for index, label in enumerate(shape.labels)}
        config["problem_type"] = "single_label_classification"
    config |= form.write(shape)
    _check_same(shape, Shape.of(read_config(config)), form)
    return config


def _check_same(shape: Shape, read: Shape, form: Architecture) -> None:
    idle = {"name", "init_from", "init_std", "zero_init", "options", "max_positions"}
    idle |= set() if shape.ngrams > 1 else {"ngram_rows"}
    idle |= set() if shape.sliding_window else {"window_pattern"}
    idle |= set() if shape.experts else {"experts_per_token"}
    idle |= set() if shape.rotary_fraction else {"rope_theta"}
    idle |= set() if shape.rope_scaling.get("factor") else {"rope_scaling"}
    idle |= {"tie_embeddings"} if shape.labels else set()
    fixed = [key for key in vars(shape) if FIELDS[f"model.{key}"].metadata["rules"].resume is Resume.FIXED]
    lost = [key for key in fixed if key not in idle and getattr(shape, key) != getattr(read, key)]
    if lost:
        settings = ", ".join(f"model.{key}={getattr(shape, key)}" for key in lost)
        raise InputError(f"Transformers' {form.stem} cannot have {settings}, so this model cannot be written for it.")
