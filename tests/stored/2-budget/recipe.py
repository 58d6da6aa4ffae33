"""The recipe of the stored run beside it, which has a time budget. Its schedule does not depend on the clock."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.layers = 2
    config.model.width = 8
    config.model.heads = 2
    config.model.kv_heads = 1
    config.model.init_std = 0.5
    config.model.tie_embeddings = True
    config.model.activation = "relu2"
    config.model.qk_norm = True
    config.model.value_embeddings = 1
    config.model.residual_scalars = True
    config.model.ngrams = 2
    config.model.ngram_rows = 31
    config.data.cache_dir = "cache"
    config.data.batch_size = 2
    config.data.holdout = 0.25
    config.data.seq_len = 16
    config.data.train = "corpus.jsonl"
    config.data.sampling = "random"
    config.train.log_every = 1
    config.train.precision = "fp32"
    config.train.tensorboard = False
    config.train.budget_seconds = 1000.0
    config.train.free_steps = 0
    config.train.pick = ("optimizer.lr", "optimizer.weight_decay")
    config.optimizer.warmup_steps = 0
    config.optimizer.name = "muon"
    config.optimizer.lr = None
    config.optimizer.weight_decay = None
    config.optimizer.schedule = "constant"
    config.optimizer.average = 0.5
    config.mesh.cpu_devices = 1
    return config
