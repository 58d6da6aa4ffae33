"""Writing a model as a folder that Transformers loads."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maxtrn.config.presets import Shape
from maxtrn.data.tokenizer import Tokenizer, spelling
from maxtrn.errors import InputError, TrainingError, listing
from maxtrn.files import make_folder, to_json, write_text
from maxtrn.interop import configs
from maxtrn.interop.opening import open_model
from maxtrn.interop.shards import DTYPES, write_shards
from maxtrn.interop.tensors import their_tensors
from maxtrn.logs import log

_SCRATCH = ".partial-"


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    precision: str = "fp32",
    shard_gb: float = 5.0,
) -> Path:
    """Write what `maxtrn.load` would open as a Hugging Face folder, and return that. It holds one tensor at a time."""
    folder = Path(destination).expanduser().resolve()
    if precision not in DTYPES:
        raise InputError(f"precision cannot be {precision!r}. Choose from: {', '.join(DTYPES)}.")
    if folder.exists() and (not folder.is_dir() or any(_SCRATCH not in name for name in os.listdir(folder))):
        raise InputError(f"{folder} exists, and is not an empty folder. Choose another, or delete it.")
    model = open_model(source)
    shape, definition = model.shape, model.whole()
    if (form := vars(definition.module_type.exported_as(shape)).get("hugging_face")) is None:
        raise InputError(f"The model {shape.name!r} has no Hugging Face form. Give its class a `hugging_face`.")
    config = configs.write_config(shape, form) | {"dtype": (name := DTYPES[precision][1].name), "torch_dtype": name}
    weights = form.weights(shape)
    shapes = {name: info.shape for name, info in (definition.params | definition.frozen).items()}
    if unmapped := shapes.keys() - {weight.ours for weight in weights}:
        raise InputError(f"Transformers' {form.stem} has no place for {listing(sorted(unmapped))}.")
    tokenizer = model.tokenizer()
    generation = _generation_config(tokenizer, shape) if tokenizer else model.generation()
    config |= {key: generation.get(key) for key in configs.TOKEN_KEYS}
    # Layer by layer, as other programs read them.
    tensors = sorted(their_tensors(weights, shapes), key=lambda tensor: tensor.at)
    log.info(f"Writing {model.name} as {config['architectures'][0]}, in {precision}")
    with _whole_or_absent(folder) as scratch:
        write_shards(scratch, tensors, lambda tensor: tensor.gather(model.read), precision, shard_gb * 1e9)
        files = {"config.json": config}
        if tokenizer:
            write_text(scratch / "tokenizer.json", tokenizer.framing.to_str())
            files["tokenizer_config.json"] = settings = _tokenizer_config(tokenizer, shape, generation)
            if isinstance(template := settings.get("chat_template"), str):
                write_text(scratch / "chat_template.jinja", template)
        if definition.module_type.causal and not shape.labels:
            files["generation_config.json"] = generation
        for name, content in files.items():
            write_text(scratch / name, to_json(content, indent=2) + "\n")
    return folder


def _generation_config(tokenizer: Tokenizer, shape: Shape) -> dict[str, Any]:
    conventions = tokenizer.conventions
    own = {} if conventions.published else {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
    generation = own | conventions.generation
    if (pad := tokenizer.special("pad_token")) is not None and (shape.labels or "pad_token_id" not in generation):
        generation["pad_token_id"] = pad
    elif shape.labels:  # Transformers finds a row's end by its padding.
        generation["pad_token_id"] = tokenizer.eos
    # A model may have been trained on ids alone, with a vocabulary smaller than its tokenizer's.
    ids = {key: generation[key] for key in configs.TOKEN_KEYS if isinstance(generation.get(key), int)}
    return {key: value for key, value in generation.items() if 0 <= ids.get(key, 0) < shape.vocab_size}


def _tokenizer_config(tokenizer: Tokenizer, shape: Shape, generation: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in tokenizer.conventions.config.items() if not key.endswith("_file")}
    ids = {"pad_token": generation.get("pad_token_id") if shape.labels else None}
    if not tokenizer.conventions.published:
        # This class takes tokenizer.json as it is. The others make theirs anew, and may leave out BOS.
        settings = {key: value for key, value in settings.items() if key not in ("add_bos_token", "add_eos_token")}
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": shape.max_positions}
        settings["model_input_names"] = ["input_ids", *["token_type_ids"] * (shape.token_types > 1), "attention_mask"]
        ids = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos, "mask_token": tokenizer.special("mask_token")}
        ids["pad_token"] = generation.get("pad_token_id")
    for key, index in ids.items():
        if index is not None and not spelling(settings.get(key)):
            settings[key] = tokenizer.framing.id_to_token(index)
    return settings


@contextlib.contextmanager
def _whole_or_absent(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files become `folder`'s if the block ends well, and are otherwise removed."""
    # A folder that exists may be a mount point or the working directory, so it is filled, not replaced.
    exists = folder.exists()
    scratch = (folder if exists else folder.parent) / f".{folder.name[:100]}{_SCRATCH}{uuid.uuid4().hex[:8]}"
    make_folder(scratch, "DEST")
    try:
        yield scratch
        if not exists:
            scratch.rename(folder)
        # Without its config a folder is no model, so that goes last.
        for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json") if exists else ():
            path.rename(folder / path.name)
    except OSError as error:
        raise TrainingError(f"Could not write {folder}: {error.strerror}. Nothing was left there.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
