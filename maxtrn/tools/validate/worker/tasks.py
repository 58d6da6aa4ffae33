"""The tasks that a suite gives a host."""

import dataclasses
from typing import Any

from maxtrn.errors import InputError
from maxtrn.tools.validate.engine import Job
from maxtrn.tools.validate.gates.aorta import read_ranks
from maxtrn.tools.validate.messages import say
from maxtrn.tools.validate.worker import probes


def perform(task: str, details: dict[str, Any]) -> None:
    if task == "host":
        probes.probe_host(**details)
    elif task == "links":
        probes.probe_links(**details)
    else:
        _train(Job(**details))


def _train(job: Job) -> None:
    from maxtrn.tools.validate.worker.training import train  # The probes start sooner without the trainer's libraries.

    trainer = train(job)
    if trainer.config.train.profile_start:
        # Read where it lies: a large job's traces would be gigabytes to fetch.
        try:
            ranks = [dataclasses.asdict(rank) for rank in read_ranks(trainer.directory.tensorboard)]
            say("trace", {"ranks": ranks, "steps": trainer.config.train.profile_steps})
        except InputError as error:
            say("trace", {"ranks": [], "error": str(error)})
