"""Trying a kernel against XLA, forward and backward, before a run relies on it."""

import concurrent.futures
import dataclasses
import functools
import inspect
import json
import os
import site
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn import kernels
from maxtrn.hardware import processes, runtime
from maxtrn.kernels import compute
from maxtrn.kernels.backends import sdk
from maxtrn.kernels.operation import Call
from maxtrn.logs import log
from maxtrn.parallel.layout import Layout
from maxtrn.registry import KERNELS
from maxtrn.storage.files import cache_home, fingerprint, make_folder, write_text

# As a share of an array's norm, and of its largest value: the second catches one bad row among thousands.
TOLERANCES = {"fp32": (1e-3, 2e-3), "bf16": (2e-2, 6e-2), "fp8": (0.15, 0.3)}
# With no chip, values are compared in the interpreter, with these axes cut down. Each is still several tiles of the
# usual sizes, for each core, and fills none evenly.
_SMALL = {"batch": 2, "length": 600, "tokens": 600, "vocab": 4500, "mlp": 512}
_FLAGS = ("NEURON_CC_FLAGS", "NEURON_LOGICAL_NC_CONFIG", "NEURON_PLATFORM_TARGET_OVERRIDE", "XLA_FLAGS")
_verdicts: dict[str, "Verdict"] = {}


class Verdict(NamedTuple):
    """What was wrong, if anything, and the largest difference from XLA as a share of an array's norm."""

    fault: str | None
    difference: float | None = None
    smaller: str | None = None  # The shapes that were compared, if not the call's own.


def remembered(call: Call, name: str) -> Verdict:
    """The verdict on the back end `name`, from an earlier trial with the same software if there was one."""
    path = _record(call, name)
    if str(path) not in _verdicts:
        verdict = _verdicts[str(path)] = _outside_trace(
            functools.partial(_recall, path, _trial(call, name), f"the {call.operation.name} kernel {name!r}")
        )
        if verdict.fault:
            log.warning(
                f"The {call.operation.name} kernel {name!r} is not used for {call}: it {verdict.fault}. "
                "Another takes its place. `maxtrn check` tries it again."
            )
    return _verdicts[str(path)]


def fresh(call: Call, name: str) -> Verdict:
    """The verdict of a new trial, which replaces the one remembered."""
    path = _record(call, name)
    verdict = _verdicts[str(path)] = _outside_trace(_trial(call, name))
    _write(path, verdict)
    return verdict


