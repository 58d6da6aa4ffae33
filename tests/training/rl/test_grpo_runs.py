"""Whole runs of GRPO, in which a tiny model of bytes learns to write low ids."""

import json
import shutil

import jax
import numpy as np
import pytest

import maxtrn
from helpers import cli, learning, refused, tiny
from maxtrn.checkpoint.saved import Checkpoint
from maxtrn.config.layouts import check_layout
from maxtrn.errors import TrainingError
from maxtrn.hardware.chips import find_machine
from maxtrn.hardware.runtime import StandIn
from maxtrn.pretrained.resolving import resolve
from maxtrn.tools.check.program import check_program
from maxtrn.tools.check.report import CheckReport
from maxtrn.training.run.resuming import check_resumable
from maxtrn.training.setup import Setup, layout_on
from servers import two_processes

REWARDS = """
import os

def low(prompts, completion_ids, number, **_):
    assert [prompt[0]["content"] for prompt in prompts] == [f"{one}?" for one in number]
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]

def same(completions, log_metric, **_):
    log_metric("entropy", -1), log_metric("loss", -1), log_metric("own", 2)
    return [0.1] * len(completions)

def fragile(trainer_state, **arguments):
    if trainer_state.global_step == 3 and os.environ.get("FRAGILE"):
        raise ValueError("no verdict")
    return low(**arguments)
"""
SMALL = "train.objective=grpo data.seq_len=48 data.batch_size=16 rl.samples=4 rl.max_tokens=4 rl.temperature=0.6"


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """A function from a run's name, its reward and more overrides, to all its overrides."""
    folder = tmp_path_factory.mktemp("grpo")
    rows = ({"prompt": [{"role": "user", "content": f"{number}?"}], "number": number} for number in range(24))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)

    def overrides(name, reward="low", more=""):
        words = f"{SMALL} optimizer.lr=0.05 rl.rewards={folder}/rewards.py:{reward} rl.keep_completions=16 {more}"
        return tiny(folder / "prompts.jsonl", folder / name, *words.split())

    return overrides


def trained(overrides, callbacks=()):
    trainer = maxtrn.Trainer(maxtrn.load_config("base", overrides), callbacks)
    trainer.fit()
    return trainer


def completions(trainer):
    return [json.loads(line) for line in trainer.directory.completions.read_text().splitlines()]


def rewards(trainer, name="reward"):
    return [row[name] for row in trainer.history() if name in row]


