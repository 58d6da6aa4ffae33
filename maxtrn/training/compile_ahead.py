"""Compiles a config's real step for virtual CPU devices, with no weights allocated, to check the planner against."""

import dataclasses
import math
from typing import Any

import jax

from maxtrn.config.layouts import Sizes
from maxtrn.config.schema import Config
from maxtrn.hardware import runtime
from maxtrn.planning.collectives import read_collectives, sent_by_axis
from maxtrn.planning.memory import STATE, memory_by_kind
from maxtrn.planning.traffic import traffic_by_axis
from maxtrn.planning.workload import Subject, Workload
from maxtrn.training.setup import Setup, layout_on


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    """A compiled training step, and the planner's description of the same work."""

    compiled: jax.stages.Compiled
    work: Workload

    def figures(self) -> dict[str, dict[str, Any]]:
        """Returns one device's bytes of state, temporaries and traffic, by the planner's `estimate` and by `xla`."""
        planned = memory_by_kind(self.work)
        planned_state = sum(planned[kind] for kind in STATE)
        measured = self.compiled.memory_analysis()
        text = self.compiled.as_text()
        assert measured is not None and text is not None, "XLA's CPU compiler gives both."
        return {
            "estimate": {
                "state_bytes": planned_state,
                "temporary_bytes": sum(planned.values()) - planned_state,
                "traffic": traffic_by_axis(self.work),
            },
            "xla": {
                # The state is what the step both takes and gives back in the same memory.
                "state_bytes": measured.alias_size_in_bytes,
                "temporary_bytes": measured.temp_size_in_bytes,
                "traffic": sent_by_axis(read_collectives(text, self.work.sizes)),
            },
        }


def compile_ahead(config: Config, sizes: Sizes) -> CompiledStep:
    """Compiles the training step of `config`, whose `model.vocab_size` is set, for a mesh of `sizes`.

    It is compiled in fp32, since a CPU widens bf16 anyway, and with scanned layers, which is quick.
    """
    config = config.replace("train", precision="fp32", scan_layers=True)
    setup = Setup(config, layout_on(config, runtime.virtual_devices(math.prod(sizes.values())), sizes))
    work = Workload(config, Subject(config, setup.model), sizes, "fp32", chip=None)
    return CompiledStep(setup.compile_step(), work)
