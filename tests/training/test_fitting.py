"""Runs that do not fit in memory. The limits are small or faked, so none of these takes much."""

import json
import shutil

import jax
import numpy as np
import pytest

import maxtrn
from helpers import assert_close, assert_same, cli, learning, tiny
from maxtrn.config.layouts import check_layout
from maxtrn.hardware import host, runtime
from maxtrn.hardware.chips import MACHINES
from maxtrn.planning.choices import choices, follows_micro_batch, open_keys
from maxtrn.planning.plan import Plan, with_vocabulary
from maxtrn.pretrained.resolving import resolve
from maxtrn.training import fitting, trainer
from maxtrn.training.memory_needs import Needs
from maxtrn.training.setup import layout_on

GIB = 2**30
KEYS = ("data.micro_batch_size", "train.remat")
# Its activations are many times its state.
LONG = ("data.seq_len=64", "data.batch_size=16", "train.steps=4", "model.vocab_size=258", "model.layers=1")
LARGE = ("model.layers=32", "model.width=1024", "model.heads=8", "model.kv_heads=8", "model.vocab_size=258")


def make(corpus, folder, *more):
    return maxtrn.Trainer(maxtrn.load_config("base", tiny(corpus, folder, *LONG, *more)))


def picked(run):
    return tuple(run.config.value(key) for key in KEYS)


def compiled_bytes(run):
    """What XLA says that the run's step takes, on all of its devices."""
    memory = run.setup.compile_step().memory_analysis()
    return run.layout.mesh.size * (memory.argument_size_in_bytes + memory.temp_size_in_bytes)


def losses(run):
    return np.array([row["loss"] for row in run.history() if "loss" in row])


def resumed(run, corpus, folder, *more):
    """Finishes a copy of `run` from its second step."""
    shutil.copytree(run.directory.path, folder, symlinks=True)
    shutil.rmtree(folder / "checkpoints/4")
    again = make(corpus, folder, *more)
    assert again.step == 2
    again.fit()
    return again


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"It got as far as {name}."))


@pytest.fixture(scope="module")
def unlimited(corpus, tmp_path_factory):
    run = make(corpus, tmp_path_factory.mktemp("unlimited"))
    run.fit()
    return run


@pytest.fixture(scope="module")
def half(unlimited):
    """Half the memory that the run takes when it is left alone."""
    return compiled_bytes(unlimited) / 2


def test_a_run_that_plainly_fits_compiles_nothing_to_know_it(config, monkeypatch):
    forbid(monkeypatch, jax.stages.Lowered, "compile")
    assert picked(maxtrn.Trainer(config())) == (None, "none")


def test_a_state_that_cannot_fit_is_refused_before_the_data_is_read(config, monkeypatch, tmp_path):
    monkeypatch.setattr(host, "available_bytes", lambda: 2 * GIB)
    forbid(monkeypatch, trainer, "prepare")
    with pytest.raises(maxtrn.TrainingError) as refusal:
        maxtrn.Trainer(config(*LARGE))
    weights = 4 * maxtrn.ModelDef.from_config(resolve(config(*LARGE)).model).parameter_count / GIB
    words = " ".join(str(refusal.value).split())
    assert f"parameters {weights:.2f} GiB optimizer {2 * weights:.2f} GiB gradients {weights:.2f} GiB" in words
    assert f"A save copies {3 * weights:.2f} GiB" in words and f"needs {6 * weights:.2f} GiB, of the 1.50 GiB" in words
    assert "bf16_sr" in words and not (tmp_path / "run").exists()


def test_a_model_that_cannot_fit_is_not_loaded(straight, capsys):
    status, _, err = cli(capsys, "generate", straight.directory.path, "--prompt=a", "mesh.memory_gib=1e-5")
    size = 4 * straight.setup.model.parameter_count / 2**20
    assert status == 1 and f"its weights take {size:.2f} MiB, of the 0.01 MiB that mesh.memory_gib allows" in err


