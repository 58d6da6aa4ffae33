"""KTO and reward models: their data, their losses against TRL's, and what becomes of a run."""

import json

import jax
import numpy as np
import pytest

import maxtrn
from helpers import assert_close, cli, learning, refused
from maxtrn.data.batching.judged_rows import survey
from maxtrn.data.loader import validation_batches
from maxtrn.pretrained.tensors import their_tensors
from maxtrn.training.gradients import Accumulation
from maxtrn.training.host_accumulation import HostAccumulation
from maxtrn.training.rl.rewards import Rewards, Sampled
from maxtrn.training.run.summaries import introduction
from oracles import add_tokenizer, oracle, reopened
from tuning import PAIRS, TEMPLATE, chat_model, settings, trainer, turn, write_rows

CHATS = [{key: [turn("user" if key == "prompt" else "assistant", text)] for key, text in row.items()} for row in PAIRS]
FEEDBACK = [
    {"prompt": row["prompt"], "completion": row["chosen" if index % 3 else "rejected"], "label": bool(index % 3)}
    for index, row in enumerate(CHATS)
]
PLAIN = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    chat_model(folder := tmp_path_factory.mktemp("start"))
    return folder


def whole_batch(run):
    (batch,) = validation_batches(run.corpus.train, run.tokenizer, run.config.data, 8)
    return batch


def assert_gradients_equal(run, grads, model):
    grads = jax.device_get(grads)
    weights = run.setup.model.module_type.hugging_face.weights(maxtrn.config.presets.Shape(**vars(run.config.model)))
    tensors = their_tensors(weights, {name: x.shape for name, x in grads.items()})
    ours = {tensor.name: tensor.gather(lambda name, at: grads[name][at]) for tensor in tensors}
    assert_close(ours, {name: weight.grad.numpy() for name, weight in model.named_parameters()}, 2e-4)


