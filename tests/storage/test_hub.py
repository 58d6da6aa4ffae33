"""Downloads from a hub on loopback that changes, fails or is out of reach."""

import shutil
import socket
import types

import pytest
from huggingface_hub import constants, snapshot_download

from helpers import cli, refused
from hub_server import hub  # noqa: F401
from maxtrn.errors import InputError, TrainingError
from maxtrn.storage.hub import UnreachableError, add_files, dataset_files, description

# ruff: noqa: F811

FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights" * 100, "README.md": b"A card."}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def push(hub, branch="main", **changes):
    return hub.push(FILES | changes, branch=branch, name="us/tiny")


def whole(name="us/tiny"):
    add_files(name, ["model.safetensors", "absent.json"])
    return description(name)


def test_a_branch_a_tag_or_a_commit_can_be_named(hub):
    first = push(hub, "v1.0")
    proposed = push(hub, "refs/pr/2", a=b"")
    newest = push(hub, b=b"")
    names = ["us/tiny", "us/tiny@v1.0", "us/tiny@refs/pr/2", f"us/tiny@{first}"]
    assert [description(name).name for name in names] == [newest, first, proposed, first]
    assert sorted(path.name for path in description("us/tiny").iterdir()) == ["config.json", "tokenizer.json"]
    with pytest.raises(InputError, match="no such model or revision"):
        description("us/tiny@absent")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_start", "answers"),
    [("GET /api", [429]), ("GET /api", ["cut"]), ("HEAD /us", [503, "cut"]), ("GET /us", [503])],
)
def test_an_outage_is_waited_out(hub, request_start, answers):
    push(hub)
    hub.fail(request_start, *answers)
    assert (whole() / "model.safetensors").read_bytes() == FILES["model.safetensors"]
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize("answer", [429, 503, "cut"])
def test_an_outage_that_lasts_is_a_failure_and_not_bad_input(hub, answer, capsys, monkeypatch):
    monkeypatch.setenv("MAXTRN_S3_PATIENCE", "0")
    hub.fails = lambda request: answer
    for command in (
        ["convert", "us/tiny", "out"],
        ["prepare", "base", "data.train=hf://datasets/us/notes"],
        ["config", "show", "base", "model.init_from=us/tiny", f"run.defer_init={answer != 'cut'}"],
    ):
        status, _, err = cli(capsys, *command)
        assert (status, err.count("error: ")) == (1, 1), err


def test_a_hub_that_has_never_answered_gets_seconds_except_in_a_restart(hub, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("maxtrn.storage.hub._FIRST_CONTACT_SECONDS", 0)
    push(hub)
    hub.fails = lambda request: "cut"
    with pytest.raises(UnreachableError):
        description("us/tiny")
    (tmp_path / "runs").mkdir()
    assert "Check the path" in refused(capsys, "convert", "runs/mistyped", "out")
    monkeypatch.setenv("MAXTRN_FAILURES", "1")
    hub.fail("GET /api", "cut")
    assert (description("us/tiny") / "config.json").exists()


def test_a_hub_that_has_gone_silent_is_not_waited_for(hub, monkeypatch):
    monkeypatch.setenv("MAXTRN_S3_PATIENCE", "0")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UnreachableError):
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        description("us/tiny")


@pytest.mark.parametrize("answer", [503, "cut"])
def test_what_is_downloaded_opens_at_once_without_the_hub(hub, answer, capsys):
    commit = push(hub)
    folder = whole()
    hub.restart()
    hub.requests.clear()
    hub.fails = lambda request: answer
    assert whole(f"us/tiny@{commit}") == folder and not hub.requests
    assert whole() == folder and len(hub.requests) == 1
    assert f"downloaded commit {commit[:12]} is used" in capsys.readouterr().err
    assert snapshot_download("us/tiny", cache_dir=folder.parents[2], local_files_only=True) == str(folder)


def test_offline_keeps_to_whole_downloads(hub, monkeypatch):
    push(hub)
    folder = description("us/tiny")
    hub.restart()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert description("us/tiny") == folder
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        whole()
    hub.restart()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        description("us/tiny")


def test_a_damaged_listing_is_fetched_again(hub, tmp_path):
    name = f"us/tiny@{push(hub)}"
    description(name)
    (memo,) = (tmp_path / "cache/models").iterdir()
    memo.write_text("")
    hub.restart()
    assert (whole(name) / "model.safetensors").exists()


def test_downloads_go_under_our_cache_unless_the_hubs_is_named_or_has_them(hub, tmp_path, monkeypatch):
    push(hub)
    commit = hub.push({"a.txt": b"text"})
    assert whole().is_relative_to(tmp_path / "cache/hub") and not (tmp_path / "home").exists()
    assert dataset_files("us/notes", commit, ["a.txt"])[0].is_relative_to(tmp_path / "cache/hub")
    with monkeypatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path / "home"))
        hub.restart()
        paths = whole(), dataset_files("us/notes", commit, ["a.txt"])
    assert paths[0].is_relative_to(tmp_path / "home/hub")
    hub.restart("new")
    hub.downloads.clear()
    assert (whole(), dataset_files("us/notes", commit, ["a.txt"])) == paths and not hub.downloads


def test_a_download_that_would_not_fit_is_refused_before_it_starts(hub, monkeypatch):
    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free))

    push(hub)
    commit = hub.push({"a.txt": b"a" * 400, "b.txt": b"b" * 400})
    leave(699)
    for download in (whole, lambda: dataset_files("us/notes", commit, ["a.txt", "b.txt"])):
        with pytest.raises(InputError, match="Set MAXTRN_CACHE to a larger disk"):
            download()
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]
    leave(700)
    whole()
    newer = push(hub, other=b"")  # It has the same weights, which take no more room.
    hub.restart()
    leave(0)
    assert whole().name == newer


def test_a_disk_that_fills_is_no_outage(hub, monkeypatch):
    def fill(*arguments, **options):
        raise OSError(28, "No space left on device")

    push(hub)
    monkeypatch.setattr("huggingface_hub.file_download.http_get", fill)
    with pytest.raises(TrainingError, match=r"No space left on device\. Set MAXTRN_CACHE"):
        description("us/tiny")
