"""What the user says of a checkpoint that does not describe itself: `--model-config`, or the recipe."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from maxtrn.config.checking import check_settings, complete
from maxtrn.config.fields import check_value
from maxtrn.config.loading import load_config
from maxtrn.config.schema import FIELDS, Config, LoraConfig
from maxtrn.errors import InputError
from maxtrn.logs import log
from maxtrn.pretrained import configs
from maxtrn.pretrained.foreign import megatron_args
from maxtrn.storage.files import read_optional_json
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import ByteTokenizer, Tokenizer


class Described(NamedTuple):
    name: str
    settings: Mapping[str, Any]  # `model.*` keys.
    lora: LoraConfig = LoraConfig()
    tokenizer: Tokenizer | None = None
    generation: Mapping[str, Any] = {}
    is_recipe: bool = False  # It may be of any model, where a file that was named is of this one.


def of_recipe(config: Config) -> Described:
    return Described("the recipe", {**vars(config.model), "init_from": None, "labels": ()}, config.lora, is_recipe=True)


def of_file(name: str | os.PathLike[str]) -> Described:
    """A Hugging Face `config.json` or its folder, Megatron-LM's arguments as JSON, or any CONFIG."""
    path = Path(name).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if path.suffix.lower() == ".json":
        return _of_json(path)
    # Another tool's YAML may name a checkpoint on another machine, and has its own shape.
    is_ours = path.suffix.lower() in ("", ".py")
    config = complete(check_settings(load_config(name, [] if is_ours else ["--config.model.init_from=None"])))
    config = config.replace("model", max_positions=max(config.model.max_positions or 0, config.data.seq_len))
    data = config.data
    tokenizer: Tokenizer | None = None
    if Path(data.tokenizer).expanduser().exists():
        tokenizer = read_tokenizer(data.tokenizer, data.tokenizer_pattern)
    elif data.tokenizer == "bytes" and is_ours:
        tokenizer = ByteTokenizer()
    elif data.tokenizer != "bytes":
        log.warning(f"The tokenizer of {name}, {data.tokenizer}, is no file here, so it is not used.")
    return of_recipe(config)._replace(name=os.fspath(name), tokenizer=tokenizer, is_recipe=False)


def _of_json(path: Path) -> Described:
    if not path.is_file():
        raise InputError(f"The model's config, {path}, does not exist. Give a config.json, a YAML or a recipe.")
    config = read_optional_json(path)
    try:
        if "model_type" not in config and megatron_args.has_shape(config):
            size = check_value("vocab_size", FIELDS["model.vocab_size"], config.get("vocab_size"))
            settings = {**megatron_args.read_args(config), "vocab_size": size}
        else:
            settings = configs.read_config(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    ids = {key: config[key] for key in configs.TOKEN_KEYS if config.get(key) is not None}
    generation = ids | read_optional_json(path.with_name("generation_config.json"))
    generation.pop("_from_model_config", None)
    return Described(str(path), settings, tokenizer=tokenizer_in(path.parent, generation), generation=generation)


def tokenizer_in(folder: Path, generation: Mapping[str, Any]) -> Tokenizer | None:
    if not (folder / "tokenizer.json").exists():
        return None
    found = read_tokenizer(str(folder.absolute()))
    return found.under(dataclasses.replace(found.conventions, generation=dict(generation), published=True))
