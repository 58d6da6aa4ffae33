"""The recipe of the stored run beside it, whose n-gram table is updated sparsely. It has skipped to its last epoch."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.layers = 1
    config.model.width = 8
    config.model.heads = 2
    config.model.kv_heads = 1
    config.model.init_std = 0.5
    config.model.tie_embeddings = True
    config.model.ngrams = 2
    config.model.ngram_rows = 31
    config.data.cache_dir = "cache"
    config.data.batch_size = 8
    config.data.epoch_multiple = 8
    config.data.holdout = 0.25
    config.data.seq_len = 16
    config.data.train = "corpus.jsonl"
    config.train.steps = 4
    config.train.log_every = 1
    config.train.precision = "fp32"
    config.train.tensorboard = False
    config.optimizer.warmup_steps = 0
    config.optimizer.name = "adamw"
    config.optimizer.lr = 0.01
    config.optimizer.ngram_lr = 0.2
    config.mesh.cpu_devices = 1
    return config
