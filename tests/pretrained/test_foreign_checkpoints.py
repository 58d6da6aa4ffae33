"""Checkpoints of NxD, NNM and Megatron-LM, against the models that they were made from."""

import argparse
import functools
import io
import os
import pickle
import random
import shutil
import signal
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import foreign
import maxtrn
from foreign import CORE, NXDT, write_legacy, write_nnm, write_nxd
from foreign_optimizers import continued_megatron_job
from helpers import assert_close, assert_same, cli, learning, python, refused, sample_path, snapshot
from maxtrn.errors import InputError
from maxtrn.pretrained.opening import open_model
from maxtrn.pretrained.resolving import resolve
from maxtrn.pretrained.starting import open_start
from maxtrn.training.run.continuing import Job
from oracles import TOKENS, add_tokenizer, oracle

_MODELS = {
    "mha": ("llama2", {}),
    "gqa": ("llama2", {"num_key_value_heads": 2}),
    "deep": ("llama2", {"num_key_value_heads": 2, "num_hidden_layers": 4}),
    "tied": ("llama2", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "eight heads": ("llama2", {"num_key_value_heads": 2, "num_attention_heads": 8}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}),
}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A model of Transformers by name, and the folder that it is saved in."""

    @functools.cache
    def make(name):
        folder, (kind, changes) = tmp_path_factory.mktemp("hf"), _MODELS.get(name, (name, {}))
        model = oracle(kind, folder, **changes)
        add_tokenizer(folder)
        return model, folder

    return make


def arrays(source):
    return {name: source.read(name, tuple(slice(0, n) for n in shape)) for name, shape in source.arrays.items()}


def assert_is(checkpoint, folder, **options):
    """It has the arrays that the Hugging Face reader, which is tested against Transformers, finds in `folder`."""
    source, expected = open_model(checkpoint, **options), arrays(open_model(folder))
    assert_same(arrays(source), expected)
    draw = random.Random(0)
    for name, array in expected.items():
        index = tuple(slice(*sorted(draw.sample(range(size + 1), 2))) for size in array.shape)
        assert_same(source.read(name, index), array[index])
    return source


def assert_same_logits(loaded, model):
    with torch.no_grad():
        assert_close(loaded.logits(TOKENS), model(torch.tensor(TOKENS)).logits.numpy(), 1e-4)


def copy_of(sample, folder):
    shutil.copytree(sample_path(f"megatron/{sample}"), folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    return folder


@pytest.mark.parametrize("sample", ["legacy", "torch_dist"])
def test_megatrons_own_checkpoints_give_its_logits(sample):
    folder = sample_path(f"megatron/{sample}")
    expected, before = np.load(folder / "expected.npz"), snapshot(folder)
    for path in (folder, folder / "iter_0000001"):
        assert_close(maxtrn.load(path).logits(expected["input_ids"]), expected["logits"])
    assert snapshot(folder) == before


def test_megatrons_arguments_may_come_as_json(tmp_path):
    folder = copy_of("legacy", tmp_path / "copy")
    for path in folder.rglob("*.pt"):
        torch.save({"model": torch.load(path, weights_only=False)["model"]}, path)
    source = assert_is(folder, sample_path("megatron/torch_dist"), model_config=folder / "model.json")
    assert source.shape == open_model(sample_path("megatron/torch_dist")).shape


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mha", {"qkv": "weight", "pp": 2}),
        ("gqa", {"qkv": "{}_proj.weight", "fused": False}),
        ("gqa", {"qkv": "qkv_proj.weight_{}", "xser": True, "pp": 2}),
        ("tied", {"pp": 2}),
        ("eight heads", {"tp": 4, "copies": 2, "chip": "trn1"}),
        ("eight heads", {"tp": 4, "copies": 4, "chip": "trn1", "qkv": "qkv_proj.weight_{}"}),
        ("eight heads", {"tp": 8, "copies": 4, "chip": "trn2"}),
        ("mixtral", {"ep": 2, "xser": True}),
        ("mixtral", {"ep": 2, "pp": 2, "names": NXDT}),
        ("mha", {"names": NXDT, "xser": True}),
        ("gqa", {"names": NXDT, "tp": 1}),
    ],
    ids=str,
)
def test_nxd_layouts(made, tmp_path, name, options):
    model, folder = made(name)
    source = assert_is(write_nxd(model, tmp_path, **options), folder, model_config=folder / "config.json")
    assert source.job == (5, 160)
    assert source.moments() == "NxD's optimizer files are not read"


def test_nxd_bf16_and_older_layouts(made, tmp_path):
    model, folder = made("gqa")
    for rank in range(2):
        state = {name: x.bfloat16() for name, x in foreign.stage_state(model, foreign.HF, 2, rank).items()}
        foreign.save({"model": state}, tmp_path / f"plain/tp_rank_{rank:02}_pp_rank_00/checkpoint.pt")
        foreign.save_xser(state, tmp_path / f"xser/tp_rank_{rank:02}_pp_rank_00", lambda state: {"model": state})
    expected = {name: array.astype("bfloat16") for name, array in arrays(open_model(folder)).items()}
    for name in ("plain", "xser"):
        shutil.copy(folder / "config.json", tmp_path / name)
        assert_same(arrays(open_model(tmp_path / name)), expected)


def test_copies_of_heads_that_were_trained_apart_all_stay(made, tmp_path):
    """A model of 4 key and value heads is, as stored, one of 2 whose copies differ."""
    tag = write_nxd(made("mha")[0], tmp_path, tp=4)
    assert assert_is(tag, made("mha")[1], model_config=made("gqa")[1]).shape.kv_heads == 4


@pytest.mark.parametrize("options", [{"fused": True}, {"fused": False}, {"pp": 1, "xser": True}], ids=str)
def test_nnm_with_gate_and_up_fused_or_apart(made, tmp_path, options):
    model, folder = made("gqa")
    name = "llama--step=7-consumed_samples=56.0-last.ckpt"
    write_nnm(made("tied")[0], tmp_path, name="llama--step=6-consumed_samples=48.0.ckpt", **options)
    write_nnm(model, tmp_path, name=name, **options)
    for path in (tmp_path, tmp_path / name, next(tmp_path.glob(f"*/{name}"))):
        assert assert_is(path, folder, model_config=folder).job == (7, 56)


def test_nnm_with_virtual_stages(made, tmp_path):
    model, folder = made("deep")
    for stage in range(2):
        content = {"state_dict": {}}
        for turn in range(2):
            content[f"model{turn}"] = nested = {"language_model": {"embedding": {}, "encoder": {}}}
            for name, x in foreign.stage_state(model, foreign.NNM, 1, 0, 2 * turn + stage, 4, local=True).items():
                if name == "model.word_embeddings.weight":
                    nested["word_embeddings_for_head"] = {"weight": x}
                else:
                    _, _, part, rest = name.split(".", 3)
                    nested["language_model"][part][rest] = x
        foreign.save(content, tmp_path / f"tp_rank_00_pp_rank_00{stage}/model_optim_rng.ckpt")
    assert_is(tmp_path, folder, model_config=folder)


def test_what_megatron_keeps_beside_its_weights_is_passed_over(made, tmp_path):
    class ByName:
        def __reduce__(self):
            return getattr, (signal.Signals, "SIGINT")

    model, folder = made("gqa")
    marked = torch.nn.Parameter(torch.ones(2))
    marked.tensor_model_parallel = True
    beside = {"rng": (random.getstate(), np.random.RandomState(0).get_state(), torch.get_rng_state()), "x": marked}
    beside |= {"signal": signal.SIGTERM, "path": tmp_path, "activation": torch.nn.functional.silu, "set": {1}}
    beside |= {"state": io.BytesIO(b"x"), "number": np.float32(1), "gelu": torch.nn.functional.gelu}
    beside |= {"an enum of Python 3.11.2": ByName()}
    assert_is(write_legacy(model, tmp_path, args=beside), folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deep", {"pp": 2, "vpp": 2}),
        ("tied", {"pp": 2}),
        ("qwen2", {"args": {"add_qkv_bias": True}}),
        ("qwen3", {"args": {"qk_layernorm": True, "kv_channels": 16, "window_size": (6, 0)}}),
        ("mixtral", {"ep": 2, "args": {"num_experts": 4}}),
        ("mixtral", {"ep": 2, "pp": 2, "grouped": True, "args": {"num_experts": 4}}),
    ],
    ids=str,
)
def test_megatron_legacy_layouts(made, tmp_path, name, options):
    model, folder = made(name)
    source = assert_is(write_legacy(model, tmp_path, **options), folder)
    assert (source.job, source.shape) == ((9, 72), open_model(folder).shape)


def test_interleaved_rotation_and_norms_stored_less_one(made, tmp_path):
    def edit(state):
        for name, x in state.items():
            if name.endswith("linear_qkv.weight"):  # One group a rank: two query heads, a key head and a value head.
                paired = x[:24].reshape(3, 2, 4, 32).transpose(1, 2).reshape(24, 32)
                state[name] = torch.cat([paired, x[24:]])
            elif "norm" in name:
                state[name] = x - 1
        return state

    model, folder = made("gqa")
    write_legacy(model, tmp_path, edit=edit, args={"rotary_interleaved": True, "apply_layernorm_1p": True})
    assert_close(arrays(open_model(tmp_path)), arrays(open_model(folder)), 1e-6)


@pytest.mark.parametrize("stacked", [True, False])
def test_torch_dist_with_experts_and_embedded_args(made, tmp_path, stacked):
    model, folder = made("mixtral")
    state = foreign.stage_state(model, CORE, 1, 0, core=True)
    state = {name.replace("local_experts", "experts"): x for name, x in state.items() if "_extra" not in name}
    if stacked:
        for part, count in (("experts.experts", 4), ("layers", 2)):
            for name in [name for name in state if f"{part}.0." in name]:
                each = [state.pop(name.replace(f"{part}.0.", f"{part}.{at}.")) for at in range(count)]
                state[name.replace(f"{part}.0.", f"{part}.")] = torch.stack(each)
    else:
        for name in [name for name in state if name.endswith("fc1.weight")]:
            state[f"{name}_w"], state[f"{name}_v"] = state.pop(name).chunk(2)
    state["optimizer.state.exp_avg.output_layer.weight"] = torch.zeros(3)
    state["common_state/shard_0_1"] = [{"args": foreign.megatron_args(model.config, num_experts=4), "iteration": 3}]
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=tmp_path, planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True)
    (tmp_path / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    assert assert_is(tmp_path, folder).job == (3, 72)


def write_adapter(model, folder, with_base, tp=4, copies=2, gathered=False):
    """An adapter on `qkv_proj` and `o_proj`, and by name, what it adds to the model's weights."""
    torch.manual_seed(1)
    a, b = torch.randn(2, 3, 32), {letter: torch.randn(2, 32 if letter in "qo" else 8, 3) for letter in "qkvo"}
    changes = {
        f"model.layers.{at}.self_attn.{letter}_proj.weight": 5 / 3 * b[letter][at] @ a[at]
        for at in range(2)
        for letter in b
    }

    def edit(state, rank):
        state = {
            name.replace("_proj.", "_proj.base_layer.") if "attn" in name else name: x for name, x in state.items()
        }
        state = state if with_base else {}
        for at in range(2):
            *qkv, out = foreign.replicated(b["q"][at], b["k"][at], b["v"][at], a[at], 2, copies, "trn1")
            ranks = range(tp) if gathered else [rank]
            factors = {
                "qkv_proj.lora_A.weight": a[at],
                "qkv_proj.lora_B.weight_qkv": torch.cat([x.chunk(tp)[r] for r in ranks for x in qkv]).chunk(
                    copies**gathered
                )[0],
                "o_proj.lora_A.weight": torch.cat([out.chunk(tp, 1)[r] for r in ranks], 1),
                "o_proj.lora_B.weight": b["o"][at],
            }
            state |= {f"model.layers.{at}.self_attn.{name}": x for name, x in factors.items()}
        return state | {"lora_config": {"lora_rank": 3, "lora_alpha": 5, "use_rslora": False}}

    return write_nxd(model, folder, tp=tp, copies=copies, edit=edit), changes


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"with_base": True}, {}, {"tp": 2, "copies": 1, "gathered": True}], ids=str)
def test_nxd_adapters(made, tmp_path, options):
    from safetensors.numpy import load_file

    (model, folder), options = made("eight heads"), {"with_base": False, **options}
    tag, changes = write_adapter(model, tmp_path / "adapter", **options)
    base = None if options["with_base"] else write_nxd(model, tmp_path / "base")
    maxtrn.convert(tag, tmp_path / "merged", base=base, model_config=folder, merge=not options["with_base"])
    expected = {name: (x + changes.get(name, 0)).numpy() for name, x in model.state_dict().items()}
    assert_close(load_file(tmp_path / "merged/model.safetensors"), expected)
    if base:
        maxtrn.convert(tag, tmp_path / "peft", base=folder)
        assert_close(arrays(open_model(tmp_path / "peft")), arrays(open_model(tmp_path / "merged")))


