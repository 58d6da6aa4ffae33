"""`generate --prompts`, and `chat`."""

import io
import json
import shutil

import pytest

import maxtrn
from helpers import ROOT, cli, refused
from maxtrn.inference.conversation import Conversation
from maxtrn.inference.generation import Generator
from oracles import add_tokenizer, reopened
from servers import two_processes
from tuning import TEMPLATE, chat_model, turn, write_rows

ROWS = [
    {"id": 1, "prompt": "Once upon"},
    {"id": 2, "messages": [turn("user", "Hi"), turn("assistant", "Yes?"), turn("user", "Café")]},
    {"id": None, "prompt": "é", "completion": "mine"},
    {"id": 4, "prompt": "A longer one"},
    {"id": 5, "prompt": "Last"},
]
FLAGS = ("mesh.data=1", "--max-tokens", 6, "--batch-size", 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chat_model(folder, max_position_embeddings=128)
    return add_tokenizer(
        folder, chat_template="{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" + TEMPLATE
    )


def their_text(folder, prompt, tokens=6, **options):
    """The greedy continuation of a text or a chat in Transformers."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if isinstance(prompt, str):
        ids = tokenizer(prompt, return_tensors="pt")
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt", **options)
    made = reopened(folder).generate(**ids, do_sample=False, max_new_tokens=tokens, suppress_tokens=range(258, 263))
    return tokenizer.decode(made[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)


def complete(capsys, folder, prompts, output, *more):
    status, _, err = cli(capsys, "generate", folder, "--prompts", prompts, "--output", output, *FLAGS, *more)
    assert status == 0, err
    return [json.loads(line) for line in output.read_text().splitlines()]


def test_rows_keep_their_order_and_fields_and_get_the_text_of_transformers(folder, tmp_path, capsys):
    prompts = write_rows(tmp_path / "in.jsonl", ROWS)
    found = complete(capsys, folder, prompts, tmp_path / "out.jsonl", "--temperature", 0)
    assert [row.pop("completion") for row in found] == [
        their_text(folder, row.get("prompt") or row["messages"]) for row in ROWS
    ]
    assert {row.pop("finish_reason") for row in found} == {"length"}
    assert found == [*ROWS[:2], {"id": None, "prompt": "é", "original_completion": "mine"}, *ROWS[3:]]


@pytest.mark.parametrize(("name", "content"), [("in.txt", "Hi\r\n\r\nHo\r\n"), ("in.csv", "Text,n\nHi,1\nHo,2\n")])
def test_tools_and_a_system_turn_go_before_each_line_or_cell(name, content, folder, tmp_path, capsys):
    tools = [{"type": "function", "function": {"name": "add"}}]
    (tmp_path / "tools.json").write_text(json.dumps(tools, indent=2))
    (tmp_path / name).write_text(content, "utf-8-sig")
    more = ("--tools", tmp_path / "tools.json", "--system", "Be", "--temperature", 0)
    found = complete(capsys, folder, tmp_path / name, tmp_path / "out.jsonl", *more)
    chats = [[turn("system", "Be"), turn("user", text)] for text in ("Hi", "Ho")]
    assert [row["completion"] for row in found] == [their_text(folder, chat, tools=tools) for chat in chats]


def test_a_stop_loses_no_finished_row_and_the_same_command_goes_on(folder, tmp_path, capsys, monkeypatch):
    prompts = write_rows(tmp_path / "in.jsonl", ROWS)
    expected = complete(capsys, folder, prompts, tmp_path / "whole.jsonl")
    output = tmp_path / "out.jsonl"
    batches = []
    run_batch = Generator.continue_batch

    def stop_at_the_second(self, batch, indexes):
        batches.append(list(indexes))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return run_batch(self, batch, indexes)

    monkeypatch.setattr(Generator, "continue_batch", stop_at_the_second)
    command = ("generate", folder, "--prompts", prompts, "--output", output, *FLAGS)
    assert cli(capsys, *command)[0] != 0 and len(output.read_text().splitlines()) == 2
    with output.open("a") as file:
        file.write('{"id": null, "pro')  # As a crash would leave it.
    assert "other settings: seed=0" in refused(capsys, *command, "--seed", 1)
    assert complete(capsys, folder, prompts, output) == expected
    assert complete(capsys, folder, prompts, output) == expected and batches == [[0, 1], [2, 3], [2, 3], [4]]


def test_the_settings_that_an_earlier_release_kept_are_read(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/stored/2/completions", tmp_path, dirs_exist_ok=True)
    run, output = shutil.copytree(ROOT / "tests/stored/2/run", tmp_path / "run"), tmp_path / "out.jsonl"
    begun = output.read_text()
    assert "other settings: seed=0" in refused(
        capsys, "generate", run, "--prompts", tmp_path / "in.txt", "--output", output, *FLAGS, "--seed", 1
    )
    assert len(complete(capsys, run, tmp_path / "in.txt", output)) == 3 and output.read_text().startswith(begun)


def test_a_bad_row_or_another_file_is_refused_before_anything_is_written(folder, tmp_path, capsys):
    prompts = write_rows(tmp_path / "in.jsonl", [*ROWS, {"prompt": "long " * 30}])
    output = tmp_path / "out.jsonl"
    command = ("generate", folder, *FLAGS, "--prompts", prompts, "--output")
    assert "in.jsonl, line 6: The prompt has 15" in refused(capsys, *command, output) and not output.exists()
    found = complete(capsys, folder, prompts, tmp_path / "most.jsonl", "data.overlong=drop")
    assert [row["finish_reason"] == "overlong" for row in found] == [False] * 5 + [True]
    write_rows(prompts, ROWS)
    assert "a file of --prompts too" in refused(capsys, *command, prompts)
    output.write_text("My notes")
    assert "is not that row" in refused(capsys, *command, output) and output.read_text() == "My notes"


@pytest.mark.slow
def test_two_processes_write_the_file_of_one(folder, tmp_path, capsys):
    prompts = write_rows(tmp_path / "in.jsonl", ROWS)
    complete(capsys, folder, prompts, tmp_path / "one.jsonl")
    given = ("--prompts", prompts, "--output", tmp_path / "two.jsonl", *FLAGS, "mesh.tensor=2", "mesh.cpu_devices=1")
    results = two_processes(tmp_path, "-m", "maxtrn", "generate", folder, *given)
    assert [status for status, _, _ in results] == [0, 0], results
    assert (tmp_path / "two.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()


def test_a_chat_keeps_its_turns_and_says_when_the_context_is_full(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n{'x' * 120}\nAnd\\\nthen\n/clear\nHi\n/exit\nUnread\n"))
    status, out, err = cli(capsys, "chat", folder, "mesh.data=1", "--max-tokens", 6, "--temperature", 0)
    first = their_text(folder, [turn("user", "Hi")])
    second = their_text(folder, [turn("user", "Hi"), turn("assistant", first), turn("user", "And\nthen")])
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert err.count("context of 128 tokens is full, so that message was not sent") == 1


def test_a_reply_is_streamed_until_it_fills_the_context(folder):
    pieces = []
    conversation = Conversation(maxtrn.load(folder, data=1), None, max_tokens=60, temperature=0)
    assert "is full, which cut the reply short" in conversation.say("y" * 100, pieces.append)
    assert len(pieces) > 3 and "".join(pieces) == their_text(folder, [turn("user", "y" * 100)], 128 - 106)
