"""Fine-tuning data: layouts, templates, what is supervised, faults in rows, and packing."""

import csv
import importlib.util
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import maxtrn
from helpers import cli, refused, sample_path
from maxtrn.config.schema import DataConfig
from maxtrn.data.batching.best_fit import best_fit, row_by_row
from maxtrn.data.chat.replies import Chat
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import TrainingData, rows_of
from maxtrn.pretrained.resolving import resolve
from maxtrn.tokenizers.tokenizer import ByteTokenizer, Conventions
from tuning import PAIRS, TEMPLATE, turn, write_rows

ASK, REPLY = turn("user", "Hi"), turn("assistant", "Yo")
CHAT = "<|bos|>u:Hi<|eos|>a:Yo<|eos|>"
WEATHER = {"name": "weather", "description": "Tells it", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


@pytest.fixture
def show(tmp_path, capsys):
    """`prepare --show` of rows or a file, under `TEMPLATE` unless told otherwise. With `command`, that is run on it."""
    (tmp_path / "chat.jinja").write_text(TEMPLATE)

    def run(rows, *more, command=None):
        path = rows if isinstance(rows, Path) else write_rows(tmp_path / "rows.jsonl", rows)
        arguments = (
            "prepare",
            "base",
            f"data.train={path}",
            "train.objective=sft",
            "data.holdout=0",
            "data.seq_len=2048",
        )
        arguments = *arguments, f"data.chat_template={tmp_path}/chat.jinja", *more, "--show", 99
        if command:
            return command(capsys, *arguments)
        status, out, err = cli(capsys, *arguments)
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, REPLY], "prompt": "Hi", "id": 3},
        {"messages": [turn("User", [{"type": "text", "text": "Hi"}]), {**REPLY, "tool_calls": None}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}], "tools": "[]"},
        {"messages": json.dumps([ASK, REPLY])},
        {"messages": repr([ASK, REPLY])},
        {"prompt": "Hi", "completion": "Yo", "messages": None},
        {"prompt": "Hi", "completion": "Yo", "messages": "", "chosen": "", "rejected": ""},
        {"prompt": [ASK], "completion": [REPLY]},
        {"prompt": repr([ASK]), "completion": json.dumps(REPLY)},
        {"input": "Hi", "output": "Yo"},
        {"instruction": "Hi", "input": "", "output": "Yo", "text": "Below is an instruction: Hi. Its response: Yo"},
        {"Instruction": "Hi", "Context": None, "Response": "Yo", "category": "open_qa"},
        {"question": "Hi", "answer": "Yo"},
        {"text": "Hi", "label": "Yo"},
        {"prompt": "Hi", "chosen": "Yo", "rejected": "No"},
    ],
)
def test_each_layout_gives_the_same_example(row, show):
    assert show([row]) == [{"text": CHAT, "supervised": ["Yo<|eos|>"]}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Yo", "rejected": "No"},
        {"prompt": [ASK], "chosen": [REPLY], "rejected": [turn("assistant", "No")]},
        {"chosen": [ASK, REPLY], "rejected": [ASK, turn("assistant", "No")]},
        {"prompt": "Hi", "chosen": [ASK, REPLY], "rejected": [ASK, turn("assistant", "No")], "messages": [ASK, REPLY]},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Yo"},
            "rejected": "No",
        },
        {"system": "", "question": "Hi", "chosen": "Yo", "rejected": "No"},
    ],
)
def test_each_layout_gives_the_same_pair(row, show):
    rejected = {"text": CHAT.replace("Yo", "No"), "supervised": ["No<|eos|>"]}
    assert show([row], "train.objective=dpo") == [{"text": CHAT, "supervised": ["Yo<|eos|>"], "rejected": rejected}]


