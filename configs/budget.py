"""The best model that this machine can train in a fixed time.

    python -m maxtrn.train configs/budget.py data.train=FILE_OR_FOLDER train.budget_seconds=300

The size, the batch and the rates are picked for the speed measured at start-up. Give any of them to have your own.
"""

from ml_collections import ConfigDict

import maxtrn
from maxtrn.config.schema import PICKABLE


def get_config() -> ConfigDict:
    config = maxtrn.default_config()
    config.run.dir = "runs/budget"
    config.train.budget_seconds = 60.0
    config.train.pick = PICKABLE
    config.model.ngrams = config.data.batch_size = config.train.eval_every = None
    config.optimizer.lr = config.optimizer.weight_decay = None

    config.model.activation = "relu2"
    config.model.qk_norm = True
    config.model.zero_init = True
    config.model.init_std = 0.06

    config.data.sampling = "random"
    config.data.attend_across_documents = True

    config.optimizer.name = "muon"
    config.optimizer.schedule = "wsd"
    config.optimizer.decay_fraction = 0.7
    config.optimizer.min_lr_ratio = 0.0
    config.optimizer.warmup_steps = 5
    config.optimizer.clip_norm = 0.0
    config.optimizer.momentum = 0.9
    config.optimizer.beta1 = 0.8
    config.optimizer.beta2 = 0.99
    config.optimizer.embedding_lr_scale = 5.0

    config.train.log_every = 50
    config.train.tensorboard = False
    config.checkpoint.every = 10_000
    return config
