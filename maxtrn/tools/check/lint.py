"""Reading a traced program for what Neuron cannot compile, and finding the line that wrote it."""

import linecache
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from maxtrn.config.layouts import Sizes
from maxtrn.hardware.chips import Chip
from maxtrn.tools.check import rules
from maxtrn.tools.check.report import Finding


def lint(traced: Any, chip: Chip, sizes: Sizes) -> list[Finding]:
    """The faults of `traced`, from `jax.jit(...).trace`. One that has none is also lowered for the chip."""
    jaxpr = traced.jaxpr.jaxpr
    # What no result depends on never reaches the compiler.
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]
    found = list(dict.fromkeys(_walk(used, chip, sizes, ""))) if chip.target else []
    if not all(finding.is_caution for finding in found):
        return found
    try:
        text = traced.lower(lowering_platforms=(chip.vendor,)).as_text()
    except (NotImplementedError, ValueError) as error:
        return [*found, Finding(f"JAX cannot lower it for {chip.vendor}: {error}", "Use other operations.")]
    targets = dict.fromkeys(re.findall(r'custom_call @"?([\w.$]+)', text)) if chip.target else ()
    return [*found, *filter(None, map(rules.custom_call_fault, targets))]


def _walk(jaxpr: Any, chip: Chip, sizes: Sizes, caller: str) -> Iterator[Finding]:
    for equation in jaxpr.eqns:
        params = equation.params
        inner = [_opened(value) for value in jax.tree.leaves(list(params.values())) if hasattr(_opened(value), "eqns")]
        if platforms := params.get("branches_platforms"):
            # `platform_dependent` is a conditional that lowering resolves.
            inner = [next(one for one, names in zip(inner, platforms, strict=True) if not names or "neuron" in names)]
            faults = []
        else:
            faults = list(rules.faults(equation, chip, sizes))
            if equation.primitive.name == "ffi_call":
                faults += filter(None, [rules.custom_call_fault(params["target_name"])])
        if not (faults or inner):
            continue
        where = caller or _source(equation)
        yield from (fault._replace(where=where) for fault in faults)
        for body in inner:
            # A library's jitted function is traced once, and so remembers only its first caller.
            is_library = equation.primitive.name in ("jit", "pjit") and any(
                folder in (body.debug_info.func_src_info or "") for folder in rules.LIBRARIES
            )
            yield from _walk(body, chip, sizes, where if is_library else caller)


def _opened(value: Any) -> Any:
    return getattr(value, "jaxpr", value)


def _source(equation: Any) -> str:
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if rules.is_own_code(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}: {linecache.getline(frame.file_name, frame.line_num).strip()}"
    return ""
