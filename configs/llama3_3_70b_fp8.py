"""Llama 3.3 70B from scratch with FP8 products, planned for 8 nodes of 8 MI300X.

    maxtrn plan configs/llama3_3_70b_fp8.py --hardware mi300x --nodes 8
    maxtrn train configs/llama3_3_70b_fp8.py data.train=YOUR_DATA

It has been planned and compiled for that many virtual devices, but never run on them.
"""

from ml_collections import ConfigDict

from maxtrn.configs import llama3_3_70b


def get_config() -> ConfigDict:
    config = llama3_3_70b.get_config()
    config.run.dir = "runs/llama3_3_70b_fp8"
    config.train.precision = "fp8"
    return config
