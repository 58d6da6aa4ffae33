"""Verifying a kernel against XLA, forward and backward, before a run relies on it.

A verdict is kept in a file in the cache folder, so a kernel is verified only once for given software and shapes.
"""

import concurrent.futures
import dataclasses
import functools
import inspect
import json
import os
import site
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maxtrn import kernels
from maxtrn.hardware import processes, runtime
from maxtrn.hardware.runtime import Device, StandIn
from maxtrn.kernels import compute
from maxtrn.kernels.backends import sdk
from maxtrn.kernels.compute import Compute
from maxtrn.kernels.operation import Call, KernelFunction, Shape
from maxtrn.logs import log
from maxtrn.parallel.layout import Layout
from maxtrn.registry import KERNELS
from maxtrn.storage.checked_files import read_checked, write_if_possible
from maxtrn.storage.files import cache_home, fingerprint

# The largest error allowed, as a share of an array's norm and as a share of its largest value. The second catches one
# bad row among thousands.
TOLERANCES = {"fp32": (1e-3, 2e-3), "bf16": (2e-2, 6e-2), "fp8": (0.15, 0.3)}
# Without a chip, values are compared in the interpreter, with these axes cut down. Each size is still several of the
# usual tiles for each core, and is not a multiple of any tile.
_INTERPRETED_SIZES = {"batch": 2, "length": 600, "tokens": 600, "vocab": 4500, "mlp": 512}
_COMPILER_VARIABLES = ("NEURON_CC_FLAGS", "NEURON_LOGICAL_NC_CONFIG", "NEURON_PLATFORM_TARGET_OVERRIDE", "XLA_FLAGS")


class Verdict(NamedTuple):
    """The result of comparing a kernel with XLA.

    Attributes:
        fault: what was wrong, as a phrase such as "is off by 3% in result 1". None if the kernel passed.
        difference: the largest difference from XLA, as a share of an array's norm.
        smaller: the shapes that were compared, if they were not the call's own.
    """

    fault: str | None
    difference: float | None = None
    smaller: str | None = None


_verdicts: dict[Path, Verdict] = {}  # Those that this process has seen, by their files.


def verify_once(call: Call, name: str) -> Verdict:
    """Return the verdict on the back end `name`, verifying it only if none is stored. A failure is logged."""
    path = _verdict_path(call, name)
    if path in _verdicts:
        return _verdicts[path]
    check = _Verification(call, name)

    def read_or_verify() -> Verdict:
        if stored := read_checked(path):
            verdict = Verdict(**json.loads(stored))
        else:
            log.info(f"Verifying the {call.operation.name} kernel {name!r} against XLA")
            verdict = check.run()
            write_if_possible(path, json.dumps(verdict._asdict()).encode())
        # Processes that chose differently would run different programs, so one failure counts for all of them.
        has_failed = processes.gather(bool(verdict.fault))[:, 0]
        if has_failed.any() and not verdict.fault:
            return Verdict(f"failed in process {has_failed.argmax()}")
        return verdict

    verdict = _outside_trace(read_or_verify)
    _verdicts[path] = verdict
    if verdict.fault:
        log.warning(
            f"The {call.operation.name} kernel {name!r} is not used for {call}: it {verdict.fault}. "
            "Another takes its place. `maxtrn check` verifies it again."
        )
    return verdict


def verify(call: Call, name: str) -> Verdict:
    """Verify the back end `name` now, and store the verdict in place of any earlier one."""
    path = _verdict_path(call, name)
    verdict = _outside_trace(_Verification(call, name).run)
    _verdicts[path] = verdict
    write_if_possible(path, json.dumps(verdict._asdict()).encode())
    return verdict