@pytest.mark.parametrize(
    ("row", "more", "text", "supervised"),
    [
        (
            {"system": "S", "instruction": "I", "input": "C", "output": 7},
            [],
            "s:S<|eos|>u:I\n\nC<|eos|>a:7<|eos|>",
            ["7"],
        ),
        (
            {"instruction": "I", "output": "O", "history": [["A", "B"]]},
            [],
            "u:A<|eos|>a:B<|eos|>u:I<|eos|>a:O<|eos|>",
            ["O"],
        ),
        ({"messages": [ASK, {**REPLY, "weight": 0}, ASK, turn("assistant", "A"), ASK]}, [], None, ["A"]),
        ({"q": "Hi", "a": "Yo", "id": "x"}, ["data.fields.prompt=q", "data.fields.completion=a"], CHAT[7:], ["Yo"]),
        ({"prompt": "Hi", "completion": " Yo"}, ["data.chat_template=none"], "Hi Yo<|eos|>", [" Yo"]),
        ({"prompt": "Hi", "completion": " Yo"}, ["data.chat_template=auto"], "Hi Yo<|eos|>", [" Yo"]),
        ({"prompt": "<|bos|>u:Hi<|eos|>a:", "completion": "Yo<|eos|>"}, [], CHAT[7:], ["Yo"]),
        ({"messages": [ASK, REPLY]}, ["data.chat_template=auto"], "<|user|>\nHi\n<|assistant|>\nYo<|eos|>\n", ["Yo"]),
        ({"prompt": "u:Hi<|eos|>a:", "completion": "Yo"}, [], CHAT[7:], ["Yo"]),
        ({"prompt": "Is <|eos|> a tag?", "completion": "Yo"}, [], "u:Is <|eos|> a tag?<|eos|>a:Yo<|eos|>", ["Yo"]),
        ({"prompt": "Hi", "completion": "Yo<|bos|>"}, [], "a:Yo<|bos|><|eos|>", ["Yo<|bos|>"]),
        *(
            ({"prompt": reply, "completion": reply}, [], f"u:{reply}<|eos|>a:{reply}<|eos|>", [reply])
            for reply in ('{"value": 3}', '{"from": "Oslo", "value": 3}', '[{"role": "CEO", "name": "Al"}]')
        ),
        ({"chosen": "Q: 2? A: yes", "rejected": "Q: 2? A: yet"}, [], "Q: 2? A: yes<|eos|>", [" yes"]),
        ({"text": "All of it"}, [], "All of it<|eos|>", ["All of it"]),
        ({"chosen": "Q: 2? A: yes", "rejected": "Q: 2? A: yet"}, ["train.objective=orpo"], None, [" yes"]),
    ],
)
def test_one_bos_and_a_supervised_end(row, more, text, supervised, show):
    (shown,) = show([row], *more)
    assert shown["supervised"] == [f"{reply}<|eos|>" for reply in supervised]
    assert shown["text"].endswith(text or "") and shown["text"].count("<|bos|>") == 1 + (text or "").count("<|bos|>")


PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}END{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def test_a_template_with_no_end_of_turn_gets_one(show, tmp_path):
    (tmp_path / "chat.jinja").write_text(PLAIN.replace("END", "\n"))
    assert show([{"messages": [ASK, REPLY, ASK, REPLY]}])[0]["supervised"] == ["Yo", "Yo\n<|eos|>"]


@pytest.mark.parametrize(
    ("closing", "supervised"),
    [("<end>\n", ["Yo<end>", "Yo<end>\n<|eos|>"]), ("</a>{{ eos_token }}\n", ["Yo</a><|eos|>"] * 2)],
)
def test_a_turn_that_ends_in_plain_text_learns_that_and_to_stop(closing, supervised, show, tmp_path):
    """Fault 12, as when a base model is given another model's template."""
    (tmp_path / "chat.jinja").write_text(PLAIN.replace("END", closing))
    assert show([{"messages": [ASK, REPLY, ASK, REPLY]}])[0]["supervised"] == supervised
    chat = Chat(ByteTokenizer(), DataConfig(chat_template=f"{tmp_path}/chat.jinja"))
    assert chat.tokenizer(is_extended=False).conventions.generation == {"eos_token_id": [257]}


@pytest.mark.parametrize("given", [0, [256]])
def test_the_end_of_a_turn_joins_a_generation_config_that_lacks_it(given):
    tokenizer = ByteTokenizer().under(Conventions({"chat_template": TEMPLATE}, {"eos_token_id": given}))
    tuned = Chat(tokenizer, DataConfig()).tokenizer(is_extended=False)
    assert tuned.conventions.generation == {"eos_token_id": [*np.ravel(given), 257]}


# As strict as Mistral's: ids of nine characters, and turns that alternate but for calls and their results.
STRICT = """{% set seen = namespace(turns=0) %}{% for m in messages + [] %}
{% if m.tool_calls %}{% for call in m.tool_calls %}
{{ raise_exception("id") if call.id | length != 9 }}call {{ call.function | tojson }}{% endfor %}{{ eos_token }}
{% elif m.role == "tool" %}{{ raise_exception("id") if m.tool_call_id | length != 9 }}result {{ m.content }}
{% else %}{{ raise_exception("order") if m.role != ["user", "assistant"][seen.turns % 2] }}
{% set seen.turns = seen.turns + 1 %}{{ m.role }}:{{ m.content }}{{ eos_token }}
{% endif %}{% endfor %}"""


@pytest.mark.parametrize(("name", "said"), [("abcdefghi", ""), ("call_1", ""), ("abcdefghi", "Wait")])
def test_a_strict_template_writes_every_call_in_its_own_form(name, said, show, tmp_path):
    (tmp_path / "chat.jinja").write_text(STRICT)
    calling = {**turn("assistant", said), "tool_calls": [{"id": name, "function": CALL}] * 2}
    result = {**turn("tool", "cold"), "tool_call_id": name}
    examples = show([{"messages": [ASK, calling, result, result, REPLY, ASK, REPLY]}])
    first, *others = (reply for example in examples for reply in example["supervised"])
    assert first == said + f"call {json.dumps(CALL)}" * 2 + "<|eos|>"
    assert [reply.strip() for reply in others] == ["assistant:Yo<|eos|>"] * 2  # It has no prompt for a reply.
    assert examples[-1]["text"].count("cold") == 2


def test_a_first_row_that_lacks_a_field_does_not_decide_for_the_rest(show):
    whole = {"text": "Hi", "output": "Yo"}
    assert show([{"text": "Hi"}, whole])[1]["text"] == CHAT
    assert "line 1: 'output' is empty" in show([{**whole, "output": None}, whole], command=refused)


def test_a_label_of_false_drops_any_kind_of_reply(show):
    rows = [{"messages": [ASK, REPLY], "label": False}, {"Prompt": "Hi", "Completion": "Yo", "Label": " FALSE"}]
    assert len(show([*rows, GOOD])) == 1
    assert show([{"text": "Hi", "label": False}])[0]["supervised"] == ["false<|eos|>"]


def test_the_summary_counts_rows_that_take_no_template(show):
    assert "chat.jinja, but 1 with none" in show([GOOD, {"prompt": CHAT, "completion": "Yo"}], command=cli)[2]


def test_what_a_template_would_drop_is_written_into_its_turns(show):
    turns = [("human", "Hi"), ("function_call", json.dumps(CALL)), ("observation", "cold"), ("gpt", "Cold")]
    (shown,) = show([{"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps([WEATHER])}])
    assert shown["supervised"] == [f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|eos|>", "Cold<|eos|>"]
    assert "Tells it" in shown["text"] and "t:cold" in shown["text"]


_MARKERS = "<|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <start_of_turn> "
_MARKERS += "<end_of_turn> [INST] [/INST] <|end|> <|user|> <|assistant|> <|system|>"


@pytest.mark.parametrize(
    ("name", "end"),
    [
        *((name, "<|eot_id|>") for name in ("llama3", "llama3_1", "llama3_2")),
        *((name, "<|im_end|>") for name in ("qwen2_5", "qwen3", "smollm2")),
        *(("mistral_v3", "<|eos|>"), ("gemma", "<end_of_turn>"), ("phi3", "<|end|>")),
    ],
)
def test_published_templates_give_transformers_ids_and_only_the_replies(name, end, tmp_path):
    """The templates are those that TRL ships. Fault 11: none has generation markers."""
    import transformers

    template = Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{name}.jinja"
    inner = ByteTokenizer().library()
    inner.add_special_tokens(_MARKERS.split())
    inner.post_processor = tokenizers.processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 256)])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<|bos|>", eos_token="<|eos|>")
    theirs.chat_template = template.read_text()
    theirs.save_pretrained(tmp_path)
    chat = [ASK, turn("assistant", "Hi"), turn("user", "Again"), turn("assistant", "Hi café")]
    system, call = turn("system", "Be brief"), {"type": "function", "function": CALL}
    calling = [ASK, {**turn("assistant", ""), "tool_calls": [call]}, turn("tool", "cold"), turn("assistant", "Cold")]
    tools = [{"type": "function", "function": WEATHER}]
    rows = [{"messages": chat}, {"messages": [system, *chat]}, {"messages": calling, "tools": tools}]
    more = f"data.tokenizer={tmp_path}", "train.objective=sft", "data.holdout=0", "data.seq_len=2048"
    corpus = prepare(resolve(maxtrn.load_config("base", more)), rows)
    examples = list(corpus.train[0].content.unsplit())
    texts, learned = ([theirs.decode(e.tokens[e.marks >= least]) for e in examples] for least in (0, 1))
    for number in [0, *[1] * (name not in ("gemma", "mistral_v3")), *[2] * name.startswith(("qwen", "llama3_"))]:
        expected = theirs.apply_chat_template(rows[number]["messages"], tools=rows[number].get("tools"))["input_ids"]
        assert examples[number].tokens.tolist() == expected
    replies = f"Hi{end}" + "<think>\n\n</think>\n\n" * (name == "qwen3") + f"Hi café{end}"
    assert [text.replace(" Hi", "Hi") for text in learned[:2]] == [replies] * 2
    assert "Be brief" in texts[1] and "Tells it" in texts[2] and "cold" in texts[2]
    assert "Oslo" in learned[2] and "cold" not in learned[2] and learned[2].count(end) == 2
    stops = [corpus.tokenizer.eos, *corpus.tokenizer.conventions.generation.get("eos_token_id", [])]
    assert theirs.convert_tokens_to_ids(end) in stops


GOOD = {"instruction": "Hi", "input": "x", "output": "Yo"}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"instruction": "Hi"}, "no 'output' field"),
        ({"input": "x", "output": "Yo"}, "no 'instruction' field"),
        ({"instruction": "Hi", "output": None}, "'output' is empty"),
        ({"instruction": "Hi", "output": " "}, "the reply in 'output' is empty"),
        ({"instruction": "Hi", "output": "", "answer": "4"}, "the reply in 'output' is empty"),
        ({"instruction": "", "output": "Yo"}, "'instruction' is empty"),
        ({"text": "Hi"}, "no 'instruction' field"),
        ({"other": "Hi"}, "no 'instruction' field"),
        ({"messages": [ASK, turn("narrator", "Yo")]}, "turn 2 of 'messages' has the unknown role 'narrator'"),
        ({"messages": [ASK, {"role": "assistant"}]}, "has no 'content'"),
        ({"messages": [ASK, turn("assistant", "")]}, "reply of the assistant's is empty"),
        ({"messages": [ASK, {**REPLY, "weight": 0.5}]}, "has the weight 0.5"),
        ({"messages": [ASK]}, "no turn of the assistant's"),
        ({"messages": []}, "no turn of the assistant's"),
        ({"messages": ["Hi", "Yo"]}, "not a list of turns"),
        ({"messages": '[{"role": "user"'}, "not valid JSON"),
        ({"messages": [turn("user", [{"type": "image"}]), REPLY]}, "is not text"),
        ({"messages": [ASK, REPLY] * 600}, "over 1,024"),
    ],
)
def test_a_bad_row_is_named_or_on_request_counted(row, words, show):
    message = show([GOOD, GOOD, row], command=refused)
    assert "rows.jsonl, line 3: " in message and words in message and "skip_bad_rows" in message
    _, out, err = show([GOOD, GOOD, row], "data.skip_bad_rows=true", command=cli)
    assert len(out.splitlines()) == 2 and "1 dropped for " in err and "(first at line 3)" in err


