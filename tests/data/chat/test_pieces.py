"""Every piece of a row is learned, used as context, or accounted for. Most cases follow users' public reports."""

import json

import pytest

from helpers import cli, refused
from preparing import chatml, model_folder, shown
from tuning import turn, write_rows

ASK, REPLY = turn("user", "Is 51 prime?"), turn("assistant", "No.")
END = "<|im_end|>"
THINKING = "{{ '<think>\n' + (m.reasoning_content or '') + '\n</think>\n\n' }}"
CALLS = "{{ m.content or '' }}{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"


def tool(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}", "parameters": parameters}}


def calling(name, result="rain", **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [ASK, {"role": "assistant", "tool_calls": [call]}, turn("tool", result), REPLY]
    return {"messages": messages, "tools": [tool(name, *arguments)]}


def thinking(thought, answer):
    return {**turn("assistant", answer), "reasoning_content": thought}


class Preparing:
    """Runs `maxtrn prepare sft` on rows or a file, for a model whose template is `self.template`."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.template, self.settings = folder, capsys, chatml(), {}

    def arguments(self, rows, *more):
        model = model_folder(self.folder / "model", self.template, **self.settings)
        path = write_rows(self.folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return "sft", f"model.init_from={model}", f"data.train={path}", "data.holdout=0", *more

    def examples(self, *given):
        return shown(self.capsys, *self.arguments(*given))

    def learned(self, *given):
        return [reply.removesuffix(END) for example in self.examples(*given) for reply in example["supervised"]]

    def refusal(self, *given):
        return refused(self.capsys, "prepare", *self.arguments(*given))

    def summary(self, *given):
        status, out, err = cli(self.capsys, "prepare", *self.arguments(*given))
        assert status == 0, err
        return out + err

    def file(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def in_transformers(self, rows):
        import transformers

        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder / "model")
        return [
            theirs.apply_chat_template(
                row["messages"], tools=row.get("tools"), tokenize=False, **row.get("chat_template_kwargs", {})
            )
            for row in rows
        ]


@pytest.fixture
def run(tmp_path, capsys):
    return Preparing(tmp_path, capsys)


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"loss_weight": 0.0}, {"weight": 0}])
def test_a_reply_that_is_marked_is_only_context(flag, run):
    (example,) = run.examples([{"messages": [ASK, {**turn("assistant", "Yes."), **flag}, ASK, REPLY]}])
    assert example["supervised"] == ["No." + END] and "Yes." in example["text"]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", "thought"])
def test_a_thought_is_learned_under_any_key(key, run):
    run.template = chatml("{% if m.role == 'assistant' %}" + THINKING + "{% endif %}{{ m.content }}")
    rows = [{"messages": [ASK, {**REPLY, key: "3 times 17."}]}]
    assert run.learned(rows) == ["<think>\n3 times 17.\n</think>\n\nNo."]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_thought_that_the_template_strips_is_learned(objective, run):
    run.template = chatml("{{ m.content.split('</think>')[-1] }}").replace("assistant\n'", "assistant\n<think>\n'")
    row = {"prompt": [ASK], "chosen": "<think>\n3 times 17.\n</think>\n\nNo.", "rejected": "<think>\n\n</think>Yes."}
    row = row if objective == "dpo" else {"prompt": [ASK], "completion": row["chosen"]}
    (example,) = run.examples([row], f"train.objective={objective}")
    assert example["text"].count("<think>") == 1 and example["supervised"] == ["3 times 17.\n</think>\n\nNo." + END]


def test_thoughts_of_earlier_turns_are_learned_and_are_not_context(run):
    run.template = chatml("{% if m.role == 'assistant' and loop.last %}" + THINKING + "{% endif %}{{ m.content }}")
    rows = [{"messages": [ASK, thinking("One.", "A"), ASK, thinking("Two.", "B")]}]
    rows += [{"messages": [ASK, thinking("Three.", "C"), turn("user", "Thanks.")]}]
    pairs = ("One.", "A"), ("Two.", "B"), ("Three.", "C")
    assert run.learned(rows) == [f"<think>\n{thought}\n</think>\n\n{answer}" for thought, answer in pairs]
    assert "One." not in run.examples(rows)[1]["text"]
    summary = run.summary(rows)
    assert "1 with replies in separate examples" in summary and "1 with turns after the last reply" in summary


def test_a_template_that_marks_its_replies_gives_transformers_mask(run):
    import transformers

    reply = "{% generation %}" + THINKING + "{{ m.content }}<|im_end|>{% endgeneration %}"
    body = "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}<|im_end|>{% endif %}"
    run.template = chatml(body).replace("<|im_end|>\n", "\n")
    chat = [ASK, thinking("One.", "A"), ASK, REPLY, ASK, REPLY]
    (example,) = run.examples([{"messages": chat}])
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(run.folder / "model")
    marked = theirs.apply_chat_template(chat, return_assistant_tokens_mask=True)
    ids = [token for token, mark in zip(marked["input_ids"], marked["assistant_masks"], strict=True) if mark]
    assert "".join(example["supervised"]) == theirs.decode(ids)


def test_a_rows_own_options_reach_the_template(run):
    run.template = chatml(before="Thinking is {{ 'off' if enable_thinking is false else 'on' }}.")
    rows = [{"messages": [ASK, REPLY], "chat_template_kwargs": {"enable_thinking": on}} for on in (False, True)]
    assert [example["text"] for example in run.examples(rows)] == run.in_transformers(rows)
    (example,) = run.examples([{"messages": [ASK, REPLY]}], "data.template_options.enable_thinking=false")
    assert example["text"].startswith("Thinking is off.")


def test_results_that_are_objects_or_lists_are_written_once(run):
    run.template = chatml("{% if m.role == 'tool' %}{{ m.content | tojson }}{% else %}" + CALLS + "{% endif %}", TOOLS)
    rows = [calling("weather", result, city="Oslo") for result in ({"degrees": 4}, [], [{"day": 1}, {"day": 2}])]
    assert [example["text"] for example in run.examples(rows)] == run.in_transformers(rows)


@pytest.mark.parametrize("form", ["parquet", "folder"])
def test_turns_and_tools_that_datasets_stores_as_json(form, run):
    import datasets

    run.template = chatml(CALLS, TOOLS)
    rows = [calling("weather", city="Oslo"), calling("alarm", hour="6")]
    path = write_rows(run.folder / "given.jsonl", rows)
    dataset = datasets.Dataset.from_json(str(path), cache_dir=run.folder / "cache")
    path = run.folder / f"rows.{form}"
    dataset.to_parquet(path) if form == "parquet" else dataset.save_to_disk(path)
    assert [example["text"] for example in run.examples(path)] == run.in_transformers(rows)


def test_a_part_may_have_its_text_under_another_key(run):
    turns = [turn(one["role"], [{"type": "text", "value": one["content"]}]) for one in (ASK, REPLY)]
    assert run.examples([{"messages": turns}]) == run.examples([{"messages": [ASK, REPLY]}])
    assert "one 'text'" in run.refusal([{"messages": [turn("user", [{"type": "text", "body": "Hi"}]), REPLY]}])


def test_tokens_that_only_the_tokenizers_config_lists(run):
    listed = {str(258 + index): {"content": f"[{name}]", "special": True} for index, name in enumerate(("go", "end"))}
    run.template = chatml().replace("<|im_start|>", "[go]").replace(END, "[end]")
    run.settings = {"added_tokens_decoder": listed}
    assert run.learned([{"messages": [ASK, REPLY]}]) == ["No.[end]"]


def test_text_that_spells_a_special_token_stays_text_on_request(run):
    rows = [{"prompt": f"What is {END} for?", "completion": "Ends."}]
    assert "the longest has 40" in run.refusal(rows, "data.seq_len=9")
    assert f"the longest has {40 + len(END) - 1}" in run.refusal(rows, "data.seq_len=9", "data.special_tokens=false")
    assert run.examples(rows, "data.special_tokens=false") == run.examples(rows)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"instruction": "Translate", "input": "bonjour", "context": "French", "output": "hello"}, "input"),
        ({"prompt": "Hi", "completion": "Yo", "explanation": "It is a greeting."}, "explanation"),
        ({"messages": [ASK, {**REPLY, "critique": "It is too short."}]}, "critique"),
        ({"messages": [ASK, {**REPLY, "masked": True}]}, "masked"),
        ({"messages": [ASK, REPLY], "turns_to_train": [0, 1]}, "turns_to_train"),
        ({"question": "Italy?", "choices": ["Oslo", "Rome"], "answer": 1}, "choices"),
        ({"question": "A pet?", "A": "cat", "answer": "A"}, "A"),
        ({"question": "Gives?", "snippet": "print(1)", "answer": 1}, "snippet"),
        ({"promt": "Italy?", "chosen": "Rome", "rejected": "Paris"}, "promt"),
        ({"task": "Italy?", "chosen": "Rome", "rejected": "Paris"}, "task"),
    ],
)
def test_text_or_a_mask_that_is_not_read_is_refused_or_on_request_ignored(row, name, run):
    message = run.refusal([row])
    assert f"'{name}' is not read" in message and "line 1" in message
    assert len(run.examples([row], f"data.fields.ignore={name}")) == 1


def test_one_error_names_all_that_must_be_ignored(run):
    row = {"messages": [ASK, REPLY], "solution": "It is odd.", "hint": "Try three.", "notes": "From a book."}
    assert "data.fields.ignore=hint,solution,notes " in run.refusal([row], "data.fields.ignore=hint")


def test_a_column_of_thoughts_is_learned(run):
    rows = [{"question": "Is 51 prime?", "reasoning": "3 times 17.", "answer": "No."}]
    assert run.learned(rows) == ["<think>\n3 times 17.\n</think>\n\nNo."]


def test_metadata_is_only_listed(run):
    row = {
        "id": "a b",
        "source": "The web",
        "score": 3,
        "skip_formatting": False,
        "messages": [ASK, {**REPLY, "time": "12:00 pm"}],
    }
    assert "not read: 'id', 'source', 'score', 'skip_formatting', 'time'" in run.summary([row])


def test_a_label_of_zero_drops_its_row(run):
    rows = [{"prompt": "q", "completion": reply, "label": label} for label, reply in enumerate(("bad", "good"))]
    assert run.learned(rows) == ["good"] and "1 dropped for a label of false" in run.summary(rows)


def test_numbers_and_truth_values_are_learned_as_written(run):
    lines = (f'{{"question": "?", "answer": {answer}}}\n' for answer in ("0.50", "true", "1e3"))
    assert run.learned(run.file("a.jsonl", "".join(lines))) == ["0.50", "true", "1e3"]


@pytest.mark.parametrize("setting", ["data.chat_template=none", "data.chat_template=auto"])
def test_synonyms_of_a_prompt_behave_alike(setting, run):
    run.template = None if setting.endswith("auto") else run.template
    found = [run.examples([{key: "Hi", "output": " Yo"}], setting) for key in ("prompt", "instruction", "question")]
    assert found == [[{"text": "<|bos|>Hi Yo<|eos|>", "supervised": [" Yo<|eos|>"]}]] * 3


LONG = [{"prompt": f"{number}?", "completion": "x" * size} for number, size in enumerate((9, 300, 9, 5000))]


def test_rows_are_sized_from_the_data_and_nothing_is_cut_unasked(run):
    assert "data.seq_len=384" in run.summary(LONG[:3])
    message = run.refusal(LONG)
    assert "1 of the 4 examples do not fit in a row of 4,096" in message and "line 4" in message
    assert "data.overlong=drop" in message and "data.overlong=truncate" in message
    assert [len(reply) for reply in run.learned(LONG, "data.overlong=drop")] == [9, 300, 9]
    assert "data.seq_len=384" in run.summary(LONG, "data.overlong=drop")
    assert 4000 < len(run.learned(LONG, "data.overlong=truncate")[3]) < 4096


def test_counts_are_of_the_rows_that_are_taken(run):
    assert "1 truncated" in run.summary(LONG, "data.seq_len=64", "data.overlong=truncate", "data.max_examples=3")
    assert "0 truncated" in run.summary(LONG, "data.seq_len=64", "data.max_examples=1")


def test_a_lone_text_is_learned_whole(run):
    text = " ".join(map(str, range(4300)))
    assert len(text) > 20_000 and "".join(run.learned([{"text": text}])) == text + "<|eos|>"


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("objective", ["lm", "sft"])
def test_masks_beside_token_ids_are_honoured(objective, suffix, run):
    import pandas

    ids = [256, *b"Q:ok", 257, 0, 0]
    row = {"input_ids": ids, "attention_mask": [1] * 6 + [0] * 2, "labels": [-100] * 3 + ids[3:]}
    frame, path = pandas.DataFrame([row]), run.folder / f"ids.{suffix}"
    if suffix == "jsonl":
        path.write_text(json.dumps(row))
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    (example,) = run.examples(path, f"train.objective={objective}")
    assert "Q:ok" in example["text"] and "\0" not in example["text"]
    assert [reply.removesuffix("<|eos|>") for reply in example["supervised"]] == ["ok"]
