"""Compiling a config's real step for virtual CPU devices, with no weights allocated."""

import dataclasses
import math
from typing import Any

import numpy as np

from maxtrn.config.layouts import Sizes
from maxtrn.config.schema import Config
from maxtrn.hardware import runtime
from maxtrn.planning.collectives import read_collectives, sent_by_axis
from maxtrn.planning.memory import STATE, memory_by_kind
from maxtrn.planning.traffic import traffic_by_axis
from maxtrn.planning.workload import Subject, Workload
from maxtrn.training.setup import Setup, layout_on


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """The compiled step, and what the planner expects of it."""

    compiled: Any
    work: Workload

    @classmethod
    def of(cls, config: Config, sizes: Sizes) -> "Rehearsal":
        """In fp32, since a CPU widens bf16, and with scanned layers, which is quick. `model.vocab_size` must be set."""
        config = config.replace("train", precision="fp32", scan_layers=True)
        setup = Setup(config, layout_on(config, runtime.virtual_devices(math.prod(sizes.values())), sizes))
        compiled = setup.make_step([]).lower(*setup.abstract_inputs(), learning_rate=np.float32(0)).compile()
        work = Workload(config, Subject(config, setup.model), sizes, "fp32", chip=None)
        return cls(compiled, work)

    def figures(self) -> dict[str, Any]:
        """Bytes for one device: the planner's `estimate` beside those of `xla`."""
        memory, measured = memory_by_kind(self.work), self.compiled.memory_analysis()
        state = sum(memory[kind] for kind in STATE)
        return {
            "estimate": {
                "state_bytes": state,
                "temporary_bytes": sum(memory.values()) - state,
                "traffic": traffic_by_axis(self.work),
            },
            "xla": {
                # The state is what the step both takes and gives back in the same memory.
                "state_bytes": measured.alias_size_in_bytes,
                "temporary_bytes": measured.temp_size_in_bytes,
                "traffic": sent_by_axis(read_collectives(self.compiled.as_text(), self.work.sizes)),
            },
        }
