"""EXAONE 4, added from outside the package: a family with a block of its own.

    maxtrn train configs/base.py run.imports=examples/own_block_family.py model.name=exaone4 run.dir=runs/exaone \
        model.layers=4 model.sliding_window=32 model.window_pattern=SSSL
    maxtrn convert runs/exaone my_exaone --import examples/own_block_family.py

It differs from Qwen3 in two ways. Its norms act on the outputs of attention and of the MLP, and not on their inputs.
And in a model with a sliding window, the layers that see the whole row have no rotary positions.
"""

from collections.abc import Mapping

import jax
from flax import nnx

import maxtrn
from maxtrn.config.presets import Shape
from maxtrn.layers import Context, LayerConfig, RMSNorm
from maxtrn.models.mapping import SIZES, Architecture, Option, Rotary, Weight, linear, norm, table
from maxtrn.models.transformer import Transformer


class Exaone4Block(nnx.Module):
    """One layer. `config` describes its attention and its MLP, and `shape` has the `model.*` settings."""

    def __init__(self, config: LayerConfig, shape: Shape, *, rngs: nnx.Rngs) -> None:
        self.attention = config.mixer.build(rngs)
        self.attention_norm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = config.mlp.build(rngs)
        self.mlp_norm = RMSNorm(shape.width, shape.norm_eps)

    def __call__(self, x: jax.Array, context: Context, cache: object) -> tuple[jax.Array, object]:
        attended, cache = self.attention(x, context, cache)
        x = x + self.attention_norm(attended)
        x = x + self.mlp_norm(self.mlp(x, context.is_token))
        return x, cache


def weights(shape: Shape) -> list[Weight]:
    """Lists where each of our arrays lies among Transformers' tensors. `{}` stands for the layer."""
    layer = "model.layers.{}"
    listed = [
        table("embedding", "model.embed_tokens"),
        *norm("attention.query_norm", f"{layer}.self_attn.q_norm"),
        *norm("attention.key_norm", f"{layer}.self_attn.k_norm"),
        *norm("attention_norm", f"{layer}.post_attention_layernorm"),
        *norm("mlp_norm", f"{layer}.post_feedforward_layernorm"),
        *norm("norm", "model.norm"),
        table("head", "lm_head"),
        table("classifier", "score"),
    ]
    for name in ("query", "key", "value", "out"):
        listed += linear(f"attention.{name}", f"{layer}.self_attn.{name[0]}_proj")
    for name in ("gate", "up", "down"):
        listed += linear(f"mlp.{name}", f"{layer}.mlp.{name}_proj")
    return listed


def layer_types(pattern: str, layers: int) -> list[str]:
    """Returns Transformers' name for each layer of a `model.window_pattern`, which ends on the last layer."""
    letters = (pattern * layers)[-layers:]
    return ["sliding_attention" if letter == "S" else "full_attention" for letter in letters]


def read_windows(config: Mapping) -> dict:
    """Returns the `model.window_pattern` of a `config.json`."""
    layers = config["num_hidden_layers"]
    theirs = config.get("sliding_window_pattern", 4)  # A period, or letters for local and global, as in LLLG.
    if config.get("sliding_window", 4096) is None:
        return {}
    types = config.get("layer_types")
    if types is None:
        types = ["sliding_attention" if (layer + 1) % theirs else "full_attention" for layer in range(layers)]
    short_pattern = "".join("S" if letter == "L" else "L" for letter in str(theirs))
    if layer_types(short_pattern, layers) == types:
        return {"window_pattern": short_pattern}
    return {"window_pattern": "".join("S" if name == "sliding_attention" else "L" for name in types)}


def write_windows(shape: Shape) -> dict:
    """The inverse of `read_windows`."""
    pattern = shape.window_pattern if shape.sliding_window else "L"
    theirs = "".join("L" if letter == "S" else "G" for letter in pattern)
    return {"sliding_window_pattern": theirs, "layer_types": layer_types(pattern, shape.layers)}


@maxtrn.register_model("exaone4")
class Exaone4(Transformer):
    block = Exaone4Block
    head_norm = True
    hugging_face = Architecture(
        model_type="exaone4",
        stem="Exaone4",
        prefix="model.",
        options={
            **SIZES,
            "num_key_value_heads": Option("kv_heads", 32),
            "head_dim": Option("head_dim", None),
            "hidden_act": Option("activation", "silu", {"silu": "swiglu"}),
            "max_position_embeddings": Option("max_positions", 2048),
            "rms_norm_eps": Option("norm_eps", 1e-5),
            "sliding_window": Option("sliding_window", 4096, null=0),
            "tie_word_embeddings": Option("tie_embeddings", False),
            "attention_dropout": Option("attention_dropout", 0.0),
        },
        weights=weights,
        rotary=Rotary(),
        inert=("sliding_window_pattern", "layer_types"),  # `read` takes these.
        copies={"lm_head.weight": "model.embed_tokens.weight"},
        read=read_windows,
        write=write_windows,
    )

    @classmethod
    def layer_configs(cls, shape: Shape) -> list[LayerConfig]:
        layers = super().layer_configs(shape)
        if not shape.sliding_window:
            return layers
        return [layer if layer.mixer.window else layer.with_mixer(rotary=None) for layer in layers]
