"""Tiny models through XLA's GPU compiler, with no GPU. `make test-compile` runs these, where it is installed."""

import functools
import itertools
import json
import os
import re

import pytest

from helpers import ROOT, cli, python, refused
from maxtrn.config.layouts import check_layout
from maxtrn.config.presets import Shape
from maxtrn.hardware import absent_gpus
from maxtrn.hardware.chips import MACHINES
from maxtrn.hardware.runtime import StandIn
from maxtrn.inference.sampler import Drawing, Sampler
from maxtrn.planning.hlo import Program
from maxtrn.planning.plan import Plan, with_vocabulary
from maxtrn.tools.check import compiling
from maxtrn.training.setup import Setup, layout_on
from meshes import make_config

needs_compiler = pytest.mark.skipif(not os.environ.get("MAXTRN_TEST_GPU_COMPILER"), reason="run by `make test-compile`")

# Under `mesh.context=2` a device's part of a row is still long enough for cuDNN's packed layout.
TINY = (
    "model.layers=1 model.width=128 model.heads=4 model.kv_heads=2 model.mlp_width=256 model.vocab_size=515 "
    "data.seq_len=2560 train.scan_layers=None train.precision=bf16 kernels.loss_chunk_mib=2"
)
VALUES = {
    "objective": ["lm", "sft", "dpo", "orpo", "mlm", "classify"],
    "precision": ["fp32", "bf16", "bf16_sr", "fp8"],
    "remat": ["none", "light", "selective", "full"],
}
SWITCHES = {
    "data": "mesh.data=2",
    "fsdp": "mesh.fsdp=2",
    "tensor": "mesh.tensor=2 mesh.sequence_parallel=true",
    "context": "mesh.context=2",
    "stage": "mesh.stage=2 mesh.microbatches=2 model.layers=2",
    "expert": "mesh.expert=2 model.experts=4 model.activation=swiglu model.mlp_bias=false",
    "zero1": "mesh.zero1=true",
    "accumulation": "",
    "window": "model.sliding_window=200",
    "lora": "lora.rank=4 lora.targets=query,out",
    "packed": "",
}
# An objective, a precision, a remat, and the switches that are on. No fewer can pair six objectives with four values.
CASES = [
    "lm fp32 none data stage zero1",
    "lm bf16 light tensor window lora packed",
    "lm bf16_sr selective fsdp context window",
    "lm fp8 full stage expert accumulation window",
    "sft fp32 light stage lora",
    "sft bf16 selective data window packed",
    "sft bf16_sr full data tensor zero1 accumulation window packed",
    "sft fp8 none data fsdp context expert",
    "dpo fp32 selective data stage expert zero1 accumulation window packed",
    "dpo bf16 full data fsdp context window packed",
    "dpo bf16_sr none data window lora packed",
    "dpo fp8 light tensor packed",
    "orpo fp32 full data fsdp tensor zero1 packed",
    "orpo bf16 none expert packed",
    "orpo bf16_sr light context stage accumulation window lora packed",
    "orpo fp8 selective data zero1 window lora packed",
    "mlm fp32 none data tensor context zero1 accumulation packed",
    "mlm bf16 light data fsdp stage expert zero1 accumulation lora packed",
    "mlm bf16_sr selective data tensor expert zero1 packed",
    "mlm fp8 full packed",
    "classify fp32 light data accumulation",
    "classify bf16 selective data context expert zero1 window",
    "classify bf16_sr full data tensor stage zero1 lora",
    "classify fp8 none fsdp window",
]


def features(case):
    words = case.split()
    return {**dict(zip(VALUES, words, strict=False)), **{switch: switch in words[3:] for switch in SWITCHES}}


def can_be(pair):
    objective = pair.get("objective")
    is_packed = {"dpo": True, "orpo": True, "mlm": True, "classify": False}.get(objective)
    return not (
        (pair.get("zero1") and pair.get("data") is False)
        or (objective == "mlm" and pair.get("window"))
        or (is_packed is not None and pair.get("packed", is_packed) != is_packed)
    )


def test_cases_cover_every_pair_of_values_on_and_off():
    values = VALUES | dict.fromkeys(SWITCHES, (False, True))
    for names in itertools.combinations(values, 2):
        for chosen in itertools.product(*(values[name] for name in names)):
            pair = dict(zip(names, chosen, strict=True))
            assert not can_be(pair) or any(pair.items() <= features(case).items() for case in CASES), pair


