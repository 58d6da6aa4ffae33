"""A Hugging Face Hub on the loopback address, which the Hub's own client can use, and which can fail."""

import hashlib
import http.server
import json
import os
import re
import threading
import urllib.parse

import pytest

from maxtrn.logs import warn_once
from maxtrn.storage import hub as ours


class Hub(http.server.ThreadingHTTPServer):
    """`commits` has the files and the card's configs at each commit.

    `fails` sees each request's method and path. It returns a status to answer with, "cut" to hang up, or None.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.downloads, self.requests = {}, {}, [], []
        self.fails = lambda request: None

    def push(self, files, configs=None, branch="main", name="datasets/us/notes"):
        commit = hashlib.sha1(repr((files, configs)).encode()).hexdigest()
        self.commits[name, commit] = files, configs
        self.branches[name, branch] = commit
        return commit

    def push_model(self, folder, branch="main", name="us/tiny"):
        return self.push({path.name: path.read_bytes() for path in folder.iterdir()}, branch=branch, name=name)

    def fail(self, start, *answers):
        """The next requests that begin with `start` get these answers."""
        left = list(answers)
        self.fails = lambda request: left.pop(0) if left and request.startswith(start) else None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        self.server.requests.append(request := f"{self.command} {path}")
        if answer := self.server.fails(request):
            return None if answer == "cut" else self.send_error(answer)
        listed = re.fullmatch(r"/api/(?:models/)?(.+?)(?:/revision/(.+))?()", path)
        name, revision, file = (listed or re.fullmatch(r"/(.+?)/resolve/(.+?)/(.+)", path)).groups()
        commit = self.server.branches.get((name, revision or "main"), revision)
        files, configs = self.server.commits.get((name, commit), ({}, None))
        if not files or not (listed or file in files):
            return self.send_error(404)
        siblings = [{"rfilename": name} for name in files]
        listing = {"id": name, "sha": commit, "siblings": siblings, "cardData": {"configs": configs}}
        body = json.dumps(listing).encode() if listed else files[file]
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.server.downloads += [file] * (not listed)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty hub. Its `restart(cache)` makes this process forget what it has seen, as a new one would."""
    from huggingface_hub import constants

    def restart(cache="cache"):
        monkeypatch.setenv("MAXTRN_CACHE", str(tmp_path / cache))
        monkeypatch.setattr(ours, "_contact", ours._Contact())
        ours.description.cache_clear()
        warn_once.cache_clear()

    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
            monkeypatch.delenv(name)
        server.restart = restart
        restart()
        yield server
        ours.description.cache_clear()
        server.shutdown()
