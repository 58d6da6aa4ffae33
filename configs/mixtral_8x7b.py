"""Mixtral 8x7B from scratch, planned for 4 nodes of 8 H200.

    maxtrn plan configs/mixtral_8x7b.py --hardware h200 --nodes 4
    maxtrn train configs/mixtral_8x7b.py data.train=YOUR_DATA

It has been planned and compiled for that many virtual devices, but never run on them. Each GPU of a node holds one
expert, and the nodes share the weights.
"""

from ml_collections import ConfigDict

from maxtrn.configs import llama3_8b


def get_config() -> ConfigDict:
    config = llama3_8b.get_config()
    config.run.dir = "runs/mixtral_8x7b"
    config.model.name = "mixtral_8x7b"
    config.model.capacity_factor = 1.25
    config.data.tokenizer = "mistralai/Mixtral-8x7B-v0.1"
    config.data.seq_len = 4096
    config.data.batch_size = 1024
    config.data.micro_batch_size = 4

    config.mesh.expert = 8
    config.mesh.tensor = 1
    config.mesh.sequence_parallel = False
    return config
