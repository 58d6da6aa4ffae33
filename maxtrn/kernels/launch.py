"""Calling an `@nki.jit` kernel on JAX arrays.

The kernel runs on the chip, or in the interpreter under `kernels.interpret`. When `maxtrn check` traces a program for
a Trainium that is not here, the call becomes a placeholder with the right result shapes.

The interpreter is imported inside the functions that use it, so that a run that needs none never loads it.
"""

import functools
import importlib
import os
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.tree_util import PyTreeDef

from maxtrn.errors import InputError
from maxtrn.hardware import environment, runtime
from maxtrn.hardware.chips import Chip, find_machine
from maxtrn.kernels import compute
from maxtrn.kernels.backends import sdk
from maxtrn.kernels.operation import KernelFunction, Shape

CUSTOM_CALL = "AwsNeuronCustomNativeKernel"  # What AWS's `nki` lowers a kernel to.
_TARGET_ALIASES = {"gen2": "trn1", "inf2": "trn1", "gen3": "trn2", "gen4": "trn3"}

Results = Any  # Whatever a kernel returns: one array or a tuple of them, or in place of each its shape.


class NkiKernel(Protocol):
    """A function decorated with `@nki.jit`. `kernel[cores]` runs it on that many physical cores."""

    def __getitem__(self, cores: int, /) -> KernelFunction: ...


def nki_refusal() -> str | None:
    """Return why no NKI kernel can run on the device that this code is being traced for, or None if one can.

    A kernel's own `refusal` function should end by returning this.
    """
    device = compute.device()
    is_stand_in = isinstance(device, runtime.StandIn)
    if compute.current().kernels.interpret:
        if device.platform == "cpu" or is_stand_in:
            return None
        return "the interpreter runs on a CPU; unset kernels.interpret, or set JAX_PLATFORMS=cpu"
    if device.platform != "neuron":
        return f"it needs a Neuron device, not a {device.platform.upper()}, or else kernels.interpret=True"
    if not is_stand_in:
        if sdk.is_interpreter_installed() and "nki" in sdk.versions():
            return "the interpreter has been installed over AWS's nki in this process; remove the call to install()"
        if not sdk.has_aws_nki():
            return "AWS's nki package is missing; install maxtrn[neuron] from AWS's package index"
    if not runtime.chip_of(device):
        return f"the device kind {device.device_kind!r} is not in the chip table"
    return None


def target_chip() -> Chip:
    """Return the Trainium that kernels are traced for. Without one, AWS's variables name it; the default is a trn2."""
    chip = runtime.chip_of(compute.device())
    if chip and chip.target:
        return chip
    name = os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or "trn2"
    machine = find_machine(_TARGET_ALIASES.get(name, name))
    return environment.as_configured(machine, os.environ).chip


def launch(kernel: NkiKernel, *arguments: object, **keywords: object) -> Results:
    """Run an NKI kernel on JAX arrays, on all the physical cores of one device.

    On a Trainium this is `kernel[cores](*arguments, **keywords)`, and under `kernels.interpret=True` the interpreter
    runs it on the CPU. The call has no derivative, so wrap it in `jax.custom_vjp`.

    Args:
        kernel: a function decorated with `@nki.jit`.
        arguments: the arrays that one device holds. Any other argument must be a hashable Python value.
        keywords: the same, by name.

    Returns:
        The kernel's result, as a JAX array or a tuple of them.

    Raises:
        InputError: if `nki_refusal` gives a reason.

    Example:
        Inside a back end, where `fused_mlp` is the kernel of `examples/nki_mlp.py` and `x` is `[tokens, width]`::

            out = launch(fused_mlp, x.T, gate, up, down).T
    """
    if reason := nki_refusal():
        raise InputError(f"The NKI kernel {getattr(kernel, '__name__', '')} cannot run here: {reason}.")
    chip = target_chip()
    on_cores = kernel[chip.cores]
    leaves, structure = jax.tree.flatten((arguments, keywords))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    # The functions below outlive the trace, so they hold only the arrays' positions and shapes.
    positions = tuple(arrays)
    abstract = tuple(Shape(leaf.shape, leaf.dtype) if index in arrays else leaf for index, leaf in enumerate(leaves))

    def call(function: KernelFunction, *values: jax.Array | np.ndarray) -> Results:
        """Call `function` with the kernel's arguments, and with `values` in place of the arrays."""
        filled = list(abstract)
        for position, value in zip(positions, values, strict=True):
            filled[position] = value
        arguments, keywords = jax.tree.unflatten(structure, filled)
        return _list_to_tuple(function(*arguments, **keywords))

    def result_shapes() -> Results:
        from maxtrn.kernels import interpreter

        if isinstance(kernel, interpreter.Kernel):
            return _dry_run(kernel, chip, structure, abstract)
        return jax.eval_shape(functools.partial(call, on_cores), *arrays.values())

    def simulate(context: object, outputs: Results, *buffers: np.ndarray) -> None:
        from maxtrn.kernels import interpreter

        copies = [np.asarray(buffer).copy() for buffer in buffers]  # A kernel may write to its arguments.
        with interpreter.target(str(chip.target)):
            results = call(importlib.import_module("nki").simulate(on_cores), *copies)
        jax.tree.map(lambda output, result: np.copyto(np.asarray(output), result), outputs, results)

    run: Callable[..., Results]
    if compute.current().kernels.interpret:
        # `pure_callback` has XLA's threads copy its arguments, so it hangs when all those threads are in callbacks.
        run = buffer_callback(simulate, result_shapes())
    elif isinstance(compute.device(), runtime.StandIn):
        run = jax.ffi.ffi_call(CUSTOM_CALL, result_shapes())
    else:
        run = functools.partial(call, on_cores)
    # Pipeline stages and replicas are a `vmap`, which a kernel has no rule for. One device has one of each.
    return jax.custom_batching.sequential_vmap(lambda *values: _list_to_tuple(run(*values)))(*arrays.values())


def _list_to_tuple(results: Results) -> Results:
    return tuple(results) if isinstance(results, list) else results


@functools.lru_cache(maxsize=256)
def _dry_run(kernel: NkiKernel, chip: Chip, structure: PyTreeDef, leaves: tuple[Hashable, ...]) -> Results:
    """Find the shapes of a kernel's results by interpreting it without data.

    A broken rule of the chip is therefore reported while tracing, and not later from inside a callback.
    """
    from maxtrn.kernels import interpreter

    arguments, keywords = jax.tree.unflatten(structure, leaves)
    with interpreter.target(str(chip.target)):
        outputs = interpreter.measure(kernel[chip.cores], *arguments, **keywords).outputs
    return jax.tree.map(
        lambda x: Shape(x.shape, x.dtype), _list_to_tuple(outputs), is_leaf=lambda x: hasattr(x, "shape")
    )