def test_an_adapter_that_lacks_something_is_refused(made, tmp_path, capsys):
    model, folder = made("eight heads")
    tag, _ = write_adapter(model, tmp_path / "lossy", False, gathered=True)
    assert "--base MODEL" in refused(capsys, "convert", tag, tmp_path / "out")
    assert "merge_sharded_lora" in refused(capsys, "convert", tag, tmp_path / "out", "--base", folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tied", {"tensor": 2, "stage": 2}),
        ("gqa", {"tensor": 2, "transformer_impl": "transformer_engine"}),
        *((name, {"tensor": 2}) for name in ("gpt2", "megatron_gpt", "llama with biases", "mistral", "qwen2", "qwen3")),
        ("mixtral top-1", {"stage": 2}),
    ],
    ids=str,
)
def test_export_to_megatron_reads_back(made, tmp_path, name, options):
    folder = made(name)[1]
    maxtrn.convert(folder, tmp_path / "out", format="megatron", **options)
    source, expected = assert_is(tmp_path / "out", folder), open_model(folder)
    same = {"name": None, "embedding_dropout": None}
    assert vars(source.shape) | same == vars(expected.shape) | same
    assert_same(source.tokenizer().encode("café"), expected.tokenizer().encode("café"))


def test_export_to_megatron_is_what_megatron_wrote(tmp_path, capsys):
    sample, out = sample_path("megatron/legacy"), tmp_path / "out"
    assert cli(capsys, "convert", sample_path("megatron/torch_dist"), out, "--format=megatron", "--tensor=2")[0] == 0
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "1"
    with torch.serialization.safe_globals([argparse.Namespace]):
        ours, theirs = (
            [torch.load(folder / f"iter_0000001/mp_rank_0{rank}/model_optim_rng.pt") for rank in range(2)]
            for folder in (out, sample)
        )
    for name, tensor in theirs[0]["model"].items():
        got, expected = (
            [content["model"].pop(name) for content in side]
            for side in (ours, [{"model": dict(one["model"])} for one in theirs])
        )
        if name.startswith(("embedding", "output_layer.weight")):  # Theirs is not padded to 128 rows a rank.
            got, expected = torch.cat(got)[:128], torch.cat(expected)
        assert got == expected if tensor is None else all(map(torch.equal, got, expected))
    assert ours[0]["model"] == {}
    same = vars(theirs[0]["args"]) | {"padded_vocab_size": 256}
    assert {key: getattr(ours[0]["args"], key) for key in same} == same


