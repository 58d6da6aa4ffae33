"""Llama 3 8B from scratch, planned for one trn2.48xlarge.

    maxtrn plan configs/llama3_8b.py --hardware trn2.48xlarge --nodes 1
    maxtrn train configs/llama3_8b.py data.train=YOUR_DATA

It has been planned and compiled for that many virtual devices, but never run on them. It takes 2, 4 or more
nodes as it is. The tokenizer is gated, so it needs HF_TOKEN. `data.train=synthetic` times it on random ids.
The learning rate and the warm-up are left to suit the job: from scratch, 3e-4 after 2,000 steps.
"""

from ml_collections import ConfigDict

import maxtrn


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/llama3_8b"
    config.model.name = "llama3_8b"

    config.data.train = None
    config.data.tokenizer = "meta-llama/Meta-Llama-3-8B"
    config.data.seq_len = 8192
    config.data.batch_size = 512
    config.data.micro_batch_size = 1
    config.data.holdout_max_tokens = 2**24

    config.train.steps = 100_000
    config.train.precision = "bf16"
    config.train.remat = "selective"
    config.checkpoint.every = 1000

    config.mesh.tensor = 4  # One chip. The chips are not wired for 8.
    config.mesh.sequence_parallel = True
    config.mesh.fsdp = -1
    config.mesh.on_gpus = {"tensor": 1}  # A GPU has the memory to do without, and is nearly twice as fast so.
    return config