@pytest.mark.parametrize(
    ("rows", "more", "words"),
    [
        (
            [{"prompt": "x" * 99, "completion": "Yo"}],
            ["data.seq_len=64", "data.overlong=truncate"],
            "nothing to learn from: 1 dropped for no reply within",
        ),
        ([{"messages": [ASK, {**REPLY, "weight": 0}]}], [], "nothing to learn"),
        (
            [{"prompt": "Hi", "chosen": "Yo", "rejected": "Yo"}],
            ["train.objective=dpo"],
            "the same text chosen and rejected",
        ),
        ([{**GOOD, "instruction": None}], [], "line 1: 'instruction' is empty"),
        ([GOOD], ["train.objective=dpo"], "no 'chosen' field"),
        ([{"q": "Hi", "a": "Yo"}], [], "data.fields"),
        ([GOOD], ["data.fields.completion=reply"], "no 'reply' field"),
        ([GOOD], ["data.fields.system=sytem"], "no row has the 'sytem' field of data.fields.system"),
        ([GOOD], ["data.fields.reply=output"], "'reply' is not ours"),
        ([GOOD], ["data.train=stdlib"], "Set data.train=FILE"),
        ([GOOD], ["data.chat_template=absent.jinja"], "does not exist"),
        ([], [], "is empty"),
    ],
)
def test_data_with_nothing_to_learn_is_refused(rows, more, words, show):
    assert words in show(rows, *more, command=refused)


