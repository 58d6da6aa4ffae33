"""Fine-tune all of Llama 3 8B, planned for one trn1.32xlarge or trn2.48xlarge.

    maxtrn plan configs/llama3_8b_sft.py --hardware trn1.32xlarge --nodes 1
    maxtrn plan configs/llama3_8b_sft.py --hardware trn2.48xlarge --nodes 1
    maxtrn train configs/llama3_8b_sft.py data.train=YOUR_DATA

It has never run on either. The model is gated, so training needs HF_TOKEN. `plan` and `check` do without.
"""

from ml_collections import ConfigDict

from maxtrn.configs import llama3_8b


def get_config() -> ConfigDict:
    config = llama3_8b.get_config()
    config.run.dir = "runs/llama3_8b_sft"
    config.model.init_from = "meta-llama/Meta-Llama-3-8B-Instruct"
    config.run.defer_init = True

    config.data.seq_len = 4096  # The memory is planned for this. Longer examples are refused, with their count.
    config.data.batch_size = 32  # A row for each replica of a trn2. Small data is packed less full.
    config.data.micro_batch_size = 1
    config.data.holdout_max_tokens = 2**20

    config.train.objective = "sft"
    config.train.steps = None
    config.checkpoint.every = 200
    config.optimizer.weight_decay = 0.0

    config.mesh.tensor = 2  # A trn1 is not wired for 4, nor a trn2 for 8.
    config.mesh.on_gpus = {"tensor": 1}
    return config
