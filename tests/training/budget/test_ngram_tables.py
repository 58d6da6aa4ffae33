"""Sparse updates of the n-gram tables, and what a run does with them when its text repeats."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import maxtrn
from helpers import assert_close, assert_same, learning, refused, tiny
from meshes import make_batch, make_setup
from servers import two_processes

TABLES = ["ngrams.tables.0.table", "ngrams.tables.1.table"]
MODEL = "model.layers=2 model.ngrams=3 model.ngram_rows=101 optimizer.clip_norm=0"
SPARSE = "model.ngrams=3", "model.ngram_rows=101", "optimizer.ngram_lr=0.2", "mesh.cpu_devices=1"


@functools.cache
def stepper(overrides, chip=None):
    setup = make_setup(MODEL, overrides, chip=chip)
    train_step = setup.make_step([])

    def step(batch):
        state = maxtrn.init_state(setup.model, setup.optimizer, setup.layout)
        return jax.device_get(train_step(state, setup.layout.shard_batch(batch), learning_rate=np.float32(1))[0])

    return step


def test_rows_move_along_the_dense_gradient_by_adagrads_rule():
    batch = make_batch()
    sparse, dense = (stepper(overrides)(batch) for overrides in ("optimizer.ngram_lr=0.2", ""))
    others = sparse.params.keys() - TABLES
    assert_close({name: sparse.params[name] for name in others}, {name: dense.params[name] for name in others})
    for name in TABLES:
        gradient = -dense.params[name]  # One step of SGD at a rate of 1, from zeros.
        squares = sparse.opt_state.squares[name]
        assert squares.sum() == pytest.approx(batch["tokens"].size, rel=1e-5)
        # Where a row was looked up only once, its sum of squares is that of the dense gradient, over their mean.
        is_used = squares > 0
        ratios = np.square(gradient[is_used]).mean(1) / squares[is_used]
        mean_square = max(ratios, key=lambda ratio: np.isclose(ratios, ratio, rtol=1e-4, atol=0).sum())
        expected = -0.2 * gradient / np.sqrt(mean_square * (squares[:, None] + 1))
        assert 0 < is_used.sum() < len(squares)
        np.testing.assert_allclose(sparse.params[name], expected, atol=1e-5)


def test_a_step_that_is_not_finite_leaves_the_tables_alone():
    batch = make_batch()
    batch["weights"][3, 3] = np.nan
    state = stepper("optimizer.ngram_lr=0.2")(batch)
    assert not any(state.params[name].any() or state.opt_state.squares[name].any() for name in TABLES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "chip"),
    [
        ("mesh.data=2 mesh.fsdp=2 mesh.context=2 mesh.zero1=true data.micro_batch_size=2", None),
        ("mesh.stage=2 mesh.tensor=2", None),
        ("mesh.data=2 data.micro_batch_size=4 kernels.attention=xla kernels.norm=xla kernels.loss=xla", "Trainium2"),
    ],
)
def test_any_mesh_updates_the_rows_as_one_device_does(mesh, chip):
    batch = make_batch()
    got, expected = stepper(f"optimizer.ngram_lr=0.2 {mesh}", chip)(batch), stepper("optimizer.ngram_lr=0.2")(batch)
    assert_close((got.params, got.opt_state.squares), (expected.params, expected.opt_state.squares), 1e-4)


class Lookups(maxtrn.Callback):
    """Notes where each step began in the data, and how many lookups a table holds after it."""

    def __init__(self):
        self.first_rows, self.counts = [], []

    def on_step_start(self, trainer, batch):
        self.first_rows.append(trainer.progress.rows)

    def on_step_end(self, trainer, metrics):
        self.counts.append(round(float(trainer.state.opt_state.squares[TABLES[0]].sum())))


def test_each_epoch_refills_the_tables_the_last_is_whole_and_a_resumed_run_agrees(config, tmp_path):
    overrides = *SPARSE, "optimizer.average=0.2", "data.batch_size=8", "data.epoch_multiple=8"
    probe = maxtrn.Trainer(config(*overrides, f"run.dir={tmp_path / 'probe'}"))
    epoch, tokens = probe.data.rows_per_epoch // 8, 8 * probe.config.data.seq_len
    steps = 2 * epoch + epoch // 2
    overrides += (f"train.steps={steps}",)
    seen = Lookups()
    whole = maxtrn.Trainer(config(*overrides), [seen])
    whole.fit()
    in_epoch = [*range(epoch), *range(epoch // 2), *range(epoch)]
    assert epoch >= 4 and seen.counts == [tokens * (step + 1) for step in in_epoch]
    assert seen.first_rows[-epoch:] == [8 * step for step in range(2 * epoch, 3 * epoch)]
    assert whole.history()[-2]["tokens"] == steps * tokens

    broken = config(*overrides, f"run.dir={tmp_path / 'broken'}")
    for last in (epoch + epoch // 2, steps - 2, None):  # Just before the skip, and after it.
        resumed = maxtrn.Trainer(broken)
        next((None for metrics in resumed.steps() if metrics["step"] == last), None)
        resumed.close()
    assert learning(tmp_path / "broken") == learning(tmp_path / "run")
    assert_same(dataclasses.astuple(resumed.state), dataclasses.astuple(whole.state))

    for last in (2, steps - 2):  # A job is taken over before the skip, and after it.
        first = maxtrn.Trainer(config(*overrides, f"run.dir={tmp_path / 'first'}"))
        next(metrics for metrics in first.steps() if metrics["step"] == last)
        first.close()
        job = f"model.init_from={tmp_path / 'first'}", "train.continue_job=true", f"run.dir={tmp_path / str(last)}"
        continued = maxtrn.Trainer(config(*overrides, *job))
        continued.fit()
        assert_same(continued.state.params, whole.state.params)
        assert learning(tmp_path / str(last))[-2] == learning(tmp_path / "run")[-2]

    # The tables of a model to start from hold other text, so they are never emptied.
    seen = Lookups()
    start = f"model.init_from={tmp_path / 'run'}", f"run.dir={tmp_path / 'tuned'}"
    maxtrn.Trainer(config(*overrides, *start), [seen]).fit()
    assert seen.counts == [tokens * (step + 1) for step in range(steps)]


@pytest.mark.slow
def test_two_processes_fill_and_empty_the_tables_as_one_does(config, corpus, tmp_path):
    overrides = *SPARSE, "data.epoch_multiple=8"
    epoch = maxtrn.Trainer(config(*overrides, f"run.dir={tmp_path / 'probe'}")).data.rows_per_epoch // 8
    overrides += (f"train.steps={2 * epoch + epoch // 2}",)
    alone = maxtrn.Trainer(config(*overrides))
    alone.fit()
    spread = tiny(corpus, tmp_path / "both", *overrides, "mesh.cpu_devices=2", "mesh.fsdp=2")
    for status, _, err in two_processes(tmp_path, "-m", "maxtrn.train", "base", *spread):
        assert status == 0, err
    assert alone.progress.skipped_rows
    for got, expected in zip(learning(tmp_path / "both"), learning(tmp_path / "run"), strict=True):
        assert got == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [([], "needs model.ngrams above 1"), (["model.ngrams=2", "train.precision=bf16_sr"], "needs tables in fp32")],
)
def test_a_rate_that_cannot_work_is_refused(overrides, message, capsys):
    assert message in refused(capsys, "train", "base", "optimizer.ngram_lr=0.2", *overrides)
