"""Calling an `@nki.jit` kernel on JAX arrays: on the chip, in the interpreter, or for `check` in name only."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from maxtrn.errors import InputError
from maxtrn.hardware import environment, runtime
from maxtrn.hardware.chips import Chip, find_machine
from maxtrn.kernels import compute, interpreter
from maxtrn.kernels.backends import sdk

CUSTOM_CALL = "AwsNeuronCustomNativeKernel"  # What AWS's `nki` lowers a kernel to.
_GENERATIONS = {"gen2": "trn1", "inf2": "trn1", "gen3": "trn2", "gen4": "trn3"}


def nki_refusal() -> str | None:
    """Why no NKI kernel can run where this code is traced, or None."""
    device = compute.device()
    is_chip = device.platform == "neuron" and not isinstance(device, runtime.StandIn)
    if compute.current().kernels.interpret:
        is_cpu = device.platform == "cpu" or isinstance(device, runtime.StandIn)
        return None if is_cpu else "the interpreter runs on a CPU; unset kernels.interpret, or set JAX_PLATFORMS=cpu"
    if device.platform != "neuron":
        return f"it needs a Neuron device, not a {device.platform.upper()}, or else kernels.interpret=True"
    if is_chip and interpreter.is_installed() and "nki" in sdk.versions():
        return "the interpreter has been installed over AWS's nki in this process; remove the call to install()"
    if is_chip and not sdk.has_aws_nki():
        return "AWS's nki package is missing; install maxtrn[neuron] from AWS's package index"
    return None if runtime.chip_of(device) else f"the device kind {device.device_kind!r} is not in the chip table"


def target_chip() -> Chip:
    """The Trainium that kernels are traced for. Without one, AWS's own variables name it, by default a trn2."""
    if (chip := runtime.chip_of(compute.device())) and chip.target:
        return chip
    name = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or "trn2"
    return environment.as_configured(find_machine(_GENERATIONS.get(name, name)), os.environ).chip


def launch(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
    """`kernel[lnc](*arguments, **keywords)`, on all the physical cores of one device.

    What is not a JAX array must be a hashable Python value. It has no derivative: wrap it in `jax.custom_vjp`.
    """
    if reason := nki_refusal():
        raise InputError(f"The NKI kernel {getattr(kernel, '__name__', '')} cannot run here: {reason}.")
    chip, (leaves, structure) = target_chip(), jax.tree.flatten((arguments, keywords))
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if at in arrays else leaf for at, leaf in enumerate(leaves)]
    places, on_cores = tuple(arrays), kernel[chip.cores]

    def call(function: Any, *values: Any) -> Any:
        given = dict(zip(places, values, strict=True))
        arguments, keywords = jax.tree.unflatten(structure, [given.get(*pair) for pair in enumerate(shapes)])
        return _frozen(function(*arguments, **keywords))

    def results() -> Any:
        """Their shapes. Finding them is a dry run, so a broken rule shows now, and not in a callback."""
        if not isinstance(kernel, interpreter.Kernel):
            return jax.eval_shape(functools.partial(call, on_cores), *arrays.values())
        outputs = dry_run(kernel, chip, structure, tuple(shapes)).outputs
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), _frozen(outputs), is_leaf=lambda x: hasattr(x, "shape")
        )

    def simulate(context: Any, outputs: Any, *buffers: Any) -> None:
        with interpreter.target(str(chip.target)):
            # Copies, since a kernel may write to its arguments.
            found = call(importlib.import_module("nki").simulate(on_cores), *(np.asarray(x).copy() for x in buffers))
        jax.tree.map(lambda output, value: np.copyto(np.asarray(output), value), outputs, found)

    run: Callable[..., Any] = functools.partial(call, on_cores)
    if compute.current().kernels.interpret:
        # `pure_callback` has XLA's threads copy its arguments, and so hangs when all of them are in callbacks.
        run = buffer_callback(simulate, results())
    elif isinstance(compute.device(), runtime.StandIn):
        run = jax.ffi.ffi_call(CUSTOM_CALL, results())
    # Pipeline stages and replicas are a `vmap`, which a kernel has no rule for. One device has one of each.
    return jax.custom_batching.sequential_vmap(lambda *values: _frozen(run(*values)))(*arrays.values())


def _frozen(results: Any) -> Any:
    return tuple(results) if isinstance(results, list) else results


@functools.lru_cache(maxsize=256)
def dry_run(kernel: Any, chip: Chip, structure: Any, leaves: tuple[Any, ...]) -> interpreter.Report:
    arguments, keywords = jax.tree.unflatten(structure, leaves)
    with interpreter.target(str(chip.target)):
        return interpreter.measure(kernel[chip.cores], *arguments, **keywords)
