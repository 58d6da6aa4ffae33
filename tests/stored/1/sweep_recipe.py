"""The recipe of the stored sweep beside it."""

import maxtrn


def get_config():
    config = maxtrn.default_config()
    config.run.dir = "run"
    config.model.layers, config.model.width, config.model.heads = 1, 4, 2
    config.data.train, config.data.seq_len, config.data.batch_size = "corpus.jsonl", 16, 2
    config.train.steps, config.train.tensorboard, config.mesh.cpu_devices = 6, False, 1
    return config