@pytest.mark.slow
def test_what_megatron_cannot_hold_is_refused(made, tmp_path, capsys):
    for name, flag, cause in (
        ("llama3.1", "--tensor=1", "rope_scaling"),
        ("pythia", "--tensor=1", "parallel_residual"),
        ("bert", "--tensor=1", "decoder"),
        ("gqa", "--tensor=4", "kv_heads=2"),
    ):
        assert cause in refused(capsys, "convert", made(name)[1], tmp_path / "out", "--format=megatron", flag)
    assert "--format megatron" in refused(capsys, "convert", made("gqa")[1], tmp_path / "out", "--stage=2")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_commands_take_a_model_config(made, tmp_path, capsys, corpus):
    model, folder = made("gqa")
    write_nxd(model, tmp_path / "checkpoints")
    recipe = tmp_path / "recipe.py"
    sizes = {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "mlp_width": 48, "vocab_size": 263, "norm_eps": 1e-6}
    recipe.write_text(f"def get_config():\n    return {{'model': {sizes}}}\n")
    assert "not give model.rope_theta," in refused(
        capsys, "convert", tmp_path, tmp_path / "out", "--model-config", recipe
    )
    recipe.write_text(f"def get_config():\n    return {{'model': {sizes | {'rope_theta': 1e4}}}}\n")
    assert "--model-config FILE" in refused(capsys, "convert", tmp_path, tmp_path / "out")
    assert cli(capsys, "convert", tmp_path, tmp_path / "out", "--model-config", recipe)[0] == 0
    assert_same_logits(maxtrn.load(tmp_path, model_config=folder), type(model).from_pretrained(tmp_path / "out"))
    assert_is(tmp_path / "out", folder)
    for command in (["eval", "--data", corpus, "--seq-len=16"], ["generate", "--prompt=a", "--max-tokens=3"]):
        got = cli(capsys, *command, tmp_path, "--model-config", folder / "config.json")
        assert got[:2] == (0, cli(capsys, *command, folder)[1])


