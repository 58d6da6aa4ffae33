"""LoRA against PEFT and against one device; and its frozen base."""

import json
import shutil

import jax
import numpy as np
import pytest

import maxtrn
from helpers import assert_close, assert_same, learning, refused
from meshes import answerer, assert_agree, make_batch
from oracles import TOKENS, TYPES, assert_same_logits, reopened, their_logits
from tuning import PAIRS, chat_model, settings, trainer, write_rows

slow = pytest.mark.slow


def their_adapter(folder, name="llama2", **options):
    """PEFT's model with a random adapter. The two are saved in `folder`."""
    import peft

    chat_model(folder / "base", name)
    task = "SEQ_CLS" if "classifier" in name else "CAUSAL_LM"
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "task_type": task, **options})
    model = peft.get_peft_model(reopened(folder / "base"), config).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data.normal_(0, 0.2)
    model.save_pretrained(folder / "adapter")
    return model


def in_peft(base, adapter):
    import peft

    model = peft.PeftModel.from_pretrained(reopened(base), adapter)
    assert not model.load_adapter(adapter, "again").unexpected_keys
    return model.eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama2", {"target_modules": "all-linear", "use_rslora": True}),
        ("gpt2", {"target_modules": ["c_attn", "mlp.c_proj"], "fan_in_fan_out": True}),
        pytest.param("megatron_gpt", {"target_modules": ["query_key_value"]}, marks=slow),
        pytest.param("qwen2", {"target_modules": ["v_proj", "lm_head"]}, marks=slow),
        pytest.param("mistral", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}, marks=slow),
    ],
)
def test_we_load_pefts_adapter_and_write_it_back(name, options, tmp_path):
    theirs = their_adapter(tmp_path, name, **options)
    assert_same_logits(ours := maxtrn.load(tmp_path / "adapter"), theirs)
    assert np.abs(ours.logits(TOKENS) - their_logits(reopened(tmp_path / "base")).detach().numpy()).max() > 0.1
    assert_same_logits(ours, in_peft(tmp_path / "base", maxtrn.convert(tmp_path / "adapter", tmp_path / "again")))
    assert_same_logits(ours, reopened(maxtrn.convert(tmp_path / "adapter", tmp_path / "whole", merge=True)))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("llama3.2", "lora.dropout=0.2 lora.alpha=3"),
        pytest.param("gpt2", 'lora.targets=["value","up"] lora.rslora=true', marks=slow),
        pytest.param("llama2", "lora.targets=q_proj,lm_head", marks=slow),
    ],
)
def test_peft_loads_what_we_train(name, more, tmp_path):
    chat_model(tmp_path / "base", name)
    run = trainer(tmp_path / "base", tmp_path / "run", "lora.rank=2 optimizer.lr=0.05", more)
    before = jax.device_get(run.state.frozen)
    run.fit()
    assert_same(run.state.frozen, before)
    saved = json.loads((tmp_path / "run/checkpoints/4/metadata/metadata.json").read_text())["arrays"]
    assert all(".lora_" in key or "[]" in shape for key, shape in saved.items())
    theirs = in_peft(tmp_path / "base", maxtrn.convert(tmp_path / "run", tmp_path / "adapter"))
    # The model as it is trained, with its factors apart.
    module = run.setup.model.bind(run.state.params, run.state.frozen)
    logits = jax.jit(lambda module: module(TOKENS, *maxtrn.models.base.whole_rows(TOKENS)))(module)
    np.testing.assert_allclose(logits, their_logits(theirs).detach(), atol=1e-4)
    assert np.abs(logits - their_logits(reopened(tmp_path / "base")).detach().numpy()).max() > 0.1
    assert_same_logits(maxtrn.load(tmp_path / "run"), theirs)


@slow
@pytest.mark.parametrize("name", ["llama2", "gpt2"])
def test_pefts_adapter_trains_further_with_pefts_gradients(name, tmp_path):
    import torch

    theirs = their_adapter(tmp_path, name, target_modules="all-linear")
    more = (
        "train.steps=1 optimizer.name=sgd optimizer.lr=1 optimizer.clip_norm=0 optimizer.weight_decay=0 data.pack=false"
    )
    more += " optimizer.schedule=constant model.dropout=0 model.attention_dropout=0"
    run = trainer(tmp_path / "adapter", tmp_path / "run", more)
    batch = {key: torch.tensor(values) for key, values in run.next_batch().items()}
    nats = torch.nn.functional.cross_entropy(
        theirs(batch["tokens"]).logits.mT, batch["targets"].long(), reduction="none"
    )
    ((nats * batch["weights"]).sum() / batch["weights"].sum()).backward()
    torch.optim.SGD(theirs.parameters(), 1).step()
    run.fit()
    shutil.rmtree(tmp_path / "adapter")  # The run needs only the base.
    np.testing.assert_allclose(maxtrn.load(tmp_path / "run").logits(TOKENS), their_logits(theirs).detach(), atol=1e-3)


