"""Other tools' names for models and precisions, as maxtrn's settings."""

import re
from typing import Any

from maxtrn.config.dialects.primus_presets import MODELS
from maxtrn.config.presets import PRESETS

_SIZES = {
    **{"num_layers": "layers", "hidden_size": "width", "ffn_hidden_size": "mlp_width", "kv_channels": "head_dim"},
    **{"num_attention_heads": "heads", "num_query_groups": "kv_heads", "rotary_base": "rope_theta"},
    **{"num_experts": "experts", "moe_router_topk": "experts_per_token"},
}
# A preset of the same family has its vocabulary, which Primus leaves to the tokenizer.
_RELATIVES = {"mixtral": "mixtral_8x7b", "qwen3": "qwen3_8b", "qwen2": "qwen2_7b"}


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]|v0.1$", "", name.lower())


def model_settings(name: str) -> dict[str, Any] | None:
    """For a name such as `llama3.1-8b`, `llama3.1_8B` or `llama3_1_8b`; None for a model that maxtrn lacks."""
    plain = _plain(name)
    if preset := next((preset for preset in PRESETS if _plain(preset) == plain), None):
        return {"model.name": preset}
    shape = next((shape for known, shape in MODELS.items() if _plain(known) == plain), None)
    relative = next((preset for family, preset in _RELATIVES.items() if plain.startswith(family)), None)
    if not (shape and relative):
        return None
    head = {"model.head_dim": 128} if plain.startswith("qwen3") else {}
    return {"model.name": relative, **head, **{f"model.{to}": shape[key] for key, to in _SIZES.items() if key in shape}}


def model_and_precision(name: str, precision: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings, and the reason for each that there cannot be."""
    settings, ours = model_settings(name) or {}, precision.lower().removeprefix("te_")
    refusals = {} if settings else {"model.name": f"maxtrn has no model like {name}."}
    if ours not in ("fp32", "bf16", "bf16_sr", "fp8"):
        return settings, refusals | {"train.precision": f"maxtrn does not train in {precision}."}
    return {**settings, "train.precision": ours}, refusals
