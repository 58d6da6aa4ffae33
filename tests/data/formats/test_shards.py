"""An organiser's tokenizer and shards, as nanochat, autoresearch and modded-nanogpt make them."""

import dataclasses
import json
import math
import os
import pickle

import jax
import numpy as np
import pyarrow.parquet
import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken._educational import bpe_train

import maxtrn
from helpers import TEXTS, cli, refused, snapshot, tiny
from maxtrn.config.schema import DataConfig
from maxtrn.data.loader import validation_batches
from maxtrn.errors import InputError
from maxtrn.tokenizers.loading import read_tokenizer
from token_data import corpus_of, damaged, documents_of

# Possessive quantifiers and `$`, which two libraries of regular expressions read differently.
TAIL = r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
PATTERNS = [
    rf"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{{L}}\p{{N}}]?+\p{{L}}+|{part}{TAIL}"
    for part in (r"\p{N}{1,2}", r"\p{N}{1,3}+|\s++$")
]
PATTERNS.append(r"[a-z]{1,2}+|[a-z ]+$|[$^]|\s|\S")
AWKWARD = "It'S 1234567 cats'  naïve \r\n\n\tHTTP 🙂 <|bos|> <|reserved_0|> $^ the river\n  the cat  "
SPECIAL = {"nanochat": ["<|bos|>", "<|user_start|>"], "autoresearch": [f"<|reserved_{i}|>" for i in range(4)]}


@pytest.fixture(scope="module")
def ranks():
    return bpe_train(" ".join(TEXTS[:12]) + AWKWARD * 3, 330, r" ?\w+|\s+|\S", visualise=None)


def saved(folder, ranks, special=SPECIAL["autoresearch"], pattern=PATTERNS[0]):
    special = {name: len(ranks) + index for index, name in enumerate(special)}
    encoding = tiktoken.Encoding("rustbpe", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.pkl").write_bytes(pickle.dumps(encoding))
    return encoding


def shard(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())
    return path


def first_row(corpus, seq_len):
    return next(validation_batches(corpus.train, corpus.tokenizer, DataConfig(seq_len=seq_len), 1))


def parquet(path, texts):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, compression="zstd", row_group_size=8)
    return path


@pytest.mark.parametrize("pattern", PATTERNS)
def test_pickle_gives_tiktokens_ids_and_bytes(pattern, ranks, tmp_path):
    oracle, ours = saved(tmp_path, ranks, pattern=pattern), read_tokenizer(str(tmp_path))
    assert ours.token_bytes.tolist() == [*map(len, ranks), 0, 0, 0, 0]

    @given(st.text() | st.text("the cat'S12 \n\r") | st.just(AWKWARD))
    def check(text):
        assert ours.encode([text])[0].tolist() == oracle.encode_ordinary(text)

    check()
    assert ours.encode([AWKWARD])[0].tolist() == oracle.encode_ordinary(AWKWARD)


