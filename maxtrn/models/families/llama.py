"""Llama 2 and 3: pre-norm blocks of rotary grouped-query attention and SwiGLU."""

from maxtrn.config.presets import Shape
from maxtrn.models.base import LanguageModel
from maxtrn.models.mapping import SIZES, Architecture, Option, Rotary, Weight, linear, norm, table
from maxtrn.models.transformer import Transformer
from maxtrn.registry import MODELS

LAYER = "model.layers.{}"
# What the families that descend from Llama have too.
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
    found = [
        table("embedding", "model.embed_tokens"),
        *norm("attention_norm", f"{LAYER}.input_layernorm"),
        *norm("mlp_norm", f"{LAYER}.post_attention_layernorm"),
        *norm("norm", "model.norm"),
        table("head", "lm_head"),
        table("classifier", "score"),
    ]
    for name in ("query", "key", "value", "out"):
        found += linear(f"attention.{name}", f"{LAYER}.self_attn.{name[0]}_proj")
    for name in ("gate", "up", "down"):
        found += linear(f"mlp.{name}", f"{LAYER}.mlp.{name}_proj")
    return found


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
    hugging_face = LLAMA

    @classmethod
    def exported_as(cls, shape: Shape) -> type[LanguageModel]:
        if shape.experts > 0 and shape.experts_per_token > 1:  # A lone gate is not scaled here, as Mixtral's is.
            return MODELS.get("mixtral")
        return MODELS.get("mistral") if shape.sliding_window else cls
