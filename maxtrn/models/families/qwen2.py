"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtrn.config.presets import Shape
from maxtrn.errors import InputError
from maxtrn.models.families.llama import LLAMA, OPTIONS
from maxtrn.models.mapping import Option
from maxtrn.models.transformer import Transformer


def _read_window(config: Mapping[str, Any]) -> dict[str, Any]:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    first, layers = config.get("max_window_layers", 28), range(config["num_hidden_layers"])
    by_depth = ["sliding_attention" if window and layer >= first else "full_attention" for layer in layers]
    kinds = set(config.get("layer_types") or by_depth)
    if kinds not in ({"full_attention"}, {"sliding_attention"}):
        raise InputError(
            "layer_types or max_window_layers gives only some layers a sliding window, which maxtrn does not implement."
        )
    return {"sliding_window": (window or 0) if "sliding_attention" in kinds else 0}


def _write_window(shape: Shape) -> dict[str, Any]:
    window = shape.sliding_window or None
    return {"use_sliding_window": bool(window), "sliding_window": window, "max_window_layers": 0}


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
    inert=("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"),  # Once `read` has seen them.
    read=_read_window,
    write=_write_window,
)


class Qwen2(Transformer):
    qkv_bias = True
    hugging_face = QWEN2
