"""How a family is written in another program's files. One description serves reading and writing."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from maxtrn.config.presets import Shape

REQUIRED: Any = object()  # The default of an option that a file must have.


class Weight(NamedTuple):
    """Where one of our arrays lies among their tensors.

    Each `{}` in `theirs` takes one of our leading axes: the layer, then the expert. A fused tensor holds
    `parts` of our arrays along their last axis, and that `groups` times over, as in q, k, v for each head.
    """

    ours: str
    theirs: str
    transposed: bool = False
    part: int = 0
    parts: int = 1
    groups: int = 1


def _named(ours: str, theirs: str) -> tuple[str, str]:
    return f"layers.block.{ours}" if "{}" in theirs else ours, theirs


def linear(ours: str, theirs: str, transposed: bool = True, **fused: int) -> list[Weight]:
    """A `Linear` and its bias, if it has one. PyTorch's is `[outputs, inputs]`. With a `{}`, `ours` is in a block."""
    ours, theirs = _named(ours, theirs)
    return [
        Weight(f"{ours}.kernel", f"{theirs}.weight", transposed, **fused),
        Weight(f"{ours}.bias", f"{theirs}.bias", False, **fused),
    ]


def norm(ours: str, theirs: str) -> list[Weight]:
    """A norm, and its bias if it has one."""
    ours, theirs = _named(ours, theirs)
    return [Weight(f"{ours}.scale", f"{theirs}.weight"), Weight(f"{ours}.bias", f"{theirs}.bias")]


def table(ours: str, theirs: str) -> Weight:
    """An `Embedding`."""
    return Weight(f"{ours}.table", f"{theirs}.weight")


class Option(NamedTuple):
    """One key of their config: our `model.*` key, or else one of `model.options`, and what its absence means."""

    ours: str
    default: Any = REQUIRED
    values: Mapping[Any, Any] | None = None  # Theirs -> ours, where they differ. The first that fits is written.
    null: Any = None  # What their null stands for, if not for our unset.


GELU = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
UNGATED = {**GELU, "relu": "relu"}
# Most of Transformers' configs spell these alike.
SIZES = {
    "vocab_size": Option("vocab_size"),
    "hidden_size": Option("width"),
    "intermediate_size": Option("mlp_width"),
    "num_hidden_layers": Option("layers"),
    "num_attention_heads": Option("heads"),
    "initializer_range": Option("init_std", 0.02),
}


class Rotary(NamedTuple):
    """The defaults of a family's rotary settings, and their keys before Transformers 5."""

    theta: float = 10_000.0
    theta_key: str = "rope_theta"
    fraction: float = 1.0
    fraction_key: str | None = None  # None: the whole head is always rotated.


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A family as Transformers has it. A setting that no option gives has the family's default."""

    model_type: str
    stem: str  # Of the classes' names, as in {stem}Model and {stem}ForSequenceClassification.
    prefix: str  # What the names of the tensors begin with, unless the file is of {stem}Model.
    options: Mapping[str, Option]
    weights: Callable[[Shape], list[Weight]]  # It may list arrays that a given model lacks.
    language_models: tuple[str, ...] = ("ForCausalLM",)  # The first is written.
    rotary: Rotary | None = None
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Keys that may have only this value.
    inert: tuple[str, ...] = ()  # Keys that change neither outputs nor gradients.
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Tensors that, tied, repeat another.
    buffers: str = r"rotary_emb\.inv_freq$"  # A pattern for tensors that are computed, not learned.
    other_heads: str = r"$^"  # A pattern for the tensors of tasks that maxtrn does not have.
    read: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda config: {}  # Settings that no `Option` can give.
    write: Callable[[Shape], dict[str, Any]] = lambda shape: {}  # The inverse of `read`.