def overrides_of(case):
    chosen = features(case)
    overrides = [f"train.{name}={chosen[name]}" for name in VALUES]
    overrides += [setting for switch, setting in SWITCHES.items() if chosen[switch]]
    rows = 2 ** sum(chosen[switch] for switch in ("data", "fsdp", "expert", "stage", "accumulation"))
    overrides += [f"data.batch_size={rows}", "data.micro_batch_size=1"]
    if chosen["objective"] == "mlm":
        overrides.insert(0, "model.name=bert model.max_positions=2560 model.attention_dropout=0 model.dropout=0")
    if not chosen["packed"]:
        overrides.append(
            {"lm": "data.attend_across_documents=true", "sft": "data.pack=false"}.get(chosen["objective"], "")
        )
    return " ".join(overrides)


@functools.cache
def compiled(overrides, machine="h100"):
    """The figures, the program, and the config."""
    config = with_vocabulary(make_config(TINY, overrides))
    setup, step = compiling.compile_step(config, check_layout(config), MACHINES[machine])
    return compiling.read_figures(setup, step, MACHINES[machine]), Program(step.as_text()), config


def launches(figures, words):
    return sum(kernel["launches"] for kernel in figures["kernels"] if re.search(words, kernel["kernel"]))


@needs_compiler
@pytest.mark.parametrize("case", CASES)
def test_every_pair_of_features_compiles_for_an_h100(case):
    chosen, (figures, *_) = features(case), compiled(overrides_of(case))
    assert 0 < figures["mfu"] < 1 and not any("unknown length" in line for line in figures["assumptions"])
    forward, backward = launches(figures, "cuDNN.*forward"), launches(figures, "cuDNN.*backward")
    assert (backward > 0) == (chosen["precision"] != "fp32")
    if chosen["remat"] != "full":  # Lesser remat keeps attention's results. DPO's reference is one more forward pass.
        assert forward == backward * (2 if chosen["objective"] == "dpo" else 1)
    assert (launches(figures, "product in FP8") > 0) == (chosen["precision"] == "fp8")
    if backward and chosen["objective"] != "mlm" and not (chosen["window"] and chosen["context"]):
        assert not launches(figures, "with a mask") and (launches(figures, "packed") > 0) == chosen["packed"]


@needs_compiler
def test_grpo_compiles_with_its_sampler_and_gets_flash_attention_with_no_mask():
    rl = "rl.rewards=length rl.samples=2 rl.beta=0.1 rl.iterations=2 rl.temperature=0.7"
    figures = compiled(f"train.objective=grpo {rl} mesh.fsdp=2 data.batch_size=4 data.micro_batch_size=1")[0]
    assert launches(figures, "cuDNN.*forward") == 2 * launches(figures, "cuDNN.*backward") > 0
    assert not launches(figures, "with a mask|packed") and "sampler" in figures["assumptions"][-1]


@needs_compiler
def test_the_sampler_compiles_for_h100s_and_decodes_in_place_with_no_weights_sent():
    config = with_vocabulary(make_config(TINY, "model.layers=3 mesh.fsdp=2 mesh.tensor=2"))
    devices = absent_gpus.compile_only_devices(MACHINES["h100"], 4)
    setup = Setup(config, layout_on(config, devices, check_layout(config), StandIn(MACHINES["h100"].chip)))
    sampler = Sampler(setup.model, setup.layout, setup.compute, Shape(**vars(config.model)))
    options = {"copies": 4, "prompt_length": 512, "max_tokens": 512, "drawing": Drawing(top_k=20, top_p=0.9)}
    programs = sampler.programs(setup.model.abstract(setup.layout), 2, **options)
    _, decoding = (program.trace().lower().compile() for program in programs.values())
    cache_bytes = 3 * 2 * 4 * 1024 * 32 * 2  # A device has 4 rows and 1 key head of each layer, in bf16.
    assert decoding.memory_analysis().alias_size_in_bytes == cache_bytes + 4 * 1024 * 4  # With the rows' tokens.
    text = decoding.as_text()
    assert not re.search(r"\[3,\d+,\d+", text)  # No array has the layers as an axis.
    assert not re.search(r"bf16\[.* all-gather", text)


WIDE = (
    "model.layers=4 model.width=2048 model.heads=16 model.kv_heads=4 model.mlp_width=8192 model.vocab_size=32768 "
    "data.seq_len=8192 data.batch_size=8 mesh.fsdp=8 optimizer.name=adamw kernels.loss_chunk_mib=None "
    "train.remat=selective"
)


