"""The recipe of the stored run beside it, whose token cache and BPE have checksums."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.layers = 1
    config.model.width = 4
    config.model.heads = 2
    config.model.tie_embeddings = True
    config.model.init_std = 0.5
    config.data.train = "corpus.jsonl"
    config.data.cache_dir = "cache"
    config.data.tokenizer = "bpe:265"
    config.data.seq_len = 16
    config.data.batch_size = 2
    config.data.holdout = 0.2
    config.train.steps = 6
    config.train.log_every = 1
    config.train.precision = "fp32"
    config.train.tensorboard = False
    config.optimizer.name = "sgd"
    config.optimizer.lr = 0.5
    config.optimizer.warmup_steps = 0
    config.checkpoint.keep_best = False
    config.mesh.cpu_devices = 1
    return config
