"""What must not grow as a run goes on, and what the planner expects of Muon on a mesh."""

import gc

import jax
import pytest

import maxtrn
from meshes import rehearse


class Counts(maxtrn.Callback):
    """After each step: the programs traced or compiled so far, and the arrays alive."""

    def __init__(self):
        self.made, self.seen = 0, {}

    def listen(self, event, seconds, **_):
        self.made += event.startswith("/jax/core/compile/")

    def on_step_end(self, trainer, metrics):
        if trainer.step in (9, 21):
            trainer.store.wait()
            gc.collect()
            self.seen[trainer.step] = self.made, len(jax.live_arrays())


def test_nothing_is_compiled_or_kept_after_the_first_validation_and_save(config):
    counts = Counts()
    jax.monitoring.register_event_duration_secs_listener(counts.listen)
    try:
        trainer = maxtrn.Trainer(config("train.steps=21", "train.eval_every=4", "checkpoint.every=6"), [counts])
        trainer.fit()
    finally:
        jax.monitoring.unregister_event_duration_listener(counts.listen)
    (made, arrays), (made_later, arrays_later) = counts.seen.values()
    assert 0 < made == made_later and arrays_later <= arrays
    assert 9 * 8 < trainer.data.rows_per_epoch * 2 < 21 * 8  # An epoch ends between the two.


@pytest.mark.slow
def test_muons_traffic_is_planned():
    model = "model.layers=1 model.width=64 model.mlp_width=256 model.vocab_size=64 model.kv_heads=2"
    planned, sent = rehearse(f"{model} data.batch_size=4 optimizer.name=muon mesh.fsdp=4").figures().values()
    assert planned["traffic"]["fsdp"] == pytest.approx(sent["traffic"]["fsdp"], 0.15)
