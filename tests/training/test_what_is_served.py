"""A run keeps the template and the tokens that it trained with, hands them on, and exports them."""

import numpy as np
import pytest

import maxtrn
from helpers import cli, learning, refused
from maxtrn.data.chat import replies
from oracles import TOKENS, add_tokenizer, oracle, reopened, their_logits
from tuning import PAIRS, TEMPLATE, chat_model, trainer, turn, write_rows

ROWS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
TAGGED = [{"prompt": row["prompt"], "completion": f"<sum>{row['chosen']}</sum>"} for row in PAIRS]
NEW_TOKENS = 'model.add_tokens=["<sum>","</sum>"]'


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    chat_model(folder := tmp_path_factory.mktemp("start"))
    return folder


def first_text(run):
    example = next(iter(run.corpus.train[0].content.unsplit()))
    return run.tokenizer.framing.decode(example.sides()[0][0].tolist(), skip_special_tokens=False)


def one_step(run):
    next(steps := run.steps())
    steps.close()


def exported_tokenizer(run, folder):
    import transformers

    one_step(run)
    maxtrn.convert(run.config.run.dir, folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_tools_that_the_models_template_lacks_are_served_as_they_were_trained(start, tmp_path):
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {}}}]
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]
    chat = [
        turn("user", "1?"),
        {**turn("assistant", ""), "tool_calls": calls},
        turn("tool", "1"),
        turn("assistant", "1"),
    ]
    run = trainer(
        start, tmp_path / "run", "data.seq_len=256 model.max_positions=256", data=[{"messages": chat, "tools": tools}]
    )
    theirs = exported_tokenizer(run, tmp_path / "export")
    assert theirs.apply_chat_template(chat, tools=tools, tokenize=False) == first_text(run)
    assert "Adds" in first_text(run) and '{"a": 1}' in first_text(run)


@pytest.mark.parametrize("name", ["prompt", pytest.param("row.prompt", marks=pytest.mark.slow)])
def test_a_prompt_template_is_exported_and_handed_to_the_next_stage(name, start, tmp_path):
    first = trainer(start, tmp_path / "sft", "data.prompt_template=Q:{{" + name + "}};A:", data=ROWS)
    theirs = exported_tokenizer(first, tmp_path / "export")
    prompt = theirs.apply_chat_template([turn("user", "1+2?")], add_generation_prompt=True, tokenize=False)
    assert prompt.endswith("Q:1+2?;A:") and first_text(first) == prompt + "It is 3<|eos|>"
    for model in ("sft", "export"):
        second = trainer(tmp_path / model, tmp_path / f"dpo_{model}", "train.objective=dpo")
        assert first_text(second) == first_text(first)


def test_eval_takes_the_setting_that_its_refusal_advises(start, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"prompt": "?", "completion": "x" * 99}])
    command = "eval", start, "--data", rows, "--objective", "sft", "--seq-len", 32
    assert "data.overlong=drop" in refused(capsys, *command)
    status, out, err = cli(capsys, *command, "data.overlong=drop")
    assert status == 0, err
    assert f"tokens: {len(ROWS[0]['completion']) + 1}\n" in out


def test_a_templates_date_is_that_of_the_runs_first_day(tmp_path, monkeypatch):
    chat_model(start := tmp_path / "start")
    add_tokenizer(start, chat_template="{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    monkeypatch.setattr("maxtrn.data.corpus.today", lambda: "2020-02-03")
    trainer(start, tmp_path / "run", data=ROWS).fit()
    monkeypatch.undo()
    assert replies.today() != "2020-02-03"
    resumed = trainer(start, tmp_path / "run", f"data.cache_dir={tmp_path}/other train.steps=5", data=ROWS)
    assert first_text(resumed).startswith("03 Feb 2020")
    theirs = exported_tokenizer(resumed, tmp_path / "export")
    assert theirs.apply_chat_template([turn("user", "Hi")], tokenize=False).startswith("03 Feb 2020")


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("rank", [0, 2])
def test_new_tokens_start_near_the_mean_are_trained_and_export(rank, is_tied, tmp_path):
    import peft
    import transformers

    base = chat_model(start := tmp_path / "start", tie_word_embeddings=is_tied, vocab_size=258)
    listed = {str(256 + at): {"content": text, "special": True} for at, text in enumerate(("<|bos|>", "<|eos|>"))}
    like_smollm2 = {"added_tokens_decoder": listed, "tokenizer_class": "GPT2Tokenizer", "unk_token": "<|eos|>"}
    add_tokenizer(start, chat_template=TEMPLATE, **like_smollm2)
    old_rows = base.get_input_embeddings().weight.detach().numpy()
    more = NEW_TOKENS, f"lora.rank={rank}"
    run = trainer(start, tmp_path / "run", *more, data=TAGGED)
    assert first_text(run).endswith("<sum>It is 3</sum><|eos|>") and {258, 259} < set(run.next_batch()["targets"].flat)
    arrays = run.state.frozen | run.parameters()
    before = np.asarray(arrays["embedding.table"])
    np.testing.assert_allclose(before[258:], [old_rows.mean(0)] * 2, atol=0.05 * old_rows.std())

    run.fit()
    mesh = "mesh.cpu_devices=4 mesh.fsdp=2 mesh.tensor=2"
    one_step(trainer(start, tmp_path / "mesh", *more, mesh, data=TAGGED))
    trainer(start, tmp_path / "mesh", *more, mesh, data=TAGGED).fit()
    losses = [[row["loss"] for row in learning(tmp_path / name)] for name in ("run", "mesh")]
    assert losses[1] == pytest.approx(losses[0], 1e-4)

    maxtrn.convert(tmp_path / "run", export := tmp_path / "export")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(export) if rank else reopened(export)
    tokens = np.array([[256, 97, 258, 98, 259]])
    ours = maxtrn.load(tmp_path / "run").logits(tokens)
    np.testing.assert_allclose(ours, their_logits(theirs, tokens).detach(), atol=1e-4)
    np.testing.assert_allclose(ours, maxtrn.load(export).logits(tokens), atol=1e-5)
    after = (theirs.merge_and_unload() if rank else theirs).get_input_embeddings().weight.detach().numpy()
    assert np.abs(after - before)[258:].max(1).min() > 1e-3 and (not rank or (after[:258] == old_rows).all())
    assert transformers.AutoTokenizer.from_pretrained(export).encode("</sum>", add_special_tokens=False) == [259]


@pytest.mark.slow
def test_an_adapter_that_peft_saved_with_added_tokens_opens(tmp_path):
    import peft

    oracle("llama2", tmp_path / "base", vocab_size=258)
    model = reopened(tmp_path / "base")
    model.resize_token_embeddings(261, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokens = np.maximum(TOKENS % 261, [258] + [0] * (TOKENS.shape[1] - 1))
    expected = their_logits(adapted.eval(), tokens).detach()
    np.testing.assert_allclose(maxtrn.load(tmp_path / "adapter").logits(tokens), expected, atol=1e-4)
    maxtrn.convert(tmp_path / "adapter", tmp_path / "merged", merge=True)
    np.testing.assert_allclose(their_logits(reopened(tmp_path / "merged"), tokens).detach(), expected, atol=1e-4)
