"""Checking a config's real train, evaluation and sampling steps, with no weights allocated."""

import dataclasses

import numpy as np

from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.inference.sampler import sampling_program
from maxtrn.inference.scoring import make_eval_step
from maxtrn.kernels.dispatch import Choice, is_unsupported, recording_choices
from maxtrn.logs import log
from maxtrn.objectives.matching import rows_for
from maxtrn.parallel.layout import Layout
from maxtrn.registry import KERNELS, Rows
from maxtrn.tools.check.lint import lint
from maxtrn.tools.check.partitioned import lint_partitioned, partition
from maxtrn.tools.check.report import Finding, Report
from maxtrn.training.host_accumulation import Program
from maxtrn.training.setup import Setup
from maxtrn.training.step import programs_of


def check_program(setup: Setup, report: Report) -> None:
    layout, compute = setup.layout, setup.compute
    state, batch = setup.abstract_inputs()
    log.info("Tracing the steps, and trying their kernels")
    with recording_choices(trying_all=True) as choices:
        try:
            score = make_eval_step(setup.model, setup.objective, layout, setup.eval_compute)
            programs = programs_of(setup.make_step([]), state, batch, learning_rate=np.float32(0))
            rows = setup.abstract_inputs(evaluating=True)[1]
            programs["evaluation step"] = Program(score, (state.params, state.frozen, rows), {})
            for program in programs.values():
                program.trace()
        except Exception as error:
            # A kernel that was asked for by name is used though it failed its trial, and may then raise anything.
            is_explained = any(
                choice.name in choice.verdicts and choice.verdicts[choice.name].fault
                for choice in choices.made.values()
            )
            if not (is_explained or isinstance(error, InputError)):
                raise
            programs = {}
            report.note(Finding("The step cannot be built.", " ".join(str(error).split())[:600]))
    config = setup.config
    report.has_train_step = bool(programs)
    if programs and config.train.sample_tokens and rows_for(setup.model, config.model.labels) is Rows.TEXT:
        # Its kernels are tried at their own shapes when it runs.
        plain, weights = dataclasses.replace(compute, kernels=compute.kernels.as_xla()), (state.params, state.frozen)
        programs["sampling step"] = sampling_program(setup.model, weights, plain, layout, config.data.seq_len)
    layers = "scanned" if compute.scan_layers else "unrolled"
    report.say("Program", f"{compute.precision}, remat {compute.remat}, layers {layers}", f"mesh {layout.describe()}")
    for name, program in programs.items():
        _check_one(name, program, layout, report)
    for choice in sorted(choices.made.values(), key=lambda choice: choice.call.operation.name):
        _describe(choice, setup, report)


def _check_one(name: str, program: Program, layout: Layout, report: Report) -> None:
    chip, traced = runtime.chip_of(layout.device), program.trace()
    found, done = lint(traced, chip, layout.mesh.shape) if chip else [], "lowered"
    if not chip:
        traced.lower()
    wiring, later = layout.wiring, ""
    if wiring and layout.stand_in and layout.device.platform == "neuron" and layout.mesh.size > 1:
        # A mesh that cannot be routed is one finding already, which each of its collectives would repeat.
        is_partitioned = wiring.routes(layout.mesh.shape) and all(finding.is_caution for finding in found)
        found += lint_partitioned(partition(program), wiring, layout.mesh.size) if is_partitioned else []
        done = "lowered and partitioned, and its collectives route" if is_partitioned else "lowered"
        later = "" if is_partitioned else "; its collectives are checked once the findings are mended"
    failed = sum(not finding.is_caution for finding in found)
    faults = f"{failed} that Neuron cannot run" if chip and chip.target else "cannot be lowered"
    report.say("Program", f"{name}: {faults if failed else done}{later}")
    report.note(*found)


def _describe(choice: Choice, setup: Setup, report: Report) -> None:
    operation = choice.call.operation.name
    is_asked = getattr(setup.compute.kernels, operation) != "auto"
    why = f"kernels.{operation} asks for it" if is_asked else "the best that can run"
    report.say("Kernels", f"{operation}: {choice.name}, {why}; for {choice.call}")
    if setup.layout.stand_in and KERNELS[operation].get(choice.name).needs_its_device:
        report.say("Kernels", f"  {choice.name} needs its device, and so is compared with xla only there")
    if is_unsupported(choice.name, setup.layout.device):
        what = f"kernels.{operation}={choice.name} is an NKI kernel, and AWS no longer supports NKI on trn1."
        report.note(Finding(what, "Leave it at auto, which takes xla there.", is_caution=True))
    for name, verdict in choice.verdicts.items():
        how = "on this CPU, " * bool(setup.layout.stand_in) + (
            f"for {verdict.smaller}" if verdict.smaller else "at this size"
        )
        report.say("Kernels", f"  {name} {verdict.fault or f'agrees with xla to {verdict.difference:.1e}, {how}'}")
        if verdict.fault:
            # A run that names another back end never meets this one.
            is_spare = is_asked and name != choice.name
            remedy = (
                f"Mend it, or set kernels.{operation}=xla." if name == choice.name else f"The run uses {choice.name}."
            )
            what = f"The {operation} kernel {name!r} {verdict.fault}."
            report.note(Finding(what, remedy, f"for {choice.call}", is_caution=is_spare))
    report.say("Kernels", *(f"  not {name}: {reason}" for name, reason in choice.refusals.items()))
