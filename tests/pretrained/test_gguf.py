"""GGUF files in the real llama.cpp, against the models that they were written from."""

import dataclasses
import json

import gguf
import jax
import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

import maxtrn
from family_cases import random_model
from helpers import cli, refused, tiny, write_jsonl
from llama_cpp import EXACT, TEXTS, UNSEEN, byte_level, byte_level_vocabulary, llama_server, sentencepiece_vocabulary
from maxtrn.pretrained.opening import open_model
from maxtrn.tokenizers import template_edits
from maxtrn.tokenizers.chat_templates import chat_ids
from maxtrn.tokenizers.tiktoken_ranks import PATTERNS
from oracles import edit_tensors, save_run
from tuning import trainer, turn

slow = pytest.mark.slow

LENGTH = 48
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 128}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 100.0, "rms_norm_eps": 0.01}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 2.0}
S, L = "sliding_attention", "full_attention"
GEMMA3 = {"num_hidden_layers": 4, "layer_types": [S, S, L, S], "sliding_window": 5, "rope_local_base_freq": 20.0}
GEMMA3 |= {"head_dim": 32, "query_pre_attn_scalar": 20, "final_logit_softcapping": 6.0, "rope_scaling": LINEAR}
GEMMA3 |= {"tie_word_embeddings": False}  # With random weights, a tied Gemma repeats one token.

TURNS = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
TURNS += "{% if add_generation_prompt %}[assistant]{% endif %}"
TEMPLATE = "{{ bos_token }}" + TURNS
CHAT = [turn("system", "Be naïve."), turn("user", TEXTS[0]), turn("assistant", "Oui"), turn("user", TEXTS[1])]


def llama3_tokenizer():
    return byte_level(PATTERNS["cl100k"], ignore_merges=True, chat_template=TEMPLATE)


def qwen_tokenizer(template=TEMPLATE):
    """It has no BOS, so `bos_token` is empty in a template."""
    tokenizer = transformers.Qwen2Tokenizer(**byte_level_vocabulary(), chat_template=template)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"], "pad_token": "<|filler|>"})
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def mistral_tokenizer(template=TEMPLATE, **settings):
    vocabulary = sentencepiece_vocabulary("<unk>", "<s>", "</s>")
    return transformers.LlamaTokenizer(**vocabulary, add_bos_token=True, chat_template=template, **settings)


def llama2_tokenizer():
    tokenizer = mistral_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = None
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def gemma_tokenizer():
    vocabulary = sentencepiece_vocabulary("<pad>", "<eos>", "<bos>", "<unk>", "<mask>")
    tokenizer = transformers.GemmaTokenizer(**vocabulary, add_bos_token=True, chat_template=TEMPLATE)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁", "<table>")])
    return tokenizer


# Name -> (the stem of Transformers' class, its config, its tokenizer).
FAMILIES = {
    "llama 2": ("Llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": LINEAR}, llama2_tokenizer),
    "llama 3": ("Llama", {"rope_scaling": LLAMA3, "head_dim": 32}, llama3_tokenizer),
    "mistral": ("Mistral", {"sliding_window": LENGTH + 8}, mistral_tokenizer),
    "qwen2": ("Qwen2", {"rope_scaling": YARN}, qwen_tokenizer),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}, qwen_tokenizer),
    "gemma 3": ("Gemma3", GEMMA3, gemma_tokenizer),
}