def test_a_half_cut_reply_stays_supervised_and_cuts_are_counted(show):
    rows = [{"prompt": "Hi", "completion": "x" * 99}, {"prompt": "x" * 99, "completion": "Yo"}, GOOD]
    rows += [{"prompt": "Hi", "completion": "Bad", "label": False}]
    _, out, err = show(rows, "data.seq_len=20", "data.overlong=truncate", command=cli)
    assert [json.loads(line)["supervised"] for line in out.splitlines()] == [["x" * 12], ["Yo<|eos|>"]]
    assert "1 truncated" in err and "1 dropped for no reply within data.seq_len=20 (first at line 2)" in err
    assert "1 dropped for a label of false" in err
    cutting = "data.seq_len=30", "data.overlong=truncate", "train.objective=dpo"
    (pair,) = show([{"prompt": "Hi", "chosen": "x" * 99, "rejected": "No"}], *cutting)
    assert (pair["supervised"], pair["rejected"]["supervised"]) == (["x" * 11], ["No<|eos|>"])


def test_files_as_people_save_them_give_the_same_examples(show, tmp_path):
    import pandas

    rows = [{"messages": [ASK, turn("assistant", 'Yo, "é"\nyo')]}, {"messages": [{**ASK, "name": "Al"}, REPLY]}]
    expected, frame = show(rows), pandas.DataFrame(rows)
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2).replace("\n", "\r\n"), "utf-16")
    frame.to_csv(tmp_path / "b.csv", encoding="utf-8-sig")
    frame.to_parquet(tmp_path / "c.parquet")
    assert [show(tmp_path / name) for name in ("a.json", "b.csv", "c.parquet")] == [expected] * 3
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Prompt ", "Completion", ""], ["Hi", 'Yo, "é"\r\nyo', ""], ["", "", ""]]
        )
    assert show(tmp_path / "d.csv") == expected[:1]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=12), st.integers(1, 9))
