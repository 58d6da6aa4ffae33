"""Layers that name their logical axes, and so run on any mesh."""

from maxtrn.layers.attention import Attention, KVCache
from maxtrn.layers.auxiliary import record_statistic, report, running_state
from maxtrn.layers.dropout import Dropout
from maxtrn.layers.linear import Embedding, Linear, parameter, project
from maxtrn.layers.mlp import MLP, SwiGLU
from maxtrn.layers.moe import MixtureOfExperts
from maxtrn.layers.ngrams import NGrams
from maxtrn.layers.norm import LayerNorm, RMSNorm
from maxtrn.layers.probes import probe
from maxtrn.layers.rotary import Rotation
from maxtrn.layers.stack import Stack
from maxtrn.parallel.layout import constrain

__all__ = [
    "MLP",
    "Attention",
    "Dropout",
    "Embedding",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MixtureOfExperts",
    "NGrams",
    "RMSNorm",
    "Rotation",
    "Stack",
    "SwiGLU",
    "constrain",
    "parameter",
    "probe",
    "project",
    "record_statistic",
    "report",
    "running_state",
]
