"""The recipe of the stored adapter beside it, whose base is an export of the run in `../1`."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir, config.model.init_from, config.lora.rank = "run", "base", 2
    config.data.train, config.data.cache_dir = "pairs.jsonl", "cache"
    config.data.seq_len, config.data.batch_size, config.data.holdout = 96, 2, 0.25
    config.train.objective, config.train.reference = "dpo", "precomputed"
    config.train.steps, config.train.log_every, config.train.precision = 6, 1, "fp32"
    config.train.tensorboard, config.mesh.cpu_devices = False, 1
    config.optimizer.lr, config.optimizer.warmup_steps = 0.05, 0
    return config
