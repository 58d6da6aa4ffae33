import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from helpers import cli, refused, write_jsonl
from maxtrn.config.schema import DataConfig
from maxtrn.data.formats import json_rows, records
from maxtrn.data.formats.csv_rows import parse_documents

TEXTS = ['He said "oui", twice; then left.', "Zwei\nZeilen – naïve 🙂", "<|eos|> is only text"]  # noqa: RUF001
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


CELLS = [["id", "text"], *enumerate(TEXTS)]
SAVED_AS = {
    "clean.jsonl": JSONL,
    "mark.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no end.JSONL": JSONL.rstrip(),
    "capital.jsonl": JSONL.replace('"text"', '"Text"'),
    "null.jsonl": JSONL + '{"text": null}\n{"text": ""}\n',
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked utf16.jsonl": JSONL.encode("utf-16-be"),
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "lines.json": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "gzip unnamed.jsonl": gzip.compress(JSONL.encode("utf-16")),
    "frames.jsonl.zst": zstandard.compress(JSONL[:20].encode()) + zstandard.compress(JSONL[20:].encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "clean [1].csv": table(CELLS),
    "excel.csv": "\ufeff" + table(CELLS).replace("\n", "\r\n"),
    "semicolons.csv": table(CELLS, delimiter=";"),
    "declared.csv": "sep=|\n" + table(CELLS, delimiter="|"),
    "title.csv": "Export of text, March,\n,\n" + table([["ID", " Text "], *CELLS[1:], ["", ""]]),
    "title named text.csv": "Text\n\n" + table(CELLS),
    "title with commas.csv": "Export: id, text, label\n" + table(CELLS, delimiter=";"),
    "dated.csv": "Exported,2024-03-01\n" + table(CELLS),
    "one column.csv": table([["text"], *([text] for text in TEXTS)], delimiter=";"),
    "joined.csv": table(CELLS[:2]) + table([["ID", "Text"], CELLS[2]]) + '\ufeff"id","text"\n' + table(CELLS[3:]),
    "a.jsonlines": JSONL,
    "quoted.tsv": table(CELLS, delimiter="\t").encode("utf-16"),
    "a.parquet": parquet(ROWS),
    "a.parquet.gz": gzip.compress(parquet(ROWS)),
}


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def shown(capsys, path, *overrides):
    status, out, err = cli(capsys, "prepare", "base", f"data.train={path}", *overrides, "--show", 99)
    assert status == 0, err
    rows = [json.loads(line) for line in out.splitlines()]
    assert all(row["supervised"] == [row["text"]] for row in rows)
    return [row["text"] for row in rows]


@pytest.mark.parametrize("name", SAVED_AS)
def test_file_as_people_save_it(name, capsys, tmp_path):
    assert shown(capsys, write(tmp_path, name, SAVED_AS[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_text_file_is_one_document(encoding, capsys, tmp_path):
    assert shown(capsys, write(tmp_path, "a.txt", "one\r\n\r\ntwo é\r\n".encode(encoding))) == ["one\n\ntwo é\n"]


def test_rows_that_look_like_something_else(capsys, tmp_path):
    assert shown(capsys, write(tmp_path, "a.csv", "text\nHello, text, me\nsecond\n")) == ["Hello, text, me", "second"]
    assert shown(capsys, write(tmp_path, "ids.jsonl", "[256, 97, 257]\n[256, 98, 257]\n")) == ["a", "b"]
    path = write(tmp_path, "a.tsv", 'id\ttext\n1\t"I am going\n2\tplain\n3\tthat is all."\n4\tlast\n')
    assert "2 rows if its quotes enclose cells" in cli(capsys, "prepare", "base", f"data.train={path}")[2]


def test_a_lone_column_may_have_a_text_that_equals_its_name(capsys, tmp_path):
    assert shown(capsys, write(tmp_path, "a.csv", "text\nfirst\ntext\nlast\n")) == ["first", "text", "last"]


def test_one_file_in_another_encoding_is_to_be_converted(capsys, tmp_path):
    write(tmp_path, "a.txt", "café")
    write(tmp_path, "b.txt", "café".encode("cp1252"))
    message = refused(capsys, "prepare", "base", f"data.train={tmp_path}")
    assert "b.txt" in message and "Convert this file" in message and "data.encoding" not in message


def test_a_parquet_row_over_the_limit_is_refused_before_it_is_unpacked(capsys, tmp_path):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 200, ["x" * (records.MAX_RECORD_CHARS + 1)])
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, compression="zstd", store_schema=False)
    pool = pyarrow.proxy_memory_pool(usual := pyarrow.default_memory_pool())
    pyarrow.set_memory_pool(pool)
    try:
        assert "over the limit" in refused(capsys, "prepare", "base", f"data.train={path}")
    finally:
        pyarrow.set_memory_pool(usual)
    assert pool.max_memory() < 20 * records.MAX_RECORD_CHARS


def test_messages_give_the_real_cause(capsys, tmp_path):
    path = write(tmp_path, "a.txt", "Some text.")
    assert "train.objective=lm" in refused(capsys, "prepare", "base", f"data.train={path}", "train.objective=sft")
    assert "too large" in refused(capsys, "prepare", "base", "data.tokenizer=bpe:10000000")


@pytest.mark.parametrize("name", ["clean.jsonl", "excel.csv", "a.parquet"])
def test_other_columns_are_listed(name, capsys, tmp_path):
    arguments = f"data.train={write(tmp_path, name, SAVED_AS[name])}", "data.holdout=0"
    assert "Columns that are not read: 'id'\n" in cli(capsys, "prepare", "base", *arguments)[2]


def test_stray_nul_is_text(capsys, tmp_path):
    assert shown(capsys, write(tmp_path, "a.csv", "text,id\nsome text with a\0stray byte,1\n")) == [
        "some text with a\0stray byte"
    ]


def test_unquoted_tabs_named_field_and_encoding(capsys, tmp_path):
    path = write(tmp_path, "a.tsv", 'body\tn\n"Olé" he said\t1\n5" nail\t2\n'.encode("cp1252"))
    assert shown(capsys, path, "data.text_field=Body", "data.encoding=cp1252") == ['"Olé" he said', '5" nail']


DEEP = '{"text": "a", "x": ' + "[" * 64 + "]" * 64 + "}"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
BROKEN = {
    "empty.txt": ("", "is empty"),
    "blank.jsonl": ("\n\n", "is empty"),
    "header only.csv": ("text,id\n", "is empty"),
    "row.jsonl": (JSONL + '\n{"text": "cut\n' + JSONL, "line 5: the row is not valid JSON"),
    "last row.jsonl": (JSONL + '{"text": "a"', "line 4: the row is not valid JSON"),
    "unclosed.json": (json.dumps(ROWS)[:-1], "cut short"),
    "columns.jsonl": ('{"body": "a", "id": 1}', "no 'text' column. Found: 'body', 'id'"),
    "later.jsonl": (JSONL + '{"body": "a"}', "line 4: there is no 'text' column"),
    "number.jsonl": ('{"text": 5}', "line 1: expected text"),
    "twice.csv": ("TEXT,Text\na,b\n", "could each be the text"),
    "columns.csv": ("Report\nbody;id\na;1\n", "Found: 'body', 'id'"),
    "kinds.csv": ("id,type,body\n1,image,a cat\n2,text,hello\n3,text,fine\n", "Found: 'id', 'type', 'body'"),
    "columns.parquet": (parquet([{"body": "a"}]), "Found: 'body'"),
    "wide.csv": ('text,id\n"a\nb",1\nc,d,2\n', "line 4: the row has 3 cells"),
    "quote.csv": ('text,id\na,1\n"b,2\nc,3\n', "line 3: a quote"),
    "latin.txt": (b"fine\n" * 5000 + b"caf\xe9\n", "line 5001: the bytes are not utf-8"),
    "half.jsonl": ('{"text": "a\\ud83d"}', "line 1: the text has"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cut short"),
    "cut.jsonl.zst": (zstandard.compress(JSONL.encode())[:-4], "cut short"),
    "cut.parquet": (parquet(ROWS)[:-9], "not a whole Parquet file"),
    "sheet.xlsx": (b"PK\x03\x04\x14\0\0\0" + bytes(range(256)), "not a text file"),
    "deep.jsonl": (DEEP, "more than 64 levels"),
    "deeper.jsonl": ('{"x":' * 100_000, "more than 64 levels"),
    "ids.jsonl": ('{"input_ids": [1, 2]}\n{"input_ids": [3, 258]}', "line 2: the token id 258 is beyond"),
    "negative.jsonl": ('{"input_ids": [1, -100]}', "token id -100"),
    "reordered.csv": ("id,text\n1,good\ntext,id\nbad,2\n", "line 3: a second header"),
    "shifted.csv": ("id,text,\n1,Slow, dull\n2,fine,\n", "line 2: the row has text under no column"),
    "commas.csv": ("text,id\n" + "," * 2**20, "16,384 cells"),
    **{f"pointer.{suffix}": (LFS_POINTER, "Git LFS") for suffix in ("txt", "jsonl", "csv", "parquet", "jsonl.gz")},
    "zeros.txt": ("A line of text.\n" * 800 + "\0" * 50_000, "NUL"),
    "zeros.jsonl": (JSONL * 200 + "\0" * 50_000, "line 601"),
    "train.gz": (gzip.compress(JSONL.encode()), "data.format"),
    "rows.jsonl.1": (JSONL, "data.format"),
    "repeated key.jsonl": ('{"text":"first","text":"second"}', "'text'"),
    "repeated key.json": ('[{"text":"first","text":"second"}]', "'text'"),
    "mixed.jsonl": ('{"input_ids": [1, 2]}\n{"text": "a"}', "line 2: text and token ids are mixed"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_file_is_named_with_its_cause(name, capsys, tmp_path):
    content, words = BROKEN[name]
    message = refused(capsys, "prepare", "base", f"data.train={write(tmp_path, name, content)}")
    assert name in message and words in message


def test_nesting_up_to_the_limit_is_read(capsys, tmp_path):
    path = write(tmp_path, "a.jsonl", DEEP.replace("[]", "1").replace('"a"', '"[[ok]]"'))
    assert shown(capsys, path) == ["[[ok]]"]


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text,id\n")])
def test_record_over_the_limit(name, start, capsys, tmp_path):
    path = write(tmp_path, name, start + "x" * (records.MAX_RECORD_CHARS + 1))
    assert "over the limit of 33,554,432" in refused(capsys, "prepare", "base", f"data.train={path}")


def test_folders_globs_and_lists(capsys, tmp_path):
    for name in ("b.jsonl", "a.jsonl", "sub/c.jsonl", "valid.jsonl", ".hidden/d.jsonl"):
        write_jsonl(tmp_path / "my data" / name, [name])
    folder = tmp_path / "my data"
    for name in ("README.md", "picture.png", "._a.jsonl"):
        write(folder, name, "not data")
    (folder / "sub" / "loop").symlink_to(folder)
    assert shown(capsys, folder, f"data.valid={folder}/valid.jsonl") == ["a.jsonl", "b.jsonl", "sub/c.jsonl"]
    assert shown(capsys, folder / "[ab].jsonl") == ["a.jsonl", "b.jsonl"]
    assert shown(capsys, json.dumps([f"{folder}/b.jsonl", f"{folder}/a.jsonl"])) == ["b.jsonl", "a.jsonl"]
    assert f"Did you mean {folder}/valid.jsonl?" in refused(
        capsys, "prepare", "base", f"data.train={folder}/vaild.jsonl"
    )
    assert "matches no file" in refused(capsys, "prepare", "base", f"data.train={folder}/*.csv")


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3))


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=5), st.integers(1, 9), st.booleans())
def test_json_rows_do_not_depend_on_where_reads_end(rows, chunk, as_array):
    text = json.dumps(rows, indent=1) if as_array else "\n".join(map(json.dumps, rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_READ_CHARS", chunk)
        assert [row for row, _ in json_rows.parse_rows(io.StringIO(text), "file")] == rows


@given(st.lists(st.text('ab ,;\t"\n#', min_size=1), min_size=1), st.sampled_from(",;\t|"))
def test_csv_round_trip(texts, delimiter):
    text = table([["id", "text"], *enumerate(texts)], delimiter=delimiter)
    assert [cells["text"] for cells, _ in parse_documents(lambda: io.StringIO(text), "file", DataConfig())] == texts
