"""From editable settings to a checked `Config`."""

import codecs
import difflib
import math
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from maxtrn.config.fields import check_value
from maxtrn.config.imports import import_parts
from maxtrn.config.presets import fill_sizes
from maxtrn.config.schema import FIELDS, SECTIONS, Config, MeshConfig
from maxtrn.errors import InputError, suggest
from maxtrn.registry import KERNELS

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


def resolve(settings: Config | ConfigDict | Mapping[str, Any]) -> Config:
    """Check `settings`, import `run.imports`, and fill in the defaults and the preset's sizes."""
    if isinstance(settings, Config):
        settings = settings.to_dict()
    if not isinstance(settings, ConfigDict | Mapping):
        raise InputError(f"Expected a config, not {settings!r:.80}. Make one with maxtrn.load_config(PATH).")
    flat = flatten(settings)
    import_parts(check_value("run.imports", FIELDS["run.imports"], flat.get("run.imports", ())))
    sections = {name: check_section(name, settings.get(name, {})) for name in SECTIONS}
    config = Config(**{**sections, "model": fill_sizes(sections["model"])})
    _check_together(config)
    return config


def check_section(name: str, values: ConfigDict | Mapping[str, Any]) -> Any:
    """The dataclass of the section `name`, from some of its keys."""
    flat = flatten({name: values})
    return SECTIONS[name](**{FIELDS[key].name: check_value(key, FIELDS[key], flat[key]) for key in flat})


def bpe_size(tokenizer: str) -> int | None:
    """SIZE of `bpe:SIZE`, or None for another kind of tokenizer."""
    if tokenizer != "bpe" and not tokenizer.startswith("bpe:"):
        return None
    match = re.fullmatch(r"bpe:([0-9]{1,7})", tokenizer)
    if not match or int(match[1]) < MIN_BPE_SIZE:
        raise InputError(f"data.tokenizer={tokenizer} needs a size of {MIN_BPE_SIZE} or more, as in bpe:4096.")
    return int(match[1])


def mesh_sizes(mesh: MeshConfig, devices: int) -> dict[str, int]:
    """The size of each mesh axis on `devices` devices, outermost first."""
    sizes = {axis: getattr(mesh, axis) for axis in ("stage", "data", "fsdp", "expert", "context", "tensor")}
    given = math.prod(size or 1 for size in sizes.values())
    if devices % given or (mesh.data and given != devices):
        named = " x ".join(f"mesh.{axis}={size}" for axis, size in sizes.items() if (size or 1) > 1)
        raise InputError(
            f"The mesh ({named or 'mesh.data=1'}) takes {'' if mesh.data else 'a multiple of '}{given} "
            f"device{'s' * (given > 1)}, and the device count is {devices}. Choose sizes whose product "
            f"divides {devices} and leave mesh.data unset; on a CPU, mesh.cpu_devices sets the count."
        )
    return {**sizes, "data": mesh.data or devices // given}


def _check_together(config: Config) -> None:
    data, mesh, optimizer = config.data, config.mesh, config.optimizer
    bpe_size(data.tokenizer)
    try:
        "".encode(codecs.lookup(data.encoding).name)
    except LookupError:
        raise InputError(f"data.encoding={data.encoding} is not an encoding. Try utf-8 or cp1252.") from None
    if data.micro_batch_size and data.batch_size % data.micro_batch_size:
        raise InputError(
            f"data.batch_size={data.batch_size} must be a multiple of data.micro_batch_size={data.micro_batch_size}."
        )
    for name in ("decay_fraction", "min_lr_ratio"):
        if getattr(optimizer, name) > 1:
            raise InputError(f"optimizer.{name} must be at most 1, not {getattr(optimizer, name)}.")
    for axis in ("context", "stage"):
        if getattr(mesh, axis) > 1:
            raise InputError(f"mesh.{axis} must be 1: this version shards over data, fsdp and tensor only.")
    if mesh.cpu_devices:
        mesh_sizes(mesh, mesh.cpu_devices)
    check_batch(data.batch_size, (mesh.data or 1) * mesh.fsdp * mesh.expert)
    for operation, backends in KERNELS.items():
        if (name := getattr(config.kernels, operation)) != "auto" and name not in backends:
            raise InputError(f"kernels.{operation} cannot be {name!r}. {suggest(name, ['auto', *backends])}")


def check_batch(rows: int, replicas: int) -> None:
    if rows % replicas:
        raise InputError(
            f"data.batch_size={rows} does not divide among the mesh's {replicas} replicas "
            f"(mesh.data x mesh.fsdp x mesh.expert). Set it to a multiple of {replicas}, or change the mesh."
        )
