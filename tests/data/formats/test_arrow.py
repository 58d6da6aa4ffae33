"""Folders that Hugging Face's datasets library has saved."""

import json

import datasets
import pyarrow
import pytest
from hypothesis import given, settings

from helpers import TEXTS, cli, refused, snapshot
from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.arrow import open_ids, read_rows
from maxtrn.errors import InputError
from token_data import corpus_of, damaged, documents_of

IDS = [[(number + place) % 100 for place in range(1 + number % 4)] for number in range(2500)]
EVEN = [[number % 100, 1, 2] for number in range(2500)]


def save(folder, columns, features=None, **options):
    datasets.Dataset.from_dict(columns, features and datasets.Features(features)).save_to_disk(folder, **options)
    return folder


@pytest.mark.parametrize(
    ("rows", "feature"),
    [
        (IDS, datasets.List(datasets.Value("int32"))),
        ([[], *IDS, []], datasets.LargeList(datasets.Value("int64"))),
        (EVEN, datasets.List(datasets.Value("uint16"), length=3)),
    ],
)
def test_ids_are_read_in_place(rows, feature, tmp_path):
    columns = {"labels": rows, "input_ids": rows}
    folder = save(tmp_path / "data", columns, dict.fromkeys(columns, feature), num_shards=2)
    (folder / "cache-0123.arrow").write_text("left by Dataset.map")
    before = snapshot(tmp_path)
    corpus = corpus_of(folder, f"data.cache_dir={tmp_path}/cache")
    assert documents_of(corpus.train, window=101) == [row for row in rows if row]
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("rows", "compression"), [(IDS, None), (IDS, "zstd"), ([None, *IDS], None)])
def test_arrow_file(rows, compression, tmp_path):
    table = pyarrow.table({"input_ids": rows})
    with pyarrow.ipc.new_file(
        tmp_path / "a.arrow", table.schema, options=pyarrow.ipc.IpcWriteOptions(compression=compression)
    ) as writer:
        writer.write_table(table, 700)
    assert documents_of(corpus_of(tmp_path / "a.arrow").train) == IDS


def test_text_and_splits(capsys, tmp_path):
    splits = {"test": TEXTS[:3], "train": TEXTS[3:30], "validation": TEXTS[30:]}
    made = {name: datasets.Dataset.from_dict({"id": range(len(text)), "text": text}) for name, text in splits.items()}
    datasets.DatasetDict(made).save_to_disk(tmp_path / "all")
    corpus = corpus_of(tmp_path / "all", f"data.valid={tmp_path}/all")
    decoded = [list(map(corpus.tokenizer.decode, documents_of(parts))) for parts in (corpus.train, corpus.valid)]
    assert decoded == [splits["train"], splits["validation"]]
    assert len(documents_of(corpus_of(tmp_path / "all/test").train)) == 3
    datasets.DatasetDict(a=made["test"], b=made["train"]).save_to_disk(tmp_path / "odd")
    assert "no split named train" in refused(capsys, "prepare", "base", f"data.train={tmp_path}/odd")


def test_replies(capsys, tmp_path):
    folder = save(tmp_path / "data", {"prompt": TEXTS[:9], "completion": TEXTS[9:18]})
    status, out, err = cli(capsys, "prepare", "base", f"data.train={folder}", "train.objective=sft", "--show", 1)
    assert status == 0, err
    assert TEXTS[9] in json.loads(out)["supervised"][0]


def test_padding_is_left_out(capsys, tmp_path):
    folder = save(tmp_path / "data", {"input_ids": [[256, 97, 0]] * 9, "attention_mask": [[1, 1, 0]] * 9})
    assert documents_of(corpus_of(folder).train) == [[256, 97]] * 9


def test_bad_folders(capsys, tmp_path):
    def message(*overrides):
        return refused(capsys, "prepare", "base", f"data.train={folder}", *overrides)

    folder = save(tmp_path / "data", {"input_ids": IDS}, num_shards=2)
    assert "Found: 'input_ids'" in message("data.text_field=body")
    last = folder / "data-00001-of-00002.arrow"
    last.write_bytes(last.read_bytes()[:-8])
    assert "has no end" in message()
    last.unlink()
    assert f"lacks '{last.name}'" in message()
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "../other.arrow"}]}))
    assert "plain names" in message()
    (folder / "state.json").unlink()
    assert "lacks state.json" in message()


@pytest.mark.parametrize("columns", [{"input_ids": IDS[:6]}, {"text": TEXTS[:3]}])
def test_damaged_file_is_refused_or_keeps_its_shape(columns, tmp_path):
    table, sink = pyarrow.table(columns), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    whole, path = sink.getvalue().to_pybytes(), tmp_path / "a.arrow"

    @settings(max_examples=100)
    @given(damaged(whole))
    def check(content):
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        try:
            if stream := open_ids(path, DataConfig()):
                tokens, starts = stream.read(0, len(stream))
                assert (len(tokens), starts[0], starts.max() < len(tokens)) == (len(stream), 0, True)
            assert len(list(read_rows(path, DataConfig(), None))) <= len(table)
        except InputError as error:
            assert "a.arrow" in str(error)
        else:
            assert len(content) == len(whole)

    check()
