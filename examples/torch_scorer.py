"""Hands a maxtrn model to a scorer that is written in PyTorch.

    from torch_scorer import load_for_eval

    model = load_for_eval("runs/mine", device)
    logits = model(token_ids)

The model still runs in JAX, on JAX's devices, and only its logits become tensors. They carry no gradient. Where the
scorer holds the accelerator, set JAX_PLATFORMS=cpu. This file needs PyTorch, which maxtrn does not install.
"""

import os
from typing import Any

import numpy as np
import torch

import maxtrn


class Logits(torch.nn.Module):
    """Causal and stateless, with each row on its own, as `maxtrn.load(...).logits` is."""

    def __init__(self, model: Any, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.model, self.device = model, device
        self.max_seq_len: int = model.config["data"]["seq_len"]  # The length that it was trained on.

    @torch.compiler.disable  # A scorer may compile the module, and cannot trace JAX.
    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        """`[batch, length] -> [batch, length, vocabulary]`, in fp32. Each new shape is compiled once."""
        logits = self.model.logits(token_ids.cpu().numpy())
        # A copy: JAX's memory is read-only, and a scorer may work in place.
        return torch.from_numpy(np.array(logits, np.float32)).to(self.device or token_ids.device)


def load_for_eval(checkpoint: str | os.PathLike[str], device: torch.device | str | None = None) -> Logits:
    """`checkpoint` is a run directory or one of its checkpoints. The logits go to `device`, or where the ids are."""
    return Logits(maxtrn.load(checkpoint), device).eval()
