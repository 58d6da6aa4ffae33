"""The recipe of the stored run beside it."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.layers, config.model.width, config.model.heads, config.model.kv_heads = 2, 4, 2, 1
    config.model.tie_embeddings, config.model.init_std = True, 0.5
    config.data.train, config.data.cache_dir, config.data.tokenizer = "corpus.jsonl", "cache", "bpe:265"
    config.data.seq_len, config.data.batch_size, config.data.holdout = 16, 2, 0.2
    config.train.steps, config.train.log_every, config.train.precision = 6, 1, "fp32"
    config.train.tensorboard, config.mesh.cpu_devices, config.optimizer.warmup_steps = False, 1, 0
    return config
