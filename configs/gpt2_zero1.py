"""GPT-2 (124M) from scratch with ZeRO-1, planned for one trn1.32xlarge.

    maxtrn plan configs/gpt2_zero1.py --hardware trn1.32xlarge --nodes 1
    maxtrn train configs/gpt2_zero1.py data.train=YOUR_DATA

It has been planned and compiled for that many virtual devices, but never run on them.
`data.train=synthetic` times it on random ids.
"""

from ml_collections import ConfigDict

import maxtrn


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/gpt2_zero1"
    config.model.name = "gpt2_124m"
    # It sees each text about once, so dropout would only slow it.
    config.model.dropout = config.model.attention_dropout = 0.0

    config.data.train = None
    config.data.tokenizer = "openai-community/gpt2"
    config.data.seq_len = 1024
    config.data.batch_size = 512
    config.data.micro_batch_size = 4
    config.data.holdout_max_tokens = 2**22

    config.train.steps = 20_000
    config.train.precision = "bf16"
    config.train.eval_every = 500
    config.checkpoint.every = 1000
    config.optimizer.lr = 6e-4
    config.optimizer.warmup_steps = 700

    config.mesh.zero1 = True
    return config