def compare(
    found: Mapping[str, ArrayLike],
    expected: Mapping[str, ArrayLike],
    tolerances: tuple[float, float],
    floor: float = 1e-2,
) -> Verdict:
    """Check that each named array is close to the expected one.

    Args:
        found: the arrays to check. Those whose names start with "result" are checked first.
        expected: the reference arrays, under the same names.
        tolerances: the largest error, as a share of the expected array's norm and of its largest value.
        floor: the least that those two count as, so that an array of nearly zeros does not fail on rounding.
    """
    found_shapes = {name: np.shape(x) for name, x in found.items()}
    expected_shapes = {name: np.shape(x) for name, x in expected.items()}
    if found_shapes != expected_shapes:
        return Verdict(f"gives the shapes {list(found_shapes.values())}, not {list(expected_shapes.values())}")
    worst = 0.0
    for name in sorted(expected, key=lambda name: not name.startswith("result")):
        reference = np.asarray(expected[name], np.float32).ravel()
        error = np.asarray(found[name], np.float32).ravel() - reference
        if not np.isfinite(error).all():
            return Verdict(f"gives values that are not finite in {name}")
        by_norm = np.linalg.norm(error) / np.maximum(np.linalg.norm(reference), floor)
        by_largest = np.linalg.norm(error, np.inf) / np.maximum(np.linalg.norm(reference, np.inf), floor)
        if by_norm > tolerances[0] or by_largest > tolerances[1]:
            return Verdict(f"is off by {max(by_norm, by_largest):.2%} in {name}", float(by_norm))
        worst = max(worst, float(by_norm))
    return Verdict(None, worst)


class _Verification:
    """One comparison of a back end with XLA. It is made inside the trace, for its settings, and run outside it."""

    def __init__(self, call: Call, name: str) -> None:
        self._call = call
        self._name = name
        device = compute.device()
        self._stand_in = device if isinstance(device, StandIn) else None
        self._device = runtime.host_device() if self._stand_in else jax.local_devices(backend=device.platform)[0]
        # On Neuron the compiler is being verified as much as the kernel, so the reference comes from the CPU.
        self._reference_device = runtime.host_device() if device.platform == "neuron" else self._device
        self._settings = compute.current()
        if self._settings.precision == "auto":
            self._settings = dataclasses.replace(self._settings, precision=runtime.best_precision(device))

    def run(self) -> Verdict:
        call = self._call
        shapes = call.shapes
        settings = self._settings
        try:
            if self._stand_in and not settings.kernels.interpret:
                # Tracing at full size shows whether the kernel fits the chip. The values come from the interpreter.
                self._program(self._name, self._device, self._stand_in, settings).trace(*shapes)
                shapes = tuple(map(_cut_down, shapes, call.operation.axes))
                settings = dataclasses.replace(settings, kernels=dataclasses.replace(settings.kernels, interpret=True))
            arrays = self._example(shapes)
            kernel = self._program(self._name, self._device, self._stand_in, settings)
            found = jax.device_get(kernel(*jax.device_put(arrays, self._device)))
        except Exception as error:  # A compiler or a user's kernel may raise anything.
            message = " ".join(str(error).split())[:600]
            return Verdict(f"failed to compile or run ({type(error).__name__}: {message})")

        reference = self._program("xla", self._reference_device, None, self._settings)
        expected = jax.device_get(reference(*jax.device_put(arrays, self._reference_device)))
        verdict = compare(found, expected, self._tolerances(arrays))
        if not verdict.fault:
            dtype = found["result 1"].dtype
            expected_dtype = expected["result 1"].dtype
            # XLA's own products may come out wider than their inputs, as on a CPU, so the input's dtype is also right.
            if dtype not in (expected_dtype, jax.tree.leaves(shapes)[0].dtype):
                verdict = Verdict(f"gives the type {dtype}, not {expected_dtype}")
        if shapes != call.shapes:
            verdict = verdict._replace(smaller=str(call._replace(shapes=shapes, options=())))
        return verdict

    def _example(self, shapes: Sequence[Shape | None]) -> list[np.ndarray | None]:
        with compute.running(None, self._settings):
            values = self._call.operation.example(np.random.default_rng(0), *shapes)
        return [None if like is None else x.astype(like.dtype) for x, like in zip(values, shapes, strict=True)]

    def _program(self, name: str, device: Device, stand_in: StandIn | None, settings: Compute) -> jax.stages.Wrapped:
        """Return a jitted function that gives the results and the gradients of the back end `name` on `device`."""
        operation = self._call.operation
        layout = Layout.alone(device, stand_in)
        function = functools.partial(operation.to_verify(KERNELS[operation.name].get(name)), **dict(self._call.options))

        def traced(*arrays: jax.Array | None) -> dict[str, jax.Array]:
            with compute.running(layout, settings):
                return _results_and_gradients(function, arrays)

        return jax.jit(traced, out_shardings=layout.replicated)

    def _tolerances(self, arrays: Sequence[np.ndarray | None]) -> tuple[float, float]:
        precision = self._settings.precision
        if precision == "fp8":
            return TOLERANCES["fp8"]
        # Even in an fp32 run a frozen matrix may be bf16, and then so is its gradient.
        has_bf16 = any(array is not None and array.dtype == jnp.bfloat16 for array in arrays)
        return TOLERANCES["fp32" if precision == "fp32" and not has_bf16 else "bf16"]


