"""Reading JSON objects and compressed files."""

import gzip

import pytest
import zstandard

from maxtrn.storage.files import FileError, JsonError, read_json
from maxtrn.storage.text_files import open_bytes, open_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_json_object_is_read_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{"name": "é", "_note": 1, "_note": 2}', encoding)
    assert read_json(tmp_path / "a.json") == {"name": "é", "_note": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": {"b": 1, "b": 2}}', "has the key 'b' twice"),
        (b'{"a": 1', "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"[1]", "is not a JSON object"),
        (b'{"a": "\xe9"}', "is not UTF-8"),
    ],
    ids=["repeat", "cut", "deep", "list", "latin"],
)
def test_what_is_not_one_json_object_is_refused(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(JsonError, match=f"a.json {message}"):
        read_json(tmp_path / "a.json")


def test_the_options_of_read_json(tmp_path):
    path = tmp_path / "a.json"
    assert read_json(path, missing_ok=True) == {}
    with pytest.raises(FileError, match="No such file"):
        read_json(path)
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(FileError, match="No such file"):
        read_json(tmp_path / "link", missing_ok=True)
    path.write_text('{"a": 1, "a": 2}')
    assert read_json(path, limit=16, allow_repeats=True) == {"a": 2}
    with pytest.raises(FileError, match="too large"):
        read_json(path, limit=15)


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_damage_inside_a_compressed_file_is_bad_input(tmp_path, compress):
    packed = compress(" ".join(map(str, range(5000))).encode())
    (tmp_path / "a").write_bytes(packed[:10] + b"\xff" * 40 + packed[50:])
    with pytest.raises(FileError, match="damaged"), open_bytes(tmp_path / "a") as stream:
        stream.read()


def test_a_log_is_read_whatever_its_bytes(tmp_path):
    (tmp_path / "log.gz").write_bytes(b"one\r\n\0\0\0\0\xfftwo")
    with open_text(tmp_path / "log.gz", errors="replace") as file:
        assert file.read() == "one\n\0\0\0\0\ufffdtwo"
