"""The recipe of the stored LoRA run beside it. The run `base` is gone, and this one holds its weights."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.init_from = "base"
    config.lora.rank = 2
    config.lora.targets = ["query"]
    config.data.cache_dir = "cache"
    config.data.train = "corpus.jsonl"
    config.data.batch_size = 2
    config.data.seq_len = 16
    config.data.holdout = 0.0
    config.train.log_every = 1
    config.train.precision = "fp32"
    config.train.tensorboard = False
    config.train.steps = 6
    config.optimizer.warmup_steps = 0
    config.optimizer.lr = 0.05
    config.mesh.cpu_devices = 1
    return config
