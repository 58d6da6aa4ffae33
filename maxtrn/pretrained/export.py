"""Writes a model as a folder that Transformers, PEFT or Megatron-LM loads, or as a file for llama.cpp."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from maxtrn.checkpoint.saved import despite_pruning
from maxtrn.checkpoint.steps import check_outside_checkpoints
from maxtrn.config.presets import Shape
from maxtrn.errors import InputError, TrainingError, listing
from maxtrn.logs import log
from maxtrn.models.base import LanguageModel
from maxtrn.models.definition import ModelDef
from maxtrn.models.lora import their_architecture
from maxtrn.models.mapping import Architecture
from maxtrn.pretrained import configs, peft
from maxtrn.pretrained.adapted import AdaptedModel
from maxtrn.pretrained.finite import CheckedSource
from maxtrn.pretrained.opening import open_model
from maxtrn.pretrained.records import RUN_FILE, WRAPPER, exported_record
from maxtrn.pretrained.saved_run import log_step, protected
from maxtrn.pretrained.shards import DTYPES, write_shards
from maxtrn.pretrained.source import MEGATRON_TRACKER, ModelSource
from maxtrn.pretrained.tensors import Tensor, their_tensors
from maxtrn.registry import MODELS
from maxtrn.storage import s3
from maxtrn.storage.files import JsonObject, cache_home, make_folder, to_json, write_text
from maxtrn.storage.s3 import Place, Url, mirror
from maxtrn.tokenizers.tokenizer import Tokenizer, spelling

_FORMATS = ("hf", "gguf", "megatron")
_SHARD_GB = 5.0
_SCRATCH = ".partial-"
_LAST = ("config.json", peft.CONFIG, MEGATRON_TRACKER)  # Written last: without one, a folder is no model.
_MERGED_INTO_NF4 = (
    "The adapter was trained on a base in NF4, and is added to those rounded values, not to the original weights. "
    "So this is the model that was trained and validated."
)
_ADAPTER_FOR_NF4 = (
    "This adapter was trained on its base in NF4, and maxtrn loads it so. In PEFT, load the base with "
    'quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"). On the original weights it '
    "is another model."
)


@despite_pruning
def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    precision: str = "fp32",
    shard_gb: float = _SHARD_GB,
    merge: bool = False,
    base: str | os.PathLike[str] | None = None,
    model_config: str | os.PathLike[str] | None = None,
    format: str | None = None,
    tensor: int = 1,
    stage: int = 1,
    transformer_impl: str = "local",
) -> Place:
    """Writes a model as a Hugging Face folder or a GGUF file, and returns that. Only one tensor is held at a time.

    Weights that are not finite raise a `TrainingError`, and nothing is written.

    Args:
        source: Anything that `maxtrn.load` opens.
        destination: A folder or an S3 prefix that is empty or does not exist, or for GGUF a new file. It is
            written whole or not at all.
        precision: "fp32" or "bf16", or for GGUF also "q8_0".
        shard_gb: The largest size of a safetensors file.
        merge: Whether to add an adapter to its base. Otherwise an adapter is written for PEFT. If it was trained with
            `lora.base_precision=nf4`, it is added to the base's NF4 values.
        base: Where an adapter's base is now, if it has moved.
        model_config: Describes another trainer's checkpoint that holds no shape: a `config.json`, a YAML or a recipe.
        format: "hf"; "gguf" for llama.cpp, which always merges; or "megatron" for a legacy checkpoint of Megatron-LM.
            The default is "gguf" if `destination` ends in `.gguf`, and otherwise "hf".
        tensor: For Megatron-LM, the number of tensor-parallel ranks.
        stage: For Megatron-LM, the number of pipeline stages.
        transformer_impl: For Megatron-LM, "local" or "transformer_engine".

    Example:
        >>> maxtrn.convert("runs/sft", "my_model", precision="bf16", merge=True)
    """
    folder = s3.place(destination, "DEST")
    folder = folder.resolve() if isinstance(folder, Path) else folder
    format = format or ("gguf" if folder.name.lower().endswith(".gguf") else "hf")
    if format not in _FORMATS:
        raise InputError(f"format cannot be {format!r}. Choose from: {', '.join(_FORMATS)}.")
    if precision not in (precisions := (*DTYPES, *["q8_0"] * (format == "gguf"))):
        raise InputError(
            f"precision cannot be {precision!r} in the format {format}. Choose from: {', '.join(precisions)}."
        )
    if format != "megatron" and (tensor, stage, transformer_impl) != (1, 1, "local"):
        raise InputError("--tensor, --stage and --transformer-impl are for Megatron-LM. Add --format megatron.")
    if format == "gguf" and shard_gb != _SHARD_GB:
        raise InputError("GGUF is written as one file. Leave --shard-gb out, and split it with llama-gguf-split.")
    if format == "gguf" and folder.exists():
        raise InputError(f"{folder} exists. Give the name of a new file, such as model.gguf, or delete it.")
    if folder.exists() and (not folder.is_dir() or any(_SCRATCH not in path.name for path in folder.iterdir())):
        raise InputError(f"{folder} exists, and is not an empty folder. Choose another, or delete it.")
    check_outside_checkpoints(folder, "DEST")
    model = open_model(source, base, model_config)
    with protected(model):
        log_step(model)
        definition = model.whole()
        if format != "hf" and _has_nf4_base(model):
            log.info(_MERGED_INTO_NF4)
        if format == "gguf":
            return _to_gguf(model, definition, folder, precision)
        if format == "megatron":
            return _to_megatron(model, definition, folder, precision, tensor, stage, transformer_impl)
        return _to_hugging_face(model, definition, folder, precision, shard_gb, merge)


def _to_hugging_face(
    model: ModelSource, definition: ModelDef, folder: Place, precision: str, shard_gb: float, merge: bool
) -> Place:
    shape = model.shape
    if (form := their_architecture(definition, shape)) is None:
        raise InputError(f"The model {shape.name!r} has no Hugging Face form. Give its class a `hugging_face`.")
    _check_same_forward_pass(definition.module_type, form.model_type)
    tokenizer = model.tokenizer()
    generation = _generation_config(tokenizer, shape) if tokenizer else model.generation()
    notes = []  # For the log, and for the model card.
    # Another program's adapter that was saved with its base has no base apart to name.
    if isinstance(model, AdaptedModel) and not merge and (model.run or model.base):
        config, write = peft.adapter_writer(model, precision)
        files = {peft.CONFIG: config}
        kind = "a PEFT adapter"
        _advise_on_stop_tokens(model, generation, folder)
        if _has_nf4_base(model):
            notes.append(_ADAPTER_FOR_NF4)
        if model.base and model.base.wrapper and not shape.labels:
            log.info(
                f"This adapter is for the whole {model.base.wrapper} model, with its other towers. In PEFT, load it "
                f'with PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(BASE), "{folder}").'
            )
    else:
        config, write = _model_writer(model, definition, form, precision, shard_gb)
        config |= {key: generation.get(key) for key in configs.TOKEN_KEYS}
        files = {"config.json": config}
        kind = config["architectures"][0]
        if wrapper := _wrapper_of(model, tokenizer):
            notes.append(
                f"This is the text model of a {wrapper} model, written by itself with the model_type "
                f"{form.model_type}. The other towers are left out, so it takes text only."
            )
        if _has_nf4_base(model):
            notes.append(_MERGED_INTO_NF4)
    for note in notes:
        log.info(note)
    if record := exported_record(model, folder, as_adapter=peft.CONFIG in files):
        files[RUN_FILE] = record
    log.info(f"Writing {model.name} as {kind}, in {precision}")
    with _whole_or_absent(folder) as scratch:
        write(scratch)
        if tokenizer:
            write_tokenizer(scratch, tokenizer, shape, generation)
        if definition.module_type.causal and not shape.labels:
            files["generation_config.json"] = generation
        for name, content in files.items():
            write_text(scratch / name, to_json(content, indent=2) + "\n")
        if notes:
            library, title = ("peft", "LoRA adapter") if peft.CONFIG in files else ("transformers", kind)
            card = "\n\n".join([f"---\nlibrary_name: {library}\n---", f"# {title}", *notes])
            write_text(scratch / "README.md", card + "\n")
    return folder


def _has_nf4_base(model: ModelSource) -> bool:
    return isinstance(model, AdaptedModel) and model.config.is_quantised


def _wrapper_of(model: ModelSource, tokenizer: Tokenizer | None) -> str | None:
    """Returns the `model_type` of the wrapper that `model`, or the model that it was trained from, was taken from."""
    base = model.base if isinstance(model, AdaptedModel) else None
    return (base or model).wrapper or (tokenizer.conventions.config.get(WRAPPER) if tokenizer else None)


def _advise_on_stop_tokens(model: AdaptedModel, generation: JsonObject, folder: Place) -> None:
    """Says how to load an adapter that stops at other tokens than its base. PEFT reads the base's generation config."""
    tokenizer = model.base.tokenizer() if model.base else None
    of_base = _generation_config(tokenizer, model.shape) if tokenizer else model.generation()
    if not np.isin(generation.get("eos_token_id", []), of_base.get("eos_token_id", [])).all():
        log.info(
            "This adapter ends its turn with a token at which its base does not stop. In PEFT, load it with "
            f'generation_config=GenerationConfig.from_pretrained("{folder}").'
        )


