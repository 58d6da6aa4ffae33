"""Fills the compile cache for a run that is yet to start, as `maxtrn train --compile-only` does."""

from pathlib import Path

import jax

from maxtrn.config.schema import Config
from maxtrn.errors import TrainingError
from maxtrn.hardware import program_cache, runtime, watchdog
from maxtrn.training.run.run import all_finite
from maxtrn.training.trainer import Trainer


def fill_compile_cache(config: Config) -> tuple[Trainer, str]:
    """Compiles every program of the run without taking a step. Returns its Trainer, and the cache's folder."""
    runtime.use_compile_cache(True)
    # A run does not store what compiles quickly, but it reads it if it is there.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    folder = jax.config.values["jax_compilation_cache_dir"]
    program_cache.write_failures.clear()
    trainer = Trainer(config)
    with watchdog.phase("compile"):
        trainer.compile()
        if trainer.corpus.valid:
            trainer.evaluate(max_batches=1)
        else:  # The run then scores one batch, to know that its last weights are sound.
            rows = trainer.setup.rows_per_pass
            batch = trainer.data.batch(0, trainer.layout.own_rows(rows))
            trainer.setup.evaluate(trainer.state.params, trainer.state.frozen, [batch], rows)
        all_finite(trainer.state.params)
    if reason := program_cache.write_failures.get(Path(folder)):
        raise TrainingError(f"Cannot fill the compile cache {folder}: {reason}. Make room there, or move the cache.")
    return trainer, folder