def test_the_jobs_own_yaml_describes_and_continues_its_checkpoint(made, tmp_path):
    model, folder = made("gqa")
    tag, job = write_nxd(model, tmp_path), yaml.safe_load(sample_path("nxdt/hf_llama3_8B_config.yaml").read_text())
    job["model"] |= {"model_config": str(folder / "config.json"), "num_layers": 2, "hidden_size": 32}
    job["exp_manager"]["resume_from_checkpoint"] = "/on/another/machine"
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    assert_is(tag, folder, model_config=path)
    config = resolve(maxtrn.load_config(path, [f"exp_manager.resume_from_checkpoint='{tag}'"]))
    progress = Job(config, open_start(config)).progress
    assert (progress.step, progress.rows) == (5, 160)


def test_missing_unfinished_and_odd_checkpoints_are_refused(made, tmp_path, capsys):
    model, folder = made("gqa")

    def message(path):
        return refused(capsys, "convert", path, tmp_path / "out", "--model-config", folder)

    def without(name, *patterns, **options):
        tag = write_nxd(model, tmp_path / name, **options)
        for path in (path for pattern in patterns for path in list(tag.glob(pattern))):
            path.unlink()
        return message(tag)

    assert "tensor rank 0, pipeline rank 1" in without("hole", "model/*tp_rank_00_pp_rank_01.pt", pp=2)
    assert "shard of tensor rank 1" in without("last rank", "model/*tp_rank_01*")
    assert "no shard is missing" in without("last stage", "model/*pp_rank_01.pt", pp=2)
    assert "tensor_3.pt is missing" in without("xser", "model/*tp_rank_01*/tensor_3.pt", xser=True)
    assert "unfinished" in without("begun", "done")
    extra, lost = {"model.layers.0.mlp.surprise.weight": torch.ones(2)}, "model.layers.1.mlp.down_proj.weight"
    assert "'model.layers.0.mlp.surprise.weight'" in without("extra", edit=lambda state, rank: state | extra)
    assert lost in without("lost", edit=lambda state, rank: {name: state[name] for name in state if name != lost})
    assert "not quantised" in without("int8", edit=lambda state, rank: state | {lost: state[lost].to(torch.int8)})
    assert "tied" in refused(capsys, "convert", tmp_path / "extra", tmp_path / "out", "--model-config", made("tied")[1])

    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "'posix.mkdir'" in without("code", edit=lambda state, rank: state | {"hook": Maker()})
    assert not (tmp_path / "made").exists()

    shutil.rmtree(copy_of("legacy", tmp_path / "legacy") / "iter_0000001/mp_rank_01")
    assert "shard of tensor rank 1" in message(tmp_path / "legacy")
    for name, cause in (("__1_0.distcp", "is missing"), ("metadata.json", "unfinished"), (".metadata", "unfinished")):
        (copy_of("torch_dist", tmp_path / name) / "iter_0000001" / name).unlink()
        assert cause in message(tmp_path / name)
    assert "qk_l2_norm" in message(write_legacy(model, tmp_path / "l2", args={"qk_l2_norm": True}))
    assert not (tmp_path / "out").exists()