def _to_gguf(model: ModelSource, definition: ModelDef, file: Place, precision: str) -> Place:
    from maxtrn.pretrained.gguf.writing import check_family, gguf_writer

    form = check_family(model, their_architecture(definition, model.shape))
    _check_same_forward_pass(definition.module_type, form.model_type)
    try:
        configs.write_config(model.shape, form)  # What Transformers' model cannot hold, llama.cpp's cannot either.
    except InputError as error:
        raise InputError(f"GGUF is written only for a model that has a Hugging Face form. {error}") from None
    tokenizer = model.tokenizer()
    generation = _generation_config(tokenizer, model.shape) if tokenizer else {}
    checked = CheckedSource(model, definition, DTYPES.get(precision, DTYPES["fp32"])[1])
    tensors = _tensors_of(definition, form, model.shape)
    write = gguf_writer(checked, definition, form, tensors, generation, precision)
    merged = ", with its adapter added to its base" if isinstance(model, AdaptedModel) else ""
    log.info(f"Writing {model.name} for llama.cpp{merged}, in {precision}")
    with _whole_or_absent(file, is_file=True) as scratch:
        write(scratch / file.name)
    return file


def _to_megatron(
    model: ModelSource, definition: ModelDef, folder: Place, precision: str, tensor: int, stage: int, layers: str
) -> Place:
    from maxtrn.pretrained.foreign.megatron_export import megatron_writer

    checked = CheckedSource(model, definition, DTYPES[precision][1])
    write = megatron_writer(checked, precision, tensor, stage, layers)
    log.info(
        f"Writing {model.name} for Megatron-LM, in {precision}. Load it with --ckpt-format torch --no-load-optim "
        f"--no-load-rng --transformer-impl {layers} --tensor-model-parallel-size {tensor} "
        f"--pipeline-model-parallel-size {stage}"
    )
    with _whole_or_absent(folder) as scratch:
        write(scratch)
        checked.verify()
        if tokenizer := model.tokenizer():
            write_tokenizer(scratch, tokenizer, model.shape, _generation_config(tokenizer, model.shape))
    return folder


