"""`maxtrn check`."""

import ast
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from foreign_jobs import sample
from helpers import ROOT, cli, python, refused
from maxtrn.config.loading import packaged_recipes
from maxtrn.hardware.chips import CHIPS
from maxtrn.kernels import norm
from maxtrn.kernels.operation import Backend
from maxtrn.parallel.layout import shards
from maxtrn.registry import KERNELS
from maxtrn.tools.check import here
from maxtrn.tools.check.lint import lint

TINY = ("model.layers=1", "model.width=16", "model.heads=2", "data.seq_len=16", "data.batch_size=4")
XLA = ("kernels.attention=xla", "kernels.norm=xla", "kernels.loss=xla")


def check(capsys, *arguments):
    status, out, err = cli(capsys, "check", *arguments, "--json")
    report = json.loads(out or pytest.fail(err))
    assert status == (not report["passed"])
    return report


def findings(function, chip="Trainium2"):
    return lint(jax.jit(function).trace(jnp.ones((4, 4))), CHIPS[chip], {"tensor": 2})


def ints(x):
    return x.astype(jnp.int32)


def keeping(x):
    policy = jax.checkpoint_policies.save_only_these_names("a")
    return jax.checkpoint(lambda x: jnp.sin(jnp.sin(checkpoint_name(x * x, "a"))).sum(), policy=policy)(x)


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), "lax.cond"),
        (lambda x: lax.scan(lambda c, r: (lax.switch(ints(r[0]), [jnp.sin, jnp.cos], c), None), x, x)[0], "lax.cond"),
        (lambda x: lax.while_loop(lambda x: x.sum() < 99, lambda x: 2 * x, x), "while loop"),
        (lambda x: jax.debug.print("{}", x) or x, "callbacks"),
        (lambda x: jax.pure_callback(np.sin, x, x), "callbacks"),
        (lambda x: jnp.argmax(x), "variadic"),
        (lambda x: lax.reduce((x, x), (0.0, 0.0), lambda a, b: (a[0] + b[1], a[1]), (0,)), "several arrays"),
        (lambda x: ints(x) @ ints(x), "product of integers"),
        (lambda x: lax.top_k(ints(x), 1), "top_k of integers"),
        (lambda x: ints(x).at[ints(x[0])].add(1), "scatter that combines integers"),
        (lambda x: jnp.linalg.qr(x), "factorisations"),
        (lambda x: lax.complex(x, x), "Complex"),
        (lambda x: x.astype(jnp.float8_e4m3fn), "has no float8_e4m3fn"),
        (lambda x: jax.random.uniform(jax.random.key(0), (2,)), "Threefry"),
        (lambda x: jax.random.randint(jax.random.key(0, impl="rbg"), (2,), 0, 9), "randint"),
        (lambda x: jax.ffi.ffi_call("mine", x)(x), "custom call mine"),
        (lambda x: lax.ragged_dot(x, x[None], ints(x[0, :1])), "Ragged"),
        (lambda x: jnp.argsort(ints(x)), "Sorts are not supported"),
        (lambda x: lax.cummax(x.repeat(300, 1), 1), "window of 1,200 values"),
        (lambda x: jnp.cumsum(ints(x)), "running sum"),
        (lambda x: jnp.take_along_axis(x, ints(x), 1), "take_along_axis"),
    ],
)
@pytest.mark.core
def test_what_neuron_lacks_is_found_at_its_line(function, what):
    found = next(finding for finding in findings(function) if what in finding.what)
    assert found.where.startswith(f"{__file__}:{function.__code__.co_firstlineno}: (lambda x:") and found.remedy


@pytest.mark.core
def test_what_a_transform_adds_is_found_too():
    assert not findings(keeping)
    assert "reduce_precision" in findings(jax.value_and_grad(keeping))[0].what


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.fori_loop(0, 3, lambda _, x: x @ x, x),
        lambda x: (jnp.argmax(x), jnp.where(x > 0, x, 0))[1],  # What is not used is not compiled.
        lambda x: lax.top_k(x, 2),
        lambda x: jax.random.normal(jax.random.key(0, impl="rbg"), (2,)),
        lambda x: lax.platform_dependent(x, cpu=lambda x: x * jnp.argmax(x), default=jnp.sin),
        lambda x: x.astype(jnp.float8_e4m3),
    ],
)
@pytest.mark.core
def test_what_neuron_has_is_not(function):
    assert findings(function) == []


