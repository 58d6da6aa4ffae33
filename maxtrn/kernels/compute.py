"""How a model is run, as opposed to what it is: precision, kernels and memory."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from maxtrn.config.checking import check_section
from maxtrn.config.presets import lookup
from maxtrn.config.schema import Config, KernelsConfig
from maxtrn.errors import InputError
from maxtrn.hardware.runtime import Device, best_precision, chip_of, key_kind
from maxtrn.parallel.layout import Layout, active_layout
from maxtrn.registry import MODELS, OBJECTIVES, Rows


@dataclasses.dataclass(frozen=True)
class Compute:
    """The settings of the same names in `train`, and the `kernels` section.

    `packed=False` promises that each row is one document and then padding, so that causal attention needs no mask.
    """

    precision: str = "fp32"
    remat: str = "none"
    scan_layers: bool = False
    kernels: KernelsConfig = dataclasses.field(default_factory=KernelsConfig)
    remat_layers: int | None = None
    packed: bool = True

    def __post_init__(self) -> None:
        check_section("train", {"precision": self.precision, "remat": self.remat, "remat_layers": self.remat_layers})

    @property
    def state_dtype(self) -> Any:
        """The type of the weights and the optimizer's state, or None for the model's own."""
        return jnp.bfloat16 if self.precision == "bf16_sr" else None


def scans_layers(config: Config, platform: str) -> bool:
    """What `train.scan_layers` comes to.

    A scan copies all that a layer keeps into a stack, so every device runs unrolled layers faster. Under full remat
    that is little, and a GPU's compiler is much quicker with one block than with a large model's many. It also takes
    minutes over the random numbers of every adapter's dropout.
    """
    train = config.train
    if train.scan_layers is not None:
        return train.scan_layers
    is_all_recomputed = train.remat == "full" and train.remat_layers is None
    return platform == "gpu" and (is_all_recomputed or bool(config.lora.rank and config.lora.dropout))


def packs_documents(config: Config) -> bool:
    """Whether a row may hold several documents that attention must keep apart."""
    objective, data = config.train.objective, config.data
    # A user's own model or objective may make segments of its own.
    if not (OBJECTIVES.is_built_in(objective) and MODELS.is_built_in(lookup(config.model.name)[0])):
        return True
    by_kind = {Rows.TEXT: not data.attend_across_documents, Rows.CHAT: data.pack, Rows.LABELLED: False}
    return by_kind.get(config.train.needs.rows, True)


_active = jax.make_user_context(Compute())


@contextlib.contextmanager
def running(layout: Layout | None, compute: Compute) -> Iterator[None]:
    """Layers traced in this block follow `layout` and `compute`; elsewhere they are unsharded fp32."""
    with active_layout(layout), _active(compute), key_kind(device()):
        yield


recomputing = jax.make_user_context(False)  # True inside a block that the backward pass runs again.


def current() -> Compute:
    return _active.value


def device() -> Device:
    """A device of the kind that the traced code will run on."""
    return active_layout.value.device if active_layout.value else jax.devices()[0]


def once(x: jax.Array) -> jax.Array:
    """`x`, computed once however many read it.

    On a CPU, XLA takes even a sine for cheap, and repeats it for each element of each reader, barrier or no. It never
    repeats a division, and one by 1 is exact.
    """
    return x / jax.lax.optimization_barrier(jnp.ones((), x.dtype)) if device().platform == "cpu" else x


def operand_dtype() -> Any:
    """The type of what goes into a matrix product."""
    precision = current().precision
    if precision == "auto":
        precision = best_precision(device())
    return jnp.float32 if precision == "fp32" else jnp.bfloat16


def fp8_dtypes() -> tuple[Any, Any]:
    """The linear layers' types for the forward pass and for gradients; None where they are not FP8."""
    if current().precision != "fp8":
        return None, None
    chip = chip_of(device())
    if chip and chip.fp8_types is None:
        raise InputError(f"{chip.name} has no FP8 units. Set train.precision=bf16.")
    forward, backward = chip.fp8_types if chip and chip.fp8_types else ("float8_e4m3fn", "float8_e5m2")
    return jnp.dtype(forward), jnp.dtype(backward)


def activation_dtype() -> Any:
    """The type of what passes between layers.

    A CPU has bf16 instructions only for products with an fp32 result, and widens everything else,
    so narrow activations would cost it conversions and gain nothing.
    """
    return jnp.float32 if device().platform == "cpu" else operand_dtype()