@needs_compiler
@pytest.mark.parametrize("layers", ["train.scan_layers=None", "train.scan_layers=true"])
def test_fsdp_gathers_in_bf16_and_overlaps_compute_as_planned(layers):
    figures, _, config = compiled(f"{WIDE} {layers}")
    sent, seconds, waiting = (
        {one["kind"]: one[key] for one in figures["collectives"]}
        for key in ("sent_bytes", "seconds", "waiting_seconds")
    )
    layer, table = 2048 * (2 * 2048 + 2 * 512 + 3 * 8192), 32768 * 2048
    assert sent["all-gather"] == pytest.approx(7 / 8 * 2 * (4 * 2 * layer + 2 * table), 0.01)
    assert sum(waiting.values()) < 0.35 * sum(seconds.values())
    planned = Plan.of(config, MACHINES["h100"])
    assert sum(planned.memory.values()) == pytest.approx(figures["bytes_per_device"] + figures["workspace_bytes"], 0.25)
    assert planned.step_seconds == pytest.approx(figures["step_seconds"], 0.15)


@needs_compiler
def test_the_loss_makes_its_logits_once_and_narrows_its_table_once():
    figures, program, _ = compiled(f"{WIDE} train.scan_layers=None")
    (products,) = (one for one in figures["kernels"] if one["operation"] == "loss" and "product" in one["kernel"])
    assert products["launches"] == 3 * 2  # Two chunks.
    assert products["seconds"] == pytest.approx(3 * 2 * 8192 * 2048 * 32768 / 750e12, 0.01)
    in_loops = [one for one, times in program.walk(program.entry) if times > 1 and one.kind == "fusion"]
    assert in_loops and not any(array == ("bf16", (32768, 2048)) for one in in_loops for array in one.arrays)


@needs_compiler
def test_a_window_saves_attentions_time_and_the_plan_prices_tiles_as_the_compiler_does():
    one = "data.seq_len=8192 data.batch_size=1 model.width=1024 model.heads=8 kernels.loss_chunk_mib=None"

    def attention_seconds(more):
        return sum(
            kernel["seconds"] for kernel in compiled(f"{one} {more}")[0]["kernels"] if "packed" in kernel["kernel"]
        )

    # Seven products of two operations, over half of the square.
    assert attention_seconds("") == pytest.approx(7 * 2 * 1024 * 8192**2 / 2 / 375e12, 0.001)
    assert attention_seconds("model.sliding_window=1024") < attention_seconds("") / 4
    figures, _, config = compiled(f"{one} kernels.attention=xla")
    planned = Plan.of(config, MACHINES["p5.4xlarge"])
    assert planned.attention() == "tiled" and planned.step_seconds == pytest.approx(figures["step_seconds"], 0.2)


@needs_compiler
@pytest.mark.parametrize(
    "more",
    [
        "model.head_dim=256",
        "model.head_dim=512",
        "model.head_dim=64 model.sliding_window=128 kernels.attention=xla",
        "model.name=deepseek_v3 model.kv_heads=8 model.head_dim=192 model.options.value_dim=128",
    ],
)
def test_the_plan_prices_wide_heads_windows_and_narrower_values_as_the_compiler_does(more):
    figures, _, config = compiled(f"data.seq_len=8192 data.batch_size=1 model.heads=8 {more}")
    (kind,) = Plan.of(config, MACHINES["p5.4xlarge"]).attention_kinds()
    assert (launches(figures, "cuDNN") == 0) == bool(kind.xla_reason)
    seconds = sum(kernel["seconds"] for kernel in figures["kernels"] if kernel["operation"] == "attention")
    assert (kind.on_xla if kind.xla_reason else kind.on_kernel).step_seconds == pytest.approx(seconds, 0.25)


@needs_compiler
def test_the_plan_prices_a_delta_net_as_the_compiler_does():
    sizes = " ".join(f"model.options.delta_{size}" for size in ("key_dim=128", "value_dim=64", "value_heads=8"))
    figures, _, config = compiled(f"model.name=qwen3_5 model.options.mixer_pattern=D {sizes} data.batch_size=1")
    ((layer, _),) = Plan.of(config, MACHINES["p5.4xlarge"]).work.layers
    moved = sum(kernel["moved_bytes"] for kernel in figures["kernels"] if kernel["operation"] == "delta_rule")
    assert layer.delta_rule.moved_bytes == pytest.approx(moved, 0.25)


