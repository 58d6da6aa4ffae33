"""The recipe of the stored classifier beside it."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.layers = 2
    config.model.width = 4
    config.model.heads = 2
    config.model.kv_heads = 2
    config.model.init_std = 0.5
    config.model.tie_embeddings = True
    config.model.name = "bert"
    config.data.cache_dir = "cache"
    config.data.batch_size = 2
    config.data.holdout = 0.25
    config.data.seq_len = 32
    config.data.train = "labelled.jsonl"
    config.train.log_every = 1
    config.train.precision = "fp32"
    config.train.tensorboard = False
    config.train.objective = "classify"
    config.train.steps = 6
    config.optimizer.warmup_steps = 0
    config.optimizer.lr = 0.05
    config.mesh.cpu_devices = 1
    return config