def test_each_row_is_the_fullest_that_has_the_longest_example_left(lengths, most):
    rows = row_by_row(np.array(lengths), 50, 99)
    for row, total in enumerate(np.bincount(rows, lengths)):
        longest, *others = sorted(np.array(lengths)[rows >= row], reverse=True)
        sums = (longest + sum(some) for count in range(12) for some in itertools.combinations(others, count))
        assert total == max(found for found in sums if found <= 50)
    assert np.bincount(row_by_row(np.array(lengths), 50, most)).max() <= most


@given(st.lists(st.integers(1, 50), min_size=1, max_size=80), st.integers(1, 9))
def test_best_fit_is_the_textbooks(lengths, most):
    rows = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row in rows if sum(row) + length <= 50]
        max(fitting, key=sum).append(length) if fitting else rows.append([length])
    sums = np.bincount(best_fit(np.array(lengths), 50, 99), lengths)
    assert sorted(sums) == sorted(map(sum, rows))
    assert np.bincount(best_fit(np.array(lengths), 50, most)).max() <= most


@pytest.mark.parametrize("pack", [True, False])
def test_an_epoch_has_each_reply_once_and_no_target_crosses_examples(pack):
    more = "train.objective=sft", "data.holdout=0", "data.seq_len=40", f"data.pack={pack}", "data.batch_size=1"
    config = resolve(maxtrn.load_config("base", more))
    data, found = TrainingData(prepare(config, PAIRS), config.data, 0), []
    assert data.rows_per_epoch == (5 if pack else 12) == data.steps_for(1) and data.steps_for(0.01) == 1
    for index in range(data.rows_per_epoch):
        row = {name: values[0] for name, values in data.batch(index).items()}
        assert not row["weights"][row["segments"] < 0].any()
        for own in (row["segments"] == segment for segment in range(row["segments"].max() + 1)):
            assert (row["positions"][own] == np.arange(own.sum())).all() and row["targets"][own][-1] == 257
            assert (row["tokens"][own][1:] == row["targets"][own][:-1]).all()
            found.append(ByteTokenizer().decode(row["targets"][own & (row["weights"] > 0)]))
    assert sorted(found) == sorted(pair["chosen"] for pair in PAIRS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dolly.jsonl", "sgd_chat.jsonl", "glaive_sharegpt.jsonl", "preference.jsonl"])
def test_real_files_pack_well_and_have_transformers_ids(name):
    import transformers

    from maxtrn.pretrained import starting

    path = sample_path(f"finetune/{name}")
    overrides = [f"data.train={path}", "data.seq_len=1024", "data.overlong=truncate"]
    config = resolve(maxtrn.load_config("dpo" if name.startswith("pref") else "sft", overrides))
    corpus = prepare(config, tokenizer=starting.tokenizer(config))
    assert rows_of(corpus.train[0], corpus.tokenizer, corpus.config).fill >= 0.95
    # The class that follows tokenizer.json. GPT2Tokenizer, which AutoTokenizer picks, drops its splitting of digits.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(config.model.init_from)
    rows = [json.loads(line) for line in path.read_text().splitlines()[: 1 if name.startswith("gla") else 14]]
    for row, example in zip(rows, corpus.train[0].content.unsplit(), strict=False):
        texts = [one["value"] for one in row.get("conversations", [])] or [
            "\n\n".join(filter(None, map(row.get, ("prompt", "instruction", "context")))),
            row.get("response", row.get("chosen")),
        ]
        chat = row.get("messages") or [turn(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]
        assert example.sides()[0][0].tolist() == theirs.apply_chat_template(chat)["input_ids"][:1024]
