"""Megatron's .bin and .idx, against files that Megatron wrote and against the layout that it documents."""

import json
import os
import shlex
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maxtrn
from helpers import TEXTS, cli, learning, refused, sample_path, snapshot, write_jsonl
from maxtrn.data import disk, megatron_writer
from maxtrn.data.formats.megatron import IndexedTokens
from maxtrn.data.loader import TrainingData
from maxtrn.data.streams import DataChangedError
from maxtrn.errors import InputError
from maxtrn.pretrained.resolving import resolve
from token_data import corpus_of, damaged, documents_of

DOCUMENTS = [[(7 * number + place) % 100 for place in range(2 + number % 5)] for number in range(50)]
WIDE = "model.vocab_size=200000"


def write_index(prefix, lengths, code=8, width=2, marks=None):
    lengths = np.array(lengths, "<i8")
    marks = np.array(range(len(lengths) + 1) if marks is None else marks, "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(marks))
    arrays = lengths.astype("<i4"), (lengths.cumsum() - lengths) * width, marks
    with open(f"{prefix}.idx", "wb") as file:
        file.write(header + b"".join(array.tobytes() for array in arrays))


def write_pair(prefix, sequences=DOCUMENTS, code=8, dtype="<u2", marks=None):
    prefix.parent.mkdir(exist_ok=True)
    write_index(prefix, list(map(len, sequences)), code, np.dtype(dtype).itemsize, marks)
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(f"{prefix}.bin")
    return prefix


@pytest.mark.parametrize("name", ["uint16_text_document", "int32_text_document"])
def test_megatrons_own_files_are_read_and_written(name, capsys, tmp_path):
    folder = sample_path("megatron/indexed")
    expected = json.loads((folder / "expected.json").read_text())[name]["documents"]
    for end in ("", ".bin", ".idx", ".*"):
        assert documents_of(corpus_of(folder / f"{name}{end}", WIDE).train) == expected
    (tmp_path / "ids.jsonl").write_text("\n".join(map(json.dumps, expected)))
    size = "model.vocab_size=65499" if name.startswith("uint16") else WIDE
    assert cli(capsys, "prepare", "base", f"data.train={tmp_path}/ids.jsonl", size, "--output", tmp_path / "a")[0] == 0
    for end in (".bin", ".idx"):
        assert (tmp_path / f"a{end}").read_bytes() == (folder / f"{name}{end}").read_bytes()


@pytest.mark.parametrize(
    ("code", "dtype"), [*enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1), (7, "<f8")]
)
def test_every_type(code, dtype, tmp_path):
    assert documents_of(corpus_of(write_pair(tmp_path / "v1.2", DOCUMENTS, code, dtype)).train) == DOCUMENTS


def test_any_range_of_documents_of_several_sequences_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_BLOCK", 2)  # So that these few are searched as millions are.
    monkeypatch.setattr(disk, "_MAX_PROBES", 8)

    @given(st.lists(st.lists(st.lists(st.integers(0, 99), max_size=3), max_size=3), max_size=30), st.data())
    def check(nested, data):
        nested = [*nested, [[1]], []]
        sequences = [sequence for document in nested for sequence in document]
        write_pair(tmp_path / "a", sequences, marks=np.cumsum([0, *map(len, nested)]))
        tokens = [token for sequence in sequences for token in sequence]
        starts = set(np.cumsum([0, *(sum(map(len, document)) for document in nested)]).tolist())
        stream = IndexedTokens(tmp_path / "a.bin")
        for _ in range(3):  # A later search starts from the probes of those before it.
            start = data.draw(st.integers(0, len(tokens) - 1))
            stop = data.draw(st.integers(start + 1, len(tokens)))
            run = stream.read(start, stop)
            assert run.tokens.tolist() == tokens[start:stop]
            assert run.starts.tolist() == [at - start for at in range(start, stop) if at in starts]

    check()


def test_damaged_index_is_refused_or_gives_the_same_tokens(tmp_path):
    write_pair(tmp_path / "a", DOCUMENTS[:6])
    whole, tokens = (tmp_path / "a.idx").read_bytes(), np.concatenate(DOCUMENTS[:6]).tolist()

    @settings(max_examples=200)
    @given(damaged(whole))
    def check(content):
        (tmp_path / "a.idx").write_bytes(content)
        try:
            stream = IndexedTokens(tmp_path / "a.bin")
        except InputError as error:
            assert "a.idx" in str(error)
        else:
            assert len(content) >= len(whole)
            assert stream.read(0, len(stream)).tokens.tolist() == tokens

    check()


