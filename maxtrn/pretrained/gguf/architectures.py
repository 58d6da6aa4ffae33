"""Describes a model's family and sizes to llama.cpp, and says how its tensors differ from Transformers'."""

import dataclasses

import gguf
import numpy as np

from maxtrn.config.model.rope import ORIGINAL_LENGTH, kind_of_scaling
from maxtrn.config.presets import Shape
from maxtrn.errors import InputError, listing
from maxtrn.layers import AttentionConfig
from maxtrn.layers.rotary import RotaryConfig
from maxtrn.logs import log

# By Transformers' `model_type`.
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
# llama.cpp knows Gemma 3 27B by its layers, and divides its scores by the root of `width / heads`.
_GEMMA_27B_LAYERS = 62
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


@dataclasses.dataclass(frozen=True)
class Description:
    """A model as llama.cpp is to see it.

    Attributes:
        architecture: One of `ARCHITECTURES`.
        shape: The model's sizes.
        layers: The attention of each layer.
    """

    architecture: gguf.MODEL_ARCH
    shape: Shape
    layers: list[AttentionConfig]

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        """Adds the sizes, or refuses a setting that llama.cpp would not follow."""
        shape = self.shape
        is_gemma = self.architecture is gguf.MODEL_ARCH.GEMMA3
        if shape.activation != ("geglu" if is_gemma else "swiglu"):
            raise self._unsupported(f"model.activation={shape.activation}")
        if shape.attention_bias and self.architecture is not gguf.MODEL_ARCH.LLAMA:
            raise self._unsupported("model.attention_bias")
        if self.architecture is gguf.MODEL_ARCH.QWEN2 and shape.head_dim * shape.heads != shape.width:
            raise self._unsupported(f"model.head_dim={shape.head_dim}, but only model.width / model.heads")
        writer.add_vocab_size(shape.vocab_size)
        writer.add_block_count(shape.layers)
        writer.add_embedding_length(shape.width)
        writer.add_feed_forward_length(shape.mlp_width)
        writer.add_head_count(shape.heads)
        writer.add_head_count_kv(shape.kv_heads)
        writer.add_key_length(shape.head_dim)
        writer.add_value_length(shape.head_dim)
        writer.add_layer_norm_rms_eps(shape.norm_eps)
        if shape.logit_cap:
            writer.add_final_logit_softcapping(shape.logit_cap)
        self._add_positions(writer)

        context = shape.max_positions
        window = min((layer.window for layer in self.layers if layer.window), default=context)
        if is_gemma:
            self._add_gemmas_windows(writer)
        elif window < context:
            log.info(
                f"llama.cpp has no sliding window for this family. The file's context is the window's {window:,} "
                "tokens, within which it makes no difference."
            )
            context = window
        writer.add_context_length(context)

    def computed_tensors(self) -> dict[str, np.ndarray]:
        """Returns the tensors that are no weights: under Llama 3's scaling, the divisor of each rotary frequency."""
        if kind_of_scaling(self.shape.rope_scaling) != "llama3":
            return {}
        plain = RotaryConfig(self.shape.head_dim, self.shape.rope_theta)
        scaled = RotaryConfig.scaled(plain.width, plain.theta, self.shape.rope_scaling)
        return {"rope_freqs.weight": plain.frequencies() / scaled.frequencies()}

    def converted(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns the fp32 `values` of a tensor of Transformers' as llama.cpp's tensor `name` holds them."""
        shape = self.shape
        if self.architecture is gguf.MODEL_ARCH.LLAMA and (".attn_q." in name or ".attn_k." in name):
            # Transformers rotates a head's two halves against each other, and llama.cpp its neighbouring values.
            by_half = values.reshape(-1, 2, shape.head_dim // 2, *values.shape[1:])
            return by_half.swapaxes(1, 2).reshape(values.shape)
        if self.architecture is gguf.MODEL_ARCH.GEMMA3 and name.endswith("norm.weight"):
            values = values + 1
            if ".attn_q_norm." in name:  # A file cannot give the factor on the scores, so the queries make up for it.
                assumed = shape.width // shape.heads if shape.layers == _GEMMA_27B_LAYERS else shape.head_dim
                values *= (self.layers[0].scale or shape.head_dim**-0.5) * assumed**0.5
        return values

    def _add_positions(self, writer: gguf.GGUFWriter) -> None:
        scaling = self.shape.rope_scaling
        kind = kind_of_scaling(scaling)
        writer.add_rope_dimension_count(self.shape.head_dim)
        writer.add_rope_freq_base(self.shape.rope_theta)
        if kind == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(scaling["factor"])
        elif kind == "yarn" and self.architecture is not gguf.MODEL_ARCH.GEMMA3:
            usual = _USUAL_YARN | {key: scaling[key] for key in ("rope_type", "factor", ORIGINAL_LENGTH)}
            if unusual := [key for key, value in scaling.items() if usual.get(key) != value]:
                raise self._unsupported(f"{listing(unusual)} in model.rope_scaling")
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(scaling["factor"])
            writer.add_rope_scaling_orig_ctx_len(scaling[ORIGINAL_LENGTH])
        elif kind != "default" and (kind, self.architecture) != ("llama3", gguf.MODEL_ARCH.LLAMA):
            raise self._unsupported(f"model.rope_scaling of the kind {kind!r}")

    def _add_gemmas_windows(self, writer: gguf.GGUFWriter) -> None:
        """There, the last layer of each period sees everything, and the others have the window."""
        has_window = [bool(layer.window) for layer in self.layers]
        if not any(has_window):
            return
        if all(has_window):  # llama.cpp would load the file, and then abort.
            raise self._unsupported("model.window_pattern that gives every layer a window")
        period = has_window.index(False) + 1
        if has_window != [(index + 1) % period != 0 for index in range(len(has_window))]:
            raise self._unsupported(f"model.window_pattern={self.shape.window_pattern}")
        writer.add_sliding_window(self.shape.sliding_window)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(self.shape.window_rope_theta or self.shape.rope_theta)

    def _unsupported(self, setting: str) -> InputError:
        return InputError(f"llama.cpp's {gguf.MODEL_ARCH_NAMES[self.architecture]} has no {setting}. Use --format hf.")
