"""Who may use the server, and how much they may send."""

import logging

import pytest
from servers import scripted_service, serving, soon, stream_events

from kvfold.server import app
from kvfold.server.bodies import MAX_BODY_BYTES
from kvfold.server.service import PROTOCOLS

CHAT, BODY = "/v1/chat/completions", {"messages": [{"role": "user", "content": "My secret"}]}


@pytest.fixture(scope="module")
def running():
    with serving(scripted_service()) as running:
        yield running


@pytest.fixture
def server(running):
    running.engine.reset()
    return running


def test_the_key_guards_all_but_health_and_only_allowed_pages_may_call():
    page, key = {"origin": "http://localhost:3000"}, {"authorization": "Bearer key"}
    with serving(scripted_service(), api_key="key", origins=[page["origin"]]) as server:
        assert server.call("/health").status == 200
        for path in [*PROTOCOLS, "/metrics", "/v1/models", "/docs", "/health/"]:
            for headers in ({}, {"authorization": "Bearer ké"}, {"x-api-key": "ke"}):
                assert server.call(path, BODY if path in PROTOCOLS else None, headers).status == 401
        assert server.call("/metrics", headers=key).status == 200
        asking = page | {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        for reply in (server.call(CHAT, None, asking, "OPTIONS"), server.call(CHAT, BODY, page | key)):
            assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, page["origin"])
        assert server.call(CHAT, BODY, key | {"origin": "http://localhost:3001"}).status == 403


def test_web_pages_are_refused_by_default(server):
    for headers in ({"origin": "null"}, {"origin": "http://page.test"}, {"host": "page.test:8000"}):
        assert server.call(CHAT, BODY, headers | {"content-type": "text/plain"}).status == 403
    assert not server.engine.requests
    for host in ("localhost:8000", "[::1]:8000", "host.docker.internal"):
        assert server.call("/v1/models", headers={"host": host}).status == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"temperature": NaN}', b'"\\ud800"'], ids=len
)
def test_a_body_that_is_no_json_object_gets_400(server, body):
    assert server.call(CHAT, body).status == 400


def test_a_large_body_is_refused_unread(server, monkeypatch):
    reply = server.call("/v1/messages", b"", {"content-length": str(MAX_BODY_BYTES + 1)})
    assert (reply.status, reply.json["error"]["type"]) == (413, "request_too_large")
    monkeypatch.setattr(app, "MAX_BODY_BYTES", 100)
    assert server.call(CHAT, iter([b" " * 60] * 2)).status == 413  # in chunks, with no length
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    assert server.call(CHAT, b"{", {"content-length": "2"}).status == 408


def test_a_large_body_is_an_overflow_to_codex_so_that_it_can_compact(server):
    headers = {"content-length": str(MAX_BODY_BYTES + 1)}
    assert server.call("/v1/responses", b"", headers).status == 413
    headers["accept"] = "text/event-stream"
    assert server.call(CHAT, b"", headers).status == 413
    (event,) = stream_events(server.call("/v1/responses", b"", headers).text)
    assert (event["type"], event["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_text_far_beyond_the_context_is_refused_untokenised(server):
    text = "word " * 1_000_000
    for path, body in [
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
        ("/v1/completions", {"prompt": text}),
    ]:
        assert server.call(path, body).json["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_job_and_its_place(server, stream, monkeypatch):
    monkeypatch.setattr(app, "MAX_OPEN_REQUESTS", 1)
    server.engine.may_go_on.clear()
    connection = server.send(CHAT, BODY | {"stream": stream})
    assert soon(lambda: server.engine.requests)
    assert server.call(CHAT, BODY).status == 429
    assert server.call("/v1/models").status == 200
    assert not server.engine.cancelled
    connection.close()
    assert soon(lambda: server.engine.cancelled)
    server.engine.may_go_on.set()
    assert soon(lambda: server.call(CHAT, BODY).status == 200)


def test_a_fault_is_logged_without_the_prompt(server, caplog):
    server.engine.ending = RuntimeError(BODY["messages"][0]["content"])
    with caplog.at_level(logging.DEBUG):
        reply = server.call(CHAT, BODY)
    assert reply.status == 500
    assert "RuntimeError" in caplog.text
    assert "secret" not in caplog.text + reply.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--host", "0.0.0.0"], "Set --api-key"),
        (["--api-key", ""], "not empty"),
        (["--api-key", "a", "--no-api-key"], "contradicts"),
        (["--max-bytes", "much"], "not a size"),
    ],
)
def test_the_command_refuses_before_it_loads_a_model(cli, arguments, said):
    code, _, errors = cli("serve", "--model", "/no/model", *arguments)
    assert code == 1
    assert said in errors


def test_a_taken_port_is_reported(cli, server):
    assert "Try another --port" in cli("serve", "--model", "/no/model", "--port", server.port)[2]
