"""The store on moto's S3 server, which these tests start on loopback."""

import json
import os
import time

import fsspec
import pytest
import torch
from models import pair, prompt
from moto.server import ThreadedMotoServer
from storage_cases import continuation

from kvfold import PrefixStore
from kvfold.storage.prefixes.locations import open_location

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
URL = "s3://caches/team"


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fsspec.config, "conf", {})
    server.options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    server.files = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True, **server.options)
    server.files.call_s3("create_bucket", Bucket="caches")
    for path in server.files.find("caches"):  # moto's buckets outlive its servers
        server.files.rm_file(path)
    yield server
    server.stop()


def read(server, ids, family="llama", limit=None, url=URL):
    return PrefixStore(url, limit, storage_options=server.options).prefill(pair(family)[1], ids)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_prefix_comes_back(server, family):
    model, ids = pair(family)[1], prompt(601)
    cold, warm = read(server, ids, family), read(server, ids, family)
    assert (cold.stats().reused_tokens, warm.stats().reused_tokens) == (0, 600)
    assert torch.equal(continuation(model, warm), continuation(model, cold))
    assert read(server, ids[:, :129], family).stats().reused_tokens == 128


def test_the_first_writer_wins(server):
    location = open_location(URL, server.options)
    location.create("name", [memoryview(b"first")])
    with pytest.raises(FileExistsError):
        location.create("name", [memoryview(b"second")])
    assert location.read("name") == b"first"


@pytest.mark.parametrize("kept", [0, 3000])
def test_a_damaged_object_is_a_miss(server, kept):
    read(server, prompt(100))
    (path,) = server.files.glob("caches/**/*.block")
    server.files.pipe_file(path, server.files.cat_file(path)[:kept])
    with pytest.warns(UserWarning, match="damaged entry"):
        assert read(server, prompt(100)).stats().reused_tokens == 0
    assert read(server, prompt(100)).stats().reused_tokens == 99


def test_the_limit_and_the_command(server, cli):
    one, two, three = (torch.full((1, 100), token) for token in (1, 2, 3))
    read(server, one)
    limit = int(2.5 * server.files.du("caches"))
    read(server, two, limit=limit)
    time.sleep(1.1)  # S3 keeps whole seconds
    assert [read(server, ids, limit=limit).stats().reused_tokens for ids in (one, three, one)] == [99, 0, 99]
    assert len(json.loads(cli("store", "list", "--store", URL, "--json")[1])["prefixes"]) == 2
    assert cli("store", "verify", "--store", URL)[0] == 0
    assert cli("store", "prune", "--store", URL, "--max-bytes", 0)[0] == 0
    assert server.files.find("caches") == []


def test_an_unreachable_store_costs_a_warning(server, cli):
    model, expected = pair("llama")[1], read(server, prompt(100))
    with pytest.warns(UserWarning, match="bucket does not exist"):
        read(server, prompt(100), url="s3://absent")
    server.stop()
    server._server.server_close()
    with pytest.warns(UserWarning, match="cannot be read") as caught:
        cache = read(server, prompt(100))
    assert len([warning for warning in caught if warning.category is UserWarning]) == 1
    assert torch.equal(continuation(model, cache), continuation(model, expected))
    code, _, err = cli("store", "list", "--store", URL)
    assert code == 1
    assert "error: Cannot use the store" in err


def test_other_protocols_work(tmp_path):
    url, model = f"memory://{tmp_path.name}", pair("qwen3_5_text")[1]
    assert [PrefixStore(url, 10**9).prefill(model, prompt(100)).stats().reused_tokens for _ in range(2)] == [0, 99]
