"""Filling the compile cache for a run that is yet to start."""

import jax

from maxtrn.config.schema import Config
from maxtrn.hardware import runtime, watchdog
from maxtrn.training.run.run_state import all_finite
from maxtrn.training.trainer import Trainer


def warmed(config: Config) -> tuple[Trainer, str]:
    """A Trainer that has compiled all that its run will, without a step, and the folder that now holds that."""
    runtime.use_compile_cache(True)
    # A run does not keep what compiles quickly, but reads it if it is there.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    trainer = Trainer(config)
    with watchdog.phase("compile"):
        trainer.compile()
        if trainer.corpus.valid:
            trainer.evaluate(until=iter((False, True)).__next__)
        all_finite(trainer.state.params)
    return trainer, jax.config.values["jax_compilation_cache_dir"]
