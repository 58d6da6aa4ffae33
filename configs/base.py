"""A small byte-level model on the source of Python's standard library. It needs no download.

    python -m maxtrn.train configs/base.py

Takes about a minute on two cores. For your own text, add data.train=FILE_OR_FOLDER, and train.sample_prompt=TEXT to
start the closing sample with something other than Python. The learning rate is left to suit the job: 6e-3 from scratch.
"""

from ml_collections import ConfigDict

import maxtrn


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/base"
    config.model.name = "tiny"

    config.data.train = "stdlib"
    config.data.tokenizer = "bytes"
    config.data.seq_len = 128
    config.data.batch_size = 16

    config.train.steps = 300
    config.train.sample_prompt = "def "
    config.optimizer.name = "muon"
    config.optimizer.schedule = "wsd"
    config.optimizer.decay_fraction = 0.5
    return config
