"""BERT base from scratch on masked tokens, planned for one trn1.32xlarge.

    maxtrn plan configs/bert_base.py --hardware trn1.32xlarge --nodes 1
    maxtrn train configs/bert_base.py data.train=YOUR_DATA

It has been planned for that many devices, but never run on them. `data.train=synthetic` times it on random ids.
"""

from ml_collections import ConfigDict

import maxtrn


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/bert_base"
    config.model.name = "bert_base"
    config.model.attention_dropout = 0.0  # So that attention can have a kernel.

    config.data.train = None
    config.data.tokenizer = "google-bert/bert-base-uncased"
    config.data.seq_len = 512
    config.data.batch_size = 2048
    config.data.micro_batch_size = 8
    config.data.holdout_max_tokens = 2**22

    config.train.objective = "mlm"
    config.train.steps = 125_000
    config.train.precision = "bf16"
    config.train.eval_every = 1000
    config.checkpoint.every = 1000
    config.optimizer.lr = 7e-4
    config.optimizer.beta2 = 0.98
    config.optimizer.eps = 1e-6
    config.optimizer.weight_decay = 0.01
    config.optimizer.schedule = "linear"
    config.optimizer.warmup_steps = 10_000
    config.optimizer.min_lr_ratio = 0.0

    config.mesh.zero1 = True
    return config
