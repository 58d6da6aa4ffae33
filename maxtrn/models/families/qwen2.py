"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

import dataclasses
from collections.abc import Mapping

from maxtrn.config.presets import Shape
from maxtrn.errors import InputError
from maxtrn.models.families.llama import LLAMA, OPTIONS
from maxtrn.models.mapping import JsonValue, Option
from maxtrn.models.transformer import Transformer


def _read_window(config: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    """Returns `model.sliding_window`. Qwen's config can also give the window to only some layers, which is refused."""
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first_windowed = config.get("max_window_layers", 28)
    layer_types = set(config.get("layer_types") or ())
    if not layer_types:
        for layer in range(config["num_hidden_layers"]):
            layer_types.add("sliding_attention" if window and layer >= first_windowed else "full_attention")
    if layer_types == {"full_attention"}:
        return {"sliding_window": 0}
    if layer_types == {"sliding_attention"}:
        return {"sliding_window": window or 0}
    raise InputError(
        "layer_types or max_window_layers gives only some layers a sliding window, which maxtrn does not implement."
    )


def _write_window(shape: Shape) -> dict[str, JsonValue]:
    window = shape.sliding_window or None
    return {"use_sliding_window": window is not None, "sliding_window": window, "max_window_layers": 0}


QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    stem="Qwen2",
    options={
        **OPTIONS,
        "num_key_value_heads": Option("kv_heads", 32),
        "max_position_embeddings": Option("max_positions", 32_768),
    },
    fixed={"use_mrope": False},
    inert=("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"),  # `read` takes these.
    read=_read_window,
    write=_write_window,
)


class Qwen2(Transformer):
    """The default block. Attention's output projection has no bias, though its other three have."""

    qkv_bias = True
    hugging_face = QWEN2