def saved(folder, stem="Llama", config=None, make_tokenizer=llama3_tokenizer, task="ForCausalLM"):
    """A random model of Transformers'. As many published ones do, it has more rows than its tokenizer has tokens."""
    tokenizer = make_tokenizer()
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = SIZES | ids | {"vocab_size": len(tokenizer) + 5} | (config or {})
    random_model(stem + task, config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assert_same_ids(server, tokenizer, start=""):
    """`start` is what llama.cpp must be given before a plain text."""
    added = [token.content for token in tokenizer.framing.get_added_tokens_decoder().values()]
    added = [text for text in added if "▁" not in text]
    texts = [*TEXTS, UNSEEN, "a" + "".join(added), "é" + " x ".join(added) + "\ncafé", "a <|eos <s <bos"]
    for text in texts if start else [*texts, "  indented", " ", *added]:
        assert server.tokenize(start + text) == tokenizer.framing.encode(text).ids, text


def greedy_error(server, model):
    """Lets llama.cpp write up to `LENGTH`. Returns its tokens, our choice at each, and the error of its log-probs."""
    tokenizer = model.text_tokenizer()
    # The server gives no probabilities with a part of a character, and would stop at some special tokens.
    texts = tokenizer.framing.decode_batch([[index] for index in range(model.shape.vocab_size)])
    is_banned = np.array([not text or "\N{REPLACEMENT CHARACTER}" in text for text in texts])
    prompt = tokenizer.framing.encode(TEXTS[0]).ids[:8]
    bias = [[int(index), False] for index in np.flatnonzero(is_banned)]
    reply = server.greedy(prompt, LENGTH - len(prompt), logit_bias=bias, n_probs=8)
    assert len(reply["tokens"]) == len(reply["completion_probabilities"]) == LENGTH - len(prompt)
    ours = np.asarray(jax.nn.log_softmax(model.logits([prompt + reply["tokens"]])))[0, len(prompt) - 1 : -1]
    errors = [
        abs(likely["logprob"] - row[likely["id"]])
        for row, step in zip(ours, reply["completion_probabilities"], strict=True)
        for likely in step["top_logprobs"]
    ]
    return reply["tokens"], np.where(is_banned, -np.inf, ours).argmax(1).tolist(), max(errors)


def assert_same_greedy_tokens(server, model):
    theirs, ours, error = greedy_error(server, model)
    assert theirs == ours and len(set(ours)) >= 10
    assert error < 5e-3


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_tokenizes_and_continues_as_we_do(name, tmp_path):
    folder = saved(tmp_path / "model", *FAMILIES[name])
    model = maxtrn.load(folder)
    tokenizer = model.text_tokenizer()
    with llama_server(maxtrn.convert(folder, tmp_path / "model.gguf"), *EXACT) as server:
        assert_same_ids(server, tokenizer, start=" " if name == "mistral" else "")
        assert server.chat_ids(CHAT) == chat_ids(tokenizer, CHAT, add_generation_prompt=True)
        assert_same_greedy_tokens(server, model)
        assert server("v1/models")["data"][0]["meta"]["n_ctx_train"] == (LENGTH + 8 if name == "mistral" else 128)


@slow
@pytest.mark.parametrize("kind", ["bpe", "bytes"])
def test_a_model_from_scratch(kind, tmp_path, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", TEXTS * 8)
    more = ["data.seq_len=64", "train.steps=1", "model.init_std=0.3", "model.tie_embeddings=false", "data.holdout=0"]
    config = maxtrn.load_config("base", tiny(data, tmp_path / "run", *more, "model.layers=1"))
    if kind == "bpe":
        config.data.tokenizer = "bpe:400"
        maxtrn.Trainer(config).fit()
    else:  # Training again would only add a compile.
        shape = open_model(saved(tmp_path / "model")).shape
        save_run(tmp_path / "run", dataclasses.replace(shape, vocab_size=258, dropout=0.1))
    file = tmp_path / "mine.gguf"
    assert cli(capsys, "convert", tmp_path / "run", file, "--format", "gguf")[:2] == (0, f"{file}\n")
    model = maxtrn.load(tmp_path / "run")
    with llama_server(file, *EXACT) as server:
        assert_same_ids(server, model.text_tokenizer())
        assert_same_greedy_tokens(server, model)


@slow
def test_a_tuned_adapter_chats_and_stops_as_it_does_here_in_each_precision(tmp_path, capsys):
    # A turn ends with a token that is not the base's EOS, and that llama.cpp does not know by its name.
    template = (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role[0] }}\n{{ m.content }}<|filler|>{% endfor %}"
    )
    template += "{% if add_generation_prompt %}<|im_start|>a\n{% endif %}"
    base = saved(tmp_path / "base", "Qwen3", {"head_dim": 32}, lambda: qwen_tokenizer(template))
    replies = {"Dessert?": "Crème brûlée, naïve café", "Code?": "def f(x):\n\treturn x**2", "Hi": "你好 <think> 1234"}
    rows = [{"messages": [turn("user", asked), turn("assistant", reply)]} for asked, reply in replies.items()]
    tuning = "lora.rank=16 train.steps=100 train.log_every=100 optimizer.lr=0.01 data.seq_len=32"
    trainer(base, tmp_path / "run", tuning, data=rows * 8).fit()
    model = maxtrn.load(tmp_path / "run")
    chats = [row["messages"][:1] for row in rows]
    ours = model.generate(chats, 24, temperature=0, details=True)
    assert [(one.text, one.finish_reason) for one in ours] == [(reply, "stop") for reply in replies.values()]

    tokenizer = model.text_tokenizer()
    end = tokenizer.framing.token_to_id("<|filler|>")
    for precision in ("fp32", "bf16", "q8_0"):
        file = tmp_path / f"{precision}.gguf"
        status, _, err = cli(capsys, "convert", tmp_path / "run", file, "--precision", precision)
        assert status == 0 and "with its adapter added to its base" in err
        with llama_server(file) as server:
            assert_same_ids(server, tokenizer)
            for chat, one in zip(chats, ours, strict=True):
                prompt = server.chat_ids(chat)
                assert prompt == chat_ids(tokenizer, chat, add_generation_prompt=True)
                assert server.greedy(prompt, 24)["tokens"] == [*one.token_ids, end]
                (choice,) = server("v1/chat/completions", messages=chat, temperature=0, max_tokens=24)["choices"]
                assert (choice["message"]["content"], choice["finish_reason"]) == (one.text, "stop")


