"""Llama 3.3 70B from scratch in BF16, planned for 8 nodes of 8 MI300X.

    maxtrn plan configs/llama3_3_70b.py --hardware mi300x --nodes 8
    maxtrn train configs/llama3_3_70b.py data.train=YOUR_DATA

It has been planned and compiled for that many virtual devices, but never run on them. It trains on rows of 8,192
tokens, with the published model's RoPE scaling.
"""

from ml_collections import ConfigDict

from maxtrn.configs import llama3_70b


def get_config() -> ConfigDict:
    config = llama3_70b.get_config()
    config.run.dir = "runs/llama3_3_70b"
    config.model.name = "llama3_3_70b"
    config.data.tokenizer = "meta-llama/Llama-3.3-70B-Instruct"
    config.data.batch_size = 512
    # With 192 GiB a device, FSDP alone is enough.
    config.data.micro_batch_size = 4
    config.mesh.tensor = 1
    config.mesh.sequence_parallel = False
    return config