@pytest.mark.core
def test_findings_depend_on_the_chip():
    assert findings(lambda x: x.astype(jnp.float8_e4m3fn), "Trainium3") == []
    assert findings(lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), "H100") == []


MODEL = """
import jax, maxtrn
from flax import nnx
from maxtrn.configs import base
from maxtrn.layers import Embedding

@maxtrn.register_model("branching")
class Branching(maxtrn.LanguageModel):
    def __init__(self, shape, *, rngs):
        self.embedding = Embedding(shape.vocab_size, shape.width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, tokens, positions, segments):
        x = self.dropout(self.embedding(tokens))
        x = BRANCH
        return self.embedding.logits(x)

def get_config():
    config = base.get_config()
    config.model.name, config.model.width = "branching", 16
    return config
"""


@pytest.mark.parametrize(
    ("branch", "passes"),
    [
        ("jax.numpy.where(x.sum() > 0, x, -x)", True),
        ("jax.lax.cond(x.sum() > 0, lambda: x, lambda: -x)", False),
        # The train step of this one has no conditional.
        ("jax.lax.cond(x.sum() > 0, lambda: x, lambda: -x) if self.dropout.deterministic else x", False),
        # Only sampling has so few rows.
        ("jax.lax.cond(x.sum() > 0, lambda: x, lambda: -x) if len(x) < 8 else x", False),
    ],
)
@pytest.mark.core
def test_a_users_model_with_a_conditional_fails(branch, passes, tmp_path, capsys):
    (path := tmp_path / "mine.py").write_text(MODEL.replace("BRANCH", branch))
    status, out, _ = cli(capsys, "check", path, *XLA, "--hardware", "trn2.3xlarge")
    assert status == (not passes) and out.endswith("Passed.\n" if passes else "Failed: 1 finding.\n")
    assert passes or (f"{path}:15: x = jax.lax.cond" in out and "pick with jnp.where" in out)


def test_the_report_says_which_kernel_and_why_and_tries_a_users_own(capsys, monkeypatch):
    monkeypatch.setattr(KERNELS["mlp"], "_parts", dict(KERNELS["mlp"]._parts))
    monkeypatch.setitem(KERNELS["norm"]._parts, "bad", Backend(lambda x, scale, eps: x * scale.astype(x.dtype)))
    shape = (*TINY, "model.width=128", "model.mlp_width=128")
    report = check(capsys, ROOT / "examples/nki_mlp.py", *shape, "--hardware", "trn2.3xlarge")
    said = "\n".join(report["kernels"])
    for line in (
        "attention: nki, the best",
        "not nkilib: it needs a length of",
        "norm: nki",
        "mlp: fused, kernels.mlp asks",
        "fused agrees with xla to",
    ):
        assert line in said
    assert "not cudnn: it needs an NVIDIA GPU" in said
    (finding,) = report["findings"]
    assert finding["what"].startswith("The norm kernel 'bad' is off by") and finding["remedy"] == "The run uses nki."


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (("", ""), None),
        # Only a second tile of tokens shows it.
        (("TILE), nl.ds(left, size)])\n        for h", "TILE), nl.ds(0, size)])\n        for h"), "is off by"),
        ((".T.reshape(x.shape)", ".T"), "gives the shapes"),
    ],
)
@pytest.mark.slow
def test_the_examples_own_command_passes_it_and_fails_its_mistakes(mistake, fault, tmp_path):
    text = (ROOT / "examples/nki_mlp.py").read_text()
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/nki_mlp.py").write_text(text.replace(*mistake))
    command = re.search(r"maxtrn (check .*?) +#", text)[1].split() + [
        "data.batch_size=8",
        "data.seq_len=512",
        *XLA,
    ] * bool(fault)
    out = python("-m", "maxtrn", *command, status=int(bool(fault)), cwd=tmp_path).stdout
    assert re.search(rf"The mlp kernel 'fused' (failed|{fault})" if fault else "fused agrees", out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        "mesh.stage=2 mesh.tensor=2 model.layers=2 train.remat=none",
        "mesh.stage=2 mesh.stage_repeats=2 model.layers=4 train.remat=selective optimizer.name=adamw",
        "mesh.context=2 mesh.context_method=all_gather mesh.zero1=true train.precision=bf16_sr",
        "model.experts=4 mesh.expert=2 train.remat=full",
        "model.experts=4 model.capacity_factor=1.25 mesh.expert=2 mesh.tensor=2",
        "train.precision=fp8 train.remat=selective mesh.fsdp=2 data.micro_batch_size=1 data.batch_size=8",
    ],
)
def test_every_feature_stays_inside_what_neuron_compiles(more, capsys):
    assert (
        check(capsys, "base", *TINY, "data.batch_size=8", *more.split(), "--hardware", "trn2.3xlarge")["findings"] == []
    )


