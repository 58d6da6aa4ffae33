"""Llama 3 8B on rows of 131,072 tokens with ring attention, planned for 4 trn2.48xlarge.

    maxtrn plan configs/long_context.py --hardware trn2.48xlarge --nodes 4
    maxtrn train configs/long_context.py data.train=YOUR_DATA

It has been planned and compiled for that many virtual devices, but never run on them. A row's 64 devices are one node.
"""

from ml_collections import ConfigDict

from maxtrn.configs import llama3_8b


def get_config() -> ConfigDict:
    config = llama3_8b.get_config()
    config.run.dir = "runs/long_context"
    config.model.rope_theta = 8e6
    config.data.seq_len = 131_072
    config.data.batch_size = 32
    config.data.micro_batch_size = 1
    config.train.steps = 10_000
    config.mesh.context = 16
    config.mesh.on_gpus = {"tensor": 1, "context": 4}
    return config
