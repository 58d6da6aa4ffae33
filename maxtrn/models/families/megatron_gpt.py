"""Megatron's GPT: GPT-2's blocks, with learned positions or with part of each head rotated.

Transformers has the first as GPT-2, and the second as GPT-NeoX.
"""

from maxtrn.config.presets import Shape
from maxtrn.models.base import LanguageModel
from maxtrn.models.families.gpt2 import GPT2
from maxtrn.models.mapping import SIZES, UNGATED, Architecture, Option, Rotary, Weight, linear, norm, table
from maxtrn.models.transformer import Transformer


def weights(shape: Shape) -> list[Weight]:
    """Lists where each of our arrays lies among the tensors of Transformers' GPT-NeoX."""
    layer = "gpt_neox.layers.{}"
    listed = [
        table("embedding", "gpt_neox.embed_in"),
        *norm("attention_norm", f"{layer}.input_layernorm"),
        *linear("attention.out", f"{layer}.attention.dense"),
        *norm("mlp_norm", f"{layer}.post_attention_layernorm"),
        *linear("mlp.up", f"{layer}.mlp.dense_h_to_4h"),
        *linear("mlp.down", f"{layer}.mlp.dense_4h_to_h"),
        *norm("norm", "gpt_neox.final_layer_norm"),
        table("head", "embed_out"),
        table("classifier", "score"),
    ]
    # One tensor holds the query, the key and the value of each head in turn.
    fused = f"{layer}.attention.query_key_value"
    for part, name in enumerate(("query", "key", "value")):
        listed += linear(f"attention.{name}", fused, part=part, parts=3, groups=shape.heads)
    return listed


class MegatronGPT(Transformer):
    """With rotary positions it is exported as GPT-NeoX, and with learned ones as GPT-2."""

    hugging_face = Architecture(
        model_type="gpt_neox",
        stem="GPTNeoX",
        prefix="gpt_neox.",
        options={
            **SIZES,
            "max_position_embeddings": Option("max_positions", 2048),
            "hidden_act": Option("activation", "gelu", UNGATED),
            "layer_norm_eps": Option("norm_eps", 1e-5),
            "attention_bias": Option("attention_bias", True),
            "use_parallel_residual": Option("parallel_residual", True),
            "tie_word_embeddings": Option("tie_embeddings", False),
            "hidden_dropout": Option("dropout", 0.0),
            "attention_dropout": Option("attention_dropout", 0.0),
        },
        weights=weights,
        rotary=Rotary(theta_key="rotary_emb_base", fraction=0.25, fraction_key="rotary_pct"),
        inert=("classifier_dropout", "is_decoder"),
        copies={"embed_out.weight": "gpt_neox.embed_in.weight", "lm_head.weight": "embed_out.weight"},
        buffers=r"\.attention\.(masked_)?bias$|rotary_emb\.inv_freq$",
    )

    @classmethod
    def exported_as(cls, shape: Shape) -> type[LanguageModel]:
        return cls if shape.rotary_fraction else GPT2
