"""Checks a config's real training and evaluation steps and its sampler, with no weights allocated."""

import dataclasses

import numpy as np

from maxtrn.config.presets import Shape
from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.hardware.programs import Program
from maxtrn.inference.likelihoods.scorer import Scorer
from maxtrn.inference.logit_rules import LogitRules
from maxtrn.inference.sampler import Drawing, Sampler
from maxtrn.inference.scoring import make_eval_step
from maxtrn.kernels.dispatch import Choice, is_unsupported, recording_choices
from maxtrn.logs import log
from maxtrn.objectives.matching import rows_for
from maxtrn.parallel.layout import Layout
from maxtrn.registry import KERNELS, Rows
from maxtrn.tools.check.attention import describe_attention
from maxtrn.tools.check.lint import lint
from maxtrn.tools.check.partitioned import lint_partitioned, partition
from maxtrn.tools.check.report import CheckReport, Finding
from maxtrn.training.rl.rollouts import sampling_programs
from maxtrn.training.setup import Setup
from maxtrn.training.step import programs_of

_SAMPLED_PROMPT_TOKENS = 512  # Enough for the prompt to be attended in blocks, as any longer one is.


def check_program(setup: Setup, report: CheckReport) -> None:
    """Traces each step, tries its kernels, and adds to `report` whatever the chip could not run."""
    layout = setup.layout
    compute = setup.compute
    config = setup.config
    log.info("Tracing the steps, and trying their kernels")
    with recording_choices(trying_all=True) as choices:
        try:
            programs = _traced_programs(setup)
        except Exception as error:
            # A kernel that was asked for by name is used though it failed verification, and may then raise anything.
            uses_faulty_kernel = any(
                choice.name in choice.verdicts and choice.verdicts[choice.name].fault
                for choice in choices.made.values()
            )
            if not (uses_faulty_kernel or isinstance(error, InputError)):
                raise
            programs = {}
            report.add_findings(Finding("The step cannot be built.", " ".join(str(error).split())[:600]))
    report.has_train_step = bool(programs)

    has_final_sample = config.train.sample_tokens and rows_for(setup.model, config.model.labels) is Rows.TEXT
    if programs and has_final_sample and config.train.needs.rows is not Rows.PROMPTS:
        try:
            programs |= _final_sample_programs(setup)
        except InputError as error:  # The run would end without its sample, and lose nothing else.
            report.add_findings(Finding("The final sample cannot be drawn.", str(error), is_caution=True))

    layers = "scanned" if compute.scan_layers else "unrolled"
    report.add_lines("Program", f"{compute.precision}, remat {compute.remat}, layers {layers}")
    report.add_lines("Program", f"mesh {layout.describe()}")
    for name, program in programs.items():
        _lint_program(name, program, layout, report)
    for choice in sorted(choices.made.values(), key=lambda choice: choice.call.operation.name):
        _describe_kernel(choice, setup, report)
    if programs:
        describe_attention(setup, choices.made.values(), report)


def _traced_programs(setup: Setup) -> dict[str, Program]:
    """Returns the programs that the run needs, by name, having traced each, which chooses its kernels."""
    state, batch = setup.abstract_inputs()
    programs = programs_of(setup.make_step([]), state, batch, learning_rate=np.float32(0))
    score = make_eval_step(setup.model, setup.objective, setup.layout, setup.eval_compute)
    _, eval_batch = setup.abstract_inputs(evaluating=True)
    programs["evaluation step"] = Program(score, (state.params, state.frozen, eval_batch), {})
    if setup.config.train.needs.rewards:
        del programs["evaluation step"]  # Its validations only sample.
    if setup.config.train.needs.rows is Rows.PROMPTS:
        programs |= sampling_programs(setup)
    if setup.config.train.eval_tasks:
        shape = Shape(**vars(setup.config.model))
        context = max(shape.max_positions, setup.config.data.seq_len)
        programs |= Scorer(setup.model, setup.layout, setup.eval_compute, shape, context).programs(
            (state.params, state.frozen)
        )
    for program in programs.values():
        program.trace()
    return programs


