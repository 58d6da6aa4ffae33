"""Finds each parameter in the flat buffers of Megatron's distributed optimizer.

A buffer names nothing. It holds a rank's parameters end to end, from the model's last to its first. So their places
are worked out from that order, and each is confirmed by the master weights there, which must round to the model's.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maxtrn.pretrained.foreign import views
from maxtrn.pretrained.foreign.views import View

_ALIGNMENT = 64  # Within a bucket, each parameter starts at a multiple of this.
_SAMPLE = 64  # The number of values that are compared at each end of a tensor.
_ATTENTION_NORM = r"input_layernorm|linear_qkv\.layer_norm_"
# The modules in the order in which Megatron Core's GPT registers them, and with Transformer Engine's fused norms.
_LOCAL_START = (_ATTENTION_NORM, "linear_proj")
_FUSED_START = ("linear_proj", _ATTENTION_NORM)
_REST = ("linear_qkv", "q_layernorm", "k_layernorm", r"pre_mlp_layernorm|linear_fc1\.layer_norm_", "router")
_SECTIONS = ("word_embeddings", "position_embeddings", r"\.layers\.", "final_layernorm", "output_layer")


class NoMoments(Exception):
    """The optimizer's state cannot be taken over. The message is a clause that says why."""


class State(NamedTuple):
    """What the optimizer holds for one tensor, or for one flat buffer of them."""

    first: View
    second: View
    master: View | None


class Buffer(NamedTuple):
    """A flat `State`. One that `is_coalesced` has several buckets end to end, without the padding between them."""

    state: State
    is_coalesced: bool


def is_master_of(master: View, weights: View) -> bool:
    """Returns whether `master` rounds to `weights`. It compares only the first and the last values."""
    if master.shape != weights.shape:
        return False
    *outer, last = weights.shape
    start = (*(slice(0, 1) for _ in outer), slice(0, min(last, _SAMPLE)))
    end = (*(slice(size - 1, size) for size in outer), slice(max(0, last - _SAMPLE), last))
    for index in (start, end):
        values = weights.read(index)
        if not np.array_equal(master.read(index).astype(values.dtype), values):
            return False
    return True


def locate(parameters: Sequence[View], buffers: Sequence[Buffer]) -> list[State] | None:
    """Returns the state of each of `parameters`, or None if `buffers` do not hold just those, in that order."""
    pending = list(parameters)
    found = []
    for (first, second, master), is_coalesced in buffers:
        assert master is not None
        (length,) = master.shape
        bucket_start = end = 0
        while pending:
            weights = pending[0]
            size = math.prod(weights.shape)
            start = end + (bucket_start - end) % _ALIGNMENT
            # Padding is zeros, so anything else where it would be is the start of a bucket.
            if is_coalesced and end < min(start, length) and master.rows(end, min(start, length)).any():
                bucket_start = start = end
            if start + size > length:
                break
            end = start + size
            parts = [
                views.reshaped(views.narrowed(flat, start, end), weights.shape) for flat in (first, second, master)
            ]
            if not is_master_of(parts[2], weights):
                return None
            found.append(State(*parts))
            del pending[0]
        if length - end >= _ALIGNMENT:
            return None
    return None if pending else found


def possible_orders(names: Sequence[str]) -> Iterator[list[str]]:
    """Yields `names` in each order in which the model may have registered them. `torch_dist` does not record it."""

    def position(name: str, patterns: Sequence[str]) -> int:
        return next((at for at, pattern in enumerate(patterns) if re.search(pattern, name)), len(patterns))

    def key(name: str, start: Sequence[str], is_grouped: bool) -> tuple[int, ...]:
        layer, expert = [*map(int, re.findall(r"\.(\d+)(?=\.)", name)), 0, 0][:2]
        is_second = "linear_fc2" in name
        in_mlp = (is_second, expert) if is_grouped else (expert, is_second)
        return position(name, _SECTIONS), layer, position(name, (*start, *_REST)), *in_mlp, name.endswith("bias")

    for start in (_FUSED_START, _LOCAL_START):
        for is_grouped in (True, False):  # Grouped experts have all their first matrices before any second one.
            yield [name for _, name in sorted((key(name, start, is_grouped), name) for name in names)]


def tensor_shards(whole: Mapping[str, View], rank: int, ranks: int, *, is_gated: bool) -> dict[str, View]:
    """Returns what one of `ranks` tensor-parallel ranks has of each tensor."""

    def share(view: View, axis: int = 0) -> View:
        size = view.shape[axis] // ranks
        return views.narrowed(view, rank * size, (rank + 1) * size, axis)

    shards = {}
    for name, view in whole.items():
        if is_gated and re.search(r"linear_fc1\.(weight|bias)$", name):  # Its share of the gate, and then of `up`.
            half = view.shape[0] // 2
            shards[name] = views.joined([share(views.narrowed(view, at, at + half)) for at in (0, half)], 0)
        elif re.search(r"(word_embeddings|output_layer|linear_qkv|linear_fc1)\.(weight|bias)$", name):
            shards[name] = share(view)
        elif re.search(r"(linear_proj|linear_fc2)\.weight$", name):
            shards[name] = share(view, 1)
        else:
            shards[name] = view
    return shards
