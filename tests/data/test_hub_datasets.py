"""`hf://datasets/...`, through the Hub's own client, against a hub on loopback."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest

import maxtrn
from helpers import TEXTS, learning
from token_data import corpus_of, documents_of

NAME = "hf://datasets/us/notes"


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


class Hub(http.server.ThreadingHTTPServer):
    """Serves one dataset, `us/notes`. `commits` has the files and the card's configs at each revision."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.downloads = {}, {}, []

    def push(self, files, configs=None, branch="main"):
        commit = hashlib.sha1(repr((files, configs)).encode()).hexdigest()
        self.commits[commit] = files, configs
        self.branches[branch] = commit
        return commit


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        is_listing = path.startswith("/api/")
        _, found, rest = path.partition("/datasets/us/notes")
        revision, _, file = rest.removeprefix("/revision/").removeprefix("/resolve/").partition("/")
        commit = self.server.branches.get(revision or "main", revision)
        files, configs = self.server.commits.get(commit, ({}, None))
        if not found or not files or not (is_listing or file in files):
            return self.send_error(404)
        siblings = [{"rfilename": name} for name in files]
        listing = {"id": "us/notes", "sha": commit, "siblings": siblings, "cardData": {"configs": configs}}
        body = json.dumps(listing).encode() if is_listing else files[file]
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.server.downloads += [file] * (not is_listing)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("MAXTRN_CACHE", str(tmp_path / "cache"))
        yield server
        server.shutdown()


def texts(address):
    corpus = corpus_of(address)
    return [corpus.tokenizer.decode(ids) for ids in documents_of(corpus.train)]


def test_a_split_is_found_by_its_files_names_and_no_other_is_downloaded(hub):
    shards = {f"data/train-0000{number}-of-00002.jsonl": lines(TEXTS[number * 5 :][:5]) for number in range(2)}
    hub.push({**shards, "data/test-00000-of-00001.jsonl": lines(TEXTS[10:12]), "README.md": b"A card."})
    assert texts(NAME) == TEXTS[:10] and hub.downloads == list(shards)
    assert texts(f"{NAME}:test") == TEXTS[10:12]
    assert texts(f"{NAME}:train[3:7]") == TEXTS[3:7]
    assert texts(f"{NAME}:train[-20%:]+test[:1]") == TEXTS[8:11]


def test_a_config_is_as_the_card_lists_it(hub):
    configs = [{"config_name": name, "data_files": [{"split": "train", "path": f"{name}/*"}]} for name in ("en", "fr")]
    hub.push({"en/a.jsonl": lines(["Hello."]), "fr/a.jsonl": lines(["Salut."])}, configs)
    assert texts(f"{NAME}/fr") == texts(f"{NAME}/fr:train") == ["Salut."]
    for address, words in [
        (NAME, "has the configs 'en', 'fr'. Name one"),
        (f"{NAME}/de", "Its configs are 'en', 'fr'"),
        (f"{NAME}/en:dev", "has no split 'dev', only 'train'"),
        (f"{NAME}@absent/en", "no such dataset or revision"),
        ("hf://datasets/us/other", "no such dataset or revision"),
        ("hf://us/notes", "is not the address of a dataset"),
    ]:
        with pytest.raises(maxtrn.InputError, match=words):
            texts(address)


def test_a_run_keeps_its_revision_and_resumes_without_the_hub(hub, config, straight):
    commit = hub.push({"train.jsonl": lines(TEXTS)})
    steps = maxtrn.Trainer(config(f"data.train={NAME}")).steps()
    next(steps)
    steps.close()
    hub.push({"train.jsonl": lines(TEXTS[:9])})
    assert (texts(NAME), texts(f"{NAME}@{commit}")) == (TEXTS[:9], TEXTS)
    hub.commits.clear()
    trainer = maxtrn.Trainer(config(f"data.train={NAME}"))
    trainer.fit()
    assert trainer.config.data.train == f"{NAME}@{commit}"
    assert learning(trainer.config.run.dir) == learning(straight.config.run.dir)
