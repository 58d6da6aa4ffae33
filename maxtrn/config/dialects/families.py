"""Finds the model family for an architecture that another tool describes only by its features.

The families' classes say the same things, but they import JAX, and a translation must not.
"""

from maxtrn.config.dialects.arguments import Arguments
from maxtrn.config.dialects.job import ForeignJob
from maxtrn.config.fields import SettingValues
from maxtrn.config.presets import lookup

# A reader of the recipe looks for these, and a checkpoint that holds no shape needs the last three.
_ALWAYS_WRITTEN = ("layers", "width", "mlp_width", "heads", "rope_theta", "norm_eps")


def choose_family(
    model: SettingValues, *, qkv_bias: bool = False, qk_norm: bool = False, scales_gates: bool = True
) -> SettingValues:
    """Return the `name` of the family that can be this model, and `qk_norm` if the family does not imply it.

    Args:
        model: The `model.*` settings, by name.
        qkv_bias: Whether queries, keys and values have biases while attention's output has none.
        qk_norm: Whether each head's queries and keys are normalised.
        scales_gates: Whether the gates of a token's experts are scaled to a sum of 1.
    """
    has_llama_blocks = (model["norm"], model["activation"], model["rotary_fraction"]) == ("rms", "swiglu", 1)
    if qkv_bias:
        family = "qwen2"
    elif model.get("experts") and scales_gates:
        family = "mixtral"
    elif qk_norm:
        return {"name": "qwen3"}
    elif has_llama_blocks:
        family = "mistral" if model.get("sliding_window") else "llama"
    else:
        family = "megatron_gpt"
    return {"name": family, "qk_norm": True} if qk_norm else {"name": family}


def check_gates(args: Arguments, key: str, top_k: int, *, scales_gates: bool, qkv_bias: bool = False) -> None:
    """Refuse `key` if no family treats gates in this way. All scale several gates, and only Mixtral a lone gate."""
    if top_k > 1 and not scales_gates:
        args.refuse(key, "the gates of a token's experts are always scaled to a sum of 1")
    if top_k == 1 and scales_gates and qkv_bias:
        args.refuse(key, "with biases on queries, keys and values alone, a lone gate is never scaled to 1")


def model_settings(job: ForeignJob) -> SettingValues:
    """Return the job's `model.*` settings so far, by name."""
    return {key.removeprefix("model."): value for key, value in job.settings.items() if key.startswith("model.")}


def drop_family_defaults(job: ForeignJob) -> None:
    """Remove the model settings that the job's family implies, so that a recipe written from the job is short."""
    model = model_settings(job)
    _, defaults = lookup(model.pop("name"))
    implied = {**defaults, "kv_heads": model["heads"]}
    if model["width"] % model["heads"] == 0:
        implied["head_dim"] = model["width"] // model["heads"]
    overridden = job.overridden_settings()
    for name, value in model.items():
        # Such a checkpoint cannot tell a window, or an activation with no gate, either.
        is_kept = name in _ALWAYS_WRITTEN or (name in ("sliding_window", "activation") and value not in (0, "swiglu"))
        if value == implied.get(name) and not is_kept and f"model.{name}" not in overridden:
            job.family_defaults[name] = job.settings.pop(f"model.{name}")
