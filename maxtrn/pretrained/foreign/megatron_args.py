"""The `args` in a Megatron-LM checkpoint and our `model.*` settings, each from the other."""

from collections.abc import Mapping
from typing import Any

from maxtrn.config.fields import Resume, check_value
from maxtrn.config.presets import Shape
from maxtrn.config.rope import llama3_scaling
from maxtrn.config.schema import FIELDS
from maxtrn.errors import InputError

# Theirs -> ours, and its default there.
_SAME: dict[str, tuple[str, Any]] = {
    "num_layers": ("layers", None),
    "hidden_size": ("width", None),
    "num_attention_heads": ("heads", None),
    "ffn_hidden_size": ("mlp_width", None),
    "kv_channels": ("head_dim", None),
    "max_position_embeddings": ("max_positions", 0),
    "norm_epsilon": ("norm_eps", 1e-5),
    "rotary_base": ("rope_theta", 10_000),
    "init_method_std": ("init_std", 0.02),
    "hidden_dropout": ("dropout", 0.0),
    "attention_dropout": ("attention_dropout", 0.0),
}
# Each changes what the model computes. Those that add weights are refused by the weights' names too.
_ONLY: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("quick_geglu", "multi_latent_attention", "qk_l2_norm", "use_mup"), (False,)),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "attention_output_gate"), (False,)),
    **dict.fromkeys(("softmax_scale", "no_rope_freq", "window_attn_skip_freq", "activation_func_clamp_value"), ()),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_router_group_topk", "mtp_num_layers"), (0,)),
    **{"softmax_type": ("vanilla",), "glu_linear_offset": (0,), "moe_router_score_function": ("softmax",)},
    **{"moe_router_topk_scaling_factor": (1,), "moe_apply_probs_on_input": (False,)},
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    "position_embedding_type": ("rope", "learned_absolute"),
    "normalization": ("RMSNorm", "LayerNorm"),
}


def _plain(value: Any) -> Any:
    """`value` if it can be shown and compared at little cost."""
    return value if value is None or type(value) in (bool, int, float, str) else f"<{type(value).__name__}>"


def has_shape(args: Mapping[str, Any]) -> bool:
    return all(args.get(key) is not None for key in ("num_layers", "hidden_size", "num_attention_heads"))


