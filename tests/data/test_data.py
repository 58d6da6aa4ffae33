import contextlib
import hashlib
import itertools
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxtrn
from helpers import TEXTS, assert_same, cli, refused, write_jsonl
from maxtrn.data.batching.packing import PackedRows
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import TrainingData, validation_batches
from maxtrn.data.streams import documents
from maxtrn.pretrained.resolving import resolve


def settings(*overrides):
    return resolve(maxtrn.load_config("base", overrides))


def training_data(*overrides):
    config = settings(*overrides)
    return TrainingData(prepare(config), config.data, config.run.seed)


def take(data, first_row, count):
    with contextlib.closing(data.batches(first_row)) as batches:
        return list(itertools.islice(batches, count))


@pytest.fixture
def shards(tmp_path):
    for index in range(4):
        write_jsonl(tmp_path / "data" / f"{index}.jsonl", TEXTS[index::4])
    return "prepare", "base", f"data.train={tmp_path}/data", f"data.cache_dir={tmp_path}/cache"


def test_cache_is_made_once_and_follows_content_and_tokenizer(shards, capsys, tmp_path):
    def made(*more):
        status, _, err = cli(capsys, *shards, *more)
        assert status == 0
        return err.count("Tokenising")

    assert (made(), made()) == (4, 0)
    path = tmp_path / "data" / "2.jsonl"
    stat = path.stat()
    path.write_text(path.read_text().replace("cat", "cow"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert made() == 1
    assert made("data.tokenizer=bpe:270") == 4
    (tmp_path / "data").rename(tmp_path / "moved")
    assert made(f"data.train={tmp_path}/moved") == 0
    for entry in (tmp_path / "cache").glob("*.tokens"):
        entry.write_bytes(entry.read_bytes()[8:])
    assert made(f"data.train={tmp_path}/moved") == 4


def test_preparation_restarts_at_the_file_that_failed(shards, capsys, tmp_path):
    (tmp_path / "data" / "2.jsonl").write_text('{"text": "a"}\n{oops')
    assert "2.jsonl, line 2" in refused(capsys, *shards)
    write_jsonl(tmp_path / "data" / "2.jsonl", ["mended"])
    assert cli(capsys, *shards)[2].count("Tokenising") == 2
    assert not list((tmp_path / "cache").glob("*partial"))


def test_shards_made_apart_add_up_to_the_whole_cache(shards, capsys, tmp_path):
    def entries(*folders):
        return {path.name: path.read_bytes() for name in folders for path in (tmp_path / name).glob("[!.]*")}

    cli(capsys, *shards, "data.tokenizer=bpe:280")
    for index in range(3):
        cli(capsys, *shards, "data.tokenizer=bpe:280", f"data.cache_dir={tmp_path}/{index}", "--shard", f"{index}/3")
    assert [len(entries(name)) for name in "012"] == [3, 2, 2]
    assert entries(*"012") == entries("cache")
    assert "from 0 to N - 1" in refused(capsys, *shards, "--shard", "3/3")


@given(st.lists(st.text("abé", min_size=1, max_size=12), min_size=1, max_size=6), st.integers(1, 9), st.booleans())
def test_packing_trains_on_each_token_once(texts, seq_len, across):
    corpus = prepare(settings("data.holdout=0"), texts)
    rows = PackedRows(corpus.train[0].content, corpus.tokenizer, seq_len, attend_across_documents=across)
    batch = rows.batch([rows[index] for index in range(len(rows))])
    trained = batch["weights"] == 1
    assert batch["targets"][trained].tolist() == [token for text in texts for token in (*text.encode(), 257)]
    assert batch["tokens"][trained].tolist() == [token for text in texts for token in (256, *text.encode())]
    assert (batch["segments"] >= 0).sum() == len(corpus.train[0].content) - 1
    assert batch["target_bytes"][trained].sum() == len("".join(texts).encode())
    for tokens, positions, segments in zip(batch["tokens"], batch["positions"], batch["segments"], strict=True):
        assert positions[0] == 0
        for at in range(1, (segments >= 0).sum()):
            restarts = tokens[at] == 256 and not across
            assert (positions[at], segments[at] != segments[at - 1]) == (
                0 if restarts else positions[at - 1] + 1,
                restarts,
            )


def test_held_out_slice_is_whole_documents_whatever_the_seed(shards, tmp_path):
    def texts(seed):
        corpus = prepare(settings(shards[2], "data.holdout=0.2", f"run.seed={seed}"))
        return [
            [corpus.tokenizer.decode(ids) for ids in documents(split[0].content, 7)]
            for split in (corpus.train, corpus.valid)
        ]

    train, valid = texts(0)
    assert sorted(train + valid) == sorted(TEXTS)
    assert 0.1 < len("".join(valid)) / len("".join(TEXTS)) <= 0.2
    assert texts(1) == [train, valid]


def test_each_epoch_has_every_row_in_a_new_order(corpus):
    overrides = f"data.train={corpus}", "data.seq_len=32", "data.batch_size=1"

    def order(data, epoch):
        return [batch["tokens"].tobytes() for batch in take(data, epoch * data.rows_per_epoch, data.rows_per_epoch)]

    data, reseeded = training_data(*overrides), training_data(*overrides, "run.seed=1")
    orders = [order(data, 0), order(data, 1), order(reseeded, 0)]
    assert len(set(orders[0])) == data.rows_per_epoch and len(set(map(tuple, orders))) == 3
    assert set(orders[0]) == set(orders[1]) == set(orders[2])


@pytest.mark.parametrize("workers", [1, 2])
def test_new_loader_continues_from_every_position(workers, tmp_path):
    """Fault 3 (google/grain#1178): a restored shuffle gave another order."""
    (tmp_path / "ten.txt").write_text("abcdefghijklmnopqrs")
    overrides = f"data.train={tmp_path}/ten.txt", "data.seq_len=2", "data.batch_size=1", "data.holdout=0"
    data = training_data(*overrides)
    assert data.rows_per_epoch == 10
    straight = take(data, 0, 15)
    config = settings(*overrides, f"data.workers={workers}", "data.prefetch=5")
    corpus = prepare(config)
    for position in range(11):
        restored = TrainingData(corpus, config.data, config.run.seed)
        assert_same(take(restored, position, 15 - position), straight[position:])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("overrides", "digests"),
    [
        ("data.train=a.jsonl", "ebbf20307c96612e b44baa12946b7bfd"),
        (
            "data.train=a.jsonl data.sampling=random data.attend_across_documents=true",
            "1ff65c809ea344bf 59a7d7d45077fd01",
        ),
        (
            "data.train=a.jsonl data.sampling=aligned data.learn_document_starts=true",
            "0439b8ba92666b81 02d7761617de8faf",
        ),
        ("data.train={'a.jsonl':3,'b.jsonl':1}", "6ef8b1b83e47fe25 d0c4a1fa236b6ba9"),
        (
            "data.train={'a.jsonl':3,'b.jsonl':1} data.final_mix={'a.jsonl':0} data.mix_rows=20",
            "9f7c20f96fd7b223 616b94ebe3fb77fb",
        ),
        ("data.train=a.jsonl train.objective=mlm", "aafcc5a1b4fb937f cfe9cc2e2a95ce87"),
        ("data.train=b.jsonl train.objective=sft data.seq_len=96", "28f1932cfdd9cebf 2d6455dca6682ab2"),
        ("data.train=b.jsonl train.objective=dpo data.seq_len=192", "8998ab7b3aff14ef 9149fe24c86c124d"),
    ],
)
def test_batches_are_those_of_earlier_releases(overrides, digests, version, tmp_path, monkeypatch):
    """A run resumes from its count of rows, so neither maxtrn nor a new grain may change what a row holds."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    write_jsonl(tmp_path / "b.jsonl", TEXTS[:9])
    if "objective=sft" in overrides or "objective=dpo" in overrides:
        rows = ({"prompt": text[:5], "chosen": text, "rejected": text[:3]} for text in TEXTS)
        (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = f"{overrides} data.version={version}"
    data = training_data("data.seq_len=24", "data.batch_size=32", "run.seed=7", *settings.split())
    arrays = [batch[name] for batch in (data.batch(0), data.batch(10**9)) for name in sorted(batch)]
    assert (
        hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16] == digests.split()[version - 1]
    )


@pytest.mark.parametrize(("size", "own_rows"), [(None, None), (3, None), (4, [1, 3])])
def test_batches_built_together_are_those_built_alone(size, own_rows, corpus):
    data, rows = training_data(f"data.train={corpus}", "data.seq_len=8", "data.batch_size=6"), size or 6
    with contextlib.closing(data.batches(5, size, own_rows)) as batches:
        for step, batch in enumerate(itertools.islice(batches, 20)):
            assert_same(batch, data.batch(5 + step * rows, own_rows or range(rows)))


def test_mix_follows_its_weights_in_training_and_validation(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 200)
    (tmp_path / "b.txt").write_text("b" * 3000)
    mix = json.dumps({f"{tmp_path}/a.txt": 3, f"{tmp_path}/b.txt": 1})
    (tmp_path / "a2.txt").write_text("a" * 201)
    (tmp_path / "b2.txt").write_text("b" * 3001)
    config = settings(
        f"data.train={mix}", f"data.valid={mix.replace('.txt', '2.txt')}", "data.seq_len=4", "data.batch_size=400"
    )
    corpus = prepare(config)
    tokens = TrainingData(corpus, config.data, 0).batch(0)["tokens"]
    assert (tokens == ord("a")).any(axis=1).sum() == 300
    batches = list(validation_batches(corpus.valid, corpus.tokenizer, config.data, 64))
    a, b = (sum(batch["weights"][batch["targets"] == ord(letter)].sum() for batch in batches) for letter in "ab")
    assert a / b == pytest.approx(3, rel=0.02)


def test_synthetic_rows_fill_the_vocabulary_and_have_no_bytes():
    data = training_data("data.train=synthetic", "model.vocab_size=50")
    batch = data.batch(10**12)
    assert set(batch["tokens"].flat) == set(range(50)) and not batch["target_bytes"].any()
    assert_same(take(data, 10**12, 1), [batch])


def test_token_ids_are_taken_as_given(tmp_path):
    (tmp_path / "ids.csv").write_text('input_ids\n"[70000, 2, 3]"\n4 5\n')
    batch = training_data(f"data.train={tmp_path}/ids.csv", "model.vocab_size=70001", "data.holdout=0").batch(0)
    assert batch["tokens"][0, :5].tolist() == [70000, 2, 3, 4, 5] and batch["weights"][0, :5].tolist() == [
        1,
        1,
        0,
        1,
        0,
    ]


def test_ids_suit_a_vocabulary_smaller_than_the_bytes_and_text_does_not(corpus, tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [49, 2, 3]}')
    batch = training_data(f"data.train={tmp_path}/ids.jsonl", "model.vocab_size=50", "data.holdout=0").batch(0)
    assert batch["tokens"][0, :3].tolist() == [49, 2, 3] and not batch["target_bytes"].any()
    with pytest.raises(maxtrn.InputError, match="token id 49 is beyond the vocabulary of 49"):
        training_data(f"data.train={tmp_path}/ids.jsonl", "model.vocab_size=49")
    with pytest.raises(maxtrn.InputError, match="ids up to 257"):
        training_data(f"data.train={corpus}", "model.vocab_size=50")


def test_rows_in_python_give_the_same_tokens_as_a_file(corpus):
    import datasets
    import pandas

    def tokens(rows):
        stream = prepare(settings(f"data.train={corpus}", "data.holdout=0"), rows).train[0].content
        return stream.read(0, len(stream)).tokens

    frame = pandas.DataFrame({"label": 0, "Text": [*TEXTS, None]}, index=range(5, 6 + len(TEXTS)))
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    forms = [TEXTS, iter(TEXTS), [{"text": text} for text in TEXTS], frame, frame["Text"], np.array(TEXTS)]
    for rows in [*forms, {"text": TEXTS}, [*TEXTS, np.nan], dataset, dataset.to_iterable_dataset()]:
        np.testing.assert_array_equal(tokens(rows), tokens(None))
    wrong = {"Pass one": datasets.DatasetDict(train=dataset), "must be a list": "a.txt", "'label'": frame[["label"]]}
    for words, rows in {**wrong, "is empty": []}.items():
        with pytest.raises(maxtrn.InputError, match=words):
            tokens(rows)
