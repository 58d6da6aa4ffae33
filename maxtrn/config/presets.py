"""Named model shapes, and the sizes that follow from the ones given."""

import dataclasses
from typing import Any

from maxtrn.config.schema import ModelConfig
from maxtrn.errors import InputError, suggest
from maxtrn.registry import MODELS

_TINY = {"layers": 3, "width": 128, "heads": 4, "tie_embeddings": False, "rope_theta": 10_000.0, "experts": 0}
_LLAMA3 = {"kv_heads": 8, "vocab_size": 128_256, "rope_theta": 500_000.0}
_LLAMA3_8B = {**_LLAMA3, "layers": 32, "width": 4096, "heads": 32, "mlp_width": 14_336}

# Name -> (registered model, sizes). A registered model's own name stands for the tiny sizes.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "tiny": ("llama", {}),
    "small": ("llama", {"layers": 4, "width": 256}),
    "llama3_8b": ("llama", _LLAMA3_8B),
    "llama3_70b": ("llama", {**_LLAMA3, "layers": 80, "width": 8192, "heads": 64, "mlp_width": 28_672}),
    "mixtral_8x7b": ("llama", {**_LLAMA3_8B, "vocab_size": 32_000, "rope_theta": 1e6, "experts": 8}),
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
    experts: int = 0


def lookup(name: str) -> tuple[str, dict[str, Any]]:
    """The registered model and the sizes that `model.name` stands for."""
    if name in MODELS:
        return name, _TINY
    if name not in PRESETS:
        raise InputError(
            f"model.name cannot be {name!r}. {suggest(name, [*PRESETS, *MODELS])} For a model of your own, "
            "import the file that registers it: run.imports=FILE to train, --import FILE to eval or generate."
        )
    family, sizes = PRESETS[name]
    return family, {**_TINY, **sizes}


def fill_sizes(model: ModelConfig) -> ModelConfig:
    """`model` with every size set, but for a `vocab_size` that waits for the tokenizer."""
    given = {key: value for key, value in vars(model).items() if value is not None}
    sizes = {**lookup(model.name)[1], **given}
    width, heads = sizes["width"], sizes["heads"]
    if "head_dim" not in sizes and width % heads:
        raise InputError(
            f"model.width={width} is not a multiple of model.heads={heads}. Change one, or set model.head_dim."
        )
    sizes = {"kv_heads": heads, "head_dim": width // heads, "mlp_width": 3 * width, **sizes}
    if heads % sizes["kv_heads"]:
        raise InputError(f"model.heads={heads} must be a multiple of model.kv_heads={sizes['kv_heads']}.")
    if sizes["head_dim"] % 2:
        raise InputError(
            f"Rotary positions need heads of even width, not {sizes['head_dim']}. "
            "Change model.width, model.heads or model.head_dim."
        )
    if 0 < sizes["experts"] < model.experts_per_token:
        raise InputError(
            f"model.experts_per_token={model.experts_per_token} is more than model.experts={sizes['experts']}."
        )
    return ModelConfig(**sizes)