def read_args(args: Mapping[str, Any]) -> dict[str, Any]:
    """The `model.*` settings that `args` stand for, but for the vocabulary."""

    def get(key: str, default: Any = None) -> Any:
        return default if args.get(key) is None else _plain(args[key])

    def setting(key: str, ours: str, default: Any = None) -> Any:
        return check_value(key, FIELDS[f"model.{ours}"], get(key, default))

    for key, known in _ONLY.items():
        for value in args[key] if isinstance(args.get(key), list) and known else [args.get(key)]:
            if value is not None and _plain(value) not in known:
                raise InputError(f"{key} is {_plain(value)!r:.80}, which maxtrn does not implement.")
    settings = {ours: setting(key, ours, default) for key, (ours, default) in _SAME.items()}
    settings["norm_eps"] = setting("layernorm_epsilon", "norm_eps", settings["norm_eps"])
    has_bias, window = bool(get("add_bias_linear", not get("disable_bias_linear"))), args.get("window_size")
    is_rotary = get("position_embedding_type") == "rope" or get("use_rotary_position_embeddings")
    # Its fused kernel is the approximate GELU.
    is_tanh = get("openai_gelu") or (has_bias and get("bias_gelu_fusion"))
    ungated = "relu2" if get("squared_relu") else "gelu_tanh" if is_tanh else "gelu"
    settings |= {
        "kv_heads": setting("num_query_groups", "kv_heads") if get("group_query_attention", True) else None,
        "tie_embeddings": not get("untie_embeddings_and_output_weights"),
        "norm": "rms" if get("normalization") == "RMSNorm" else "layer",
        "activation": "swiglu" if get("swiglu") else ungated,
        "rotary_fraction": setting("rotary_percent", "rotary_fraction", 1.0) if is_rotary else 0.0,
        "attention_bias": has_bias,
        "mlp_bias": has_bias,
        "experts": setting("num_experts", "experts", 0),
        "sliding_window": 0,
    }
    if window is not None:
        if not isinstance(window, tuple | list) or [type(side) for side in window] != [int, int] or window[1] > 0:
            raise InputError("window_size is not (N, 0), the only kind that maxtrn implements.")
        settings["sliding_window"] = max(0, window[0] + 1)  # Theirs does not count the token itself.
    if is_rotary and get("use_rope_scaling"):
        settings["rope_scaling"] = llama3_scaling(get("rope_scaling_factor", 8.0))
    if is_rotary and (factor := get("rotary_seq_len_interpolation_factor")):
        if "rope_scaling" in settings:
            raise InputError("it scales its rotary frequencies in two ways, which maxtrn does not implement.")
        settings["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    if settings["experts"]:
        settings["mlp_width"] = setting("moe_ffn_hidden_size", "mlp_width", settings["mlp_width"])
        settings["experts_per_token"] = setting("moe_router_topk", "experts_per_token", 2)
    family = _family(settings, get)
    return {**settings, "name": family, "qk_norm": bool(get("qk_layernorm")) and family != "qwen3"}


def _family(settings: Mapping[str, Any], get: Any) -> str:
    qwen = "qwen2" if get("add_qkv_bias") and not settings["mlp_bias"] else "qwen3" if get("qk_layernorm") else None
    if get("qk_layernorm") and settings["norm"] != "rms":
        raise InputError("qk_layernorm with LayerNorm is not what maxtrn implements: its heads' norms are RMSNorm.")
    if settings["experts"]:
        # Only Mixtral scales a lone gate to 1, and every family scales several to a sum of 1.
        is_lone, is_scaled = settings["experts_per_token"] == 1, not get("moe_router_pre_softmax")
        if (is_lone and is_scaled and qwen) or not (is_lone or is_scaled):
            raise InputError(f"moe_router_pre_softmax is {not is_scaled}, which maxtrn does not implement here.")
        return qwen or ("mixtral" if is_scaled else "llama")
    if qwen or settings["sliding_window"]:
        return qwen or "mistral"
    return "llama" if (settings["norm"], settings["activation"]) == ("rms", "swiglu") else "megatron_gpt"


def write_args(shape: Shape, family: Any) -> dict[str, Any]:
    """The `args` of a model of the class `family`, or an error if reading them would give another model."""
    scaling, is_lone = shape.rope_scaling, shape.experts_per_token == 1
    args = {key: getattr(shape, ours) for key, (ours, _) in _SAME.items()} | {
        "layernorm_epsilon": shape.norm_eps,
        "rotary_base": int(shape.rope_theta),
        "vocab_size": shape.vocab_size,
        "group_query_attention": shape.kv_heads != shape.heads,
        "num_query_groups": shape.kv_heads,
        "untie_embeddings_and_output_weights": not shape.tie_embeddings,
        "normalization": "RMSNorm" if shape.norm == "rms" else "LayerNorm",
        "swiglu": shape.activation == "swiglu",
        "squared_relu": shape.activation == "relu2",
        "bias_gelu_fusion": shape.activation == "gelu_tanh",
        "position_embedding_type": "rope" if shape.rotary_fraction else "learned_absolute",
        "add_position_embedding": True,
        "rotary_percent": shape.rotary_fraction or 1.0,
        "rotary_interleaved": False,
        "use_rope_scaling": scaling.get("rope_type") == "llama3",
        "rope_scaling_factor": scaling.get("factor", 8.0),
        "rotary_seq_len_interpolation_factor": scaling["factor"] if scaling.get("rope_type") == "linear" else None,
        "add_bias_linear": shape.mlp_bias,
        "add_qkv_bias": shape.attention_bias or family.qkv_bias,
        "qk_layernorm": family.head_norm or shape.qk_norm,
        "window_size": (shape.sliding_window - 1, 0) if shape.sliding_window else None,
        "num_experts": shape.experts or None,
        "moe_ffn_hidden_size": shape.mlp_width if shape.experts else None,
        "moe_router_topk": shape.experts_per_token,
        "moe_router_pre_softmax": bool(shape.experts) and is_lone and not family.scales_lone_gate,
    }
    read = Shape.of({**read_args(args), "vocab_size": shape.vocab_size})
    idle = {"name", "init_from", "zero_init", "qk_norm", "ngram_rows"}
    idle |= set() if shape.experts else {"experts_per_token"}
    idle |= set() if shape.sliding_window else {"window_pattern"}
    idle |= set() if scaling.get("factor") else {"rope_scaling"}
    fixed = [key for key in vars(shape) if FIELDS[f"model.{key}"].metadata["rules"].resume is Resume.FIXED]
    if lost := [key for key in fixed if key not in idle and getattr(shape, key) != getattr(read, key)]:
        settings = ", ".join(f"model.{key}={getattr(shape, key)}" for key in lost)
        raise InputError(f"Megatron-LM's GPT cannot have {settings}, so this model cannot be written for it.")
    return args
