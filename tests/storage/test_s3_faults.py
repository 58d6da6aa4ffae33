"""What S3 and the source of a role's keys do on a bad day, and how many requests it takes."""

import collections
import datetime
import http.server
import json
import math
import threading

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import maxtrn
from helpers import assert_same
from maxtrn.checkpoint import chunks
from maxtrn.errors import TrainingError
from maxtrn.pretrained.opening import open_model
from maxtrn.storage.outages import Service
from maxtrn.storage.s3 import client, lease, transfers, urls
from s3_server import KEY_ID, SECRET, s3, s3_server  # noqa: F401

# ruff: noqa: F811


def state(step, **params):
    return maxtrn.TrainState(np.int32(step), params or {"w": np.full(3, step, np.int32)}, {}, (), np.uint32(0))


class Role(http.server.ThreadingHTTPServer):
    """Hands out keys as a container's agent does. It fails the client `lost_to`, until that meets an outage."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RoleHandler)
        self.lost_to = None
        self.seconds = 3600  # How long the keys last.


class RoleHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        asker = "tensorstore" if "aws-sdk-crt" in self.headers.get("User-Agent", "") else "botocore"
        if client.is_down():  # Both clients also try again by themselves, so a count of failures would prove little.
            self.server.lost_to = None
        if asker == self.server.lost_to:
            return self.send_error(404)
        end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=self.server.seconds)
        keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Token": "t", "Expiration": f"{end:%FT%TZ}"}
        self.send_response(200)
        self.send_header("Content-Length", len(json.dumps(keys)))
        self.end_headers()
        self.wfile.write(json.dumps(keys).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def role(s3, monkeypatch):
    """The only source of keys. The bucket denies a request that is not signed."""
    with Role() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{server.server_port}/{s3.name}")
        monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
        monkeypatch.setenv("MAXTRN_S3_PATIENCE", "60")
        monkeypatch.setattr(client, "service", Service("S3"))
        starts = (b"GET /", b"PUT /", b"HEAD /")
        s3.proxy.refuse(lambda sent: sent.startswith(starts) and KEY_ID.encode() not in sent, 403, "AccessDenied")
        yield server
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("searches", [False, True])
def test_a_checkpoint_waits_for_a_roles_keys(searches, s3, role, monkeypatch):
    if searches:  # As TensorStore must for a web identity. Finding no keys, it then goes on unsigned.
        monkeypatch.delitem(client._KEY_SOURCES, "container-role")
    with maxtrn.CheckpointStore(f"{s3.url}/steps") as store:
        store.save(state(1))
        store.wait()
        bucket = store.directory.connection

        def lose_keys():
            bucket.discard_context(bucket.context)  # Otherwise it would keep its keys until they expire.
            role.lost_to = "tensorstore"

        lose_keys()
        store.save(state(2))
    assert not role.lost_to and bool(s3.proxy.failed) == searches
    lose_keys()
    assert_same(store.restore(state(0)), state(2))
    lose_keys()
    monkeypatch.setenv("MAXTRN_S3_PATIENCE", "0")
    with pytest.raises(TrainingError, match=r"S3 has failed.*keys"):
        store.restore(state(0))


@pytest.mark.slow
def test_a_failed_renewal_of_keys_is_an_outage(s3, role, monkeypatch, caplog):
    role.seconds = 60  # botocore renews such keys before each request.
    url = urls.place(s3.put("a", b"text"))
    assert url.is_file()
    role.lost_to = "botocore"
    assert url.is_file() and not role.lost_to
    monkeypatch.setenv("MAXTRN_S3_PATIENCE", "0")
    role.seconds = -60
    with pytest.raises(TrainingError, match="keys cannot be fetched"):
        url.is_file()
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.slow
def test_keys_that_cannot_be_fetched_fail_a_first_start_and_a_restart_waits(s3, role, monkeypatch):
    url = urls.place(s3.put("a", b"text"))
    role.lost_to = "botocore"
    with pytest.raises(TrainingError, match="keys cannot be fetched"):
        url.is_file()
    monkeypatch.setenv("MAXTRN_FAILURES", "1")
    assert url.is_file() and not role.lost_to


def test_a_restore_on_another_mesh_fetches_each_chunk_once(s3):
    values = np.arange(16 * 24, dtype="f4").reshape(16, 24)
    mesh = Mesh(np.array(jax.devices()), ("a",))
    with maxtrn.CheckpointStore(f"{s3.url}/steps") as store:
        store.save(state(1, w=jax.device_put(values, NamedSharding(mesh, PartitionSpec("a")))))
    s3.proxy.reset()
    like = state(0, w=jax.device_put(0 * values, NamedSharding(mesh, PartitionSpec(None, "a"))))
    assert_same(store.restore(like).params["w"], values)
    assert list(collections.Counter(line for line in s3.proxy.requests if "params.w/c." in line).values()) == [1] * 8


def test_a_run_as_a_model_fetches_each_chunk_once(s3, straight):
    source = open_model(s3.sync_up(straight.directory.path, "run"))
    table = straight.state.params["embedding.table"]
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("a",)), PartitionSpec(None, "a"))
    placed = source.place({"embedding.table": jax.ShapeDtypeStruct(table.shape, table.dtype, sharding=sharding)})
    assert_same(placed["embedding.table"], table)
    assert sum("embedding.table/c." in line for line in s3.proxy.requests) == 1


def test_a_save_has_fewer_chunks_for_the_optimizer(s3, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4)
    values = {"w": np.arange(8, dtype="f4")}
    saved = maxtrn.TrainState(np.int32(1), values, {}, values, np.uint32(0))
    with maxtrn.CheckpointStore(f"{s3.url}/steps") as store:
        store.save(saved)
    assert [len(s3.names(f"steps/1/{array}.w/c.")) for array in ("model/params", "optimizer/opt_state")] == [8, 1]
    assert_same(store.restore(saved), saved)


def test_a_cut_download_repeats_one_part(s3, monkeypatch, tmp_path):
    monkeypatch.setattr(transfers, "PART_BYTES", 1000)
    content = np.random.default_rng(0).bytes(3500)
    url = urls.place(s3.put("a", content))
    assert url.is_file()
    s3.proxy.reset()
    s3.proxy.cut_reply(b"bytes 2000-2999/")
    url.download(tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == content and (s3.proxy.failed, len(s3.proxy.requests)) == (1, 5)

    urls.place(s3.put("empty", b"")).download(tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == b""
    s3.proxy.fails = lambda sent: b"bytes=1000-" in sent and not s3.put("a", content[::-1])
    with pytest.raises(TrainingError, match="changed during its download"):
        url.download(tmp_path / "a")


@pytest.mark.slow
def test_a_cut_upload_repeats_one_part_and_a_refused_one_leaves_none(s3, monkeypatch, tmp_path):
    monkeypatch.setattr(transfers, "PART_BYTES", 5 * 2**20)  # The least that S3 takes.
    (tmp_path / "a").write_bytes(content := np.random.default_rng(0).bytes(5 * 2**20 + 9))
    s3.proxy.fails = lambda sent: b"partNumber=2" in sent and s3.proxy.failed < 2
    urls.place(f"{s3.url}/a").upload(tmp_path / "a")
    assert s3.get("a") == content and sum("partNumber=1" in line for line in s3.proxy.requests) == 1
    s3.proxy.refuse(lambda sent: b"partNumber=2" in sent, 403, "AccessDenied")
    with pytest.raises(maxtrn.InputError, match="denies access"):
        urls.place(f"{s3.url}/b").upload(tmp_path / "a")
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=s3.name)


def test_an_empty_page_does_not_end_a_listing(s3, monkeypatch):
    request = client.Bucket.request

    def with_empty_page(self, method, key, **arguments):
        if arguments.pop("ContinuationToken", None) != "on":
            return {"IsTruncated": True, "NextContinuationToken": "on"}
        return request(self, method, key, **arguments)

    url = urls.place(s3.put("run/a", b"text"))
    monkeypatch.setattr(client.Bucket, "request", with_empty_page)
    assert url.is_file() and url.parent.is_dir() and url.parent.iterdir() == [url]
    assert not (url.parent / "b").exists()


def test_the_lock_is_read_by_time_and_not_at_each_check(s3, monkeypatch):
    folder = urls.place(f"{s3.url}/run")
    first = lease.Lease(folder, "job")
    second = lease.Lease(folder, "job")
    monkeypatch.setattr(lease, "LEASE_SECONDS", 10**6)
    first.acquire("seat")
    second.check()
    s3.proxy.reset()
    for process in (first, second) * 10:
        process.check()
    assert not s3.proxy.requests

    s3.put("run/.lock", json.dumps({"job": "other", "host": "elsewhere"}))
    assert not first.renew()
    with pytest.raises(TrainingError, match="has taken over"):
        first.check()
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0)
    with pytest.raises(TrainingError, match="has taken over"):
        second.check()


def test_only_an_optimizers_state_in_a_bucket_has_large_chunks(tmp_path):
    def count(place):
        shard = (80, 32, 28672)  # Of an MLP's matrix in Llama 3 70B, over 256 devices.
        return math.prod(shard) // math.prod(chunks.ItemStore(place).chunk_shape((80, 8192, 28672), shard, 4))

    step = urls.place("s3://bucket/1")
    assert [count(place) for place in (step / "optimizer", step / "model", tmp_path / "optimizer")] == [5, 40, 40]
