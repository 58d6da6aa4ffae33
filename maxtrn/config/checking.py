"""Turns editable settings into a checked `Config`: first each key by itself, then the keys against each other."""

import dataclasses
import datetime
import difflib
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from maxtrn.config.editable import from_scratch_keys, given_keys
from maxtrn.config.fields import SettingValues, check_value, rules_of
from maxtrn.config.idle_keys import refuse_idle_keys
from maxtrn.config.imports import import_parts
from maxtrn.config.job_defaults import with_job_defaults
from maxtrn.config.layouts import given_sizes
from maxtrn.config.limits import MAX_BATCH_TOKENS, MAX_DEVICES, check_product
from maxtrn.config.picking import check_budget, keys_to_pick, with_placeholders
from maxtrn.config.presets import SCORE_LABELS, check_length, constructor_options, fill_sizes, lookup
from maxtrn.config.sampling import check_sampling
from maxtrn.config.schema import FIELDS, JOB_KEYS, ROW_FIELDS, SECTIONS, Config, DataConfig
from maxtrn.errors import InputError, suggest
from maxtrn.redaction import remember_secrets
from maxtrn.registry import KERNELS, MODELS, OBJECTIVES, OPTIMIZERS, SCHEDULES, Rows

Settings: TypeAlias = Config | ConfigDict | Mapping[str, Any]  # A config in any of the forms that users may pass.
MIN_BPE_SIZE = 259  # The 256 bytes, two special tokens and one merge.
MAX_BPE_SIZE = 2**22
_STAND_IN_SEQ_LEN = 1024


def unknown_key(key: str) -> InputError:
    """Return the error for a key that the schema lacks. It suggests the nearest keys that the schema has."""
    similar = _similar_keys(key)
    advice = f"Did you mean {' or '.join(similar)}? " if similar else ""
    return InputError(f"There is no setting {key}. {advice}`maxtrn config show CONFIG` lists them all.")


def _similar_keys(key: str) -> list[str]:
    section, _, name = key.rpartition(".")
    same_name = [known for known in FIELDS if known.endswith(f".{name}")]
    if len(same_name) > 1 and section:
        return difflib.get_close_matches(key, same_name, n=1, cutoff=0)
    if same_name:
        return same_name

    in_section = [known.partition(".")[2] for known in FIELDS if known.startswith(f"{section}.")]
    similar = [f"{section}.{match}" for match in difflib.get_close_matches(name.lower(), in_section, n=1, cutoff=0.7)]
    # An abbreviation such as lr is spelt nothing like its long form, learning_rate.
    initials = "".join(word[:1] for word in name.split("_"))
    similar += [known for known in FIELDS if known.endswith(f".{initials}")]
    return similar or difflib.get_close_matches(key.lower(), FIELDS, n=1, cutoff=0.5)


def flatten(settings: ConfigDict | Mapping[str, Any]) -> SettingValues:
    """Return nested settings as `{"section.key": value}`. A key that the schema lacks is an error."""
    flat = {}
    for section, values in settings.items():
        if not isinstance(values, ConfigDict | Mapping):
            raise unknown_key(section)
        for name, value in values.items():
            key = f"{section}.{name}"
            if key not in FIELDS:
                raise unknown_key(key)
            flat[key] = value
    if "mesh.on_gpus" in flat:  # It must be assigned last, since a key that is set after it overrules it.
        flat["mesh.on_gpus"] = flat.pop("mesh.on_gpus")
    return flat


def check_settings(settings: Settings) -> Config:
    """Import `run.imports`, check each key by itself, and fill in the defaults. `complete` does the rest."""
    if not isinstance(settings, Config | ConfigDict | Mapping):
        raise InputError(f"Expected a config, not {settings!r:.80}. Make one with maxtrn.load_config(PATH).")
    if isinstance(settings, Config):
        flat = flatten(_as_editable(settings))
        given = settings.given
    else:
        flat = flatten(settings)
        given = given_keys(settings)
        if flat.get("model.init_from") and not flat.get("train.continue_job"):
            flat |= dict.fromkeys(from_scratch_keys(settings))
    remember_secrets({key: value.to_dict() if isinstance(value, ConfigDict) else value for key, value in flat.items()})
    import_parts(check_value("run.imports", FIELDS["run.imports"], flat.get("run.imports", ())))
    to_pick = keys_to_pick(flat, is_users_list="train.pick" in given)
    awaits_seq_len = flat.get("data.seq_len", 0) is None
    unset = frozenset(key for key in JOB_KEYS if flat.get(key) is None and key not in to_pick)
    left_out = {*to_pick, *unset, *["data.seq_len"] * awaits_seq_len}
    values: dict[str, SettingValues] = {section: {} for section in SECTIONS}
    for key in (key for key in flat if key not in left_out):
        section, name = key.split(".")
        values[section][name] = flat[key]
    sections = {section: check_section(section, values[section]) for section in SECTIONS}
    config = with_placeholders(Config(**sections, awaits_seq_len=awaits_seq_len, unset=unset), to_pick)
    return dataclasses.replace(config, given=given)


