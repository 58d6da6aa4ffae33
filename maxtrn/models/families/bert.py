"""BERT: an encoder of post-norm blocks, with a head for masked tokens or a pooler and a classifier."""

import jax
import jax.numpy as jnp
from flax import nnx

from maxtrn.config.presets import Shape
from maxtrn.layers import Linear, constrain, parameter
from maxtrn.layers.mlp import ACTIVATIONS
from maxtrn.models.mapping import SIZES, UNGATED, Architecture, Option, Weight, linear, norm, table
from maxtrn.models.transformer import Head, Transformer, make_norm


def weights(shape: Shape) -> list[Weight]:
    """Lists where each of our arrays lies among the tensors of Transformers' BERT."""
    layer = "bert.encoder.layer.{}"
    listed = [
        table("embedding", "bert.embeddings.word_embeddings"),
        table("positions", "bert.embeddings.position_embeddings"),
        table("token_types", "bert.embeddings.token_type_embeddings"),
        *norm("norm", "bert.embeddings.LayerNorm"),
        *linear("attention.out", f"{layer}.attention.output.dense"),
        *norm("attention_norm", f"{layer}.attention.output.LayerNorm"),
        *linear("mlp.up", f"{layer}.intermediate.dense"),
        *linear("mlp.down", f"{layer}.output.dense"),
        *norm("mlp_norm", f"{layer}.output.LayerNorm"),
        *linear("transform", "cls.predictions.transform.dense"),
        *norm("transform_norm", "cls.predictions.transform.LayerNorm"),
        Weight("head_bias", "cls.predictions.bias"),
        *linear("pooler", "bert.pooler.dense"),
        table("classifier", "classifier"),
        Weight("classifier_bias", "classifier.bias"),
    ]
    for name in ("query", "key", "value"):
        listed += linear(f"attention.{name}", f"{layer}.attention.self.{name}")
    return listed


class Bert(Transformer):
    """An encoder. Its head transforms the hidden states before the tied table, and adds a bias to the logits."""

    causal = False
    post_norm = True
    heads = (*Transformer.heads, "transform", "transform_norm", "head_bias", "pooler", "classifier_bias")
    hugging_face = Architecture(
        model_type="bert",
        stem="Bert",
        prefix="bert.",
        language_models=("ForMaskedLM", "ForPreTraining"),
        options={
            **SIZES,
            "max_position_embeddings": Option("max_positions", 512),
            "type_vocab_size": Option("token_types", 2),
            "hidden_act": Option("activation", "gelu", UNGATED),
            "layer_norm_eps": Option("norm_eps", 1e-12),
            "hidden_dropout_prob": Option("dropout", 0.1),
            "attention_probs_dropout_prob": Option("attention_dropout", 0.1),
            "classifier_dropout": Option("classifier_dropout", None),
        },
        weights=weights,
        fixed={"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True},
        inert=(
            "directionality",
            "pooler_type",
            "pooler_fc_size",
            "pooler_size_per_head",
            "pooler_num_attention_heads",
            "pooler_num_fc_layers",
        ),
        copies={
            "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
            "cls.predictions.decoder.bias": "cls.predictions.bias",
        },
        buffers=r"\.position_ids$",
        other_heads=r"^cls\.seq_relationship\.",
    )

    def __init__(self, shape: Shape, *, rngs: nnx.Rngs) -> None:
        super().__init__(shape, rngs=rngs)
        # Each of the two heads starts with a dense layer.
        dense = Linear(shape.width, shape.width, ("embed", None), rngs=rngs, std=shape.init_std, bias=True)
        if shape.labels:
            self.pooler = dense
            self.classifier_bias = parameter(jnp.zeros(len(shape.labels)), (None,))
        else:
            self.transform = dense
            self.activation = shape.activation
            self.transform_norm = make_norm(shape)
            self.head_bias = parameter(jnp.zeros(shape.vocab_size), ("vocab",))

    def apply_head(self, hidden: jax.Array) -> Head:
        hidden = ACTIVATIONS[self.activation](self.transform(hidden))
        hidden = self.transform_norm(constrain(hidden, "batch", "residual", "embed"))
        return super().apply_head(hidden)._replace(bias=self.head_bias[...])

    def apply_classifier(self, pooled: jax.Array) -> Head:
        pooled = jnp.tanh(self.pooler(pooled))
        return super().apply_classifier(pooled)._replace(bias=self.classifier_bias[...])