def _cut_down(like: Shape | None, axes: str) -> Shape | None:
    """Return a shape that is small enough for the interpreter. `axes` names the axes of `like`."""
    if like is None:
        return None
    names = axes.split()
    if names[0] == "...":  # A norm's input may have any number of leading axes.
        leading = ["batch" if axis == 0 else "length" for axis in range(like.ndim - 1)]
        names = [*leading, names[-1]]
    sizes = [min(size, _INTERPRETED_SIZES.get(name, size)) for size, name in zip(like.shape, names, strict=True)]
    return Shape(sizes, like.dtype)


def _results_and_gradients(function: KernelFunction, arrays: Sequence[jax.Array | None]) -> dict[str, jax.Array]:
    """Compute the results of `function` and the gradients of its float arguments, under the names that faults use."""
    floats = {index: x for index, x in enumerate(arrays) if x is not None and jnp.issubdtype(x.dtype, jnp.floating)}

    def of_floats(floats: dict[int, jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(function(*(floats.get(index, x) for index, x in enumerate(arrays))))

    results, backward = jax.vjp(of_floats, floats)
    cotangents = []
    for index, result in enumerate(results):
        # A cosine differs from element to element, and needs no random numbers from the device.
        wave = jnp.cos(index + (jnp.arange(result.size) % 1009).astype(jnp.float32))
        cotangents.append(wave.reshape(result.shape).astype(result.dtype))
    (gradients,) = backward(cotangents)
    named = {f"result {index + 1}": result for index, result in enumerate(results)}
    return named | {f"the gradient of argument {index + 1}": gradient for index, gradient in gradients.items()}


def _outside_trace(work: Callable[[], Verdict]) -> Verdict:
    """Run `work` in a new thread. Dispatch happens among transforms and manual mesh axes, and a new thread has none."""
    future: concurrent.futures.Future[Verdict] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # A daemon, so that Ctrl-C does not wait for a compiler.
    return future.result()


def _verdict_path(call: Call, name: str) -> Path:
    """Return the verdict's file. Its name covers all that could change it: software, flags, chip, code and shapes."""
    backends = KERNELS[call.operation.name]
    sources: list[Path] = []
    for folder in kernels.__path__:
        sources += Path(folder).rglob("*.py")
    sources.sort()
    if not backends.is_built_in(name):
        sources += sorted(_users_files(backends.get(name).run))
    source_digests = [_file_digest(source, source.stat().st_mtime_ns) for source in sources if source.is_file()]

    flags = {key: value for key, value in sorted(os.environ.items()) if key in _COMPILER_VARIABLES}
    settings = compute.current()
    device = compute.device()
    setting = type(device).__name__, device.device_kind, settings.precision, settings.kernels.interpret, settings.packed
    digest = fingerprint(sdk.versions(), flags, setting, source_digests, backends.code_digest(name), str(call))
    return cache_home() / "kernels" / f"{call.operation.name}-{fingerprint(name, digest)}.json"


def _users_files(kernel: KernelFunction) -> set[Path]:
    """Return the file of a user's kernel, and of each loaded module that is not installed, since it may call those."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    files = set()
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if inspect.ismodule(module) else None
        if isinstance(file, str) and not file.startswith(installed):
            files.add(Path(file))
    if code := getattr(inspect.unwrap(kernel), "__code__", None):
        files.add(Path(code.co_filename))
    return files


@functools.cache
def _file_digest(path: Path, modified_ns: int) -> str:
    """Hash a file. `modified_ns` is only part of the cache's key, so that a changed file is read again."""
    return fingerprint(path.read_bytes().hex())
