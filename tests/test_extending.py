"""Parts that a user's own file registers."""

import runpy

import pytest
from flax import nnx

import maxtrn
from helpers import ROOT, cli, learning, tiny
from maxtrn.layers import Embedding, Stack

PARTS = ROOT / "examples" / "custom_parts.py"


def test_users_file_registers_every_kind_of_part(capsys, tmp_path):
    run = f"run.dir={tmp_path}/run"
    assert cli(capsys, "train", PARTS, run, "train.log_every=1", "mesh.cpu_devices=2")[0] == 0
    *rows, validation = learning(tmp_path / "run")
    assert [rows[step - 1]["learning_rate"] for step in (30, 60)] == pytest.approx([0.02, 0.002])
    assert rows[0]["z"] > 20 and validation["val_loss"] < 1 and "val_z" in validation
    status, out, _ = cli(capsys, "generate", tmp_path / "run", "--import", PARTS, "--prompt", "abc", "--temperature", 0)
    assert (status, out) == (0, "defghijklmnopqrstuvwxyz\n")


def test_registering_again_replaces(corpus, tmp_path):
    counts = []
    for width in (2, 3):

        @maxtrn.register_model("mine")
        class Mine(maxtrn.LanguageModel):
            def __init__(self, shape, *, rngs, width=width):
                self.table = Embedding(shape.vocab_size, width, rngs=rngs)

            def __call__(self, tokens, positions, segments):
                return self.table.logits(self.table(tokens))

        config = maxtrn.load_config("base", [*tiny(corpus, tmp_path / "run"), "model.name=mine"])
        counts.append(maxtrn.Trainer(config).setup.model.parameter_count)
    assert counts == [258 * 2, 258 * 3]
    config.model.options = {"depth": 1}
    with pytest.raises(maxtrn.InputError, match=r"model\.options.*'depth'"):
        maxtrn.Trainer(config)


def test_mlp_example_learns_and_resumes(tmp_path):
    train = runpy.run_path(ROOT / "examples" / "mlp.py")["train"]
    straight = train(tmp_path / "straight", 200)
    assert straight[-1] < straight[0] / 20
    assert train(tmp_path / "split", 100) + train(tmp_path / "split", 200) == straight


@pytest.mark.slow
def test_notebook_runs(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any('<progress value="60" max="60">' in data.get("text/html", "") for data in shown)
    assert any("image/png" in data for data in shown)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "validation loss" in printed and "Warning" not in printed
    assert learning(tmp_path / "runs" / "tour")[-1]["val_bpb"] < 6


@pytest.mark.slow
def test_own_blocks_with_dropout_and_flax_layers_run_in_a_circular_pipeline(config, tmp_path):
    class Block(nnx.Module):
        def __init__(self, rngs, rate):
            self.linear, self.dropout = nnx.Linear(16, 16, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

        def __call__(self, x, positions):
            return x + self.dropout(nnx.tanh(self.linear(x) + positions[..., None] / 16))

    @maxtrn.register_model("stacked")
    class Stacked(maxtrn.LanguageModel):
        def __init__(self, shape, *, rngs, rate):
            self.table = Embedding(shape.vocab_size, 16, rngs=rngs)
            self.blocks = Stack(lambda rngs: Block(rngs, rate), shape.layers, rngs=rngs)

        def __call__(self, tokens, positions, segments):
            return self.table.logits(self.blocks(self.table(tokens), positions))

    losses, pipeline = [], "mesh.cpu_devices=4 mesh.stage=2 mesh.stage_repeats=2"
    for index, more in enumerate(
        ("model.options.rate=0", f"model.options.rate=0 {pipeline}", f"model.options.rate=0.1 {pipeline}")
    ):
        settings = config("model.name=stacked", "model.layers=5", f"run.dir={tmp_path}/{index}", *more.split())
        losses.append(maxtrn.Trainer(settings).fit().loss)
    assert losses[1] == pytest.approx(losses[0], 1e-4) and 1e-4 < abs(losses[2] - losses[0]) < 0.5
