"""The recipe of the stored run beside it, on chats with tools, thoughts and a template that it extends."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.layers = 1
    config.model.width = 8
    config.model.heads = 2
    config.model.kv_heads = 2
    config.data.cache_dir = "cache"
    config.data.batch_size = 2
    config.data.holdout = 0.25
    config.data.train = "chats.jsonl"
    config.data.seq_len = None
    config.train.log_every = 1
    config.train.precision = "fp32"
    config.train.tensorboard = False
    config.train.sample_tokens = 0
    config.train.objective = "sft"
    config.train.steps = 6
    config.optimizer.name = "sgd"
    config.optimizer.warmup_steps = 0
    config.optimizer.lr = 0.5
    config.mesh.cpu_devices = 1
    return config