def _as_editable(config: Config) -> SettingValues:
    """Return `config` as nested dictionaries, with None for the keys that maxtrn chooses, so that it does so again."""
    settings = config.to_dict(with_keys=True)
    for key in (*config.train.pick, *config.unset):
        section, name = key.split(".")
        settings[section][name] = None
    if config.awaits_seq_len:
        settings["data"]["seq_len"] = None
    return settings


def check_section(name: str, values: ConfigDict | Mapping[str, Any]) -> Any:
    """Check `values`, which are some keys of the section `name`, and return that section's dataclass."""
    flat = flatten({name: values})
    for key, value in flat.items():
        if value is None and rules_of(FIELDS[key]).awaits_pick:
            raise InputError(f"{key} must be a number, not None. Give it one, or name it in train.pick.")
    if flat.get("mesh.fsdp") == 0:
        raise InputError("mesh.fsdp must be at least 1, or -1 for the devices left over.")
    checked = {FIELDS[key].name: check_value(key, FIELDS[key], value) for key, value in flat.items()}
    section = SECTIONS[name](**checked)
    if name == "mesh":
        check_product({f"mesh.{axis}": size for axis, size in given_sizes(section).items()}, MAX_DEVICES, "devices")
    if name == "data":
        for key in ("batch_size", "micro_batch_size"):
            factors = {f"data.{key}": getattr(section, key) or 1, "data.seq_len": section.seq_len}
            check_product(factors, MAX_BATCH_TOKENS, "tokens at once")
    return section


def complete(config: Config) -> Config:
    """Fill in the model's sizes and the defaults that suit the job, and check the keys against each other."""
    given = config.given
    if config.train.needs.rows is Rows.COMPARISONS and not config.model.labels:
        config = config.replace("model", labels=SCORE_LABELS)
    config = config.replace("model", **vars(fill_sizes(config.model)))
    if config.awaits_seq_len:
        stand_in = _STAND_IN_SEQ_LEN + (config.rl.max_tokens if config.train.needs.rows is Rows.PROMPTS else 0)
        stand_in = min(stand_in, config.teacher.longest_row) if config.teacher else stand_in
        config = config.replace("data", seq_len=min(stand_in, config.model.max_positions or stand_in))
    _check_data(config.data)
    check_length(config.model, config.data.seq_len, "data.seq_len")
    _check_objective(config)
    _check_teacher(config)
    _check_batches(config)
    if config.train.needs.rows is Rows.PROMPTS:
        check_sampling(config)
    _check_early_stopping(config)
    _check_final_mix(config.data)
    check_budget(config)
    if config.optimizer.ngram_lr and config.train.precision == "bf16_sr":
        raise InputError("optimizer.ngram_lr needs tables in fp32. Set it to 0, or train.precision=bf16 for bf16_sr.")
    for operation, backends in KERNELS.items():
        backend = getattr(config.kernels, operation)
        if backend != "auto" and backend not in backends:
            raise InputError(f"kernels.{operation} cannot be {backend!r}. {suggest(backend, ['auto', *backends])}")
    check_section("mesh", {**config.mesh.on_gpus, "on_gpus": {}})
    config = dataclasses.replace(config, given=given)
    refuse_idle_keys(config)
    return with_job_defaults(config)


def check_options(config: Config) -> None:
    """Refuse options that the model, the objective, the optimizer or the schedule does not take. It may load JAX."""
    for registry, name, options, key in (
        (MODELS, lookup(config.model.name)[0], constructor_options(config.model), "model.options"),
        (OBJECTIVES, config.train.objective, config.train.options, "train.options"),
        (OPTIMIZERS, config.optimizer.name, config.optimizer.options, "optimizer.options"),
        (SCHEDULES, config.optimizer.schedule, config.optimizer.schedule_options, "optimizer.schedule_options"),
    ):
        if options:
            registry.bind(name, options, key)


def bpe_size(tokenizer: str) -> int | None:
    """Return SIZE if `tokenizer` is `bpe:SIZE`, and None for another kind of tokenizer."""
    if tokenizer != "bpe" and not tokenizer.startswith("bpe:"):
        return None
    match = re.fullmatch(r"bpe:([0-9]{1,30})", tokenizer)
    if not match or int(match[1]) < MIN_BPE_SIZE:
        raise InputError(f"data.tokenizer={tokenizer} needs a size of {MIN_BPE_SIZE} or more, as in bpe:4096.")
    if int(match[1]) > MAX_BPE_SIZE:
        raise InputError(f"data.tokenizer={tokenizer} is too large: the limit is {MAX_BPE_SIZE:,} tokens. Lower it.")
    return int(match[1])