@pytest.fixture(scope="module")
def straight(task):
    compiles = []

    class Watch(maxtrn.Callback):
        def on_step_end(self, trainer, metrics):
            self.is_counting = trainer.step < 6  # Then comes the first save.

    def count(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration") and getattr(watch, "is_counting", False):
            compiles.append(event)

    watch = Watch()
    jax.monitoring.register_event_duration_secs_listener(count)
    trainer = trained(task("straight", more="train.eval_every=6"), [watch])
    trainer.later_compiles = compiles
    return trainer


@pytest.mark.slow
def test_the_reward_rises_and_negating_it_makes_it_fall(straight, task):
    first, _, last = rewards(straight, "val_reward")
    assert 0.3 < first < 0.7 and last > first + 0.25
    assert straight.result().val_reward == straight.directory.read_summary()["val_reward"] == last
    assert straight.progress.best_validation["val_reward"] == max(rewards(straight, "val_reward")[1:])
    before, after = rewards(trained(task("negated", more="rl.reward_weights=[-1]")), "val_rewards/low/mean")
    assert before == first and after < first - 0.25


@pytest.mark.slow
def test_each_step_samples_with_the_weights_that_it_trains_and_compiles_nothing(straight):
    assert max(rewards(straight, "sampling/sampling_logp_difference/mean")) < 1e-4
    assert straight.later_compiles == []


@pytest.mark.slow
def test_the_log_leads_with_the_reward_and_the_run_keeps_its_completions(straight):
    log = straight.directory.log.read_text()
    assert f"step 1/12  reward {rewards(straight)[0]:.4f}  loss" in log and "step 0  validation reward 0." in log
    assert log.count("Validating the model that the run starts from") == 1
    assert log.count("Sampling completions of the validation's prompts") == len(rewards(straight, "val_reward"))
    first = [row for row in completions(straight) if row["step"] == 1]
    assert np.mean([row["reward"] for row in first]) == pytest.approx(rewards(straight)[0])
    assert len({json.dumps(row["prompt"]) for row in first}) == 4 and len({row["completion"] for row in first}) > 12


@pytest.mark.slow
def test_a_reward_that_raises_saves_the_run_which_goes_on_exactly(straight, task, monkeypatch):
    overrides = task("fragile", "fragile", "train.eval_every=6")
    monkeypatch.setenv("FRAGILE", "1")
    with pytest.raises(TrainingError, match=r"(?s)fragile.*prompts.jsonl, line \d+.*no verdict"):
        trained(overrides)
    monkeypatch.delenv("FRAGILE")
    trainer = maxtrn.Trainer(maxtrn.load_config("base", overrides))
    assert trainer.step == 3
    trainer.fit()
    assert rewards(trainer) == rewards(straight) and rewards(trainer, "loss") == rewards(straight, "loss")


@pytest.mark.slow
def test_tied_rewards_give_no_gradient_and_a_warning_that_says_why(task):
    trainer = trained(task("tied", "same", "train.steps=4"))
    assert rewards(trainer, "grad_norm") == [0] * 4 and rewards(trainer, "frac_reward_zero_std") == [1] * 4
    assert trainer.directory.log.read_text().count("all the completions of each prompt had the same reward") == 1
    assert rewards(trainer, "own") == [2] * 4 and -1 not in rewards(trainer, "entropy") + rewards(trainer, "loss")
    assert trainer.directory.log.read_text().count("is one of the run's own metrics") == 2


@pytest.mark.slow
def test_a_gain_is_not_measured_across_a_change_of_rewards(straight, task, caplog):
    config = straight.config.replace("train", steps=13)
    checkpoint = Checkpoint.find(straight.directory.path)

    def first_validation(config):
        return check_resumable(checkpoint, config, checkpoint.metadata["data"], {})[0].first_validation

    assert first_validation(config) and "rewards have changed" not in caplog.text
    assert not first_validation(config.replace("rl", reward_weights=(0.1,))) and "rewards have changed" in caplog.text


@pytest.mark.slow
def test_the_check_passes_on_a_cpu_where_completions_share_their_prompt(task, capsys):
    status, out, err = cli(capsys, "check", "base", *task("checked", more="model.layers=1"))
    assert status == 0 and "agrees with one CPU's" in out, out + err


@pytest.mark.slow
def test_adapters_with_a_kl_term_resume_exactly_between_iterations(straight, task, capsys):
    more = f"model.init_from={straight.directory.path} lora.rank=2 rl.beta=0.1 rl.iterations=3 train.steps=None"
    more += " rl.epsilon=0.01 rl.temperature=5"  # At 0.6, the model that knows the task would always tie.
    whole = trained(task("whole", more=more))
    assert whole.step == 17, "22 prompts, 4 a step, 3 times each."
    assert (
        rewards(whole, "kl")[0] < 1e-6 < rewards(whole, "kl")[3] and max(rewards(whole, "clip_ratio/region_mean")) > 0
    )
    asked = [row["prompt"][0]["content"] for row in completions(whole) if row["step"] % 3 == 1][::4]
    assert len(set(asked[:22])) == 22

    broken = task("broken", more=more)
    trainer = maxtrn.Trainer(maxtrn.load_config("base", broken))
    next(row for row in trainer.steps() if row["step"] == 5)
    trainer.close()
    assert "adds or removes the reference" in refused(capsys, "train", "base", *broken, "rl.beta=0")
    assert "Keep data.batch_size=16" in refused(capsys, "train", "base", *broken, "data.batch_size=8")
    resumed = trained(broken)
    assert learning(resumed.directory.path) == learning(whole.directory.path)
    assert completions(resumed) == completions(whole)


@pytest.mark.slow
def test_context_parallelism_and_smaller_sampling_batches_change_nothing(straight, task):
    mesh = "mesh.cpu_devices=4 mesh.context=2 data.micro_batch_size=2 rl.sample_batch_size=12 train.eval_every=6"
    trainer = maxtrn.Trainer(maxtrn.load_config("base", task("context", more=mesh)))
    next(row for row in trainer.steps() if row["step"] == 3)
    trainer.close()
    assert completions(trainer) == completions(straight)[:48]
    assert rewards(trainer, "grad_norm") == pytest.approx(rewards(straight, "grad_norm")[:3], 1e-3)


@pytest.mark.slow
def test_two_processes_sample_and_learn_as_one_does(straight, task, tmp_path):
    overrides = task("two", more="train.steps=3 optimizer.decay_steps=12 mesh.fsdp=2")
    assert [status for status, *_ in two_processes(tmp_path, "-m", "maxtrn", "train", "base", *overrides)] == [0, 0]
    folder = straight.directory.path.parent / "two"
    assert [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()][:48] == completions(
        straight
    )[:48]
    assert [row["grad_norm"] for row in learning(folder)[1:4]] == pytest.approx(
        rewards(straight, "grad_norm")[:3], 1e-3
    )


@pytest.mark.slow
def test_the_model_is_scored_and_exported_with_the_template_that_it_was_sampled_under(straight, tmp_path, capsys):
    shutil.copytree(straight.directory.path, tmp_path / "run")
    model = maxtrn.load(maxtrn.convert(tmp_path / "run", tmp_path / "model"))
    chat = [{"role": "user", "content": "7?"}]
    assert model.generate(chat, 4, 0) == straight.generate(chat, 4, 0)
    (tmp_path / "text.txt").write_text("Some text to score.")
    assert cli(capsys, "eval", tmp_path / "run", "--data", tmp_path / "text.txt")[0] == 0
    message = refused(capsys, "eval", tmp_path / "run", "--data", tmp_path / "text.txt", "--objective", "grpo")
    assert "val_reward" in message


@pytest.mark.slow
def test_the_sampler_and_the_step_pass_the_check_for_trainium(task):
    more = "lora.rank=2 rl.beta=0.1 rl.iterations=2 data.batch_size=32 mesh.tensor=4 mesh.fsdp=2 model.vocab_size=258"
    config = resolve(maxtrn.load_config("base", task("check", more=f"{more} train.precision=bf16")))
    layout = layout_on(config, jax.devices(), check_layout(config, 8), StandIn(find_machine("trn2.48xlarge").chip))
    check_program(Setup(config, layout), report := CheckReport())
    lowered = [line for line in report.sections["Program"] if line.endswith(": lowered")]
    assert report.findings == [] and sum("sampl" in line for line in lowered) >= 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rl.rewards=[]", "needs a reward"),
        ("rl.samples=1", "rl.samples to 2 or more"),
        ("data.batch_size=6", "multiple of rl.samples=4"),
        ("rl.sample_batch_size=6", "multiple of rl.samples=4"),
        ("rl.max_tokens=48", "no room for a prompt"),
        ("rl.top_p=0.9", "no setting rl.top_p"),
        ("rl.epsilon=0.1", "rl.iterations above 1"),
        ("rl.reward_weights=1,2", "2 weights, and rl.rewards has 1 reward"),
        ("rl.reward_weights=0", "all 0"),
        ("rl.loss=cispo rl.iterations=2 rl.epsilon=0.1", "other than cispo"),
        ("rl.loss=cispo rl.iterations=2 rl.epsilon_high=0.28", "Set it to 1 or more"),
        ("data.overlong=truncate", "cut short"),
        ("data.ramp_stages=2", "one size"),
        ("model.experts=4 model.capacity_factor=1.25", "drop tokens"),
        ("model.experts=4 model.balance_weight=0.1", "does not sample"),
        ("train.objective=sft", "an objective that samples"),
        ("rl.iterations=2 data.batch_size=4096 rl.max_tokens=2048 data.seq_len=4096", "between the steps"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message, task, capsys):
    assert message in refused(capsys, "train", "base", *task("refused", more=overrides))
