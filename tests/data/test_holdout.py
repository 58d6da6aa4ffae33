"""Validation data is a sample of all the training data, with nothing in common with it."""

import json
import random

import pytest

import maxtrn
from helpers import TEXTS, refused, write_jsonl
from maxtrn.data.batching.examples import Examples
from maxtrn.data.loader import TrainingData
from token_data import corpus_of, documents_of
from tuning import write_rows

MISSING = ("N/A", "#N/A", "NULL", "NaN")


def prose(words, seed=0, letters="abcdefgh"):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(letters, k=rng.randint(2, 7))) for _ in range(words))


def texts_of(corpus, parts):
    if isinstance(parts[0].content, Examples):
        examples = parts[0].content
        return [corpus.tokenizer.decode(examples[index].tokens) for index in range(len(examples))]
    return [corpus.tokenizer.decode(ids) for ids in documents_of(parts)]


def test_a_small_file_is_trained_on_and_does_not_fill_the_validation(tmp_path):
    (tmp_path / "a.txt").write_text(prose(30_000))
    (tmp_path / "z.txt").write_text(small := prose(700, letters="XYZ"))
    corpus = corpus_of(tmp_path, "data.holdout=0.05")
    train, valid = ("".join(texts_of(corpus, parts)) for parts in (corpus.train, corpus.valid))
    assert len(valid) == pytest.approx(0.05 * len(train + valid), rel=0.2)
    assert sum(map(str.isupper, valid)) < 0.15 * len(valid)
    assert sum(map(str.isupper, train)) > 0.7 * sum(map(str.isupper, small))


def test_a_sorted_file_is_sampled_throughout(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [f"{number} {prose(9, number)}" for number in range(2000)])
    corpus = corpus_of(path, "data.holdout=0.1")
    quarters = [int(text.split()[0]) // 500 for text in texts_of(corpus, corpus.valid)]
    assert all(30 < quarters.count(quarter) < 70 for quarter in range(4))


@pytest.mark.parametrize("objective", ["lm", "sft", "dpo", "classify"])
def test_copies_and_shared_prompts_stay_on_one_side(objective, tmp_path):
    row = {
        "lm": lambda prompt, copy: {"text": prompt},
        "sft": lambda prompt, copy: {"prompt": prompt, "completion": f"Reply {copy}"},
        "dpo": lambda prompt, copy: {"prompt": prompt, "chosen": "Yes", "rejected": f"No {copy}"},
        "classify": lambda prompt, copy: {"text": prompt, "label": "ab"[len(prompt) % 2]},
    }[objective]
    rows = [row(f"<{number}>", copy) for copy in range(2) for number in range(200)]
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", rows), "data.holdout=0.1", f"train.objective={objective}")
    train, valid = (
        {text.split(">")[0].split("<")[-1] for text in texts_of(corpus, parts)}
        for parts in (corpus.train, corpus.valid)
    )
    assert not train & valid and len(train | valid) == 200 and 15 <= len(valid) <= 25


@pytest.mark.parametrize("objective", ["lm", "sft"])
def test_validation_data_that_is_a_copy_is_refused(objective, tmp_path, capsys):
    train = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    shuffled = tmp_path / "b.json"
    shuffled.write_text(json.dumps([{"text": text} for text in reversed(TEXTS)], indent=1))
    for valid in (train, shuffled):
        arguments = f"data.train={train}", f"data.valid={valid}", f"train.objective={objective}"
        assert "has the same content as the training data" in refused(capsys, "prepare", "base", *arguments)


@pytest.mark.parametrize("names", ["train.jsonl validation.jsonl test.jsonl", "train/a.jsonl dev/a.jsonl test/a.jsonl"])
def test_the_names_of_a_folders_files_tell_their_split(names, tmp_path):
    for name, text in zip(names.split(), ("Learn this.", "Score this.", "Keep this."), strict=True):
        write_jsonl(tmp_path / name, [text])
    corpus = corpus_of(tmp_path, f"data.valid={tmp_path}")
    assert [texts_of(corpus, parts) for parts in (corpus.train, corpus.valid)] == [["Learn this."], ["Score this."]]


def test_a_bpe_is_not_fitted_on_what_is_held_out(tmp_path):
    # Each document repeats a character of its own, so a merge of that character shows that the document was read.
    marks = [chr(0x4E00 + 64 * number) for number in range(40)]
    path = write_jsonl(tmp_path / "a.jsonl", [mark * 30 for mark in marks])
    corpus = corpus_of(path, "data.holdout=0.2", "data.tokenizer=bpe:600")
    held_out = {text[0] for text in texts_of(corpus, corpus.valid)}
    assert (
        len(held_out) > 4 and {mark for mark in marks if len(corpus.tokenizer.encode([mark * 30])[0]) >= 30} == held_out
    )


@pytest.mark.parametrize("documents", [1, 300])
def test_every_tokenizer_holds_out_the_same_text(documents, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [prose(30_000 // documents, seed) for seed in range(documents)])
    names = "bytes", "bpe:300", "bpe:900"
    corpora = [corpus_of(path, "data.holdout=0.05", f"data.tokenizer={name}") for name in names]
    first, *others = ("".join(texts_of(corpus, corpus.valid)) for corpus in corpora)
    assert len(first) > 5000 and others == [first, first]


def test_tokens_that_are_only_context_have_no_weight(tmp_path):
    ids = [256, *b"Q:ok", 257]
    rows = [{"input_ids": [*ids, 0, 0], "attention_mask": [1] * 6 + [0] * 2, "labels": [-100] * 3 + ids[3:] + [0, 0]}]
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", rows * 4), "data.seq_len=23", "data.batch_size=1")
    batch = TrainingData(corpus, corpus.config, 0).batch(0)
    assert batch["tokens"][0].tolist() == (ids * 4)[:23]
    assert batch["targets"][batch["weights"] > 0].tolist() == ids[3:] * 4


def test_running_text_may_spell_special_tokens_on_request(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a<|eos|>b"])
    assert documents_of(corpus_of(path).train) == [[256, *b"a<|eos|>b", 257]]
    assert documents_of(corpus_of(path, "data.special_tokens=true").train) == [[256, 97, 257, 98, 257]]


@pytest.mark.parametrize(
    ("table", "outcome"),
    [
        ("text,label\ngood,007\nbad,7\nmeh,07\n", ("007", "07", "7")),
        ("text,label\na,-1\nb,0\nc,1\n", ("-1", "0", "1")),
        ("text,label\na,0\nb,1\nc,2\nd,-1\n", "line 5: the label '-1' stands for a missing value"),
        ("text,label,note\nGreat,pos,\nSlow, dull,neg,\nAwful,neg,\n", "line 3: the row has 4 cells"),
        *((f"text,label\na,pos\nb,neg\nc,{blank}\n", "line 4: .*model.labels") for blank in MISSING),
    ],
)
def test_classes_are_as_written(table, outcome, tmp_path):
    (path := tmp_path / "a.csv").write_text(table)
    if isinstance(outcome, tuple):
        assert sorted(corpus_of(path, "train.objective=classify").labels) == list(outcome)
        return
    with pytest.raises(maxtrn.InputError, match=outcome):
        corpus_of(path, "train.objective=classify")
    if "model.labels" in outcome:
        labels = [line.split(",")[1] for line in table.splitlines()[1:]]
        given = json.dumps(labels if "pos" in labels else list(map(int, labels)))
        assert corpus_of(path, "train.objective=classify", f"model.labels={given}").labels == tuple(labels)