def _recall(path: Path, run: Callable[[], Verdict], kernel: str) -> Verdict:
    try:
        verdict = Verdict(**json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        log.info(f"Trying {kernel} against XLA")
        _write(path, verdict := run())
    # Processes that chose differently would run different programs.
    failed = processes.gather(bool(verdict.fault))[:, 0]
    return Verdict(f"failed in process {failed.argmax()}") if failed.any() and not verdict.fault else verdict


def _write(path: Path, verdict: Verdict) -> None:
    make_folder(path.parent, "MAXTRN_CACHE")
    write_text(path, json.dumps(verdict._asdict()))


def _record(call: Call, name: str) -> Path:
    """The verdict's file. Its name covers all that could change it: software, flags, chip, code and shapes."""
    backends, settings, device = KERNELS[call.operation.name], compute.current(), compute.device()
    code = getattr(inspect.unwrap(backends.get(name).run), "__code__", None)
    sources = sorted(path for folder in kernels.__path__ for path in Path(folder).rglob("*.py"))
    if not backends.is_built_in(name):
        sources += sorted({*_users_files(), *([Path(code.co_filename)] if code else [])})
    flags = {key: value for key, value in sorted(os.environ.items()) if key in _FLAGS}
    how = (settings.precision, settings.kernels.interpret, settings.packed)
    where = (type(device).__name__, device.device_kind, *how)
    texts = [_text(source, source.stat().st_mtime_ns) for source in sources if source.is_file()]
    digest = fingerprint(sdk.versions(), flags, where, texts, backends.code_digest(name), str(call))
    return cache_home() / "kernels" / f"{call.operation.name}-{fingerprint(name, digest)}.json"


def _users_files() -> list[Path]:
    """The loaded modules that are not installed packages. A user's kernel may call into any of them."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module))
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    return [Path(file) for file in files if isinstance(file, str) and not file.startswith(installed)]


@functools.cache
def _text(path: Path, modified: int) -> str:
    return fingerprint(path.read_bytes().hex())


def _outside_trace(work: Callable[[], Verdict]) -> Verdict:
    """Dispatch happens deep in a trace, among transforms and manual mesh axes. A new thread has none of those."""
    future: concurrent.futures.Future[Verdict] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # A daemon, so that Ctrl-C does not wait for a compiler.
    return future.result()


def _trial(call: Call, name: str) -> Callable[[], Verdict]:
    settings, device = compute.current(), compute.device()
    stand_in = device if isinstance(device, runtime.StandIn) else None
    local = runtime.host_device() if stand_in else jax.local_devices(backend=device.platform)[0]
    # On Neuron the compiler is on trial as much as the kernel, so the reference comes from the CPU.
    trusted = runtime.host_device() if device.platform == "neuron" else local
    precision = runtime.best_precision(device) if settings.precision == "auto" else settings.precision
    settings = dataclasses.replace(settings, precision=precision)
    backends = KERNELS[call.operation.name]

    def both_ways(name: str, device: Any, stand_in: Any, settings: compute.Compute) -> Any:
        layout = Layout.alone(device, stand_in)
        run = functools.partial(call.operation.to_try(backends.get(name)), **dict(call.options))

        def traced(*arrays: Any) -> Any:
            with compute.running(layout, settings):
                return _results_and_gradients(run, arrays)

        return jax.jit(traced, out_shardings=layout.replicated)

    def run() -> Verdict:
        shapes, used = call.shapes, settings
        try:
            if stand_in and not settings.kernels.interpret:
                both_ways(name, local, stand_in, settings).trace(*shapes)  # Whether it fits the chip at full size.
                shapes = tuple(map(_smaller, shapes, call.operation.axes))
                used = dataclasses.replace(settings, kernels=dataclasses.replace(settings.kernels, interpret=True))
            with compute.running(None, settings):
                values = call.operation.example(np.random.default_rng(0), *shapes)
            arrays = [
                None if like is None else value.astype(like.dtype) for value, like in zip(values, shapes, strict=True)
            ]
            found = jax.device_get(both_ways(name, local, stand_in, used)(*jax.device_put(arrays, local)))
        except Exception as error:  # A compiler or a user's kernel may raise anything.
            return Verdict(f"failed to compile or run ({type(error).__name__}: {' '.join(str(error).split())[:600]})")
        expected = jax.device_get(both_ways("xla", trusted, None, settings)(*jax.device_put(arrays, trusted)))
        # In an fp32 run a frozen matrix may be bf16, and then so is its gradient.
        has_bf16 = any(array is not None and array.dtype == jnp.bfloat16 for array in arrays)
        tolerances = TOLERANCES["fp8" if precision == "fp8" else "bf16" if has_bf16 or precision != "fp32" else "fp32"]
        verdict = compare(found, expected, tolerances)
        kinds = [str(results["result 1"].dtype) for results in (found, expected)]
        # XLA's own products may come out wider than their inputs, as on a CPU.
        if not verdict.fault and kinds[0] not in (kinds[1], str(shapes[0].dtype)):
            verdict = Verdict(f"gives the type {kinds[0]}, not {kinds[1]}")
        return verdict._replace(
            smaller=str(call._replace(shapes=shapes, options=())) if shapes != call.shapes else None
        )

    return run


def _smaller(like: Any, axes: str) -> Any:
    if like is None:
        return None
    # A norm's rows may have any count of axes.
    names = axes.replace("...", "batch " + "length " * (like.ndim - 2)).split()[-like.ndim :]
    sizes = [min(size, _SMALL.get(name, size)) for size, name in zip(like.shape, names, strict=True)]
    return jax.ShapeDtypeStruct(sizes, like.dtype)


def _results_and_gradients(run: Callable[..., Any], arrays: Any) -> dict[str, jax.Array]:
    real = {at: x for at, x in enumerate(arrays) if x is not None and jnp.issubdtype(x.dtype, jnp.floating)}
    results, backward = jax.vjp(
        lambda real: jax.tree.leaves(run(*(real.get(*pair) for pair in enumerate(arrays)))), real
    )
    # Cotangents that differ from place to place, with no random numbers for the device to make.
    waves = [
        jnp.cos(at + (jnp.arange(x.size) % 1009).astype(jnp.float32)).reshape(x.shape) for at, x in enumerate(results)
    ]
    (gradients,) = backward([wave.astype(x.dtype) for wave, x in zip(waves, results, strict=True)])
    return {
        **{f"result {at + 1}": x for at, x in enumerate(results)},
        **{f"the gradient of argument {at + 1}": x for at, x in gradients.items()},
    }


def compare(
    found: dict[str, Any], expected: dict[str, Any], tolerances: tuple[float, float], floor: float = 1e-2
) -> Verdict:
    """Whether each named array is within `tolerances` of the one expected, whose size counts as `floor` at least."""
    shapes = [{name: np.shape(x) for name, x in arrays.items()} for arrays in (found, expected)]
    if shapes[0] != shapes[1]:
        return Verdict(f"gives the shapes {list(shapes[0].values())}, not {list(shapes[1].values())}")
    worst = 0.0
    for name in sorted(expected, key=lambda name: not name.startswith("result")):
        wanted = np.asarray(expected[name], np.float32).ravel()
        error = np.asarray(found[name], np.float32).ravel() - wanted
        if not np.isfinite(error).all():
            return Verdict(f"gives values that are not finite in {name}")
        shares = [np.linalg.norm(error, p) / np.maximum(np.linalg.norm(wanted, p), floor) for p in (2, np.inf)]
        if any(share > most for share, most in zip(shares, tolerances, strict=True)):
            return Verdict(f"is off by {max(shares):.2%} in {name}", float(shares[0]))
        worst = max(worst, float(shares[0]))
    return Verdict(None, worst)