def write_tokenizer(folder: Path, tokenizer: Tokenizer, shape: Shape, generation: JsonObject) -> None:
    """Writes the tokenizer and its chat template as Transformers reads them."""
    settings = _tokenizer_config(tokenizer, shape, generation)
    write_text(folder / "tokenizer.json", tokenizer.framing.to_str())
    write_text(folder / "tokenizer_config.json", to_json(settings, indent=2) + "\n")
    if isinstance(template := settings.get("chat_template"), str):
        write_text(folder / "chat_template.jinja", template)


def _model_writer(
    model: ModelSource, definition: ModelDef, form: Architecture, precision: str, shard_gb: float
) -> tuple[JsonObject, Callable[[Path], None]]:
    """Returns its `config.json`, and a function that writes its tensors in a folder."""
    dtype = DTYPES[precision][1].name
    config = configs.write_config(model.shape, form) | {"dtype": dtype, "torch_dtype": dtype}
    tensors = _tensors_of(definition, form, model.shape)
    checked = CheckedSource(model, definition, DTYPES[precision][1])

    def precision_of(tensor: Tensor) -> str:
        # A variable that is not trained, such as a router's bias, moves in steps that bf16 would round away.
        return "fp32" if tensor.weights[0].ours in definition.frozen else precision

    def write(folder: Path) -> None:
        write_shards(folder, tensors, checked.read, precision_of, shard_gb * 1e9)
        checked.verify()

    return config, write


def _tensors_of(definition: ModelDef, form: Architecture, shape: Shape) -> list[Tensor]:
    """Returns the model's tensors in Transformers, layer by layer, as other programs read them."""
    weights = form.weights(shape)
    shapes = {name: info.shape for name, info in (definition.params | definition.frozen).items()}
    if unmapped := shapes.keys() - {weight.ours for weight in weights}:
        raise InputError(f"Transformers' {form.stem} has no place for {listing(sorted(unmapped))}.")
    return sorted(their_tensors(weights, shapes), key=lambda tensor: tensor.at)


