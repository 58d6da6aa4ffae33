"""Named model shapes, and the sizes that follow from the ones given."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from maxtrn.config.fields import Names, check_upper_limit
from maxtrn.config.limits import MAX_PARAMETERS
from maxtrn.config.rope import check_scaling, llama3_scaling
from maxtrn.config.schema import FIELDS, ModelConfig
from maxtrn.errors import InputError, listing, suggest
from maxtrn.registry import MODELS

_TINY = {"layers": 3, "width": 128, "heads": 4, "tie_embeddings": False, "experts": 0}
_LLAMA_BLOCK = {
    **{"norm": "rms", "norm_eps": 1e-5, "activation": "swiglu", "rope_theta": 10_000.0, "rotary_fraction": 1.0},
    **dict.fromkeys(("attention_bias", "mlp_bias", "parallel_residual"), False),
    **dict.fromkeys(("max_positions", "sliding_window", "token_types"), 0),
    **{"dropout": 0.0, "attention_dropout": 0.0, "labels": (), "ngram_rows": 4096},
}
_GPT = {
    **{"norm": "layer", "activation": "gelu", "attention_bias": True, "mlp_bias": True, "tie_embeddings": True},
    **{"rotary_fraction": 0.0, "max_positions": 1024, "dropout": 0.1, "attention_dropout": 0.1},
}
# Where a built-in family's `defaults` are kept, so that a config is checked without loading JAX.
_FAMILIES: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "mixtral": {"experts": 8, "rope_theta": 1e6},
    "qwen2": {"norm_eps": 1e-6, "rope_theta": 1e6},
    "qwen3": {"norm_eps": 1e-6, "rope_theta": 1e6},
    "gpt2": {**_GPT, "activation": "gelu_tanh"},
    "megatron_gpt": {**_GPT, "max_positions": 2048},
    "bert": {**_GPT, "max_positions": 512, "token_types": 2, "norm_eps": 1e-12},
}


def _sizes(layers: int, width: int, heads: int, mlp_width: int, vocab_size: int, **more: Any) -> dict[str, Any]:
    return {"layers": layers, "width": width, "heads": heads, "mlp_width": mlp_width, "vocab_size": vocab_size, **more}


def _stretched(factor: float) -> dict[str, Any]:
    """Returns what Llama 3.1 and later add to Llama 3."""
    return {"max_positions": 131_072, "rope_scaling": llama3_scaling(factor)}


_LLAMA3 = {"kv_heads": 8, "rope_theta": 500_000.0}
_LLAMA3_8B = _sizes(32, 4096, 32, 14_336, 128_256, **_LLAMA3)
_LLAMA3_70B = _sizes(80, 8192, 64, 28_672, 128_256, **_LLAMA3)
_LLAMA3_2 = {**_LLAMA3, **_stretched(32.0), "tie_embeddings": True}
_MISTRAL_7B = _sizes(32, 4096, 32, 14_336, 32_000, kv_heads=8, max_positions=32_768)

# Name -> (registered model, sizes). A registered model's own name stands for the tiny sizes.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "tiny": ("llama", {}),
    "small": ("llama", {"layers": 4, "width": 256}),
    "llama2_7b": ("llama", _sizes(32, 4096, 32, 11_008, 32_000, max_positions=4096)),
    "llama2_13b": ("llama", _sizes(40, 5120, 40, 13_824, 32_000, max_positions=4096)),
    "llama2_70b": ("llama", _sizes(80, 8192, 64, 28_672, 32_000, kv_heads=8, max_positions=4096)),
    "llama3_8b": ("llama", _LLAMA3_8B),
    "llama3_70b": ("llama", _LLAMA3_70B),
    "llama3_1_8b": ("llama", _LLAMA3_8B | _stretched(8.0)),
    "llama3_1_70b": ("llama", _LLAMA3_70B | _stretched(8.0)),
    "llama3_1_405b": ("llama", _sizes(126, 16_384, 128, 53_248, 128_256, **_LLAMA3) | _stretched(8.0)),
    "llama3_2_1b": ("llama", _sizes(16, 2048, 32, 8192, 128_256, **_LLAMA3_2)),
    "llama3_2_3b": ("llama", _sizes(28, 3072, 24, 8192, 128_256, **_LLAMA3_2)),
    "llama3_3_70b": ("llama", _LLAMA3_70B | _stretched(8.0)),
    "mistral_7b": ("mistral", _MISTRAL_7B),
    "mixtral_8x7b": ("mixtral", _MISTRAL_7B),
    "qwen2_7b": ("qwen2", _sizes(28, 3584, 28, 18_944, 152_064, kv_heads=4, max_positions=131_072)),
    "qwen3_8b": ("qwen3", _sizes(36, 4096, 32, 12_288, 151_936, kv_heads=8, max_positions=40_960)),
    "gpt2_124m": ("gpt2", _sizes(12, 768, 12, 3072, 50_257)),
    "bert_base": ("bert", _sizes(12, 768, 12, 3072, 30_522)),
    "bert_large": ("bert", _sizes(24, 1024, 16, 4096, 30_522)),
    # GPT-2's depth, width, vocabulary and tied head, with Llama's blocks.
    "gpt2_sized": (
        "llama",
        {"layers": 12, "width": 768, "heads": 12, "mlp_width": 2048, "vocab_size": 50_257, "tie_embeddings": True},
    ),
}


@dataclasses.dataclass(frozen=True)
class Shape(ModelConfig):
    """A `ModelConfig` with every size filled in, as models receive it."""

    layers: int = 0
    width: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    mlp_width: int = 0
    vocab_size: int = 0
    tie_embeddings: bool = False
    rope_theta: float = 0.0
    rotary_fraction: float = 0.0
    max_positions: int = 0
    sliding_window: int = 0
    token_types: int = 0
    norm: str = ""
    norm_eps: float = 0.0
    activation: str = ""
    attention_bias: bool = False
    mlp_bias: bool = False
    parallel_residual: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    ngram_rows: int = 0
    labels: Names = ()
    experts: int = 0

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Shape":
        """Returns the shape of these `model.*` settings. Those that are left out get their defaults."""
        return cls(**vars(fill_sizes(ModelConfig(**settings))))


def lookup(name: str) -> tuple[str, dict[str, Any]]:
    """Returns the registered model and the settings that `model.name` stands for."""
    if name not in MODELS and name not in PRESETS:
        raise InputError(
            f"model.name cannot be {name!r}. For a model of your own, import the file that registers it: "
            "run.imports=FILE to train, and --import FILE to eval, generate or convert. "
            f"{suggest(name, [*PRESETS, *MODELS])}"
        )
    family, sizes = (name, {}) if name in MODELS else PRESETS[name]
    defaults = _FAMILIES.get(family, {}) if MODELS.is_built_in(family) else getattr(MODELS.get(family), "defaults", {})
    return family, {**_TINY, **_LLAMA_BLOCK, **defaults, **sizes}


def fill_sizes(model: ModelConfig) -> ModelConfig:
    """Returns `model` with every size set, but for a `vocab_size` that waits for the tokenizer."""
    given = {key: value for key, value in vars(model).items() if value is not None and value != {}}
    sizes = {**lookup(model.name)[1], **given}
    width = sizes["width"]
    heads = sizes["heads"]
    if "head_dim" not in sizes and width % heads:
        raise InputError(
            f"model.width={width} is not a multiple of model.heads={heads}. Change one, or set model.head_dim."
        )
    implied = {"kv_heads": heads, "head_dim": width // heads, "embedding_dropout": sizes["dropout"]}
    sizes = {**implied, "mlp_width": (3 if sizes["activation"] == "swiglu" else 4) * width, **sizes}
    _check_limits(sizes)
    if heads % sizes["kv_heads"]:
        raise InputError(f"model.heads={heads} must be a multiple of model.kv_heads={sizes['kv_heads']}.")
    if 0 < sizes["experts"] < model.experts_per_token:
        raise InputError(
            f"model.experts_per_token={model.experts_per_token} is more than model.experts={sizes['experts']}."
        )
    if sizes["experts"] and (sizes["activation"] != "swiglu" or sizes["mlp_bias"]):
        raise InputError("Experts are SwiGLU with no biases. Set model.activation=swiglu and model.mlp_bias=false.")
    if sizes["experts"] and model.mlp_dropout:
        raise InputError("Experts have no dropout. Set model.mlp_dropout=0.")
    if len(set(sizes["labels"])) != len(sizes["labels"]) or len(sizes["labels"]) == 1:
        raise InputError(f"model.labels must name two classes or more, each once, not {listing(sizes['labels'])}.")
    if not model.window_pattern or set(model.window_pattern) - set("SL"):
        raise InputError(f"model.window_pattern takes the letters S and L, as in SSSL, not {model.window_pattern!r}.")
    if set(model.window_pattern) == set("SL") and not sizes["sliding_window"]:
        raise InputError(f"model.window_pattern={model.window_pattern} needs model.sliding_window, the window of an S.")
    if model.value_embeddings > sizes["layers"]:
        raise InputError(
            f"model.value_embeddings={model.value_embeddings} is more than model.layers={sizes['layers']}."
        )
    _check_positions(sizes)
    scaling = check_scaling(sizes.get("rope_scaling", {}), "model.rope_scaling")
    return ModelConfig(**{**sizes, "rope_scaling": scaling, "labels": tuple(sizes["labels"])})


def _check_limits(sizes: Mapping[str, Any]) -> None:
    """Refuses a model that is too large. Sizes from another tool's files come here without having been checked."""
    for name, size in sizes.items():
        key = f"model.{name}"
        if key in FIELDS and isinstance(size, int | float):
            check_upper_limit(key, FIELDS[key], size)
    attention = 2 * (sizes["heads"] + sizes["kv_heads"]) * sizes["head_dim"]
    mlp = (3 if sizes["activation"] == "swiglu" else 2) * sizes["mlp_width"] * max(1, sizes["experts"])
    parameters = sizes["layers"] * sizes["width"] * (attention + mlp)
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"The model's layers have {parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "Lower model.layers, model.width, model.mlp_width or model.experts."
        )


def _check_positions(sizes: Mapping[str, Any]) -> None:
    fraction = sizes["rotary_fraction"]
    if fraction and ((rotated := int(sizes["head_dim"] * fraction)) % 2 or not rotated):
        raise InputError(
            f"Rotary positions need heads of even width, not {rotated}. "
            "Change model.width, model.heads, model.head_dim or model.rotary_fraction."
        )
    if not fraction and not sizes["max_positions"]:
        raise InputError("With model.rotary_fraction=0 positions are learned. Set model.max_positions to their count.")
    if not fraction and sizes.get("rope_scaling"):
        raise InputError("model.rope_scaling needs rotary positions. Unset it, or raise model.rotary_fraction.")


def check_length(model: ModelConfig, length: int, setting: str) -> None:
    """Refuses rows that run past the end of learned positions."""
    if not model.rotary_fraction and length > (model.max_positions or 0):
        raise InputError(
            f"{setting} is {length:,}, but the model has learned {model.max_positions:,} positions "
            "(model.max_positions). Use shorter rows."
        )
