"""The sample jobs of other tools, and the overrides that shrink one for a CPU."""

import json

from helpers import TEXTS, sample_path, write_jsonl
from maxtrn.config.loading import load_foreign

_SMALL_HF = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def samples():
    folders = {"nxdt": "*.yaml", "nemo": "*.yaml", "primus": "examples/**/*.yaml"}
    return [path for folder, pattern in folders.items() for path in sorted(sample_path(folder).glob(pattern))]


def sample(name):
    return next(path for path in samples() if str(path).endswith(f"{name}.yaml"))


def _data(objective, folder):
    rows = {
        "sft": [{"input": text[:12], "output": text[4:]} for text in TEXTS],
        "dpo": [{"prompt": text[:8], "chosen": " yes", "rejected": " no"} for text in TEXTS],
    }.get(objective.replace("orpo", "dpo"))
    path = write_jsonl(folder / "rows.jsonl", TEXTS)
    if rows:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def shrunk(path, folder):
    """The tool's own overrides for 3 steps of a tiny model, with each kind of parallelism that the job has, twofold."""
    translation, config = load_foreign(path, [])
    objective, keys = config.train.objective, {entry.key for entry in translation.entries}
    axes = {"tensor": "tensor_model", "stage": "pipeline_model", "context": "context", "expert": "expert_model"}
    sizes = {f"{theirs}_parallel_size": 2 for ours, theirs in axes.items() if config.mesh[ours] > 1}
    devices = min(8, 2 ** (len(sizes) + (config.mesh.zero1 or config.mesh.fsdp < 0)))
    data = _data(objective, folder)
    ours = [f"run.dir={folder / 'run'}", "data.tokenizer=bytes", f"mesh.cpu_devices={devices}", "train.log_every=1"]
    if translation.tool == "Primus":
        small = {**sizes, "num_layers": 2, "hidden_size": 16, "ffn_hidden_size": 32, "num_attention_heads": 4}
        small |= {"num_query_groups": 2, "vocab_size": 272, "train_iters": 3, "lr_warmup_iters": 1}
        small |= {"global_batch_size": 8, "micro_batch_size": 1, "seq_length": 192 if objective == "sft" else 16}
        small |= {"sft_dataset_name": data, "hf_path": "null"} if objective == "sft" else {}
        return [*(str(word) for key, value in small.items() for word in (f"--{key}", value)), *ours]
    parallel, inside = ("model.", "model.") if translation.tool == "NeMo" else ("distributed_strategy.", "")
    (folder / "config.json").write_text(json.dumps({**_SMALL_HF, "num_key_value_heads": 2, "vocab_size": 272}))
    small = {
        **{parallel + key: value for key, value in sizes.items()},
        **{"model.num_layers": 2, "model.hidden_size": 16, "model.ffn_hidden_size": 32, "model.num_kv_heads": 2},
        **{"model.num_attention_heads": 4, "model.model_config": folder / "config.json", "trainer.max_steps": 3},
        **{"model.encoder_seq_length": 32, "data.seq_length": 32, "model.optim.sched.warmup_steps": 1},
        **{"data.global_batch_size": 4, "model.global_batch_size": 4, "model.micro_batch_size": 1},
        **{"data.train_dir": data, "data.val_dir": data, f"{inside}data.data_prefix": f"[1.0,{data}]"},
        "exp_manager.resume_from_checkpoint": "null",
    }
    return [*(f"{key}={value}" for key, value in small.items() if key in keys), *ours]
