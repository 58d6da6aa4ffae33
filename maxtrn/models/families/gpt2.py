"""GPT-2: learned positions, LayerNorm, GELU, and biases everywhere."""

from maxtrn.config.presets import Shape
from maxtrn.models.mapping import UNGATED, Architecture, Option, Weight, linear, norm, table
from maxtrn.models.transformer import Transformer


def weights(shape: Shape) -> list[Weight]:
    """Lists where each of our arrays lies among the tensors of Transformers' GPT-2."""
    layer = "transformer.h.{}"
    # Its matrices are `Conv1D` modules. They are `[inputs, outputs]`, as ours are, so none is transposed.
    listed = [
        table("embedding", "transformer.wte"),
        table("positions", "transformer.wpe"),
        *norm("attention_norm", f"{layer}.ln_1"),
        *linear("attention.out", f"{layer}.attn.c_proj", transposed=False),
        *norm("mlp_norm", f"{layer}.ln_2"),
        *linear("mlp.up", f"{layer}.mlp.c_fc", transposed=False),
        *linear("mlp.down", f"{layer}.mlp.c_proj", transposed=False),
        *norm("norm", "transformer.ln_f"),
        table("head", "lm_head"),
        table("classifier", "score"),
    ]
    for part, name in enumerate(("query", "key", "value")):
        listed += linear(f"attention.{name}", f"{layer}.attn.c_attn", transposed=False, part=part, parts=3)
    return listed


class GPT2(Transformer):
    """The default block. Its settings in `config/presets.py` are what make it GPT-2."""

    hugging_face = Architecture(
        model_type="gpt2",
        stem="GPT2",
        prefix="transformer.",
        language_models=("LMHeadModel",),
        options={
            "vocab_size": Option("vocab_size"),
            "n_embd": Option("width"),
            "n_inner": Option("mlp_width", None),
            "n_layer": Option("layers"),
            "n_head": Option("heads"),
            "n_positions": Option("max_positions", 1024),
            "activation_function": Option("activation", "gelu_new", UNGATED),
            "layer_norm_epsilon": Option("norm_eps", 1e-5),
            "initializer_range": Option("init_std", 0.02),
            "tie_word_embeddings": Option("tie_embeddings", True),
            "resid_pdrop": Option("dropout", 0.1),
            "embd_pdrop": Option("embedding_dropout", 0.1),
            "attn_pdrop": Option("attention_dropout", 0.1),
        },
        weights=weights,
        fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        inert=(
            "n_ctx",
            "reorder_and_upcast_attn",
            "summary_type",
            "summary_use_proj",
            "summary_activation",
            "summary_proj_to_labels",
            "summary_first_dropout",
        ),
        copies={"lm_head.weight": "transformer.wte.weight"},
        buffers=r"\.attn\.(masked_)?bias$",
    )