@slow
def test_bf16_and_q8_0_are_close(tmp_path, capsys):
    folder = saved(tmp_path / "model", config={"intermediate_size": 80})  # Not a multiple of Q8_0's 32.
    model = maxtrn.load(folder)
    for precision, tolerance in {"bf16": 0.3, "q8_0": 0.6}.items():
        file = tmp_path / f"{precision}.gguf"
        err = cli(capsys, "convert", folder, file, "--precision", precision)[2]
        assert ("2 matrices stay in fp32" in err) == (precision == "q8_0")
        for tensor in gguf.GGUFReader(file).tensors:
            is_whole = len(tensor.shape) == 1 or (precision == "q8_0" and "ffn_down" in tensor.name)
            assert tensor.tensor_type.name == ("F32" if is_whole else precision.upper()), tensor.name
        with llama_server(file, *EXACT) as server:
            theirs, ours, error = greedy_error(server, model)
        assert error < tolerance and np.mean(np.equal(theirs, ours)) >= 0.8


_CASED = [r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"]
# As in Mistral Nemo's tokenizer.json.
TEKKEN = "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{_CASED[0]}{a}{_CASED[1]}{b}|" for a, b in ("*+", "+*"))
TEKKEN += r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TOKENIZERS = {
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "gpt2": lambda: byte_level(use_regex=True),
    "cl100k": lambda: byte_level(PATTERNS["cl100k"]),
    "o200k": lambda: byte_level(PATTERNS["o200k"]),
    "tekken": lambda: byte_level(TEKKEN, ignore_merges=True),
    "no space": lambda: mistral_tokenizer(add_prefix_space=False),
}


@slow
@pytest.mark.parametrize("name", TOKENIZERS)
def test_other_ways_to_split_text(name, tmp_path):
    folder = saved(tmp_path / "model", make_tokenizer=TOKENIZERS[name])
    # llama.cpp changes the tokenizer of a model that calls itself Phi-3.
    with llama_server(maxtrn.convert(folder, tmp_path / "taught-by-phi3.gguf")) as server:
        assert_same_ids(server, open_model(folder).tokenizer())


TEMPLATES = {
    "no BOS": TURNS,
    "other tokens": "{{ bos_token }}{{ unk_token }}" + TURNS,
    "default": template_edits.DEFAULT_TEMPLATE,
    "prompt": template_edits.from_prompt_template("Q: {{ prompt }} «{{ row.question }}»\nA:", True, "question"),
    "options": template_edits.with_defaults(
        "{{ bos_token }}{{ mood }}{{ think }}" + TURNS, {"mood": "é", "think": False}
    ),
    "gaps": template_edits.fill_gaps(TEMPLATE, template_edits.Gaps(tools=True, calls=True, results=True, system=True)),
    "parts": template_edits.fill_gaps(
        TEMPLATE.replace("m.content", "m.content[0].text"), template_edits.Gaps(strings=True)
    ),
}


@slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_has_our_ids(name, tmp_path):
    folder = saved(tmp_path / "model", make_tokenizer=lambda: mistral_tokenizer(TEMPLATES[name]))
    tokenizer = open_model(folder).tokenizer()
    with llama_server(maxtrn.convert(folder, tmp_path / "model.gguf")) as server:
        assert server.chat_ids(CHAT) == chat_ids(tokenizer, CHAT, add_generation_prompt=True)
        if name == "gaps":
            function = {"name": "", "description": "Does that.", "parameters": {"type": "object", "properties": {}}}
            tools = [{"type": "function", "function": function | {"name": name}} for name in ("add", "négate")]
            call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
            chat = [*CHAT[:2], turn("assistant", "") | {"tool_calls": [call]}, turn("tool", "2")]
            ours = chat_ids(tokenizer, chat, add_generation_prompt=True, tools=tools)
            theirs = server.chat_ids(chat, tools=tools)
            assert (tokenizer.decode(theirs), theirs) == (tokenizer.decode(ours), ours)