def test_only_what_the_user_has_not_set_is_open(tmp_path):
    recipe = tmp_path / "mine.py"
    recipe.write_text(
        "from maxtrn.configs import base\n"
        "def get_config():\n    config = base.get_config()\n    config.train.remat = 'light'\n    return config\n"
    )

    def found(*arguments):
        return open_keys(resolve(maxtrn.load_config(arguments[0], arguments[1:])))

    assert found("llama3_8b") == found("llama3_8b", "data.micro_batch_size=None") == [*KEYS]
    assert found("llama3_8b", "data.micro_batch_size=1") == ["train.remat"]
    assert found(recipe) == found("base", "train.remat=none") == ["data.micro_batch_size"]


@pytest.mark.parametrize(
    ("settings", "what"),
    [
        ("model.experts=4 model.capacity_factor=1.0", None),
        ("model.attention_dropout=0.1", "dropout's masks"),
        ("lora.rank=2 lora.dropout=0.1", "dropout's masks"),
        ("model.dropout=0.1 train.objective=kto", None),
        ("train.precision=fp8", "FP8's scales"),
    ],
)
def test_a_micro_batch_that_changes_the_result_changes_last(settings, what, config):
    checked = with_vocabulary(resolve(config(*LONG, *settings.split())))
    work = Plan.of(checked, MACHINES["p5.4xlarge"]).work
    sizes = [one.config.data.micro_batch_size for one in choices(work, None, KEYS)]
    assert follows_micro_batch(checked) == what and (sizes[:4] == [None] * 4) == bool(what)
    again = choices(work, None, KEYS, dict(zip(KEYS, (2, "light"), strict=True)))
    earlier = again[0 if what else 1].config
    assert (earlier.data.micro_batch_size, earlier.train.remat) == (2, "light")


def test_plan_describes_the_step_that_a_run_picks(capsys):
    def plan(*more):
        words = "llama3_8b", "--hardware=h100", "--json", "data.micro_batch_size=None", *more
        return json.loads(cli(capsys, "plan", *words)[1])

    facts = plan()
    assert facts["fits"] and f"data.micro_batch_size={facts['micro_batch_size']}" in facts["picks"]
    assert plan(*facts["picks"]) == {**facts, "picks": []}
    assert plan("mesh.memory_gib=40")["bytes_per_device"] <= 40 * GIB < facts["bytes_per_device"]
    fixed = plan("data.micro_batch_size=64")
    assert (fixed["fits"], fixed["micro_batch_size"], fixed["picks"]) == (False, 64, [])


@pytest.mark.slow
def test_a_run_picks_what_fits_learns_the_same_and_resumes(unlimited, half, corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host, "available_bytes", lambda: round(2 * half))  # Of so little, half is kept in reserve.
        run = make(corpus, tmp_path / "first", "checkpoint.every=2")
        jax.monitoring.register_event_duration_secs_listener(
            listen := lambda event, _, fun_name="", **__: events.append((event.rpartition("/")[2], fun_name))
        )
        events = []
        run.fit()
        jax.monitoring.unregister_event_duration_listener(listen)
        assert events and ("backend_compile_duration", "jit(step)") not in events  # It took the one that was measured.
        assert_same(resumed(run, corpus, tmp_path / "same").state.params, run.state.params)

    assert picked(run) != picked(unlimited) and compiled_bytes(run) <= half
    (line,) = [line for line in (tmp_path / "first/train.log").read_text().splitlines() if "picked" in line]
    assert "free on this machine" in line and str(run.kernels) == str(unlimited.kernels) != ""
    assert_close(losses(run), losses(unlimited))
    assert_close(run.state.params, unlimited.state.params, 1e-4)

    with_more = resumed(run, corpus, tmp_path / "more")
    assert picked(with_more) == picked(unlimited)
    assert_close(with_more.state.params, unlimited.state.params, 1e-4)


