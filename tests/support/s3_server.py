"""Moto's S3 server on the loopback address, behind a proxy that can make an outage."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from importlib.util import find_spec

import pytest

from servers import free_port

KEY_ID, SECRET = "AKIAMAXTRNTESTONLY00", "maxtrn/test/only/secret/0123456789abcdef"


class Proxy:
    """Passes connections on to `port`. `fails` sees each piece that a client sends, and says whether to fail it."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.fails, self.answer, self.failed, self.requests = lambda sent: False, b"", 0, []
        self._cut_at = None

    def cut_reply(self, trigger):
        """The next reply that has `trigger` in its headers ends with them."""
        self._cut_at = trigger

    def refuse(self, fails, status, code):
        """Answer as S3 does, in place of cutting the connection."""
        body = f"<Error><Code>{code}</Code><Message>Refused for {KEY_ID}</Message></Error>"
        self.answer = f"HTTP/1.1 {status} No\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()
        self.fails = fails

    def outage(self, trigger, seconds):
        """From the first request that has `trigger`, everything fails for `seconds`."""
        began = []

        def fails(sent):
            if not began and trigger in sent:
                began.append(time.monotonic())
            return bool(began) and time.monotonic() < began[0] + seconds

        self.fails = fails

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_request):
        with contextlib.suppress(OSError):
            while sent := source.recv(2**18):
                if is_request and sent.startswith((b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")):
                    self.requests.append(sent.partition(b" HTTP/")[0].decode())
                if is_request and self.fails(sent):
                    self.failed += 1
                    source.sendall(self.answer.partition(b"<")[0] if sent.startswith(b"HEAD") else self.answer)
                    while self.answer and source.recv(2**18):  # Closing with a body unread would lose the answer.
                        pass
                    break
                if not is_request and self._cut_at and self._cut_at in sent:
                    self._cut_at = None
                    self.failed += 1
                    sink.sendall(sent.partition(b"\r\n\r\n")[0] + b"\r\n\r\n")
                    break
                sink.sendall(sent)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class Bucket:
    """A new bucket. Its methods go by boto3 and round the proxy, and so share nothing with the code under test."""

    def __init__(self, client, proxy):
        self.client, self.proxy, self.name = client, proxy, f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", [])]

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)
        return f"{self.url}/{key}"

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def sync_up(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def sync_down(self, prefix, folder):
        for key in self.names(f"{prefix}/"):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self.get(f"{prefix}/{key}"))
        return folder

    @contextlib.contextmanager
    def checking_keys(self):
        """The server knows no keys, so it refuses ours."""

        def allow(count):
            address = f"{self.client.meta.endpoint_url}/moto-api/reset-auth"
            urllib.request.urlopen(urllib.request.Request(address, count, {"Content-Type": "text/plain"})).close()

        allow(b"0")
        try:
            yield
        finally:
            allow(b"inf")


@pytest.fixture(scope="session")
def s3_server():
    if not (find_spec("moto") and find_spec("s3fs")) and not os.environ.get("CI"):
        pytest.skip("needs moto and s3fs")
    import boto3

    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                assert server.poll() is None, "moto did not start"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
            with contextlib.closing(Proxy(port)) as proxy:
                yield boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys), proxy
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty bucket, and the environment that leads this process and its children to it and nowhere else."""
    client, proxy = s3_server
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": proxy.endpoint, "ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull, "EC2_METADATA_DISABLED": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    yield Bucket(client, proxy)
    proxy.reset()