def _generation_config(tokenizer: Tokenizer, shape: Shape) -> JsonObject:
    conventions = tokenizer.conventions
    own = {} if conventions.published else {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eos}
    generation = own | conventions.generation
    if shape.labels:  # Transformers finds a row's end by its padding.
        generation["pad_token_id"] = tokenizer.classifier_pad
    elif (pad := tokenizer.special("pad_token")) is not None:
        generation.setdefault("pad_token_id", pad)
    # A model may have been trained on ids alone, with a vocabulary smaller than its tokenizer's.
    ids = {key: generation[key] for key in configs.TOKEN_KEYS if isinstance(generation.get(key), int)}
    return {key: value for key, value in generation.items() if 0 <= ids.get(key, 0) < shape.vocab_size}


def _tokenizer_config(tokenizer: Tokenizer, shape: Shape, generation: JsonObject) -> JsonObject:
    settings = {key: value for key, value in tokenizer.conventions.config.items() if not key.endswith("_file")}
    settings.pop(WRAPPER, None)
    if "added_tokens_decoder" in settings:  # Transformers then takes no other added token from tokenizer.json.
        added = json.loads(tokenizer.framing.to_str())["added_tokens"]
        settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
    ids = {"pad_token": generation.get("pad_token_id") if shape.labels else None}
    if not tokenizer.conventions.published:
        # This class takes tokenizer.json as it is. The others make theirs anew, and may leave out BOS.
        settings = {key: value for key, value in settings.items() if key not in ("add_bos_token", "add_eos_token")}
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": shape.max_positions}
        type_ids = ["token_type_ids"] if shape.token_types > 1 else []
        settings["model_input_names"] = ["input_ids", *type_ids, "attention_mask"]
        ids = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos, "mask_token": tokenizer.special("mask_token")}
        ids["pad_token"] = generation.get("pad_token_id")
    for key, index in ids.items():
        if index is not None and not spelling(settings.get(key)):
            settings[key] = tokenizer.framing.id_to_token(index)
    return settings


@contextlib.contextmanager
def _whole_or_absent(folder: Place, is_file: bool = False) -> Iterator[Path]:
    """Yields a scratch folder whose files become `folder`'s if the block ends well, and are otherwise removed.

    With `is_file`, `folder` is the one file to be written, under the same name in the scratch folder.
    """
    target = folder.parent if is_file else folder
    if is_file and isinstance(target, Path):
        make_folder(target, "DEST")  # Other files may be on their way there, so it is filled and never replaced.
    try:
        with _sent_to(target) if isinstance(target, Url) else _moved_to(target) as scratch:
            yield scratch
    except OSError as error:
        where = f", staged in {cache_home()}" if isinstance(folder, Url) else ""
        raise TrainingError(
            f"Could not write {folder}{where}: {error.strerror or error}. Nothing was left there."
        ) from None


@contextlib.contextmanager
def _sent_to(folder: Url) -> Iterator[Path]:
    with mirror.staging() as scratch:
        yield scratch
        mirror.upload_folder(scratch, folder, last=_LAST)


@contextlib.contextmanager
def _moved_to(folder: Path) -> Iterator[Path]:
    # A folder that exists may be a mount point or the working directory, so it is filled, not replaced.
    exists = folder.exists()
    scratch = (folder if exists else folder.parent) / f".{folder.name[:100]}{_SCRATCH}{uuid.uuid4().hex[:8]}"
    make_folder(scratch, "DEST")
    try:
        yield scratch
        if exists:
            for path in sorted(scratch.iterdir(), key=lambda path: path.name in _LAST):
                path.rename(folder / path.name)
        else:
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check_same_forward_pass(family: type[LanguageModel], model_type: str) -> None:
    """Refuses to write a user's own forward pass under a built-in family's name, which would open as that family."""
    for built_in in map(MODELS.get, MODELS.built_in):
        form = vars(built_in).get("hugging_face")
        if form is None or form.model_type != model_type or family.__module__.startswith("maxtrn."):
            continue
        methods = ("__call__", "hidden_states", "embed", "blocks", "apply_head", "block")
        if changed := [name for name in methods if getattr(family, name, None) is not getattr(built_in, name)]:
            raise InputError(
                f"{family.__name__} has its own {listing(changed)}, which a {model_type} model lacks, so the export "
                "would compute something else. Give its `hugging_face` the model_type of a model that has the change."
            )