@slow
def test_a_classifier_goes_with_its_adapter(tmp_path):
    import peft
    import torch
    import transformers

    chat_model(tmp_path / "base", "bert")
    rows = [{"text": row["prompt"], "label": "abc"[at % 3]} for at, row in enumerate(PAIRS)]
    trainer(
        tmp_path / "base", tmp_path / "run", "train.objective=classify lora.rank=2 optimizer.lr=0.05", data=rows
    ).fit()
    adapter = maxtrn.convert(tmp_path / "run", tmp_path / "adapter")
    base = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    expected = peft.PeftModel.from_pretrained(base, adapter).eval()(
        torch.tensor(TOKENS), token_type_ids=torch.tensor(TYPES)
    )
    for model in map(maxtrn.load, (tmp_path / "run", adapter)):
        assert model.shape.labels == ("a", "b", "c")
        np.testing.assert_allclose(model.logits(TOKENS, TYPES), expected.logits.detach(), atol=1e-4)


def test_a_base_that_moves_is_found_and_one_that_changes_is_refused(tmp_path, capsys):
    chat_model(base := tmp_path / "base")
    rows, run = write_rows(tmp_path / "rows.jsonl", PAIRS), tmp_path / "run"
    more = f"data.train={rows} lora.rank=2 lora.dropout=0.1 lora.base_precision=bf16"
    whole, first = (trainer(base, folder, more, data=None) for folder in (tmp_path / "whole", run))
    assert {str(x.dtype) for x in whole.state.frozen.values() if x.ndim == 3} == {"bfloat16"}
    whole.fit()
    next(first.steps())
    first.close()
    moved = base.rename(tmp_path / "moved")
    assert "lora.base=MODEL" in refused(capsys, "train", "base", *settings(base, run, more))
    assert "--base MODEL" in refused(capsys, "convert", run, tmp_path / "out")
    maxtrn.load(run, base=moved)
    trainer(base, run, more, f"lora.base={moved}", data=None).fit()
    assert learning(run) == learning(tmp_path / "whole")
    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[-5000] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    for command in (["train", "base", *settings(base, run, more)], ["convert", run, tmp_path / "out", "--merge"]):
        assert "has changed" in refused(capsys, *command)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        *(
            ({key: value}, key)
            for key, value in {"use_dora": True, "rank_pattern": {"q_proj": 4}, "bias": "all"}.items()
        ),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 4}, "other shapes than r=4"),
        ({"r": None}, "missing or wrong"),
        ({"base_model_name_or_path": "./gone"}, "--base MODEL"),
    ],
)
def test_an_adapter_that_is_not_plain_lora_is_refused(change, words, tmp_path, capsys):
    their_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert words in refused(capsys, "generate", tmp_path / "adapter", "--prompt", "a")


@pytest.mark.filterwarnings("ignore:.*ensure_weight_tying")
def test_an_adapter_that_unties_the_head_is_refused(tmp_path, capsys):
    theirs = their_adapter(tmp_path, "llama3.2", target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    assert not theirs.get_output_embeddings().weight.equal(theirs.get_input_embeddings().weight)
    assert "unties the output head" in refused(capsys, "convert", tmp_path / "adapter", tmp_path / "out", "--merge")


@pytest.mark.parametrize(
    ("more", "words"),
    [("lora.targets=q_prj", "Did you mean q_proj"), ("lora.targets=lm_head lora.dropout=0.1", "takes no lora.dropout")],
)
def test_bad_targets_are_refused(more, words, tmp_path):
    chat_model(tmp_path / "base")
    with pytest.raises(maxtrn.InputError, match=words):
        trainer(tmp_path / "base", tmp_path / "run", "lora.rank=2", more)


@pytest.mark.parametrize(
    "mesh",
    [
        "mesh.tensor=2 mesh.fsdp=2 mesh.context=2 mesh.sequence_parallel=true train.remat=selective",
        pytest.param("mesh.stage=2 mesh.stage_repeats=2 mesh.data=2 mesh.zero1=true mesh.tensor=2", marks=slow),
        pytest.param(
            "model.experts=4 lora.targets=up,down,router,head,out mesh.expert=2 mesh.tensor=2 mesh.fsdp=2", marks=slow
        ),
    ],
)
def test_any_mesh_gives_one_devices_gradients(mesh):
    alone, batch = " ".join(word for word in mesh.split() if word.startswith(("model", "lora"))), make_batch()
    assert_agree(answerer(f"lora.rank=3 {mesh}")(batch), answerer(f"lora.rank=3 {alone}")(batch))


@slow
def test_dropout_is_for_training_only_and_reaches_a_pipeline(tmp_path):
    their_adapter(tmp_path)
    mesh = "mesh.stage=2 mesh.cpu_devices=2"
    plain, dropping = (
        trainer(tmp_path / "adapter", tmp_path / "run", mesh, f"lora.dropout={rate}", valid=PAIRS[1:])
        for rate in (0, 0.5)
    )
    assert_close(plain.evaluate()["val_loss"], dropping.evaluate()["val_loss"])
    name = "layers.block.attention.value.lora_a"
    assert np.abs(plain.gradients()[name] - dropping.gradients()[name]).max() > 1e-3
