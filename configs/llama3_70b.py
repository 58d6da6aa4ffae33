"""Llama 3 70B from scratch, planned for 8 trn2.48xlarge.

    maxtrn plan configs/llama3_70b.py --hardware trn2.48xlarge --nodes 8
    maxtrn train configs/llama3_70b.py data.train=YOUR_DATA

It has been planned and compiled for that many virtual devices, but never run on them. What it does not set is as in
llama3_8b.py.
"""

from ml_collections import ConfigDict

from maxtrn.configs import llama3_8b


def get_config() -> ConfigDict:
    config = llama3_8b.get_config()
    config.run.dir = "runs/llama3_70b"
    config.model.name = "llama3_70b"
    config.data.batch_size = 1024
    config.train.remat = "full"
    return config
