"""How a model is run, as opposed to what it is: precision, kernels and memory."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.config.checking import check_section
from maxtrn.config.schema import KernelsConfig
from maxtrn.hardware.runtime import Device, best_precision
from maxtrn.parallel.layout import Layout, active_layout


@dataclasses.dataclass(frozen=True)
class Compute:
    """The settings of the same names in `train`, and the `kernels` section."""

    precision: str = "fp32"
    remat: str = "none"
    scan_layers: bool = False
    kernels: KernelsConfig = dataclasses.field(default_factory=KernelsConfig)

    def __post_init__(self) -> None:
        check_section("train", {"precision": self.precision, "remat": self.remat})


_active = jax.make_user_context(Compute())


@contextlib.contextmanager
def running(layout: Layout | None, compute: Compute) -> Iterator[None]:
    """Layers traced in this block follow `layout` and `compute`; elsewhere they are unsharded fp32."""
    with active_layout(layout), _active(compute):
        yield


def current() -> Compute:
    return _active.value


def device() -> Device:
    """A device of the kind that the traced code will run on."""
    return active_layout.value.device if active_layout.value else jax.devices()[0]


def operand_dtype() -> Any:
    """The type of what goes into a matrix product."""
    precision = current().precision
    if precision == "auto":
        precision = best_precision(device())
    return jnp.bfloat16 if precision == "bf16" else jnp.float32


def activation_dtype() -> Any:
    """The type of what passes between layers.

    A CPU has bf16 instructions only for products with an fp32 result, and widens everything else,
    so narrow activations would cost it conversions and gain nothing.
    """
    return jnp.float32 if device().platform == "cpu" else operand_dtype()
