"""`train.eval_tasks`."""

import jax
import pytest

import maxtrn
from helpers import assert_same, cli, learning, refused, tiny
from maxtrn.config.layouts import check_layout
from maxtrn.hardware.chips import find_machine
from maxtrn.hardware.runtime import StandIn
from maxtrn.pretrained.resolving import resolve
from maxtrn.tools.check.program import check_program
from maxtrn.tools.check.report import CheckReport
from maxtrn.training.setup import Setup, layout_on
from tuning import write_rows

ROWS = [
    {"query": "the", "choices": [word, "zq" * (1 + index % 2)][:: 1 - 2 * (index % 2)], "gold": index % 2}
    for index, word in enumerate(["cat", "dog", "bird", "red", "small", "river", "sees"])
]


@pytest.fixture
def task(tmp_path):
    return write_rows(tmp_path / "words.jsonl", ROWS)


def test_each_validation_has_the_scores_of_eval_and_the_training_is_unchanged(config, task, straight, tmp_path, capsys):
    logged = []

    class Tracker(maxtrn.Callback):
        def on_log(self, trainer, row):
            logged.append(row)

    trainer = maxtrn.Trainer(config(f"train.eval_tasks={task}", "train.eval_every=6"), callbacks=[Tracker()])
    trainer.fit()
    assert_same(trainer.state.params, straight.state.params)
    rows = [row for row in learning(tmp_path / "run") if "val_loss" in row]
    assert [row["step"] for row in rows] == [6, 12] and {row["val_tasks/words/rows"] for row in rows} == {7}
    score = maxtrn.load(tmp_path / "run", data=1).evaluate_tasks(task)["tasks"]["words"]
    assert score["accuracy"] > 0.8
    for row in (rows[-1], [row for row in logged if "val_loss" in row][-1]):
        assert row["val_tasks/words/accuracy"] == score["accuracy"]
        assert row["val_tasks/words/accuracy_stderr"] == score["stderr"]
    assert "val_tasks/words/accuracy" in (tmp_path / "run/summary.json").read_text()
    assert cli(capsys, "report", tmp_path / "run", "--html", tmp_path / "page/report.html")[0] == 0
    assert "val_tasks/words/accuracy" in (tmp_path / "page/results.json").read_text()


def test_a_bad_task_is_refused_before_the_first_step(corpus, task, tmp_path, capsys):
    command = ("train", "base", *tiny(corpus, tmp_path / "run", f"train.eval_tasks={task}"))
    assert "train.eval_tasks needs validation data" in refused(capsys, *command, "data.holdout=0")
    write_rows(task, [*ROWS, {**ROWS[0], "gold": 2}])
    assert "words.jsonl, line 8" in refused(capsys, *command) and not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.slow
def test_tasks_are_scored_on_a_mesh_and_may_be_added_to_a_run_that_resumes(config, task, tmp_path):
    mesh = ("mesh.cpu_devices=8", "mesh.stage=2", "mesh.fsdp=2", "mesh.context=2", "optimizer.average=0.9")
    maxtrn.Trainer(config(*mesh, "train.steps=2")).fit()
    maxtrn.Trainer(config(*mesh, f"train.eval_tasks={task}", "train.eval_task_limit=5", "train.steps=3")).fit()
    score = maxtrn.load(tmp_path / "run", data=1).evaluate_tasks(task, limit=5)["tasks"]["words"]
    last = learning(tmp_path / "run")[-1]
    assert (last["val_tasks/words/accuracy"], last["val_tasks/words/rows"]) == (score["accuracy"], 5)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["trn2.48xlarge", "h100"])
def test_the_programs_that_score_tasks_pass_the_check(hardware, config, task):
    more = ("model.ngrams=2", "model.sliding_window=4", "model.vocab_size=258", "mesh.cpu_devices=8", "mesh.tensor=4")
    config = resolve(config(f"train.eval_tasks={task}", *more))
    layout = layout_on(config, jax.devices(), check_layout(config, 8), StandIn(find_machine(hardware).chip))
    check_program(Setup(config, layout), report := CheckReport())
    assert report.findings == [] and sum("tasks'" in line for line in report.sections["Program"]) >= 2
