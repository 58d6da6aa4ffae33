"""Fine-tune Llama 3 8B with LoRA, planned for one trn1.32xlarge or trn2.48xlarge.

    maxtrn plan configs/llama3_8b_lora.py --hardware trn1.32xlarge --nodes 1
    maxtrn plan configs/llama3_8b_lora.py --hardware trn2.48xlarge --nodes 1
    maxtrn train configs/llama3_8b_lora.py data.train=YOUR_DATA

It has never run on either. The model is gated, so training needs HF_TOKEN. `plan` and `check` do without.
"""

from ml_collections import ConfigDict

from maxtrn.configs import llama3_8b_sft


def get_config() -> ConfigDict:
    config = llama3_8b_sft.get_config()
    config.run.dir = "runs/llama3_8b_lora"
    config.lora.rank = 16
    config.lora.dropout = 0.05
    return config
