"""Teach SmolLM2-135M-Instruct a task from rewards, with GRPO, on a laptop.

    maxtrn train configs/grpo.py
    maxtrn train configs/grpo.py data.train=YOUR_PROMPTS rl.rewards=YOUR_FILE.py:FUNCTION rl.max_tokens=128

As it is, the model learns to answer small sums and stop. `rl.max_tokens` suits those, so raise it for longer answers.
With prompts of your own, also set `train.sample_prompt`, whose reply is printed at the end.
"""

from ml_collections import ConfigDict

from maxtrn.configs import sft


def get_config() -> ConfigDict:
    config = sft.get_config()
    config.run.dir = "runs/grpo"

    config.data.train = "sums"
    config.data.batch_size = 32  # 4 prompts, with 8 completions of each.
    config.data.micro_batch_size = None
    config.rl.rewards = ["number"]
    config.rl.max_tokens = 12

    config.train.objective = "grpo"
    config.train.steps = 30
    config.train.sample_prompt = "What is 17 + 25? Reply with only the number."
    config.optimizer.schedule = "constant"
    return config
