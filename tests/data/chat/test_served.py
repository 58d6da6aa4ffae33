"""What is trained is what is served, for generated dialogues under each published template that TRL ships."""

import importlib.util
import itertools
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest

import maxtrn
from maxtrn.data.corpus import prepare
from maxtrn.pretrained.export import write_tokenizer
from maxtrn.pretrained.resolving import resolve
from preparing import model_folder

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
QUICK = ("llama3", "qwen3", "deepseek_r1_distill", "mistral_nemo")
LEARNED = "reply|thought|argument"
CONTEXT = "system|ask|context|about|result"


def dialogue(seed):
    """A row in which each piece has a word of its own, such as `thought3x`."""
    rng, numbers = random.Random(seed), itertools.count()

    def word(kind):
        return f"{kind}{next(numbers)}x"

    def reply(**more):
        turn = {"role": "assistant", "content": f"{word('reply')} café", **more}
        if thinks and rng.random() < 0.8:
            if (key := rng.choice(["reasoning_content", "thinking", None])) is None:
                turn["content"] = f"<think>\n{word('thought')}\n</think>\n\n{turn['content']}"
            else:
                turn[key] = word("thought")
        return turn

    has_tools, thinks = seed % 2, seed // 2 % 2
    name = word("tool")
    messages = [{"role": "system", "content": word("system")}] if rng.random() < 0.5 else []
    for number in reversed(range(rng.randint(1, 3))):
        messages.append({"role": "user", "content": f"Say {word('ask')}."})
        if has_tools and rng.random() < 0.7:
            call_id = f"call{next(numbers):05}"
            function = {"name": name, "arguments": {"city": word("argument")}}
            calls = [{"id": call_id, "type": "function", "function": function}]
            calling = reply(tool_calls=calls) if seed % 3 == 0 else {"role": "assistant", "content": ""}
            messages.append({**calling, "tool_calls": calls})
            messages.append({"role": "tool", "name": name, "tool_call_id": call_id, "content": word("result")})
        is_context = number and rng.random() < 0.3
        messages.append({"role": "assistant", "content": word("context"), "weight": 0} if is_context else reply())
    properties = {"city": {"type": "string", "description": "A city"}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    tool = {"type": "function", "function": {"name": name, "description": word("about"), "parameters": parameters}}
    return {"messages": messages, "tools": [tool] if has_tools else None}


def words(value, kinds):
    return re.findall(rf"(?:{kinds})\d+x", value if isinstance(value, str) else json.dumps(value))


def learned_runs(example, decode):
    """Yields the text before each run of learned tokens, and that run's own."""
    edges = np.flatnonzero(np.diff([0, *example.marks, 0]))
    for start, stop in edges.reshape(-1, 2):
        yield decode(example.tokens[:start].tolist()), decode(example.tokens[start:stop].tolist())


def served_prompt(tokenizer, row, at):
    """The prompt for the turn `at`. Some templates take a call's arguments only as JSON text, as OpenAI sends them."""
    as_text = json.loads(json.dumps(row["messages"]))
    for call in (call for turn in as_text for call in turn.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    options = {"tools": row["tools"], "add_generation_prompt": True, "tokenize": False}
    try:
        return tokenizer.apply_chat_template(row["messages"][:at], **options)
    except TypeError:
        return tokenizer.apply_chat_template(as_text[:at], **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_each_piece_is_learned_or_context_and_each_prompt_is_the_servers(name, tmp_path):
    import transformers

    own = (TEMPLATES / f"{name}.jinja").read_text()
    settings = f"data.tokenizer={model_folder(tmp_path / 'model', own)} train.objective=sft data.holdout=0"
    config = resolve(maxtrn.load_config("base", [*settings.split(), "data.seq_len=8192"]))
    rows = [dialogue(seed) for seed in range(12)]
    taken = []
    for row in rows:
        try:
            taken.append((row, prepare(config, [row])))
        except maxtrn.InputError as error:
            # A template may have no place for a thought, or for text beside a call. It has one for all else.
            assert re.search(r"leaves out (a thought|the text of a reply)|chat template failed", str(error)), error
            assert words(row, "thought") or any(turn["content"] for turn in row["messages"] if "tool_calls" in turn)

    together = prepare(config, [row for row, _ in taken])
    (export := tmp_path / "export").mkdir()
    write_tokenizer(export, together.tokenizer, config.model, {})
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(export)
    examples = together.train[0].content.unsplit()
    for row, alone in taken:
        own_examples = list(itertools.islice(examples, len(alone.train[0].content)))
        runs = [run for example in own_examples for run in learned_runs(example, theirs.decode)]
        turns = enumerate(row["messages"])
        replies = [at for at, turn in turns if turn["role"] == "assistant" and "weight" not in turn]
        assert sorted(prompt for prompt, _ in runs) == sorted(served_prompt(theirs, row, at) for at in replies)
        learned = words("".join(text for _, text in runs), f"{LEARNED}|{CONTEXT}")
        assert sorted(learned) == sorted(words(row, LEARNED))
        assert set(words("".join(map("".join, runs)), f"{CONTEXT}|tool")) == set(words(row, f"{CONTEXT}|tool"))

    plain = prepare(config, [{"messages": [turn for turn in rows[0]["messages"] if turn["role"] != "system"]}])
    assert "strftime_now" in own or plain.tokenizer.conventions.config["chat_template"].endswith(own)
