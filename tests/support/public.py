"""The Python names that the manual shows. They are all that is promised, and any other may change.

`interface.yaml` pins their signatures, and `docs/reference.md` is made from their docstrings.
"""

import importlib
import inspect
import typing

_HOOKS = (
    "on_fit_start on_step_start on_gradients on_step_end on_epoch_end on_eval_start on_eval_end on_log on_save "
    "on_exception on_fit_end state_dict load_state_dict"
)
_LAYER = "__init__ __call__"

# Module -> name -> a class's promised members. A name that ends in `()` is the class of what that function returns.
PUBLIC = {
    "maxtrn": {
        "load_config": "",
        "default_config": "",
        "Trainer": "__init__ fit steps parameters gradients activations next_batch evaluate generate history save stop "
        "step state config layout tokenizer store",
        "Trainer.fit()": "steps loss val_loss val_bpb tokens_per_second train_seconds run_dir interrupted val_reward",
        "load": "",
        "load()": "logits generate evaluate evaluate_tasks config shape",
        "convert": "",
        "Report": "__init__ save results",
        "InputError": "",
        "TrainingError": "",
        "Callback": _HOOKS,
        "EarlyStopping": "__init__",
        "MLflow": "__init__",
        "WandB": "__init__",
        "register_model": "",
        "register_source": "",
        "register_objective": "",
        "register_optimizer": "",
        "register_reward": "",
        "register_schedule": "",
        "register_kernel": "",
        "LanguageModel": "__call__ losses classify",
        "Loss": "__init__ total weight metrics",
        "Layout": "create shard_batch",
        "ModelDef": "__init__",
        "TrainState": "step params frozen opt_state",
        "init_state": "",
        "make_train_step": "",
        "Compute": "__init__",
        "CheckpointStore": "__init__ save restore steps wait",
    },
    "maxtrn.lm_eval": {"MaxtrnLM": "__init__"},
    "maxtrn.objectives.pairs": {"reply_scores": "", "reply_lengths": "", "reference_scores": ""},
    "maxtrn.objectives.completions": {"completion_log_probabilities": ""},
    "maxtrn.layers": {
        "Linear": _LAYER,
        "Embedding": f"{_LAYER} logits",
        "RMSNorm": _LAYER,
        "LayerNorm": _LAYER,
        "Dropout": _LAYER,
        "Attention": _LAYER,
        "MLP": _LAYER,
        "SwiGLU": _LAYER,
        "MixtureOfExperts": _LAYER,
        "Stack": _LAYER,
        "parameter": "",
        "constrain": "",
        "probe": "",
        "report": "",
        "running_state": "",
        "record_statistic": "",
        "LayerConfig": "__init__ mixer mlp with_mixer",
        "MixerConfig": "build init_cache flops attention_sizes rotary",
        "MLPConfig": "build flops sizes",
        "AttentionConfig": "__init__",
        "DenseConfig": "__init__",
        "ExpertsConfig": "__init__",
        "RouterConfig": "__init__",
        "ClampedSwiGLU": "__init__",
        "DeltaNetConfig": "__init__",
        "RotaryConfig": "__init__ rotation_at",
        "Context": "positions segments is_token rotation",
    },
    "maxtrn.parallel.zigzag": {"to_zigzag": "", "from_zigzag": ""},
    "maxtrn.models.transformer": {
        "Transformer": "defaults hugging_face post_norm qkv_bias head_norm causal block accepts layer_configs "
        "weights_by_group"
    },
    "maxtrn.models.mapping": {
        "Architecture": "__init__",
        "Option": "__init__",
        "Rotary": "__init__",
        "Weight": "",
        "linear": "",
        "norm": "",
        "table": "",
        "SIZES": "",
        "UNGATED": "",
    },
    "maxtrn.config.presets": {"Shape": "vocab_size width layers labels"},
    "maxtrn.config.schema": {"OptimizerConfig": "", "PICKABLE": ""},
    "maxtrn.kernels.launch": {"launch": "", "nki_refusal": ""},
    "maxtrn.kernels.mlp": {"on_one_device": ""},
    "maxtrn.kernels.interpreter": {
        "install": "",
        "is_installed": "",
        "profile": "",
        "measure": "",
        "simulate_ranks": "",
        "target": "",
        "KernelError": "",
        "Report": "outputs instructions by_instruction sbuf_bytes psum_bytes sbuf_capacity psum_capacity estimate "
        "hbm_bytes dma_bytes matmul_flops transpose_flops",
        "Estimate": "busy_seconds assumed_seconds bound_engine bound_seconds lines",
    },
}


def names():
    """Each public name in full, with its value and its promised members."""
    for module, entries in PUBLIC.items():
        for name, members in entries.items():
            value = importlib.import_module(module)
            for part in name.removesuffix("()").split("."):
                value = getattr(value, part)
            if name.endswith("()"):
                value = typing.get_type_hints(value)["return"]
            yield f"{module}.{name}", value, members.split()


def has_member(cls, name):
    """Whether instances have it: from the class, as a declared field, or because the constructor sets it."""
    is_field = any(name in inspect.get_annotations(parent) for parent in cls.__mro__)
    constructor = getattr(cls.__init__, "__code__", None)
    return hasattr(cls, name) or is_field or (constructor is not None and name in constructor.co_names)
