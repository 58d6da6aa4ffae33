"""The stage that saves, starts again in new processes, and compares."""

import shlex

from maxtrn.errors import TrainingError
from maxtrn.tools.report.results import Metric
from maxtrn.tools.validate import messages, nodes
from maxtrn.tools.validate.engine import Job
from maxtrn.tools.validate.gates import resume
from maxtrn.tools.validate.session import Session, Skipped
from maxtrn.tools.validate.stages.runs import Run, require, run_job, run_script

_FIRST, _SECOND = "checkpoint/first", "checkpoint/resumed"


def checkpoint(session: Session) -> str:
    plan, work, wanted = session.plan, session.plan.resumed, session.plan.resume
    if not (wanted.enabled or "checkpoint" in plan.stages):
        raise Skipped("The config does not enable it. Name the stage to run it anyway.")
    folder = f"{session.remote}/checkpoint/saved"
    trials = None if plan.on_maxtrn else plan.framework.resume_trials(wanted, folder)
    if not (work.job or trials):
        raise Skipped(work.refusal or f"This command of {plan.framework.title}'s does not save. Use --engine maxtrn.")
    if len(session.hosts) > 1:
        _check_shared(session, folder)
    if not wanted.keep_files:
        session.cleanup.callback(session.shell, "teardown", shlex.join(["rm", "-rf", "--", folder]))
    if work.job:
        first, second, rows = _ours(session, work.job, folder)
    elif trials:
        first = _sound(run_script(session, _FIRST, trials[0]))
        second = _sound(run_script(session, _SECOND, trials[1]))
        if plan.framework.relative_tolerance:
            rows = resume.resumed_no_worse(first.history, second.history, wanted.save_step, wanted.tolerance)
        else:
            rows = resume.resumed_within(first.history, second.history, wanted.tolerance)
    rows += resume.checkpoint_times(first.history, second.history, wanted.max_save_seconds, wanted.max_load_seconds)
    original = next(trial for trial in plan.framework.declared if trial.key == work.trial.key)
    session.cell(original).metrics += rows
    require(rows)
    if work.job:
        return f"Resumed from step {wanted.save_step}, the run equals the uninterrupted one in every bit."
    return "The second start went on from the checkpoint, with a loss within the tolerance."


def _sound(run: Run) -> Run:
    require(run.gates)
    return run


def _check_shared(session: Session, folder: str) -> None:
    """Without one folder for all, a save would wait for minutes and then fail with a word on barriers."""
    marks = shlex.quote(f"{folder}/hosts")
    commands = [
        session.command("checkpoint/sharing", rank, ["sh", "-c", f"mkdir -p {marks} && : > {marks}/{rank}"])
        for rank in range(len(session.hosts))
    ]
    if cause := session.run("checkpoint/sharing", commands)[1]:
        raise TrainingError(cause)
    seen = session.shell("checkpoint/sharing", f"ls {marks}")
    if apart := [node.name for node, names in zip(session.nodes, seen, strict=True) if len(names.split()) < len(seen)]:
        raise TrainingError(
            f"{apart[0]} does not see the other hosts' files in {session.remote}. Set the config's log_dir to a folder "
            "that all the hosts share, and mount it in their containers."
        )


def _ours(session: Session, job: Job, folder: str) -> tuple[Run, Run, list[Metric]]:
    """The first run saves and goes on, so it is also the uninterrupted one that the second must equal."""
    saved = session.plan.resume.save_step
    job = job.changed(max(job.steps, saved + 2), save_step=saved, settings={"train.profile_start": 0})
    first, second = (_sound(run_job(session, name, job, f"{folder}/run")) for name in (_FIRST, _SECOND))
    second.history.notes["resumed_from"] = second.facts["step"]
    for run, name, note in ((first, _FIRST, "save_seconds"), (second, _SECOND, "load_seconds")):
        run.history.notes[note] = max(said["seconds"] for said in session.heard(name, "checkpoint"))

    def digests(name: str, rank: int, kind: str) -> list[str]:
        return [said["digest"] for said in messages.heard(session.log(name, rank), kind)]

    rows = resume.resumed_exactly(first.history, second.history, saved)
    for kind, metric, when in (("checkpoint", "restored", "as it is restored"), ("end", "final", "at the end")):
        odd = [
            node.name
            for rank, node in enumerate(session.nodes)
            if digests(_FIRST, rank, kind) != digests(_SECOND, rank, kind)
        ]
        reason = f"On {', '.join(odd)}, the weights, the optimizer's state or the next batch differs {when}."
        rows.append(nodes.at_most(f"{metric}_states_that_differ", len(odd), 0, reason))
    return first, second, rows