@needs_compiler
def test_a_dropless_expert_runs_only_on_the_blocks_that_its_tokens_fill():
    figures = compiled("model.experts=8 mesh.expert=8 data.batch_size=8 model.width=2048 model.mlp_width=8192")[0]
    seconds = sum(
        one["seconds"] for one in figures["kernels"] if one["operation"] == "experts" and "product" in one["kernel"]
    )
    # Three products forward, two of them again, and six backward, for two choices of each token.
    ideal = 11 * 2 * 2 * 2560 * 2048 * 8192 / 750e12
    assert ideal < seconds < 1.4 * ideal


@needs_compiler
def test_sparse_tables_compile_and_their_gradients_are_never_sent_whole():
    tables = "model.ngrams=2 model.ngram_rows=1000003 mesh.data=2 data.batch_size=2"

    def sent_bytes(more):
        return sum(one["sent_bytes"] for one in compiled(f"{tables} {more}")[0]["collectives"])

    assert sent_bytes("optimizer.ngram_lr=0.2") < sent_bytes("") / 10


@needs_compiler
@pytest.mark.parametrize("machine", ["a100", "l40s", "b200"])
def test_the_other_generations_compile(machine):
    figures = compiled("data.batch_size=1", machine)[0]
    assert launches(figures, "packed" if machine == "b200" else "with a mask") == 2


@needs_compiler
def test_the_main_job_compiles_from_the_command_line():
    done = python("-m", "maxtrn", "check", "configs/base.py", "--hardware", "h100", "--compile", "--json")
    assert "plugin" not in done.stderr  # With no GPU, JAX complains of it.
    report = json.loads(done.stdout)
    figures = report["compiled"]
    assert report["passed"] and figures["devices"] == 8 and "estimates" in figures["assumptions"][0]
    # Muon's state is the weights, their momentum and AdamW's for the tables: from 8 to 12 bytes for each of 705,664.
    assert 8 * 705_664 < figures["bytes_per_device"] - figures["temporary_bytes"] < 12 * 705_664
    assert figures["step_seconds"] > 0 and {"all-reduce"} <= {one["kind"] for one in figures["collectives"]}


CRASHING = """
import os, signal, jax, maxtrn
from maxtrn.configs.base import get_config

@maxtrn.register_kernel("norm", "mine")
def norm(x, scale, *, eps):
    if "gpuasm" in os.environ.get("XLA_FLAGS", ""):  # Only in the process that compiles.
        os.kill(os.getpid(), signal.SIGSEGV)
    return (x * scale * jax.lax.rsqrt((x.astype("f4") ** 2).mean(-1, keepdims=True) + eps)).astype(x.dtype)
"""


@needs_compiler
def test_a_crash_is_a_finding(tmp_path):
    (recipe := tmp_path / "mine.py").write_text(CRASHING)
    arguments = "check", recipe, "model.layers=1", "train.sample_tokens=0", "--hardware", "p5.4xlarge", "--compile"
    done = python("-m", "maxtrn", *arguments, status=1, env=os.environ | {"XLA_FLAGS": ""})
    assert "died of SIGSEGV" in done.stdout and done.stdout.endswith("Failed: 1 finding.\n")
    assert "Traceback" not in done.stderr


@needs_compiler
def test_a_step_that_does_not_fit_is_a_finding_by_the_compilers_figure(capsys):
    large = "model.layers=1", "data.batch_size=1024", "data.seq_len=1024", "model.mlp_width=32768"
    status, out, _ = cli(capsys, "check", ROOT / "configs/base.py", *large, "--hardware", "p5.4xlarge", "--compile")
    assert status == 1 and re.search(r"The compiled step needs [\d,.]+ GiB of a device's 71.6", out)
    assert "operation: kernel" in out and "by estimate" not in out


@pytest.mark.parametrize(
    ("arguments", "version", "message"),
    [
        ("--compile", (0, 11, 2), "needs --hardware"),
        ("--compile --hardware trn2", (0, 11, 2), "for the NVIDIA machines (h100,"),
        ("--compile --hardware mi300x", (0, 11, 2), "not mi300x"),
        ("--compile --hardware h100", (0, 12, 1), "needs JAX 0.10.2 to 0.11.2, and this is"),
        ("--compile --hardware h100", (0, 11, 2), 'is missing. On Linux, run `pip install "maxtrn[compile]"`'),
    ],
)
def test_where_it_cannot_compile_it_says_what_to_install(arguments, version, message, capsys, monkeypatch):
    monkeypatch.setattr(absent_gpus.jax, "__version_info__", version)
    monkeypatch.setattr(absent_gpus, "_PLUGINS", ("a-plugin-that-nobody-has",))
    assert message in refused(capsys, "check", *arguments.split())
