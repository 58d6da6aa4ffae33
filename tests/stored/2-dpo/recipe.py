"""The recipe of the stored DPO run beside it, which tunes every weight against a precomputed reference."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.init_from = "base"
    config.data.cache_dir = "cache"
    config.data.batch_size = 2
    config.data.holdout = 0.25
    config.data.train = "pairs.jsonl"
    config.data.seq_len = 96
    config.train.log_every = 1
    config.train.precision = "fp32"
    config.train.tensorboard = False
    config.train.objective = "dpo"
    config.train.reference = "precomputed"
    config.train.steps = 6
    config.optimizer.warmup_steps = 0
    config.optimizer.lr = 0.05
    config.mesh.cpu_devices = 1
    return config