@pytest.mark.slow
def test_with_dropout_a_pick_is_warned_of_and_kept_by_a_resume(half, corpus, tmp_path):
    settings = "model.embedding_dropout=0.1", "train.remat=none", "checkpoint.every=2"
    first = make(corpus, tmp_path / "first", *settings, f"mesh.memory_gib={half / GIB}")
    first.fit()
    assert "since dropout's masks follow it" in (tmp_path / "first/train.log").read_text()
    with_more = resumed(first, corpus, tmp_path / "more", *settings)
    assert picked(with_more) == picked(first) and learning(tmp_path / "more") == learning(tmp_path / "first")


@pytest.mark.slow
def test_the_users_values_are_refused_with_others_that_fit(half, corpus, tmp_path, monkeypatch):
    settings = f"mesh.memory_gib={half / GIB}", "data.micro_batch_size=16", "train.remat=none"
    with monkeypatch.context() as patch, pytest.raises(maxtrn.TrainingError, match="never changed") as refusal:
        forbid(patch, trainer, "Run")
        make(corpus, tmp_path, *settings)
    assert compiled_bytes(make(corpus, tmp_path, *settings, *str(refusal.value).rpartition(": ")[2].split())) <= half


@pytest.mark.slow
def test_xla_overrules_an_estimate_that_is_too_low(half, corpus, tmp_path, monkeypatch):
    estimate = Needs.estimate
    monkeypatch.setattr(Needs, "estimate", lambda *arguments: 0.3 * estimate(*arguments))
    assert compiled_bytes(make(corpus, tmp_path, f"mesh.memory_gib={half / GIB}", "train.remat=none")) <= half


@pytest.mark.slow
def test_memory_that_is_gone_by_the_first_step_stops_it(unlimited, half, corpus, tmp_path, monkeypatch):
    run = make(corpus, tmp_path)
    monkeypatch.setattr(host, "available_bytes", lambda: round(half))
    with pytest.raises(maxtrn.TrainingError, match=r"by XLA's analysis.*To fit, add: "):
        run.fit()
    assert run.step == 0


@pytest.mark.slow
def test_a_save_is_waited_for_if_its_copy_has_no_room_beside_a_step(unlimited, half, corpus, tmp_path):
    state = 12 * unlimited.setup.model.parameter_count
    run = make(corpus, tmp_path, f"mesh.memory_gib={(2 * half + state / 2) / GIB}")
    for _ in run.steps():
        run.save()
        assert (run.directory.checkpoints / "1").exists() and picked(run) == picked(unlimited)
        break
    assert "training waits for each save" in (run.directory.path / "train.log").read_text()


@pytest.mark.slow
def test_on_trainium_a_pipeline_takes_the_step_that_check_describes(config, monkeypatch, capsys):
    machine = MACHINES["trn1.2xlarge"]
    settings = [*LONG, "model.layers=2", "data.batch_size=64", "data.holdout=0", "mesh.cpu_devices=2", "mesh.stage=2"]
    whole = sum(Plan.of(resolve(config(*settings)), machine).memory.values())
    checked = resolve(config(*settings, f"mesh.memory_gib={whole / 4 / GIB}"))
    plan = Plan.of(checked, machine).as_run()
    words = tiny("synthetic", "unused", *settings, f"mesh.memory_gib={whole / 4 / GIB}")
    status, out, err = cli(capsys, "check", "base", *words, f"--hardware={machine.name}")
    assert f"remat {plan.work.remat}" in out and f"a run picks {' '.join(plan.picks)}" in out and not status, out + err

    monkeypatch.setattr(fitting, "temporary_bytes", lambda *_: 0)  # As from a compiler that gives no analysis.
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda _: None)
    devices = runtime.virtual_devices(2)
    layout = layout_on(checked, devices, check_layout(checked, 2), runtime.StandIn(machine.chip, machine))
    setup = fitting.fit_to_memory(checked, layout).setup
    assert plan.picks and (setup.split, setup.compute.remat) == (plan.work.split, plan.work.remat)
    assert setup.layout.options.microbatches == plan.work.split.microbatches