@pytest.mark.parametrize("organiser", SPECIAL)
def test_documents_are_bos_and_text(organiser, ranks, tmp_path):
    oracle, texts = saved(tmp_path / "tokenizer", ranks, SPECIAL[organiser]), [AWKWARD, *TEXTS]
    parquet(tmp_path / "data/shard_00000.parquet", texts[:30])
    parquet(tmp_path / "data/shard_06542.parquet", texts[30:])
    (tmp_path / "data/shard_00001.parquet.tmp").write_bytes(b"PAR1")
    corpus = corpus_of(
        tmp_path / "data",
        f"data.valid={tmp_path}/data/shard_06542.parquet",
        f"data.tokenizer={tmp_path}/tokenizer/tokenizer.pkl",
    )
    expected = [[oracle.encode_single_token(SPECIAL[organiser][0]), *oracle.encode_ordinary(text)] for text in texts]
    assert (documents_of(corpus.train), documents_of(corpus.valid)) == (expected[:30], expected[30:])
    assert corpus.vocab_size == oracle.n_vocab
    assert first_row(corpus, 200)["weights"].all()  # With each BOS, as an end.


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_pickles(ranks, corpus, capsys, tmp_path):
    def message(content):
        (tmp_path / "tokenizer.pkl").write_bytes(content)
        return refused(capsys, "prepare", "base", f"data.train={corpus}", f"data.tokenizer={tmp_path}")

    whole = pickle.dumps(saved(tmp_path, ranks))
    assert "mkdir" in message(pickle.dumps(Trap(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()
    assert "cut short" in message(whole[:-40])
    assert "not a pickled tiktoken Encoding" in message(pickle.dumps({"a": 1}))
    assert "only the name" in message(b"\x80\x02ctiktoken.core\nEncoding\n)\x81Vgpt2\nb.")

    @given(damaged(whole))
    def check(content):
        (tmp_path / "tokenizer.pkl").write_bytes(content)
        try:
            tokenizer = read_tokenizer(str(tmp_path))
        except InputError:
            return
        assert tokenizer.decode(tokenizer.encode([AWKWARD])[0]) == AWKWARD

    check()


@pytest.mark.parametrize(("header", "opener"), [((20240520, 1, "<u2"), 50256), ((20240801, 7, "<u4"), 128000)])
def test_document_goes_on_into_the_next_shard(header, opener, tmp_path):
    shard(tmp_path / "data/web_train_000001.bin", [opener, 1, 2, opener, 3], *header)
    shard(tmp_path / "data/web_train_000002.bin", [4, opener, 40000], *header)
    valid = shard(tmp_path / "data/web_val_000000.bin", [opener, 9, 8], *header)
    cache = f"data.cache_dir={tmp_path}/cache"
    corpus = corpus_of(tmp_path / "data", f"data.valid={valid}", f"model.vocab_size={opener + 48}", cache)
    assert documents_of(corpus.train) == [[opener, 1, 2], [opener, 3, 4], [opener, 40000]]
    assert documents_of(corpus.valid) == [[opener, 9, 8]]
    assert not (tmp_path / "cache").exists()


def test_bare_ids_are_read_only_when_asked_for(capsys, tmp_path):
    np.array([5, 0, 64, 7], "<u2").tofile(path := tmp_path / "train.bin")
    assert "data.format=tokens" in refused(capsys, "prepare", "base", f"data.train={path}")
    corpus = corpus_of(path, "data.format=tokens", "model.vocab_size=65")
    assert documents_of(corpus.train) == [[5, 0, 64, 7]]
    assert not first_row(corpus, 3)["target_bytes"].any()


def test_bad_shards(capsys, tmp_path):
    def message(path, *overrides):
        return refused(capsys, "prepare", "base", f"data.train={path}", *overrides)

    path = shard(tmp_path / "a.bin", [1, 2, 50256, 3])
    assert "a.bin, token 2: the token id 50256 is beyond the vocabulary of 258" in message(path)
    assert "already holds" in message(path, "data.tokenizer=bpe:300")
    assert "token ids alone" in message(path, "train.objective=sft")
    (tmp_path / "b.bin").touch()
    assert "'b.bin'" in message(tmp_path)
    os.truncate(path, 1030)
    assert "counts 4 tokens" in message(path)
    assert "version 2" in message(shard(path, [1, 2], version=2))


@pytest.mark.slow
def test_run_is_scored_as_the_organiser_scores_it(config, ranks, capsys, tmp_path):
    oracle, texts = saved(tmp_path / "tokenizer", ranks), [*TEXTS[:3], "naïve 🙂😀"]
    bos = oracle.encode_single_token("<|reserved_0|>")
    ids = [token for text in texts for token in (bos, *oracle.encode_ordinary(text))]
    files = parquet(tmp_path / "data/valid.parquet", texts), shard(tmp_path / "data/valid.bin", ids)
    before = snapshot(tmp_path / "data")
    settings = config(f"data.train={files[1]}", f"data.tokenizer={tmp_path}/tokenizer", "train.steps=3")
    settings.data.attend_across_documents, settings.data.holdout = True, 0.0
    maxtrn.Trainer(settings).fit()

    logs = np.asarray(jax.nn.log_softmax(maxtrn.load(settings.run.dir).logits([ids[:-1]])[0]))
    text = [(place, token) for place, token in enumerate(ids[1:]) if token != bos]
    nats = -sum(logs[place, token] for place, token in text)
    expected = nats / math.log(2) / sum(len(oracle.decode_single_token_bytes(token)) for _, token in text)
    loss = -logs[range(len(logs)), ids[1:]].mean()  # Unlike bits per byte, it counts each BOS.
    for file in files:
        status, out, err = cli(capsys, "eval", settings.run.dir, "--data", file, "--seq-len", len(ids), "--json")
        assert status == 0, err
        scores = json.loads(out)
        assert (scores["bpb"], scores["loss"]) == pytest.approx((expected, loss), rel=1e-5)
    assert snapshot(tmp_path / "data") == before

    assert cli(capsys, "convert", settings.run.dir, tmp_path / "export")[0] == 0
    exported = corpus_of(files[0], f"data.tokenizer={tmp_path}/export")
    assert np.concatenate(documents_of(exported.train)).tolist() == ids


@pytest.mark.slow
def test_ids_train_and_score_with_no_tokenizer(capsys, tmp_path):
    data = shard(tmp_path / "a.bin", np.arange(600) % 50)
    overrides = *tiny(data, tmp_path / "run"), "model.vocab_size=50", "train.steps=2", "train.sample_tokens=4"
    status, out, err = cli(capsys, "train", "base", *overrides)
    assert (status, "Sample" in out, "Bits per byte" in out) == (0, False, False), err
    model = dataclasses.replace(maxtrn.load(tmp_path / "run"), tokenizer=None)
    scores = model.evaluate(data)
    assert (scores["tokens"], scores["bpb"], scores["loss"] < math.log(50) + 0.1) == (599, None, True)
