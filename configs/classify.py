"""Fine-tune BERT to classify your own texts, or pairs of texts.

    maxtrn train configs/classify.py data.train=YOUR_TABLE.csv
    maxtrn convert runs/classify my_classifier

The table has a `text` and a `label` column; data.text_field, data.pair_field and data.label_field name others. The
first start downloads 440 MB. `model.init_from` takes a decoder too. `train.epochs=3` suits most tables.
"""

from ml_collections import ConfigDict

import maxtrn


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/classify"
    config.model.init_from = "google-bert/bert-base-uncased"

    config.data.train = None
    config.data.holdout = 0.1
    config.data.seq_len = None  # Enough for the longest example.
    config.data.batch_size = 32

    config.train.objective = "classify"
    config.train.steps = 1000
    config.checkpoint.every = 250
    config.optimizer.beta2 = 0.999
    config.optimizer.weight_decay = 0.01
    config.optimizer.schedule = "linear"
    config.optimizer.min_lr_ratio = 0.0
    return config
