"""The store on moto's S3 server, which these tests start on loopback."""

import json
import os
import time
from functools import cache

import botocore.session
import fsspec
import pytest
import torch
from models import pair, prompt
from moto.server import ThreadedMotoServer
from storage_cases import continuation

from kvfold import PrefixStore
from kvfold.storage.prefixes import inventory, remote
from kvfold.storage.prefixes.locations import open_location

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
URL = "s3://caches/team"
one_loader = cache(botocore.session.create_loader)  # or each client would parse the description of S3's API again


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(botocore.session, "create_loader", one_loader)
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


@pytest.fixture
def faults(server, monkeypatch):
    """A list of (method, status, code), which the server answers in turn before it works again."""
    pending, application = [], server._server.app

    def answer(request, respond):
        if not pending or request["REQUEST_METHOD"] != pending[0][0]:
            return application(request, respond)
        _, status, code = pending.pop(0)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        body = f"<Error><Code>{code}</Code><Message>Fault</Message></Error>".encode() if code else b""
        respond(f"{status} Fault", [("Content-Length", str(len(body)))])
        return [body]

    monkeypatch.setattr(server._server, "app", answer)
    monkeypatch.setattr(remote, "_PAUSES", (0.001,) * 3)
    return pending


@pytest.mark.parametrize(
    "answers", [[(412, None)], [(412, "PreconditionFailed")], [(409, "ConditionalRequestConflict")] * 4, [(409, None)]]
)
def test_every_form_of_a_lost_race_is_recognised(server, faults, answers):
    location = open_location(URL, server.options)
    location.create("name", [memoryview(b"first")])
    faults += [("PUT", *answer) for answer in answers]
    with pytest.raises(FileExistsError):
        location.create("name", [memoryview(b"second")])
    assert (location.read("name"), faults) == (b"first", [])


@pytest.mark.parametrize(
    "answer", [(500, "InternalError"), (502, None), (503, "SlowDown"), (409, "ConditionalRequestConflict")]
)
def test_passing_errors_are_retried(server, faults, answer):
    faults += [("GET", *answer)] * 2 + [("PUT", *answer)] * 2
    assert (read(server, prompt(100)).stats().reused_tokens, faults) == (0, [])
    faults += [("GET", *answer)] * 2
    assert (read(server, prompt(100)).stats().reused_tokens, faults) == (99, [])


@pytest.mark.parametrize(("answer", "requests"), [((500, "InternalError"), 4), ((403, "AccessDenied"), 1)])
def test_lasting_errors_are_not_retried_for_long(server, faults, answer, requests):
    faults += [("PUT", *answer)] * 10
    with pytest.warns(UserWarning, match="cannot be written"):
        read(server, prompt(100))
    assert len(faults) == 10 - requests


def test_tallies_keep_the_limit(server, monkeypatch):
    monkeypatch.setattr(inventory, "_FILES_CHEAP_TO_LIST", 0)
    location = open_location(URL, server.options)
    for number in range(5):
        location.create(f"{number:032x}-0.block", [memoryview(bytes(10))])
        inventory.SizeLimit(location, 45).record(10, 10)
        assert len(location.names_in("tallies")) == number % 4 + 1
    assert len(inventory.stored_files(location)) == 4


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