def declared():
    for name, path in sorted(packaged_recipes().items()):
        for command in re.findall(r"maxtrn plan (.* --hardware trn.*)", ast.get_docstring(ast.parse(path.read_text()))):
            yield f"{command} model.layers=2", name


# In one process, so that they share JAX's start and the kernels' dry runs.
CHECKING = """
import contextlib, io, sys, jax
from maxtrn.cli.main import main
jax.config.update("jax_num_cpu_devices", 512)
for command in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["check", *command.split(), "--json"])
    print(" ".join(out.getvalue().split()))
"""


def check_each(commands):
    return map(json.loads, python("-c", CHECKING, *commands).stdout.splitlines())


@pytest.mark.slow
def test_each_trainium_recipe_routes_and_passes_on_each_machine_that_it_names():
    commands = [command for command, _ in declared()]
    assert {re.search(r"--hardware (trn\d)", command)[1] for command in commands} == {"trn1", "trn2"}
    for command, report in zip(commands, check_each(commands), strict=True):
        assert report["findings"] == [], command
        assert all(line.endswith("its collectives route") for line in report["program"][2:]), command
        # A ring needs our kernel's two passes, and AWS's kernel takes no heads of 256.
        attention = "xla" if "trn1" in command else "nki" if re.search("long_context|qwen3_5", command) else "nkilib"
        assert report["kernels"][0].startswith(f"attention: {attention},"), command


@pytest.mark.slow
def test_our_own_features_route_on_a_torus():
    shape = "model.layers=1 model.width=64 model.heads=16 model.kv_heads=4 data.seq_len=64 data.batch_size=64"
    cases = [
        "base mesh.tensor=16 mesh.fsdp=4 model.name=qwen3 model.kv_heads=2 model.head_dim=8 optimizer.name=muon",
        "base mesh.tensor=4 mesh.fsdp=16 lora.rank=16 lora.dropout=0.1 mesh.sequence_parallel=true",
        "base mesh.context=4 mesh.expert=4 model.experts=4 model.capacity_factor=1.25 model.ngrams=2 mesh.zero1=true",
        "base mesh.tensor=4 mesh.fsdp=4 mesh.stage=4 model.layers=4 model.dropout=0.1 model.ngrams=2 "
        "optimizer.ngram_lr=0.2",
        "bert_base mesh.tensor=4 mesh.fsdp=4 model.kv_heads=16 model.vocab_size=1024",
        "base mesh.tensor=4 mesh.fsdp=4 train.objective=classify",
    ]
    commands = [f"{case.replace(' ', f' {shape} ', 1)} {' '.join(XLA)} --hardware trn2" for case in cases]
    commands += [f"{sample('hf_llama3_8B_config')} model.layers=1 train.sample_tokens=8 --hardware trn1 --nodes 2"]
    *reports, eight = check_each([*commands, "llama3_8b model.layers=1 mesh.tensor=8 --hardware trn2.48xlarge"])
    assert [report["findings"] for report in reports] == [[]] * len(commands)
    (finding,) = eight["findings"]
    assert "devices 0, 8, 16, 24, 32, 40, 48, 56" in finding["what"] and "forms no ring" in finding["what"]
    assert finding["remedy"].endswith(": mesh.tensor=4")


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ("jax.numpy.pad(constrain(x, None, 'seq'), ((0, 0), (1, 0), (0, 0)))[:, :-1]", "the chain forms no ring"),
        ("x / (constrain(tokens, None, 'seq') > 0).sum()", "An all-reduce of integers"),
    ],
)
@pytest.mark.core
def test_what_only_partitioning_shows_is_found_at_its_line(line, what, tmp_path, capsys):
    (path := tmp_path / "mine.py").write_text(MODEL.replace("BRANCH", line).replace("t Embedding", "t *"))
    arguments = path, *XLA, "train.sample_tokens=0", "--hardware", "trn2.3xlarge"
    findings = check(capsys, *arguments[:1], "mesh.context=4", *arguments[1:])["findings"]
    assert what in findings[0]["what"] and findings[0]["where"].startswith(f"{path}:15: x = ")


