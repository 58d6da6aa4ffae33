"""Searches a traced program for what Neuron cannot compile, and finds the line of Python that wrote it."""

import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from maxtrn.config.layouts import Sizes
from maxtrn.hardware.chips import Chip
from maxtrn.tools.check import rules
from maxtrn.tools.check.report import Finding, quote_line


def lint(traced: jax.stages.Traced, chip: Chip, sizes: Sizes) -> list[Finding]:
    """Returns the faults of `traced` on a mesh of `sizes`. A program that has none is also lowered for the chip."""
    is_neuron = bool(chip.target)
    findings = []
    if is_neuron:
        jaxpr = traced.jaxpr.jaxpr
        # What no result depends on never reaches the compiler.
        used, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        findings = list(dict.fromkeys(_walk(used, chip, sizes, caller="")))
    if not all(finding.is_caution for finding in findings):
        return findings
    try:
        text = traced.lower(lowering_platforms=(chip.vendor,)).as_text()
    except (NotImplementedError, ValueError) as error:
        return [*findings, Finding(f"JAX cannot lower it for {chip.vendor}: {error}", "Use other operations.")]
    if is_neuron:
        targets = dict.fromkeys(re.findall(r'custom_call @"?([\w.$]+)', text))
        findings += filter(None, map(rules.custom_call_fault, targets))
    return findings


def _walk(jaxpr: Jaxpr, chip: Chip, sizes: Sizes, caller: str) -> Iterator[Finding]:
    """Yields the faults of `jaxpr` and of those inside it. With `caller`, all are blamed on that line."""
    for equation in jaxpr.eqns:
        bodies = _inner_jaxprs(equation)
        faults: list[Finding] = []
        platforms = equation.params.get("branches_platforms")
        if platforms:
            # `platform_dependent` is a conditional that lowering resolves.
            branches = zip(bodies, platforms, strict=True)
            bodies = [next(body for body, names in branches if not names or "neuron" in names)]
        else:
            faults += rules.faults(equation, chip, sizes)
            if equation.primitive.name == "ffi_call":
                faults += filter(None, [rules.custom_call_fault(equation.params["target_name"])])
        if not (faults or bodies):
            continue
        where = caller or _source(equation)
        yield from (fault._replace(where=where) for fault in faults)
        for body in bodies:
            # A library's jitted function is traced once, and so remembers only its first caller.
            is_library = equation.primitive.name in ("jit", "pjit") and any(
                folder in (body.debug_info.func_src_info or "") for folder in rules.LIBRARIES
            )
            yield from _walk(body, chip, sizes, where if is_library else caller)


def _inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    """Returns the bodies of a loop, a conditional or a call. A closed jaxpr is opened."""
    values: list[Any] = [getattr(value, "jaxpr", value) for value in jax.tree.leaves(list(equation.params.values()))]
    return [value for value in values if hasattr(value, "eqns")]


def _source(equation: JaxprEqn) -> str:
    traceback = equation.source_info.traceback
    if traceback is None:
        return ""
    for frame in traceback.frames:
        if rules.is_own_code(frame.file_name):
            return quote_line(frame.file_name, frame.line_num)
    return ""
