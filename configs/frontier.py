"""The Trainium Frontier competition: the lowest bits per byte in 30 minutes on one Trn2 chip.

    maxtrn plan configs/frontier.py --hardware trn2.3xlarge --nodes 1
    maxtrn train configs/frontier.py data.train=SHARDS data.valid=VALID_SHARD data.tokenizer=TOKENIZER_FOLDER

The shape and the batch are the first phase's winner's, and the rest follows nanochat. It has never run on the chip, and
is not tuned. `data.train=synthetic` times it on random ids.
"""

from ml_collections import ConfigDict

import maxtrn


def get_config() -> ConfigDict:
    config = maxtrn.load_config("budget")
    config.run.dir = "runs/frontier"
    config.train.budget_seconds = 1800.0
    config.train.pick = ()
    config.train.precision = "bf16"
    config.train.sample_tokens = 0
    config.train.log_every = 10

    config.model.layers, config.model.width, config.model.heads = 12, 1024, 8
    config.model.vocab_size = 8192
    config.model.init_std = 0.03
    config.model.embedding_norm = config.model.residual_scalars = True
    config.model.value_embeddings = 2
    config.model.ngrams, config.model.ngram_rows = 2, 32_749
    config.model.sliding_window, config.model.window_pattern = 512, "SSSL"
    config.model.logit_cap = 15.0

    config.data.train = None
    config.data.tokenizer = "bpe:8192"
    config.data.seq_len = 1024
    config.data.batch_size = 256
    config.data.micro_batch_size = 8
    config.data.ramp_stages = 2
    config.data.ramp_fraction = 0.25
    config.data.holdout_max_tokens = 20 * 2**20

    config.optimizer.lr = 3.4e-3
    config.optimizer.weight_decay = 0.05
    config.optimizer.momentum = 0.95
    config.optimizer.warmup_steps = 40
    config.mesh.zero1 = True
    return config