def test_a_trn1_gets_no_nki_kernel_unasked(capsys):
    report = check(capsys, *TINY, "train.sample_tokens=0", "kernels.norm=nki", "--hardware", "trn1.2xlarge")
    chosen = {line.partition(",")[0] for line in report["kernels"] if not line.startswith(" ")}
    assert chosen == {"attention: xla", "loss: xla", "mlp: xla", "norm: nki"}
    (caution,) = report["findings"]
    assert report["passed"] and "no longer supports NKI on trn1" in caution["what"]


@pytest.mark.slow
def test_a_layout_that_cannot_run_there_is_a_finding(capsys):
    huge = ("model.width=16384", "model.heads=128", "data.batch_size=2", "mesh.tensor=2")
    report = check(capsys, "base", *huge, *XLA, "kernels.attention=cudnn", "--hardware", "trn1.2xlarge")
    assert [finding["what"][:19] for finding in report["findings"]] == ["The step would need", "The step cannot be "]


def test_here_it_checks_a_collective_and_the_gradients(capsys):
    report = check(capsys, *TINY, "mesh.tensor=2", "mesh.data=2", "train.precision=fp32")
    assert report["passed"] and f"jax {jax.__version__}" in report["versions"][0]
    assert report["devices"][1] == "an all-reduce over them all is right" and "agrees" in report["gradients"][0]


@pytest.mark.slow
def test_devices_that_give_the_right_loss_and_a_wrong_gradient_fail(capsys, monkeypatch):
    def on_the_mesh(x, scale, *, eps):
        lost = jax.lax.stop_gradient(scale) if shards("heads") > 1 else scale
        return right(x, lost, eps=eps)

    right = norm.XLA.run
    monkeypatch.setattr(norm, "XLA", Backend(on_the_mesh))
    (finding,) = check(capsys, *TINY, "mesh.tensor=2", "mesh.data=1", "train.precision=fp32")["findings"]
    assert re.search(r"a small step is off by .* in the gradient of .*norm", finding["what"])


def test_a_jax_that_neuron_does_not_support_is_a_finding():
    assert here.neuron_findings({"jax": "0.10.0", "jax-neuronx": "0.10.0.1.0.11459"}) == []
    assert here.neuron_findings({"jax": "0.10.2", "jax-neuronx": "0.10.0.1.0"})[0].remedy == "pip install jax==0.10.0"
    assert here.neuron_findings({"jax": "0.11.2"}) == here.neuron_findings({"jax": "0.10.2"}) == []
    assert "older than" in here.neuron_findings({"jax": "0.9.0", "jax-neuronx": "0.11.2.1.0"})[0].what


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hardware trn2.48xlarg", "trn2.48xlarge"),
        ("--nodes 2", "needs --hardware"),
        ("--hardware trn2 --nodes 99", "4,096"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert message in refused(capsys, "check", *arguments.split())
