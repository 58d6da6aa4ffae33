"""Fine-tune SmolLM2-135M-Instruct on your own prompts and replies, on a laptop.

    maxtrn train configs/sft.py data.train=YOUR_DATA
    maxtrn train configs/sft.py data.train=YOUR_DATA lora.rank=16

It takes one epoch, unless `train.epochs` or `train.steps` is set. `model.init_from` picks another model. The learning
rate, the warm-up and the validations are left to suit the model, the adapters and the data.
"""

from ml_collections import ConfigDict

import maxtrn


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/sft"
    config.model.init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"

    config.data.train = None
    config.data.seq_len = None  # Enough for the longest example.
    config.data.batch_size = 4
    config.data.micro_batch_size = 1
    config.data.holdout_max_tokens = 2**14

    config.train.objective = "sft"
    config.train.steps = None
    config.train.remat = "light"
    config.train.scan_layers = True  # It compiles in a quarter of the time.
    config.train.log_every = 1
    config.train.sample_prompt = "What can you do?"
    config.train.sample_tokens = 60
    config.optimizer.weight_decay = 0.0
    return config
