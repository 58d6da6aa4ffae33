"""Checking a config's real train and evaluation steps, with no weights allocated."""

import numpy as np

from maxtrn.checks.lint import lint
from maxtrn.checks.report import Finding, Report
from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.kernels.dispatch import Choice, recording_choices
from maxtrn.logs import log
from maxtrn.training.evaluation import make_eval_step
from maxtrn.training.setup import Setup


def check_program(setup: Setup, report: Report) -> None:
    layout, compute = setup.layout, setup.compute
    state, batch = setup.abstract_inputs()
    log.info("Tracing the steps, and trying their kernels")
    with recording_choices(trying_all=True) as choices:
        try:
            score = make_eval_step(setup.model, setup.objective, layout, compute)
            steps = {
                "train": setup.make_step([]).trace(state, batch, learning_rate=np.float32(0)),
                "evaluation": score.trace(state.params, state.frozen, setup.abstract_inputs(evaluating=True)[1]),
            }
        except InputError as error:
            steps = {}
            report.note(Finding("The step cannot be built.", str(error)))
    layers = "scanned" if compute.scan_layers else "unrolled"
    report.say("Program", f"{compute.precision}, remat {compute.remat}, layers {layers}", f"mesh {layout.describe()}")
    chip = runtime.chip_of(layout.device)
    for name, traced in steps.items():
        found = lint(traced, chip, layout.shards("heads")) if chip else []
        if not chip:
            traced.lower()
        failed = sum(not finding.is_caution for finding in found)
        report.say("Program", f"{name} step: " + (f"{failed} that Neuron cannot compile" if failed else "lowered"))
        report.note(*found)
    for choice in sorted(choices.made.values(), key=lambda choice: choice.call.operation.name):
        _describe(choice, setup, report)


def _describe(choice: Choice, setup: Setup, report: Report) -> None:
    operation = choice.call.operation.name
    is_asked = getattr(setup.compute.kernels, operation) != "auto"
    why = f"kernels.{operation} asks for it" if is_asked else "the best that can run"
    report.say("Kernels", f"{operation}: {choice.name}, {why}; for {choice.call}")
    how = "in the interpreter or on the CPU, at a smaller size" if setup.layout.stand_in else "at this size"
    for name, verdict in choice.verdicts.items():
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