def _final_sample_programs(setup: Setup) -> dict[str, Program]:
    """Returns the sampler's programs, with the settings that generation configs often have."""
    config = setup.config
    # Their kernels are tried at their own shapes when they run.
    plain = dataclasses.replace(setup.compute, kernels=setup.compute.kernels.as_xla())
    sampler = Sampler(setup.model, setup.layout, plain, Shape(**vars(config.model)))
    state = setup.abstract_state()
    prompt_length = min(_SAMPLED_PROMPT_TOKENS, max(1, config.data.seq_len // 2))
    max_tokens = min(config.train.sample_tokens, prompt_length)
    return sampler.programs(
        (state.params, state.frozen),
        1,
        prompt_length=prompt_length,
        max_tokens=max_tokens,
        drawing=Drawing(top_k=20, top_p=0.9),
        rules=LogitRules((), max_tokens, repetition_penalty=1.1),
    )


def _lint_program(name: str, program: Program, layout: Layout, report: CheckReport) -> None:
    chip = runtime.chip_of(layout.device)
    traced = program.trace()
    findings = []
    if chip:
        findings = lint(traced, chip, layout.mesh.shape)
    else:
        traced.lower()

    outcome = "lowered"
    postponed = ""
    wiring = layout.wiring
    if wiring and layout.stand_in and layout.device.platform == "neuron" and layout.mesh.size > 1:
        # A mesh that cannot be routed is one finding already, which each of its collectives would repeat.
        if wiring.routes(layout.mesh.shape) and all(finding.is_caution for finding in findings):
            findings += lint_partitioned(partition(program), wiring, layout.mesh.size)
            outcome = "lowered and partitioned, and its collectives route"
        else:
            postponed = "; its collectives are checked once the findings are mended"

    failures = sum(not finding.is_caution for finding in findings)
    if failures:
        outcome = f"{failures} that Neuron cannot run" if chip and chip.target else "cannot be lowered"
    report.add_lines("Program", f"{name}: {outcome}{postponed}")
    report.add_findings(*findings)


def _describe_kernel(choice: Choice, setup: Setup, report: CheckReport) -> None:
    """Adds to `report` which back end one call was given, and how each that was tried compares with XLA's."""
    operation = choice.call.operation.name
    is_asked_for = getattr(setup.compute.kernels, operation) != "auto"
    why = f"kernels.{operation} asks for it" if is_asked_for else "the best that can run"
    lines = [f"{operation}: {choice.name}, {why}; for {choice.call}"]
    if setup.layout.stand_in and KERNELS[operation].get(choice.name).needs_its_device:
        lines.append(f"  {choice.name} needs its device, and so is compared with xla only there")
    if is_unsupported(choice.name, setup.layout.device):
        what = f"kernels.{operation}={choice.name} is an NKI kernel, and AWS no longer supports NKI on trn1."
        report.add_findings(Finding(what, "Leave it at auto, which takes xla there.", is_caution=True))

    for name, verdict in choice.verdicts.items():
        if not verdict.fault:
            where = "on this CPU, " if setup.layout.stand_in else ""
            size = f"for {verdict.smaller}" if verdict.smaller else "at this size"
            lines.append(f"  {name} agrees with xla to {verdict.difference:.1e}, {where}{size}")
            continue
        lines.append(f"  {name} {verdict.fault}")
        is_chosen = name == choice.name
        remedy = f"Mend it, or set kernels.{operation}=xla." if is_chosen else f"The run uses {choice.name}."
        what = f"The {operation} kernel {name!r} {verdict.fault}."
        # A run that names another back end never meets this one.
        report.add_findings(Finding(what, remedy, f"for {choice.call}", is_caution=is_asked_for and not is_chosen))
    lines += [f"  not {name}: {reason}" for name, reason in choice.refusals.items()]
    report.add_lines("Kernels", *lines)