@slow
def test_the_generation_config_gives_the_defaults(tmp_path, capsys):
    folder = saved(tmp_path / "model")
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125}
    others = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 3, "eos_token_id": [65, 66, 67]}
    (folder / "generation_config.json").write_text(json.dumps(sampling | others))
    file = tmp_path / "model.gguf"
    err = cli(capsys, "convert", folder, file)[2]
    assert "no_repeat_ngram_size" in err and "Give llama.cpp the others as stop texts: 'd'." in err
    with llama_server(file) as server:
        used = server("completion", prompt="a", n_predict=0)["generation_settings"]
        assert {key: used[key] for key in sampling} == sampling
        assert used["repeat_penalty"] == 1.5 and used["repeat_last_n"] >= 128
        for token, stop in {65: "eos", 66: "eos", 68: "limit"}.items():
            assert server.greedy("a", 3, logit_bias=[[token, 100]])["stop_type"] == stop


def changed(change):
    def make():
        tokenizer = llama3_tokenizer()
        change(tokenizer.backend_tokenizer)
        return tokenizer

    return {"make_tokenizer": make}


REFUSED = {
    "is mixtral": {"stem": "Mixtral", "config": {"num_local_experts": 2}},
    "is phi3": {"stem": "Phi3"},
    "is a classifier": {"task": "ForSequenceClassification"},
    "model.activation=swiglu": {"stem": "Gemma3", "config": GEMMA3 | {"hidden_activation": "silu"}},
    "model.window_pattern": {"stem": "Gemma3", "config": GEMMA3 | {"layer_types": [L, S, S, L]}},
    "every layer a window": {"stem": "Gemma3", "config": GEMMA3 | {"layer_types": [S] * 4}},
    "model.attention_bias": {"stem": "Qwen3", "config": {"attention_bias": True}},
    "model.head_dim=32": {"stem": "Qwen2", "config": {"head_dim": 32}},
    "of the kind 'llama3'": {"stem": "Qwen2", "config": {"rope_scaling": LLAMA3}},
    "beta_fast": {"config": {"rope_scaling": YARN | {"beta_fast": 8}}},
    "Start with a system turn": {
        "make_tokenizer": lambda: qwen_tokenizer("{{ raise_exception('Start with a system turn') }}")
    },
    "a pattern of its own": {"make_tokenizer": lambda: byte_level(r"\w+")},
    "NUL": {"make_tokenizer": lambda: transformers.LlamaTokenizer({"<unk>": 0, "<s>": 1, "</s>": 2, "a\0": 3})},
    "Lowercase": changed(lambda backend: setattr(backend, "normalizer", normalizers.Lowercase())),
    "on '<|user|>'": changed(lambda backend: backend.add_special_tokens([AddedToken("<|user|>", rstrip=True)])),
    "more tokens than the model's 300": {"config": {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 2}},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_llama_cpp_would_run_differently_is_refused(words, tmp_path, capsys):
    folder = saved(tmp_path / "model", **REFUSED[words])
    assert words in refused(capsys, "convert", folder, tmp_path / "new" / "model.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_the_budget_recipes_techniques_are_refused(tmp_path, capsys):
    shape = open_model(saved(tmp_path / "model")).shape
    save_run(tmp_path / "run", dataclasses.replace(shape, activation="relu2", qk_norm=True, ngrams=2))
    message = refused(capsys, "convert", tmp_path / "run", tmp_path / "model.gguf")
    assert all(f"model.{key}=" in message for key in ("activation", "qk_norm", "ngrams")), message
    assert not (tmp_path / "model.gguf").exists()


def test_the_file_is_whole_or_absent_and_replaces_nothing(tmp_path, capsys):
    folder = saved(tmp_path / "model")
    file = maxtrn.convert(folder, tmp_path / "new" / "a.gguf")
    content = file.read_bytes()
    other = maxtrn.convert(folder, file.with_name("b"), format="gguf")
    assert other.read_bytes() == content
    assert "exists" in refused(capsys, "convert", folder, file, "--precision", "bf16")
    assert "exists" in refused(capsys, "convert", folder, file.parent, "--format", "gguf")
    assert "a file has that name" in refused(capsys, "convert", folder, file / "c.gguf")
    assert "--shard-gb" in refused(capsys, "convert", folder, file.with_name("c.gguf"), "--shard-gb", 1)
    assert "in the format hf" in refused(capsys, "convert", folder, file.with_name("c"), "--precision", "q8_0")

    edit_tensors(folder, lambda tensors: tensors | {"model.norm.weight": np.full(64, np.nan, "f4")})
    with pytest.raises(maxtrn.TrainingError, match="not finite"):
        maxtrn.convert(folder, file.with_name("c.gguf"))
    (folder / "tokenizer.json").unlink()
    assert "needs a tokenizer" in refused(capsys, "convert", folder, file.with_name("c.gguf"))
    assert sorted(file.parent.iterdir()) == [file, other] and file.read_bytes() == content
