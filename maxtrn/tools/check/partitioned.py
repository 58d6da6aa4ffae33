"""Checks a program after XLA has divided it among the devices, which is when most of its collectives appear."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from maxtrn.hardware import programs
from maxtrn.hardware.wiring import Wiring
from maxtrn.planning.collectives import KINDS, device_groups
from maxtrn.planning.hlo import Instruction, Program
from maxtrn.tools.check import rules
from maxtrn.tools.check.report import Finding, quote_line

_STOP = "NeuronStopAfterPartitioning"
_MAX_GROUPINGS = 16  # Neuron's runtime loads at most so many ways of grouping devices in one program.
_RESHARDING = (
    "XLA adds a permute to move an array from one sharding to another, or to slice an axis that is cut among devices. "
    "Gather that axis first with maxtrn.layers.constrain, or choose another mesh."
)


def partition(program: programs.Program) -> Program:
    """Returns one device's program for Neuron. XLA's partitioner runs here as part of its CPU compiler.

    JAX cannot run that pass alone. So the program gets a call that no CPU knows, which ends the compilation before any
    code is made, and the pass's result is read from XLA's dump.
    """

    def stopped(*arguments: object, **keywords: object) -> object:
        stop = jax.ffi.ffi_call(_STOP, jax.ShapeDtypeStruct((), jnp.float32))
        return program.function(*arguments, **keywords), stop()

    lowered = jax.jit(stopped).trace(*program.arguments, **program.keywords).lower(lowering_platforms=("neuron",))
    with tempfile.TemporaryDirectory() as folder:
        try:
            lowered.compile({"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"})
        except jax.errors.JaxRuntimeError:
            dumps = list(Path(folder).glob("*.after_spmd-partitioning.*.txt"))
            if not dumps:
                raise
            return Program(dumps[0].read_text())
    raise AssertionError(f"The CPU compiled a call of {_STOP}.")


def lint_partitioned(program: Program, wiring: Wiring, devices: int) -> list[Finding]:
    """Returns what Neuron cannot route or compile in one device's `program`, in a job of so many `devices`."""
    found = []
    groupings = set()
    for instruction in program.instructions.values():
        faults = list(_operation_faults(instruction))
        if instruction.kind in KINDS:
            groups = device_groups(instruction.attributes, devices)
            faults += _routing_faults(instruction.kind, groups, wiring)
            groupings.add(frozenset(map(tuple, groups.tolist())))
        found += [fault._replace(where=_source(program, instruction)) for fault in faults]
    if len(groupings) > _MAX_GROUPINGS:
        what = f"The program groups its devices in {len(groupings)} ways, and Neuron loads at most {_MAX_GROUPINGS}."
        found.append(Finding(what, "Use fewer axes of the mesh.", is_caution=True))
    return list(dict.fromkeys(found))


def _routing_faults(kind: str, groups: np.ndarray, wiring: Wiring) -> Iterator[Finding]:
    cannot = f"{wiring.machine.name} cannot route this {kind}"
    if kind == "collective-permute":
        if problem := wiring.permute_problem(groups.tolist()):
            yield Finding(f"{cannot}: {problem}.", _RESHARDING)
    elif problem := next(filter(None, map(wiring.group_problem, groups.tolist())), None):
        yield Finding(f"{cannot}: {problem}.", "Cut arrays along whole axes of the mesh, or choose another mesh.")


def _operation_faults(instruction: Instruction) -> Iterator[Finding]:
    has_integers = any(re.fullmatch(r"pred|[su]\d+", array.dtype) for array in instruction.arrays)
    if instruction.kind == "all-reduce" and has_integers:
        yield rules.INTEGER_ALL_REDUCE
    if instruction.kind == "reduce-scatter" and has_integers:
        yield rules.INTEGER_REDUCE_SCATTER
    if instruction.kind == "sort":
        yield rules.SORT


def _source(program: Program, instruction: Instruction) -> str:
    """Returns the line that the instruction came from. A collective gets that of the operation which it serves."""
    for one in (instruction, *program.users[instruction.name], *program.operands(instruction)):
        for file, line in program.frames(one):
            if rules.is_own_code(file):
                return quote_line(file, line)
    return ""