def test_bad_pairs(capsys, tmp_path):
    def message(name, *overrides):
        return refused(capsys, "prepare", "base", f"data.train={name}", *overrides)

    prefix = write_pair(tmp_path / "a", [[1, 2], [3, -4]], 4, "<i4")
    assert "a.bin, token 3: -4 is no token id" in message(prefix)
    assert "1.5 is no token id" in message(write_pair(prefix, [[1, 1.5]], 7, "<f4"))
    assert "is empty" in message(write_pair(prefix, []))
    write_pair(prefix)
    assert "beyond the vocabulary of 50" in message(prefix, "model.vocab_size=50")
    assert "969,30,1" in message(prefix, "data.split=90,-5")
    assert "nothing of" in message(prefix, "data.split=1,999")
    assert "not a blend" in message(f"0.3 {prefix} 0.7")
    assert "not a blend" in message(f"0 {prefix} 1 {prefix}")
    assert f"{prefix}x does not exist" in message(f"1 {prefix} 2 {prefix}x")
    assert "b_text_document?" in message(write_pair(tmp_path / "x/b_text_document").with_name("b"))
    assert "is a folder" in message(prefix, "--output", f"{tmp_path}/new/")
    shutil.rmtree(tmp_path / "x")
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert "data.format=megatron" in message(tmp_path)
    assert documents_of(corpus_of(tmp_path, "data.format=megatron").train) == DOCUMENTS
    os.truncate(tmp_path / "a.bin", 100)
    assert "has 100 bytes, but a.idx counts 400" in message(prefix)
    (tmp_path / "a.bin").unlink()
    assert "a.bin is missing" in message(prefix)


def test_blends(tmp_path):
    a, b = write_pair(tmp_path / "a", DOCUMENTS[:20]), write_pair(tmp_path / "b c", DOCUMENTS[20:])
    (a / "cache").mkdir(parents=True)  # As Megatron leaves it.
    (a / "cache/description.txt").write_text("{}")
    quoted = shlex.quote(str(b))
    for mix in (f"0.3 {a}\n0.7 {quoted}", json.dumps({str(a): 0.3, str(b): 0.7}), ["0.3", str(a), "0.7", str(b)]):
        parts = corpus_of(mix).train
        assert ([part.weight for part in parts], documents_of(parts)) == ([0.3, 0.7], DOCUMENTS)
    (tmp_path / "meta.json").write_text("{}")
    for both in (f"{a} {quoted}", tmp_path):
        parts = corpus_of(both).train
        assert (len(parts), documents_of(parts)) == (1, DOCUMENTS)


@pytest.mark.parametrize(
    ("split", "first", "second"), [("969,30,1", 48, 50), ("80, 10, 10", 40, 45), ("9/1", 45, 50), ("100,0,0", 50, 50)]
)
def test_split_is_by_the_sequences_of_each_prefix(split, first, second, tmp_path):
    a, b = write_pair(tmp_path / "a"), write_pair(tmp_path / "b", other := DOCUMENTS[::-1])
    for names in (f"{a} {b}", f"1 {a} 3 {b}"):
        corpus = corpus_of(names, f"data.split={split}", "data.holdout=0.05")
        assert documents_of(corpus.train) == DOCUMENTS[:first] + other[:first]
        assert documents_of(corpus.valid) == DOCUMENTS[first:second] + other[first:second]


def test_split_of_text_and_of_replies(tmp_path):
    texts = [f"text {number:03}" for number in range(100)]
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", texts), "data.split=80,15,5")
    decoded = [list(map(corpus.tokenizer.decode, documents_of(parts))) for parts in (corpus.train, corpus.valid)]
    assert decoded == [texts[:80], texts[80:95]]
    (tmp_path / "b.jsonl").write_text("\n".join(json.dumps({"prompt": "Say", "completion": text}) for text in texts))
    corpus = corpus_of(tmp_path / "b.jsonl", "data.split=80,15,5", "train.objective=sft")
    train, valid = (set(parts[0].content.chosen) for parts in (corpus.train, corpus.valid))
    assert (len(train), len(valid), train & valid) == (80, 15, set())


