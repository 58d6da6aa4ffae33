"""Translates the model of a Primus job: Megatron's architecture, the router's losses, and the tokenizer."""

import re

from maxtrn.config.dialects import megatron_args
from maxtrn.config.dialects.arguments import unquoted
from maxtrn.config.dialects.families import drop_family_defaults
from maxtrn.config.dialects.job import ForeignJob
from maxtrn.config.dialects.vocabulary import set_gpt2_tokenizer, set_tokenizer

_MOCK_VOCABULARY = 131_072
# Features that Primus's presets leave off although the published models have them: (preset's name, key, feature).
_PUBLISHED_FEATURES = (
    (r"llama3\.[123]", "use_rope_scaling", "scaled rotary positions"),
    (r"qwen2", "add_qkv_bias", "biases on its queries, keys and values"),
    (r"qwen3", "qk_layernorm", "norms on its queries and keys"),
)


def set_model(job: ForeignJob, *, has_mock_data: bool) -> None:
    """Set `model.*` and the tokenizer. `data.seq_len` must already be set."""
    model = megatron_args.read_model(job, default_max_positions=job.settings["data.seq_len"])
    job.set("model", **model)
    if model["experts"]:
        _set_router(job)
    else:
        for key in job.values:
            if key.startswith("moe_"):
                job.skip(key, "the model has no experts")
    _set_tokenizer(job, has_mock_data)
    drop_family_defaults(job)

    preset = job.get("model", str, "")
    for pattern, key, feature in _PUBLISHED_FEATURES:
        if re.match(pattern, preset) and not unquoted(job.values.get(key)):
            job.note(f"The published model has {feature}, but {preset} leaves {key} off. maxtrn follows the file.")


def _set_router(job: ForeignJob) -> None:
    layers = job.settings["model.layers"]
    balance_weight = job.get("moe_aux_loss_coeff", float, 0.0)
    has_balancing_loss = {"aux_loss": True, "seq_aux_loss": True, "none": False}
    if not job.choose("moe_router_load_balancing_type", has_balancing_loss, "aux_loss"):
        balance_weight = 0.0
    job.set(
        "model",
        capacity_factor=job.get("moe_expert_capacity_factor", float),
        balance_weight=balance_weight * layers,
        router_z_weight=job.get("moe_z_loss_coeff", float, 0.0) * layers,
    )
    if balance_weight:
        job.note(
            f"Megatron sums the router's losses over {layers} layers and maxtrn averages them, so they weigh more."
        )
    if "model.capacity_factor" in job.settings and job.get("moe_token_drop_policy", str, "probs") != "position":
        job.refuse("moe_token_drop_policy", "an expert that is full drops the latest tokens, as with position")


def _set_tokenizer(job: ForeignJob, has_mock_data: bool) -> None:
    size = job.get("padded_vocab_size", int) or job.get("vocab_size", int)
    name = job.location("tokenizer_model")
    if has_mock_data and not size:
        size = _MOCK_VOCABULARY
        if "model.vocab_size" not in job.our_overrides:
            job.note(f"With mock_data and no vocab_size, Primus's vocabulary is {size:,}, and so is maxtrn's.")
    kind = job.raw("tokenizer_type")
    if kind == "GPT2BPETokenizer":
        set_gpt2_tokenizer(job, job.location("vocab_file"), size)
    else:
        set_tokenizer(job, None if kind == "NullTokenizer" else name, size)
