"""Llama 2 and 3: pre-norm blocks of rotary grouped-query attention and SwiGLU.

Llama is `Transformer` with every option off, so its forward pass is in `models/transformer.py`.
"""

from maxtrn.config.presets import Shape
from maxtrn.models.base import LanguageModel
from maxtrn.models.mapping import SIZES, Architecture, Option, Rotary, Weight, linear, norm, table
from maxtrn.models.transformer import Transformer
from maxtrn.registry import MODELS

LAYER = "model.layers.{}"
# The keys of `config.json` that Llama shares with the families that descend from it.
OPTIONS = {
    **SIZES,
    "num_key_value_heads": Option("kv_heads", None),
    "head_dim": Option("head_dim", None),
    "hidden_act": Option("activation", "silu", {"silu": "swiglu", "swish": "swiglu"}),
    "max_position_embeddings": Option("max_positions", 2048),
    "rms_norm_eps": Option("norm_eps", 1e-6),
    "tie_word_embeddings": Option("tie_embeddings", False),
    "attention_dropout": Option("attention_dropout", 0.0),
}


def weights(shape: Shape) -> list[Weight]:
    """Lists where each of our arrays lies among the tensors of Transformers' Llama."""
    listed = [
        table("embedding", "model.embed_tokens"),
        *norm("attention_norm", f"{LAYER}.input_layernorm"),
        *norm("mlp_norm", f"{LAYER}.post_attention_layernorm"),
        *norm("norm", "model.norm"),
        table("head", "lm_head"),
        table("classifier", "score"),
    ]
    for name in ("query", "key", "value", "out"):
        listed += linear(f"attention.{name}", f"{LAYER}.self_attn.{name[0]}_proj")
    for name in ("gate", "up", "down"):
        listed += linear(f"mlp.{name}", f"{LAYER}.mlp.{name}_proj")
    return listed


LLAMA = Architecture(
    model_type="llama",
    stem="Llama",
    prefix="model.",
    options={**OPTIONS, "attention_bias": Option("attention_bias", False), "mlp_bias": Option("mlp_bias", False)},
    weights=weights,
    rotary=Rotary(),
    fixed={"rope_interleaved": False},
    inert=("pretraining_tp", "is_llama_config"),
    copies={"lm_head.weight": "model.embed_tokens.weight"},
)


class Llama(Transformer):
    """The default family. With experts it is exported as Mixtral, and with a sliding window as Mistral."""

    hugging_face = LLAMA

    @classmethod
    def exported_as(cls, shape: Shape) -> type[LanguageModel]:
        # With one expert for each token the two differ: Mixtral scales the lone gate to 1, and Llama does not.
        if shape.experts > 0 and shape.experts_per_token > 1:
            return MODELS.get("mixtral")
        if shape.sliding_window:
            return MODELS.get("mistral")
        return cls
