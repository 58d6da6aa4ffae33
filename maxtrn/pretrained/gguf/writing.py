"""Writes the GGUF file with llama.cpp's own `gguf` package, a tensor at a time."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from maxtrn.errors import InputError, listing
from maxtrn.layers import AttentionConfig
from maxtrn.logs import log
from maxtrn.models.definition import ModelDef
from maxtrn.models.mapping import Architecture
from maxtrn.pretrained.finite import CheckedSource
from maxtrn.pretrained.gguf.architectures import ARCHITECTURES, Description
from maxtrn.pretrained.gguf.vocabulary import add_vocabulary
from maxtrn.pretrained.source import ModelSource
from maxtrn.pretrained.tensors import Tensor
from maxtrn.storage.files import JsonObject

_Type = gguf.GGMLQuantizationType
# The type of the matrices, and of the file, for each `--precision`.
PRECISIONS = {
    "fp32": (_Type.F32, gguf.LlamaFileType.ALL_F32),
    "bf16": (_Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (_Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
# The keys of a generation config that maxtrn follows and a file cannot hold, each with the value that asks for nothing.
_UNWRITTEN = {
    "typical_p": 1,
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(
        ("stop_strings", "sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), None
    ),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
}


def check_family(model: ModelSource, form: Architecture | None) -> Architecture:
    """Returns `form`, which is how Transformers stores the model, if it can be written for llama.cpp."""
    if form is None or form.model_type not in ARCHITECTURES or model.shape.labels:
        kind = "a classifier" if model.shape.labels else form.model_type if form else model.shape.name
        raise InputError(
            f"GGUF is written for Llama, Mistral, Qwen2, Qwen3 and Gemma 3, and {model.name} is {kind}. "
            "Use --format hf. llama.cpp's convert_hf_to_gguf.py may take that folder."
        )
    return form


def gguf_writer(
    checked: CheckedSource,
    definition: ModelDef,
    form: Architecture,
    tensors: list[Tensor],
    generation: JsonObject,
    precision: str,
) -> Callable[[Path], None]:
    """Returns a function that writes the file. Whatever llama.cpp could not run as maxtrn does is refused first.

    Args:
        checked: The model.
        definition: Its definition.
        form: How Transformers stores it.
        tensors: Its tensors there.
        generation: Its generation config.
        precision: A key of `PRECISIONS`.
    """
    shape = checked.shape
    tokenizer = checked.tokenizer()
    if tokenizer is None:
        raise InputError(f"A GGUF file needs a tokenizer, and {checked.name} has none. Copy a tokenizer.json there.")
    mixers = [layer.mixer for layer in definition.module_type.layer_configs(shape)]
    description = Description(
        ARCHITECTURES[form.model_type], shape, [one for one in mixers if isinstance(one, AttentionConfig)]
    )
    matrix_type, file_type = PRECISIONS[precision]
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[description.architecture])
    # The model gets no name. If that held a word such as "phi3", llama.cpp would change its tokenizer.
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    description.add_settings(writer)
    stops = [index for index in np.ravel(generation.get("eos_token_id") or []).tolist() if index < shape.vocab_size]
    add_vocabulary(writer, tokenizer, shape.vocab_size, stops)
    _add_sampling(writer, generation, shape.max_positions)

    computed = description.computed_tensors()
    for key, values in computed.items():
        writer.add_tensor_info(key, values.shape, values.dtype, values.nbytes)
    their_names = gguf.get_tensor_name_map(description.architecture, shape.layers)
    named = {_name_of(tensor, their_names): tensor for tensor in tensors}
    types = {key: _type_of(tensor, matrix_type) for key, tensor in named.items()}
    for key, tensor in named.items():
        in_bytes = gguf.quant_shape_to_byte_shape(tensor.shape, types[key])
        writer.add_tensor_info(key, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), types[key])
    if wide := sum(len(tensor.shape) > 1 and types[key] != matrix_type for key, tensor in named.items()):
        log.info(f"{wide:,} matrices stay in fp32, since Q8_0's blocks of 32 values do not divide their rows.")

    def write(path: Path) -> None:
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for values in computed.values():
                writer.write_tensor_data(values)
            for key, tensor in named.items():
                values = description.converted(key, np.ascontiguousarray(tensor.gather(checked.read), np.float32))
                checked.verify()
                writer.write_tensor_data(gguf.quantize(values, types[key]))
        finally:
            writer.close()
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return write


def _name_of(tensor: Tensor, their_names: gguf.TensorNameMap) -> str:
    name = their_names.get_name(tensor.name, try_suffixes=(".weight", ".bias"))
    if name is None:
        raise InputError(f"llama.cpp has no place for the tensor {tensor.name}. Use --format hf.")
    return name


def _type_of(tensor: Tensor, matrix_type: gguf.GGMLQuantizationType) -> gguf.GGMLQuantizationType:
    """llama.cpp takes norms and biases only in fp32."""
    block, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    return matrix_type if len(tensor.shape) > 1 and tensor.shape[-1] % block == 0 else _Type.F32


def _add_sampling(writer: gguf.GGUFWriter, generation: JsonObject, context: int) -> None:
    """Adds those of the generation config's settings that llama.cpp takes from a file as its defaults."""
    settings = {
        "temperature": (writer.add_sampling_temp, float),
        "top_k": (writer.add_sampling_top_k, int),
        "top_p": (writer.add_sampling_top_p, float),
        "min_p": (writer.add_sampling_min_p, float),
        "repetition_penalty": (writer.add_sampling_penalty_repeat, float),
    }
    if generation.get("do_sample") is False:
        generation = generation | {"temperature": 0}
    for key, (add, kind) in settings.items():
        if isinstance(generation.get(key), int | float):
            add(kind(generation[key]))
    if generation.get("repetition_penalty") not in (None, 1):
        writer.add_sampling_penalty_last_n(context)  # Otherwise only the last 64 tokens count.
    if unwritten := [key for key, neutral in _UNWRITTEN.items() if generation.get(key) not in (None, [], neutral)]:
        log.warning(f"A GGUF file cannot hold the generation config's {listing(unwritten)}, so it is written without.")