def to_train(folder):
    model = reopened(folder).train()
    model.get_input_embeddings().padding_idx = None  # Transformers would not train the row of the EOS.
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", ["mesh.cpu_devices=2 data.micro_batch_size=2", "mesh.cpu_devices=4 mesh.fsdp=2 mesh.context=2"]
)
def test_ktos_loss_and_gradients_equal_trls_on_one_micro_batch(mesh, start, tmp_path):
    """Ours is packed and divided. A few steps first part it from its reference, so that the KL is not 0."""
    import datasets
    import transformers
    import trl

    options = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    more = " ".join(f"train.options.{key}={value}" for key, value in options.items())
    run = trainer(start, tmp_path / "run", "train.objective=kto train.steps=2", more, mesh, data=FEEDBACK)
    run.fit()
    model = to_train(maxtrn.convert(tmp_path / "run", tmp_path / "moved"))
    partners = survey(run.corpus.train[0].content).partners
    order = [0]  # TRL gives each row the completion of the one before it.
    while len(order) < len(FEEDBACK):
        order.insert(0, partners[order[0]])
    assert sorted(order) == list(range(len(FEEDBACK)))
    rows = datasets.Dataset.from_list([FEEDBACK[index] for index in order])
    theirs = trl.KTOTrainer(
        model,
        ref_model=reopened(start),
        args=trl.KTOConfig(str(tmp_path / "trl"), per_device_train_batch_size=len(rows), **PLAIN, **options),
        train_dataset=rows,
        eval_dataset=rows,  # Unlike the training data, this is not shuffled.
        processing_class=transformers.AutoTokenizer.from_pretrained(start),
    )
    loss = theirs.compute_loss(model.train(), theirs.data_collator(list(theirs.eval_dataset)))
    loss.backward()
    logged = theirs._metrics["train"]
    assert logged["kl"][-1] > 0.5
    assert_gradients_equal(run, run.gradients(whole_batch(run)), model)
    if run.setup.accumulation > 1:  # As on Neuron.
        passes = Accumulation(run.setup.model, run.setup.objective, run.layout, run.setup.accumulation)
        from_host = HostAccumulation(passes, run.setup.compute, lambda state, totals, grads: grads)
        assert_gradients_equal(run, from_host(run.state, run.layout.shard_batch(whole_batch(run))), model)
        scores = maxtrn.load(tmp_path / "run").evaluate(FEEDBACK, seq_len=32, micro_batch_size=1)
        names = {"kl": "kl", "reward_chosen": "rewards/chosen", "reward_rejected": "rewards/rejected"}
        for name, key in (names | {"margin": "rewards/margins"}).items():
            assert scores[name] == pytest.approx(logged[key][-1], 1e-3)
        assert scores["loss"] == pytest.approx(loss.item(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "mesh"),
    [
        ("explicit", "mesh.cpu_devices=2 data.micro_batch_size=2"),
        ("implicit", "mesh.cpu_devices=8 mesh.tensor=2 mesh.context=2 mesh.stage=2"),
    ],
)
def test_a_reward_models_loss_gradients_and_export_equal_trls(form, mesh, start, tmp_path):
    import datasets
    import transformers
    import trl

    rows = [row | {"margin": index / 4} for index, row in enumerate(CHATS)]
    if form == "implicit":
        rows = [{key: row["prompt"] + row[key] for key in ("chosen", "rejected")} for row in CHATS]
    more = "train.objective=reward train.steps=1 train.options.center_rewards_coefficient=0.2"
    run = trainer(
        start, tmp_path / "run", more, mesh, "data.seq_len=96 model.max_positions=64", data=rows, valid=rows * 2
    )
    run.fit()
    exported = maxtrn.convert(tmp_path / "run", tmp_path / "exported")
    model = to_train(exported)
    assert (model.config.num_labels, model.config.pad_token_id) == (1, 257)
    theirs = trl.RewardTrainer(
        model,
        args=trl.RewardConfig(str(tmp_path / "trl"), center_rewards_coefficient=0.2, **PLAIN),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(exported),
    )
    loss = theirs.compute_loss(model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert_gradients_equal(run, run.gradients(whole_batch(run)), model)
    scores = maxtrn.load(exported).evaluate(rows)
    assert [run.progress.val_loss, scores["loss"]] == pytest.approx([loss.item()] * 2, 1e-4)
    assert scores["perplexity"] is None
    for name in ("accuracy", "margin"):
        assert scores[name] == pytest.approx(theirs._metrics["train"][name][-1], 1e-3)

    again = trainer(exported, tmp_path / "again", more, data=rows, valid=rows * 2)
    assert again.evaluate()["val_loss"] == pytest.approx(loss.item(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens", "more"),
    [
        ("llama2", {"chat_template": TEMPLATE.replace("{{ eos_token }}", ";"), "pad_token": "<|bos|>"}, "lora.rank=2"),
        ("gpt2", {}, ""),
        ("bert", {"pad_token": "<|bos|>"}, ""),
    ],
)
def test_a_reward_model_gives_the_same_scores_in_transformers_and_to_grpo(name, tokens, more, tmp_path):
    import transformers

    oracle(name, tmp_path / "start")
    add_tokenizer(tmp_path / "start", **tokens)
    run = trainer(tmp_path / "start", tmp_path / "run", "train.objective=reward train.steps=12", more, valid=PAIRS * 2)
    run.fit()
    last = run.progress.validation
    assert last["val_accuracy"] == 1
    exported = maxtrn.convert(tmp_path / "run", tmp_path / "exported", merge=bool(more))
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    chats = [row["prompt"] + row["chosen"] for row in CHATS]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    expected = reopened(exported)(**inputs).logits[:, 0].detach().numpy()
    assert last["val_reward_chosen"] == pytest.approx(expected.mean(), abs=1e-4)
    rewards = Rewards(run.config.replace("rl", rewards=(str(tmp_path / "run"), str(exported))), run.layout)
    found = rewards([Sampled(row["prompt"], {}, "a row", row["chosen"], [], True) for row in PAIRS], 0).by_reward
    np.testing.assert_allclose(found.T, [expected] * 2, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["train.objective=kto lora.rank=2 train.reference=base", "train.objective=reward"])
def test_a_run_learns_resumes_exactly_and_suits_trainium(more, start, tmp_path, capsys):
    data = f"data.train={write_rows(tmp_path / 'train.jsonl', PAIRS)}"
    valid = write_rows(tmp_path / "valid.jsonl", PAIRS[1:])
    sizes = "data.batch_size=4 data.micro_batch_size=2 train.steps=7"
    whole, first = (
        trainer(start, tmp_path / name, more, data, sizes, f"data.valid={valid}", data=None) for name in "ab"
    )
    whole.fit()
    assert next(metrics for metrics in first.steps() if metrics["step"] == 5)
    first.close()
    second = trainer(start, tmp_path / "b", more, data, sizes, f"data.valid={valid}", data=None)
    assert (second.step, second.fit().steps) == (5, 7)
    history = learning(tmp_path / "a")
    assert history == learning(tmp_path / "b") and history[-1]["val_margin"] > history[0]["val_margin"] + 0.1
    scores = json.loads(cli(capsys, "eval", tmp_path / "b", "--data", valid, "--seq-len", 64, "--json")[1])
    assert scores["loss"] == pytest.approx(history[-1]["val_loss"], 1e-4)

    job = ["base", *settings(start, tmp_path / "c", more, data, "data.micro_batch_size=1 mesh.tensor=2")]
    status, out, err = cli(capsys, "check", *job, "--hardware", "trn2.3xlarge")
    assert status == 0 and ("first pass: lowered" in out) == ("kto" in more), out + err


def shown(capsys, tmp_path, objective, name, text, *more):
    (tmp_path / name).write_text(text)
    job = f"train.objective={objective}", f"data.train={tmp_path / name}", "data.holdout=0", *more
    status, out, err = cli(capsys, "prepare", "base", *job, "--show", 99)
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def test_labels_are_read_as_tables_spell_them_and_pairs_are_unpaired(capsys, tmp_path):
    import pyarrow
    import pyarrow.parquet

    spellings = ["TRUE", "False", "1", "0.0", " yes", "N"]
    table = "prompt,completion,Good\n" + "".join(f"Q,A,{label}\n" for label in spellings)
    rows = shown(capsys, tmp_path, "kto", "a.csv", table, "data.label_field=good")
    assert [row["label"] for row in rows] == [True, False] * 3
    lines = [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"messages": [turn("user", "Q"), turn("assistant", "C")], "kto_tag": 0},
    ]
    rows = shown(capsys, tmp_path, "kto", "a.jsonl", "\n".join(map(json.dumps, lines)))
    assert [(row["supervised"][0][0], row["label"]) for row in rows] == [("A", True), ("B", False), ("C", False)]
    columns = {"prompt": ["Q", "R"], "completion": ["A", "B"], "label": [False, True]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    job = "train.objective=kto", f"data.train={tmp_path / 'a.parquet'}", "data.holdout=0", "--show", 2
    assert [json.loads(row)["label"] for row in cli(capsys, "prepare", "base", *job)[1].splitlines()] == [False, True]


def test_margins_are_read_unless_they_are_ignored(capsys, tmp_path):
    table = "prompt,chosen,rejected,margin\nQ,A,B,0.1\nQ,A,C,\nQ,A,D,-2\n"
    assert [row["margin"] for row in shown(capsys, tmp_path, "reward", "a.csv", table)] == [0.1, 0, -2]
    assert not any(
        row["margin"] for row in shown(capsys, tmp_path, "reward", "a.csv", table, "data.fields.ignore=margin")
    )


@pytest.mark.parametrize(
    ("more", "row", "words"),
    [
        ("kto", {"prompt": "Q", "completion": "A"}, "line 1: there is no 'label' field"),
        ("kto", {"prompt": "Q", "completion": "A", "label": None}, "'label' is empty"),
        ("kto", {"prompt": "Q", "completion": "A", "label": -1}, "the label -1 does not say"),
        ("kto", {"prompt": "Q", "label": True}, "no 'completion' field"),
        ("kto", {"text": "Q", "label": True}, "not a prompt and its completion"),
        ("kto train.reference=precomputed", PAIRS[0], "Set train.reference=live"),
        ("reward", PAIRS[0] | {"margin": "0,5"}, "the margin '0,5' is not a finite number"),
        ("reward", {"prompt": "Q", "completion": "A"}, "no 'chosen' field"),
        ('reward model.labels=["a","b"]', PAIRS[0], "one output"),
    ],
)
def test_bad_rows_and_settings_are_refused(more, row, words, capsys, tmp_path):
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', [row])}"
    assert words in refused(capsys, "prepare", "base", data, *f"train.objective={more}".split())


def test_the_plan_counts_ktos_forward_passes(capsys):
    def flops(objective):
        job = "llama3_8b_dpo", f"train.objective={objective}", "train.reference=live", "--hardware", "trn2.48xlarge"
        return json.loads(cli(capsys, "plan", *job, "--json")[1])["flops_per_token"]

    # DPO takes a forward and a backward pass, which is three forward ones, and one of its reference.
    assert flops("kto") == pytest.approx(flops("dpo") * 6 / 4)


def test_lopsided_labels_are_pointed_out(start, tmp_path):
    run = trainer(start, tmp_path, "train.objective=kto", data=FEEDBACK)
    assert "8 of 12 replies are desirable. To balance them, set train.options.undesirable_weight=2\n" in introduction(
        run._run, run.data, "", "", ""
    )