def test_prepare_writes_what_it_would_train_on(corpus, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(megatron_writer, "_WINDOW", 4)
    monkeypatch.setattr(megatron_writer, "_LONGEST", 8)
    other, valid = write_jsonl(tmp_path / "b.jsonl", TEXTS[:9]), write_jsonl(tmp_path / "c.jsonl", TEXTS[9:12])
    mix, rest = f"1 {corpus} 3 {other}", (f"data.valid={valid}", "data.tokenizer=bpe:270")
    command = "prepare", "base", f"data.train={mix}", *rest, "--output", tmp_path / "my out/a"
    status, out, err = cli(capsys, *command)
    assert status == 0, err
    train, *written = shlex.split(out.split("Written: ")[1].splitlines()[0])
    ours, theirs = corpus_of(train.removeprefix("data.train="), *written), corpus_of(mix, *rest)
    assert documents_of([*ours.train, *ours.valid]) == documents_of([*theirs.train, *theirs.valid])
    assert ([part.weight for part in ours.train], ours.tokenizer.fingerprint) == ([1, 3], theirs.tokenizer.fingerprint)
    assert IndexedTokens(tmp_path / "my out/a_0.bin").sequences > len(TEXTS)
    before = snapshot(tmp_path)
    assert "never overwritten" in refused(capsys, *command)
    assert snapshot(tmp_path) == before


def test_resume_follows_moved_data_and_refuses_changed_data(config, corpus, capsys, tmp_path):
    # Ids that are read in place are held out in another way than text.
    straight = maxtrn.Trainer(config("data.holdout=0", f"run.dir={tmp_path}/straight"))
    straight.fit()
    assert cli(capsys, "prepare", "base", f"data.train={corpus}", "--output", tmp_path / "old/a")[0] == 0
    before = snapshot(tmp_path / "old")
    trainer = maxtrn.Trainer(config(f"data.train={tmp_path}/old/a", "data.holdout=0", "checkpoint.every=5"))
    for _ in zip(range(6), steps := trainer.steps(), strict=False):
        pass
    steps.close()
    assert snapshot(tmp_path / "old") == before
    (tmp_path / "old").rename(tmp_path / "new")
    moved = config(f"data.train={tmp_path}/new/a.idx", "data.holdout=0")
    maxtrn.Trainer(moved).fit()
    assert learning(moved.run.dir) == learning(straight.config.run.dir)
    with open(tmp_path / "new/a.bin", "r+b") as file:
        os.pwrite(file.fileno(), b"\1", 100)
    with pytest.raises(InputError, match="another model, data"):
        maxtrn.Trainer(moved).fit()


def sparse_pair(prefix, sequences, length):
    write_index(prefix, np.full(sequences, length), marks=np.arange(sequences + 1))
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * sequences * length)
    return prefix


def put(path, offset, numbers, dtype):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), np.array(numbers, dtype).tobytes(), offset)


def test_hundred_billion_tokens_open_at_once_in_flat_memory(tmp_path):
    prefix = sparse_pair(tmp_path / "a", 2_000_000, 50_000)
    put(f"{prefix}.bin", 2 * (7 * 10**10 - 2), [1, 2, 3, 4], "<u2")
    config = resolve(maxtrn.load_config("base", [f"data.train={prefix}", "data.split=969,30,1"]))
    tracemalloc.start()
    corpus = corpus_of(prefix, "data.split=969,30,1")
    batch = TrainingData(corpus, config.data, seed=0).batch(first_row=10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 2**22, batch["tokens"].shape[0]) == (True, config.data.batch_size)
    assert (len(corpus.train[0].content), len(corpus.valid[0].content)) == (969 * 10**8, config.data.holdout_max_tokens)
    run = corpus.train[0].content.read(7 * 10**10 - 3, 7 * 10**10 + 3)
    assert (run.tokens.tolist(), run.starts.tolist()) == ([0, 1, 2, 3, 4, 0], [3])

    # What the sample at the start passes over is caught when it is read.
    put(f"{prefix}.bin", 2 * 10**10, [999], "<u2")
    put(f"{prefix}.idx", 34 + 4 * 1_400_000, [49_999], "<i4")
    put(f"{prefix}.idx", 34 + 12 * 2_000_000 + 8 * 600_000, [2**40], "<i8")
    stream = corpus_of(prefix).train[0].content
    with pytest.raises(InputError, match="document 600,000 is out of order"):
        stream.read(3 * 10**10, 3 * 10**10 + 5)
    with pytest.raises(InputError, match="token 10,000,000,000: the token id 999"):
        stream.read(10**10 - 5, 10**10 + 5)
    with pytest.raises(InputError, match="sequence 1,400,001"):
        stream.read(7 * 10**10, 7 * 10**10 + 5)
    os.truncate(f"{prefix}.bin", 2**33)
    with pytest.raises(DataChangedError, match="was changed"):
        stream.read(2**32 - 5, 2**32 + 5)


def test_offsets_past_32_bits_are_exact_and_wrapped_ones_are_refused(tmp_path):
    def opened(second):
        head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 2, 3)
        (tmp_path / "a.idx").write_bytes(head + struct.pack("<2i2q3q", 2**31 - 100, 123, 0, second, 0, 1, 2))
        return IndexedTokens(tmp_path / "a.bin")

    (tmp_path / "a.bin").touch()
    put(tmp_path / "a.bin", 8_589_934_192, range(123), "<i4")
    stream = opened(8_589_934_192)
    run = stream.read(stream.sequence_start(1) - 1, len(stream))
    assert (stream.sequence_start(1), run.tokens.tolist(), run.starts.tolist()) == (2**31 - 100, [0, *range(123)], [1])
    for wrong in (-400, 8_589_934_192 % 2**32, 2**40):
        with pytest.raises(InputError, match="damaged"):
            opened(wrong)
