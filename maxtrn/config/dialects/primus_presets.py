"""The values of Primus's most common presets, so that a job can be translated without a checkout of Primus.

Keys that a preset leaves at Megatron's default are left out.
"""

from typing import Any

_TRAINER = {
    "seed": 1234,
    "bf16": True,
    "optimizer": "adam",
    "lr_decay_style": "cosine",
    "min_lr": 0.0,
    "clip_grad": 1.0,
    "adam_beta1": 0.9,
    "adam_eps": 1e-8,
    "train_iters": 1000,
    "log_interval": 1,
    "disable_tensorboard": True,
    "finetune": True,
    "use_distributed_optimizer": True,
}
MODULES: dict[str, dict[str, Any]] = {
    "pre_trainer": {
        **_TRAINER,
        "micro_batch_size": 2,
        "global_batch_size": 16,
        "seq_length": 1024,
        "lr": 2e-5,
        "lr_warmup_iters": 40,
        "weight_decay": 0.0,
        "adam_beta2": 0.999,
        "eval_iters": 0,
        "eval_interval": 1000,
        "save_interval": 1000,
    },
    "sft_trainer": {
        **_TRAINER,
        "micro_batch_size": 1,
        "global_batch_size": 128,
        "seq_length": 2048,
        "lr": 1e-5,
        "lr_warmup_iters": 50,
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "eval_iters": 10,
        "eval_interval": 50,
        "save_interval": 100,
        "stage": "sft",
        "sft_dataset_name": "tatsu-lab/alpaca",
        "sft_conversation_format": "alpaca",
    },
}

_LLAMA = {
    "swiglu": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "untie_embeddings_and_output_weights": True,
    "sequence_parallel": True,
    "max_position_embeddings": 4096,
}
_LLAMA3 = {"rotary_base": 500_000, "max_position_embeddings": 8192}
_LLAMA3_1 = {**_LLAMA3, "max_position_embeddings": 131_072}
_QWEN = {"rotary_base": 1_000_000, "max_position_embeddings": 131_072, "norm_epsilon": 1e-6, "init_method_std": 0.008}
_QWEN_MOE = {**_QWEN, "num_experts": 128, "moe_router_topk": 8, "qk_layernorm": True, "kv_channels": 128}
_MIXTRAL = {"rotary_base": 1_000_000, "init_method_std": 0.01, "num_experts": 8, "moe_aux_loss_coeff": 0.01}


def _model(tokenizer: str, layers: int, width: int, mlp: int, heads: int, groups: int, **more: Any) -> dict[str, Any]:
    """Return the arguments of a model with Llama's blocks. `groups` is the number of key and value heads."""
    sizes = {"num_layers": layers, "hidden_size": width, "ffn_hidden_size": mlp, "num_attention_heads": heads}
    grouped = {"group_query_attention": True, "num_query_groups": groups} if groups < heads else {}
    return {**_LLAMA, "tokenizer_model": tokenizer, **sizes, **grouped, **more}


MODELS = {
    "llama2_7B": _model("meta-llama/Llama-2-7b-hf", 32, 4096, 11_008, 32, 32),
    "llama2_13B": _model("meta-llama/Llama-2-13b-hf", 40, 5120, 13_824, 40, 40),
    "llama2_70B": _model("meta-llama/Llama-2-70b-hf", 80, 8192, 28_672, 64, 8),
    "llama3_8B": _model("meta-llama/Meta-Llama-3-8B", 32, 4096, 14_336, 32, 8, **_LLAMA3),
    "llama3_70B": _model("meta-llama/Meta-Llama-3-70B", 80, 8192, 28_672, 64, 8, **_LLAMA3),
    "llama3.1_8B": _model("meta-llama/Llama-3.1-8B", 32, 4096, 14_336, 32, 8, **_LLAMA3_1),
    "llama3.1_70B": _model("meta-llama/Llama-3.1-70B", 80, 8192, 28_672, 64, 8, **_LLAMA3_1),
    "llama3.1_405B": _model("meta-llama/Llama-3.1-405B", 126, 16_384, 53_248, 128, 8, **_LLAMA3),
    "llama3.2_1B": _model("meta-llama/Meta-Llama-3.2-1B", 16, 2048, 8192, 32, 8, **_LLAMA3),
    "llama3.2_3B": _model("meta-llama/Meta-Llama-3.2-3B", 28, 3072, 8192, 24, 8, **_LLAMA3),
    "llama3.3_70B": _model("meta-llama/Llama-3.3-70B-Instruct", 80, 8192, 28_672, 64, 8, **_LLAMA3_1),
    "mixtral_8x7B_v0.1": _model("mistralai/Mixtral-8x7B-v0.1", 32, 4096, 14_336, 32, 8, **_MIXTRAL),
    "mixtral_8x22B_v0.1": _model(
        "mistralai/Mixtral-8x22B-v0.1", 56, 6144, 16_384, 48, 8, **_MIXTRAL, max_position_embeddings=65_536
    ),
    "qwen2.5_3B": _model("Qwen/Qwen2.5-3B", 36, 2048, 11_008, 16, 2, **_QWEN),
    "qwen2.5_7B": _model("Qwen/Qwen2.5-7B", 28, 3584, 18_944, 28, 4, **_QWEN),
    "qwen2.5_14B": _model("Qwen/Qwen2.5-14B", 48, 5120, 13_824, 40, 8, **_QWEN),
    "qwen2.5_32B": _model("Qwen/Qwen2.5-32B", 64, 5120, 27_648, 40, 8, **_QWEN),
    "qwen2.5_72B": _model("Qwen/Qwen2.5-72B", 80, 8192, 29_568, 64, 8, **_QWEN),
    "qwen3_4B": _model("Qwen/Qwen3-4B", 36, 2560, 9728, 32, 8, **_QWEN),
    "qwen3_8B": _model("Qwen/Qwen3-8B", 36, 4096, 12_288, 32, 8, **_QWEN),
    "qwen3_14B": _model("Qwen/Qwen3-14B", 40, 5120, 17_408, 40, 8, **_QWEN),
    "qwen3_32B": _model("Qwen/Qwen3-32B", 64, 5120, 25_600, 64, 8, **_QWEN),
    "qwen3_30B_A3B": _model("Qwen/Qwen3-30B-A3B", 48, 2048, 768, 32, 4, **_QWEN_MOE),
    "qwen3_235B_A22B": _model("Qwen/Qwen3-235B-A22B", 94, 4096, 1536, 64, 4, **_QWEN_MOE),
}
