"""How a model is run, as opposed to what it is: its precision, its kernels, and what it recomputes.

These settings are not passed through the layers as arguments. `running` makes them current while a model is traced,
and layers and kernels ask for them with the functions here.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maxtrn.config.checking import check_section
from maxtrn.config.presets import lookup
from maxtrn.config.schema import Config, KernelsConfig
from maxtrn.errors import InputError
from maxtrn.hardware.chips import DEFAULT_FP8_TYPES
from maxtrn.hardware.runtime import Device, best_precision, chip_of, supported_random_keys
from maxtrn.parallel.layout import Layout, active_layout
from maxtrn.registry import MODELS, OBJECTIVES, Rows


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a model is run: its precision, what it recomputes, and its kernels. The default is plain fp32.

    Args:
        precision: as `train.precision`: `auto`, `fp32`, `bf16`, `bf16_sr` or `fp8`.
        remat: as `train.remat`, which says how much of a layer the backward pass recomputes: `none`, `light`,
            `selective` or `full`.
        scan_layers: whether the layers run in a `jax.lax.scan`, which compiles sooner and runs slower than unrolling.
        kernels: the `kernels` section of a config, which names the back end of each operation.
        remat_layers: as `train.remat_layers`: how many layers `remat` applies to. None means all of them.
        packed: whether a row may hold several documents. False promises that each row is one document followed by
            padding, so that causal attention needs no mask.

    Example:
        >>> maxtrn.Compute(precision="bf16", remat="full").precision
        'bf16'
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
    def state_dtype(self) -> DTypeLike | None:
        """The dtype of the weights and the optimizer's state, or None to keep the model's own."""
        return jnp.bfloat16 if self.precision == "bf16_sr" else None


def scans_layers(config: Config, platform: str) -> bool:
    """Returns whether to scan the layers: `train.scan_layers` if it is set, and otherwise the better choice for
    `platform`.

    A scan copies everything that a layer saves for the backward pass into a stack, so unrolled layers run faster on
    every device. There are three exceptions, all on GPUs. Under full remat a layer saves little, and the compiler is
    much quicker with one block than with many. With LoRA dropout, the compiler takes minutes over the random numbers of
    every unrolled adapter. And with dropless experts under any remat, unrolled layers take far more memory than they
    save, and more of it the deeper the model is.
    """
    train = config.train
    if train.scan_layers is not None:
        return train.scan_layers
    recomputes_everything = train.remat == "full" and train.remat_layers is None
    has_adapter_dropout = bool(config.lora.rank and config.lora.dropout)
    recomputes_experts = bool(config.model.experts) and not config.model.capacity_factor and train.remat != "none"
    return platform == "gpu" and (recomputes_everything or has_adapter_dropout or recomputes_experts)


def packs_documents(config: Config) -> bool:
    """Returns whether a row may hold several documents that attention must keep apart."""
    families = [lookup(model.name)[0] for model in config.models]
    if not (OBJECTIVES.is_built_in(config.train.objective) and all(map(MODELS.is_built_in, families))):
        return True  # A user's own model or objective may make segments of its own.
    by_kind_of_rows = {
        Rows.TEXT: not config.data.attend_across_documents,
        Rows.CHAT: config.data.pack,
        Rows.FEEDBACK: config.data.pack,
        Rows.LABELLED: False,
        Rows.PROMPTS: False,
    }
    return by_kind_of_rows.get(config.train.needs.rows, True)


_active = jax.make_user_context(Compute())
recomputing = jax.make_user_context(False)  # True inside a block that the backward pass runs again.


@contextlib.contextmanager
def running(layout: Layout | None, compute: Compute) -> Iterator[None]:
    """Make the layers traced in this block follow `layout` and `compute`. Outside it they are unsharded fp32."""
    with active_layout(layout), _active(compute), supported_random_keys(device()):
        yield


def current() -> Compute:
    """Return the settings of the enclosing `running` block."""
    return _active.value


def device() -> Device:
    """Return a device of the kind that the traced code will run on. It may be a `StandIn`."""
    layout = active_layout.value
    return layout.device if layout else jax.devices()[0]


def once(x: jax.Array) -> jax.Array:
    """Return `x`, in a form that XLA computes only once however many operations read it.

    On a CPU, XLA treats even a sine as cheap, and recomputes it for each element of each reader, even across an
    optimization barrier. It never recomputes a division, and dividing by 1 is exact. The ones have the whole shape,
    because a division by a scalar would be turned into a product.
    """
    if device().platform != "cpu":
        return x
    return x / jax.lax.optimization_barrier(jnp.ones_like(x))


def operand_dtype() -> DTypeLike:
    """Return the dtype of the operands of a matrix product."""
    precision = current().precision
    if precision == "auto":
        precision = best_precision(device())
    return jnp.float32 if precision == "fp32" else jnp.bfloat16


def fp8_dtypes() -> tuple[DTypeLike | None, DTypeLike | None]:
    """Return the linear layers' FP8 dtypes for the forward pass and for gradients, or two Nones outside FP8."""
    if current().precision != "fp8":
        return None, None
    chip = chip_of(device())
    if chip and chip.fp8_types is None:
        raise InputError(f"{chip.name} has no FP8 units. Set train.precision=bf16.")
    forward, backward = chip.fp8_types if chip and chip.fp8_types else DEFAULT_FP8_TYPES
    return jnp.dtype(forward), jnp.dtype(backward)


def activation_dtype() -> DTypeLike:
    """Return the dtype of the arrays that pass between layers.

    A CPU has bf16 instructions only for products with an fp32 result, and converts to fp32 for everything else. So
    bf16 activations would cost it conversions and gain nothing.
    """
    return jnp.float32 if device().platform == "cpu" else operand_dtype()
