"""From editable settings to a checked `Config`."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from maxtrn.config.fields import check_value
from maxtrn.config.imports import import_parts
from maxtrn.config.picking import check_budget, unset_picks, with_stand_ins
from maxtrn.config.presets import check_length, fill_sizes
from maxtrn.config.schema import FIELDS, ROW_FIELDS, SECTIONS, Config
from maxtrn.errors import InputError, suggest
from maxtrn.registry import KERNELS, Rows

Settings: TypeAlias = Config | ConfigDict | Mapping[str, Any]
MIN_BPE_SIZE = 259  # The 256 bytes, two special tokens and one merge.


def unknown_key(key: str) -> InputError:
    """The error for a key that the schema lacks, with the nearest that it has."""
    section, _, name = key.rpartition(".")
    same_name = [known for known in FIELDS if known.endswith(f".{name}")]
    if len(same_name) > 1 and section:
        same_name = difflib.get_close_matches(key, same_name, n=1, cutoff=0)
    siblings = {known.partition(".")[2]: known for known in FIELDS if known.startswith(f"{section}.")}
    near = [siblings[match] for match in difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0.7)]
    # An abbreviation such as lr is spelt nothing like its long form.
    initials = "".join(word[:1] for word in name.split("_"))
    near += [known for known in FIELDS if known.endswith(f".{initials}")]
    nearest = same_name or near or difflib.get_close_matches(key.lower(), FIELDS, n=1, cutoff=0.5)
    advice = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    return InputError(f"There is no setting {key}. {advice}`maxtrn config show CONFIG` lists them all.")


def flatten(settings: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings as {"section.key": value}, refusing keys that the schema lacks."""
    flat = {}
    for section, values in settings.items():
        if not isinstance(values, ConfigDict | Mapping):
            raise unknown_key(section)
        for name, value in values.items():
            if f"{section}.{name}" not in FIELDS:
                raise unknown_key(f"{section}.{name}")
            flat[f"{section}.{name}"] = value
    return flat


def check_settings(settings: Settings) -> Config:
    """Check each key by itself, import `run.imports`, and fill in the defaults. `complete` does the rest."""
    if isinstance(settings, Config):
        picked, settings = settings.train.pick, settings.to_dict(with_keys=True)
        for section, name in (key.split(".") for key in picked):
            settings[section][name] = None
    if not isinstance(settings, ConfigDict | Mapping):
        raise InputError(f"Expected a config, not {settings!r:.80}. Make one with maxtrn.load_config(PATH).")
    flat = flatten(settings)
    import_parts(check_value("run.imports", FIELDS["run.imports"], flat.get("run.imports", ())))
    unset = unset_picks(flat)
    given = {
        name: {key: value for key, value in settings.get(name, {}).items() if f"{name}.{key}" not in unset}
        for name in SECTIONS
    }
    return with_stand_ins(Config(**{name: check_section(name, given[name]) for name in SECTIONS}), unset)


def complete(config: Config) -> Config:
    """Fill in the model's sizes that follow from its preset, and check the keys against each other."""
    config = config.replace("model", **vars(fill_sizes(config.model)))
    _check_together(config)
    return config


def check_section(name: str, values: ConfigDict | Mapping[str, Any]) -> Any:
    """The dataclass of the section `name`, from some of its keys."""
    flat = flatten({name: values})
    for key, value in flat.items():
        if value is None and FIELDS[key].metadata["rules"].awaits_pick:
            raise InputError(f"{key} must be a number, not None. Give it one, or name it in train.pick.")
    if flat.get("mesh.fsdp") == 0:
        raise InputError("mesh.fsdp must be at least 1, or -1 for the devices left over.")
    return SECTIONS[name](**{FIELDS[key].name: check_value(key, FIELDS[key], flat[key]) for key in flat})


def bpe_size(tokenizer: str) -> int | None:
    """SIZE of `bpe:SIZE`, or None for another kind of tokenizer."""
    if tokenizer != "bpe" and not tokenizer.startswith("bpe:"):
        return None
    match = re.fullmatch(r"bpe:([0-9]{1,7})", tokenizer)
    if not match or int(match[1]) < MIN_BPE_SIZE:
        raise InputError(f"data.tokenizer={tokenizer} needs a size of {MIN_BPE_SIZE} or more, as in bpe:4096.")
    return int(match[1])


def _check_together(config: Config) -> None:
    data, optimizer = config.data, config.optimizer
    bpe_size(data.tokenizer)
    check_length(config.model, data.seq_len, "data.seq_len")
    if config.model.labels and config.train.needs.rows is not Rows.LABELLED:
        raise InputError("model.labels makes the model a classifier. Set train.objective=classify, or unset it.")
    for name, column in data.fields.items():
        if name not in ROW_FIELDS:
            raise InputError(
                f"data.fields maps our names to your columns, and {name!r} is not ours. {suggest(name, ROW_FIELDS)}"
            )
        if not isinstance(column, str) or not column:
            raise InputError(f"data.fields.{name} must be the name of a column, not {column!r}.")
    if config.train.reference == "base" and not config.lora.rank:
        raise InputError("train.reference=base needs adapters to leave out. Set lora.rank, or train.reference=live.")
    needs = config.train.needs
    if config.train.reference == "precomputed" and needs.reference and needs.rows is not Rows.PAIRS:
        raise InputError(
            f"train.reference=precomputed keeps the scores of pairs, and {config.train.objective} reads "
            f"{needs.rows} rows. Set train.reference=live."
        )
    try:
        b"text".decode(data.encoding, "replace")
    except (LookupError, ValueError):
        raise InputError(f"data.encoding={data.encoding} is not an encoding of files. Try utf-8 or cp1252.") from None
    if data.micro_batch_size and data.batch_size % data.micro_batch_size:
        raise InputError(
            f"data.batch_size={data.batch_size} must be a multiple of data.micro_batch_size={data.micro_batch_size}."
        )
    _check_sampling(config)
    check_budget(config)
    for name in ("decay_fraction", "min_lr_ratio"):
        if getattr(optimizer, name) > 1:
            raise InputError(f"optimizer.{name} must be at most 1, not {getattr(optimizer, name)}.")
    for operation, backends in KERNELS.items():
        if (name := getattr(config.kernels, operation)) != "auto" and name not in backends:
            raise InputError(f"kernels.{operation} cannot be {name!r}. {suggest(name, ['auto', *backends])}")


def _check_sampling(config: Config) -> None:
    data = config.data
    if data.sampling != "fixed" and not config.train.needs.rows.is_running_text:
        raise InputError(f"data.sampling={data.sampling} is for running text, not examples. Set it to fixed.")
    if data.ramp_stages > 1 and (config.train.epochs or not config.train.steps) and not config.train.budget_seconds:
        raise InputError("With data.ramp_stages a step has no one size. Give train.steps in place of train.epochs.")
    if bool(data.final_mix) != bool(data.mix_rows):
        raise InputError("data.final_mix and data.mix_rows go together. Set both, or neither.")
    if not data.final_mix:
        return
    weights = dict(part for part in data.train if isinstance(part, tuple))
    if len(weights) < 2:
        raise InputError("data.final_mix needs data.train to be a {path: weight} mix of two parts or more.")
    for name, weight in data.final_mix.items():
        if name not in weights:
            raise InputError(f"data.final_mix has {name!r}, which data.train lacks. {suggest(name, weights)}")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or weight < 0:
            raise InputError(f"data.final_mix gives {name} the weight {weight!r}. Give a number, 0 or more.")
    if not any((weights | data.final_mix).values()):
        raise InputError("data.final_mix gives every part the weight 0. Raise one.")