def _check_data(data: DataConfig) -> None:
    bpe_size(data.tokenizer)
    ignored = data.fields.get("ignore", "")
    if not isinstance(ignored, str | list) or not all(isinstance(name, str) for name in ignored):
        raise InputError(f"data.fields.ignore must be the name of a column, or a list of names, not {ignored!r}.")
    for name in data.template_options:
        if not name.isidentifier():
            raise InputError(f"data.template_options has {name!r}, which cannot be the name of a template's variable.")
    try:
        datetime.date.fromisoformat(data.template_date or "2026-01-31")
    except ValueError:
        raise InputError(f"data.template_date={data.template_date} is not a date, such as 2026-01-31.") from None
    for name, column in data.columns.items():
        if name not in ROW_FIELDS:
            advice = suggest(name, [*ROW_FIELDS, "ignore"])
            raise InputError(f"data.fields maps our names to your columns, and {name!r} is not ours. {advice}")
        if not isinstance(column, str) or not column:
            raise InputError(f"data.fields.{name} must be the name of a column, not {column!r}.")
    try:
        b"text".decode(data.encoding, "replace")
    except (LookupError, ValueError):
        raise InputError(f"data.encoding={data.encoding} is not an encoding of files. Try utf-8 or cp1252.") from None


def _check_objective(config: Config) -> None:
    needs = config.train.needs
    is_reward_model = needs.rows is Rows.COMPARISONS
    if is_reward_model and config.model.labels != SCORE_LABELS:
        raise InputError("A reward model has one output, and no classes. Unset model.labels.")
    if needs.rows is Rows.LABELLED and config.model.labels == SCORE_LABELS:
        raise InputError(f"model.labels must name two classes or more, not {SCORE_LABELS[0]!r} alone.")
    if needs.rows.is_judged and config.data.version == 1:
        raise InputError(f"train.objective={config.train.objective} is newer than data.version=1. Unset data.version.")
    if config.model.labels and needs.rows is not Rows.LABELLED and not is_reward_model:
        raise InputError("model.labels makes the model a classifier. Set train.objective=classify, or unset it.")
    if config.train.reference == "base" and not config.lora.rank:
        raise InputError("train.reference=base needs adapters to leave out. Set lora.rank, or train.reference=live.")
    if config.train.reference == "precomputed" and needs.reference and needs.rows is not Rows.PAIRS:
        raise InputError(
            f"train.reference=precomputed keeps the scores of pairs, and {config.train.objective} reads "
            f"{needs.rows} rows. Set train.reference=live."
        )


def _check_teacher(config: Config) -> None:
    train = config.train
    if train.needs.teacher and not train.teacher:
        raise InputError(f"train.objective={train.objective} needs a model to learn from. Set train.teacher=MODEL.")
    if config.teacher and config.data.seq_len > config.teacher.longest_row:
        raise InputError(
            f"data.seq_len is {config.data.seq_len:,}, but train.teacher={train.teacher} has learned "
            f"{config.teacher.longest_row:,} positions. Use shorter rows."
        )


def _check_batches(config: Config) -> None:
    data = config.data
    train = config.train
    if data.micro_batch_size and data.batch_size % data.micro_batch_size:
        raise InputError(
            f"data.batch_size={data.batch_size} must be a multiple of data.micro_batch_size={data.micro_batch_size}."
        )
    if data.sampling != "fixed" and not train.needs.rows.is_running_text:
        raise InputError(f"data.sampling={data.sampling} is for running text, not examples. Set it to fixed.")
    if data.ramp_stages > 1 and train.counts_epochs:
        raise InputError("With data.ramp_stages a step has no one size. Give train.steps in place of train.epochs.")


def _check_early_stopping(config: Config) -> None:
    train = config.train
    if not train.early_stopping:
        return
    if not config.checkpoint.keep_best:
        raise InputError("train.early_stopping goes back to the best checkpoint. Set checkpoint.keep_best=true.")
    if not train.eval_every and ("train.eval_every" not in config.unset or train.budget_seconds):
        raise InputError("train.early_stopping needs validations. Set train.eval_every.")


def check_validation_data(config: Config) -> None:
    """Refuse what happens at a validation if there is no data for one. It is for a job given none in Python."""
    data = config.data
    for key in ("train.early_stopping", "train.eval_tasks"):
        if config.value(key) and not (data.valid or data.holdout or data.split):
            raise InputError(f"{key} needs validation data. Set data.valid or data.holdout.")


def _check_final_mix(data: DataConfig) -> None:
    if bool(data.final_mix) != bool(data.mix_rows):
        raise InputError("data.final_mix and data.mix_rows go together. Set both, or neither.")
    if not data.final_mix:
        return
    weights = dict(part for part in data.train or () if isinstance(part, tuple))
    if len(weights) < 2:
        raise InputError("data.final_mix needs data.train to be a {path: weight} mix of two parts or more.")
    for name, weight in data.final_mix.items():
        if name not in weights:
            raise InputError(f"data.final_mix has {name!r}, which data.train lacks. {suggest(name, weights)}")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or weight < 0:
            raise InputError(f"data.final_mix gives {name} the weight {weight!r}. Give a number, 0 or more.")
    if not any((weights | data.final_mix).values()):
        raise InputError("data.final_mix gives every part the weight 0. Raise one.")
