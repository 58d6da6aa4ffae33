"""URLs, against a real S3 server."""

import sys
from pathlib import Path

import pytest

from maxtrn.errors import InputError, TrainingError
from maxtrn.storage.s3 import urls
from s3_server import KEY_ID, SECRET, s3, s3_server  # noqa: F401
from servers import free_port

# ruff: noqa: F811


def test_url_reads_as_a_path_does(s3):
    for key in ("run/config.json", "run/a b+c%20é?.txt", "run/deep/er/x", "run/folder/", "run2/other"):
        s3.put(key, key.encode())
    run = urls.place(f"{s3.url}//run/")
    assert (str(run), run.name, urls.place("runs/a")) == (f"{s3.url}/run", "run", Path("runs/a"))
    assert [url.name for url in run.iterdir()] == ["a b+c%20é?.txt", "config.json", "deep", "folder"]
    assert [entry.url.read_text() for entry in run.walk()] == ["run/a b+c%20é?.txt", "run/config.json", "run/deep/er/x"]
    assert run.is_dir() and not run.is_file() and not (run / "config").exists()
    with pytest.raises(FileNotFoundError):
        (run / "absent").read_bytes()
    run.rmtree()
    assert s3.names() == ["run/folder/", "run2/other"]
    s3.proxy.refuse(lambda sent: sent.startswith(b"POST"), 400, "MissingContentMD5")
    (run.parent / "run2").rmtree()
    assert s3.proxy.failed and s3.names() == ["run/folder/"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gs://bucket/run", "not one of S3"),
        (Path("s3://bucket/run"), "Give s3://bucket/run as text"),
        ("s3://", "s3://BUCKET/KEY"),
        ("s3://bucket/a/../b", "s3://BUCKET/KEY"),
        (f"s3://{KEY_ID}:{SECRET}@bucket/run", "s3://***@bucket/run holds a key"),
        (f"https://bucket.invalid/a?X-Amz-Credential={KEY_ID}&X-Amz-Signature=1", "a?*** holds a key"),
    ],
)
def test_bad_url_is_refused_without_its_secret(name, words):
    with pytest.raises(InputError) as caught:
        urls.place(name, "run.dir")
    assert words in str(caught.value) and KEY_ID not in str(caught.value) and SECRET not in str(caught.value)


def test_first_failure_is_named_and_not_waited_out(s3, monkeypatch):
    def message(url=s3.url):
        with pytest.raises(InputError) as caught:
            urls.place(url).exists()
        assert KEY_ID not in str(caught.value) and SECRET not in str(caught.value)
        return str(caught.value)

    assert "There is no bucket absent" in message("s3://absent/run")
    with s3.checking_keys():
        assert "refuses the keys" in message()
    s3.proxy.refuse(lambda sent: True, 403, "AccessDenied")
    assert "denies access" in message()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert "Cannot reach" in message()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "There are no keys" in message()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "pip install 'maxtrn[s3]'" in message()


def test_restart_waits_for_the_first_answer_too(s3, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    s3.proxy.fails = lambda sent: s3.proxy.failed < 3
    assert urls.place(s3.put("a", b"text")).read_bytes() == b"text" and s3.proxy.failed == 3


def test_outage_is_waited_out_for_as_long_as_patience_lasts(s3, monkeypatch):
    url = urls.place(s3.put("a", b"old"))
    assert url.read_bytes() == b"old"
    s3.proxy.fails = lambda sent: s3.proxy.failed < 3
    url.write_bytes(b"new")
    assert (s3.get("a"), s3.proxy.failed) == (b"new", 3)
    s3.proxy.refuse(lambda sent: True, 503, "SlowDown")
    monkeypatch.setenv("MAXTRN_S3_PATIENCE", "0")
    with pytest.raises(TrainingError, match="HTTP 503"):
        url.read_bytes()