def test_an_unfinished_checkpoint_is_passed_over_in_its_folder(made, tmp_path):
    model, folder = made("gqa")
    later = write_nxd(made("tied")[0], tmp_path).rename(tmp_path / "llama--step=10-consumed_samples=320.0.ckpt")
    (later / "done").unlink()
    write_nxd(model, tmp_path)
    assert_is(tmp_path, folder, model_config=folder)


@pytest.fixture(scope="session")
def whole(made, tmp_path_factory):
    """A checkpoint of each kind, a function that reads it, and what that gives."""
    root, (model, folder) = tmp_path_factory.mktemp("whole"), made("gqa")
    paths = {name: copy_of(name, root / name) / "iter_0000001" for name in ("legacy", "torch_dist")}
    paths["xser"] = write_nxd(model, root / "xser", xser=True)
    shutil.copy(folder / "config.json", paths["xser"])
    return {name: (path, arrays(open_model(path))) for name, path in paths.items()}


@pytest.mark.parametrize("kind", ["legacy", "torch_dist", "xser"])
@settings(max_examples=20)
@given(random=st.randoms(use_true_random=True), cut=st.booleans())
def test_damage_is_refused_or_changes_no_weight(whole, kind, random, cut):
    folder, expected = whole[kind]
    path = random.choice(sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json"))
    content = path.read_bytes()
    at = random.randrange(len(content))
    path.unlink()
    path.write_bytes(
        content[:at] + (b"" if cut else bytes([content[at] ^ random.randrange(1, 256)]) + content[at + 1 :])
    )
    try:
        assert_same(arrays(open_model(folder)), expected)
    except InputError as error:
        assert str(folder) in str(error)
    finally:
        path.write_bytes(content)


def test_chunks_that_overlap_or_share_a_place_are_refused(tmp_path):
    index = copy_of("torch_dist", tmp_path / "copy") / "iter_0000001/.metadata"
    overlapping, sharing = (dcp.FileSystemReader(index.parent).read_metadata() for _ in range(2))
    first, second = overlapping.state_dict_metadata["embedding.word_embeddings.weight"].chunks
    second.offsets = torch.Size([first.sizes[0] - 1, 0])
    first, second = list(sharing.storage_data)[:2]
    sharing.storage_data[first] = sharing.storage_data[second]
    for metadata, cause in ((overlapping, "do not make up embedding"), (sharing, "one place")):
        index.unlink()
        index.write_bytes(pickle.dumps(metadata))
        with pytest.raises(InputError, match=cause):
            open_model(index.parent)


_SIZES = (
    "model.layers=2",
    "model.heads=4",
    "model.kv_heads=2",
    "data.tokenizer=bytes",
    "model.width=32",
    "model.mlp_width=48",
    "model.vocab_size=263",
)
_SHAPE = (*_SIZES, "model.norm_eps=1e-6", "model.rope_theta=10000")


@pytest.mark.parametrize("write", [write_nxd, write_nnm])
def test_what_no_weight_shows_must_be_given(made, config, tmp_path, write):
    start = (*_SIZES, f"model.init_from={write(made('gqa')[0], tmp_path / 'job')}")
    for overrides, lacking in (
        ([], "model.rope_theta"),
        (["model.name=llama", "model.norm_eps=1e-6"], "model.rope_theta"),
        (["model.name=mistral", *_SHAPE], "model.sliding_window"),
        (["model.name=megatron_gpt"], "model.activation"),
        ([*_SHAPE, "model.heads=None"], "model.heads"),
    ):
        with pytest.raises(InputError, match=f"does not give {lacking}, which"):
            resolve(config(*start, *overrides))
    assert resolve(config(*start, "model.rope_theta=123", "model.norm_eps=1e-6")).model.rope_theta == 123
    assert resolve(config(*start, "model.name=llama3_8b")).model.rope_theta == 500_000


@pytest.mark.slow
def test_a_job_continues_at_its_step_rate_and_samples(made, config, tmp_path):
    model, folder = made("gqa")
    tag = write_nxd(model, tmp_path / "nxd", pp=2)
    start = (
        *_SHAPE,
        f"model.init_from={tag}",
        "train.continue_job=true",
        "optimizer.schedule=cosine",
        "optimizer.min_lr_ratio=0.1",
    )
    trainer = maxtrn.Trainer(config(*start))
    assert_same(trainer.parameters(), arrays(open_model(folder)))
    assert_same(trainer.next_batch(), trainer.data.batch(160))
    for metrics in trainer.steps():
        if metrics["step"] == 8:
            break
    shutil.rmtree(tag)
    maxtrn.Trainer(config(*start)).fit()
    rows = [row for row in learning(tmp_path / "run") if "loss" in row]
    assert [(row["step"], row["tokens"]) for row in rows] == [(n, 16 * (160 + 8 * (n - 5))) for n in range(6, 13)]
    rates = [0.01 * (0.1 + 0.45 * (1 + np.cos(np.pi * (n - 2) / 10))) for n in range(6, 13)]
    assert [row["learning_rate"] for row in rows] == pytest.approx([rates[0] / 2, *rates[1:]])
    assert "so the rate warms up again over 2 steps" in (tmp_path / "run/train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["", "mesh.cpu_devices=2 mesh.zero1=true"])
def test_a_continued_megatron_job_has_megatrons_own_next_losses(tmp_path, mesh):
    overrides, losses = continued_megatron_job(tmp_path, form="dp_reshardable")
    trainer = maxtrn.Trainer(maxtrn.load_config("base", [*overrides, *mesh.split()]))
    assert [metrics["loss"] for metrics in trainer.steps()] == pytest.approx(losses, abs=2e-5)


def test_a_job_that_cannot_continue_is_refused(made, config, tmp_path):
    model, folder = made("gqa")
    for start, cause in (
        ([f"model.init_from={folder}"], "no job's step"),
        ([f"model.init_from={write_legacy(model, tmp_path / 'megatron')}", "train.steps=9"], "at step 9"),
        ([], "model.init_from"),
        ([f"model.init_from={tmp_path / 'megatron'}", "train.budget_seconds=60"], "by steps"),
    ):
        with pytest.raises(InputError, match=cause):
            maxtrn.Trainer(config(*start, "train.continue_job=true", "data.train=synthetic"))


@pytest.mark.slow
def test_an_adapter_is_trained_on_a_base_that_holds_no_shape(made, config, tmp_path):
    tag = write_nxd(made("gqa")[0], tmp_path / "nxd")
    start = (*_SHAPE, f"model.init_from={tag}", "lora.rank=2", "mesh.tensor=2", "mesh.cpu_devices=2")
    for steps in (1, 2):
        assert maxtrn.Trainer(config(*start, f"train.steps={steps}")).fit().steps == steps
    assert_same(arrays(open_model(tmp_path / "run").base), arrays(open_model(made("gqa")[1])))


@pytest.mark.slow
def test_torch_is_not_imported(tmp_path):
    script = "import sys, maxtrn; maxtrn.convert(*sys.argv[1:], format='megatron'); assert 'torch' not in sys.modules"
    python("-c", script, sample_path("megatron/torch_dist"), tmp_path / "out")
    assert open_model(tmp_path / "out").job.step == 1
