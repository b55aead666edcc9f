"""What a client can cost the server, what is kept of its requests, and what an operator sees."""

import logging
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from models import build
from servers import HARMFUL_SCHEMAS, byte_tokenizer, scripted_service, serving, soon, stream_events

from kvfold.server import listening, service, work
from kvfold.server.problems import problem_of
from kvfold.server.service import Service
from kvfold.serving.engine import Engine
from kvfold.serving.requests import Cancelled

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
TOKENIZER = byte_tokenizer()


def chat(*texts, **fields):
    messages = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return {"messages": messages, "max_tokens": 3, "ignore_eos": True} | fields


@pytest.fixture(scope="module")
def model():
    return build("llama", vocab_size=len(TOKENIZER), eos_token_id=TOKENIZER.eos_token_id, max_position_embeddings=9999)


@pytest.fixture(scope="module")
def server(model):
    with serving(Service(Engine(model, TOKENIZER, "exact", max_waiting=4), model, TOKENIZER, "tiny")) as server:
        yield server


def is_closed(connection):
    connection.settimeout(30)
    try:
        while connection.recv(1 << 20):
            pass
    except ConnectionError:
        pass
    return True


def test_each_request_has_one_line_and_refusals_are_counted(server, caplog):
    def line(*request):
        caplog.clear()
        server.call(*request)
        assert soon(lambda: caplog.messages)
        assert "secret" not in caplog.text
        (only,) = caplog.messages
        return only

    caplog.set_level(logging.INFO, "kvfold.serve")
    said = ["My secret is long. " * 3, "Yes.", "It is a secret."]
    form = r"POST /v1/chat/completions 200 read=(\d+) reused=(\d+) made=3 first=[\d.]+s total=[\d.]+s"
    assert re.fullmatch(form, line(CHAT, chat(*said, cache_salt="log")))[2] == "0"
    assert int(re.fullmatch(form, line(CHAT, chat(*said, "So.", "More", cache_salt="log", stream=True)))[2]) > 80
    assert 'parted="message 2,' in line(CHAT, chat(said[0], "No.", said[2], cache_salt="log"))
    assert re.fullmatch(r'POST \S+ 400 total=\S+ cause=".*stop.*"', line(CHAT, chat("secret", stop=["secret"] * 17)))
    assert re.search(r" 400 .*context_length_exceeded", line(CHAT, chat("secret " * 2000)))
    said = line(CHAT, chat("a", temperature=1234.5))
    assert "must be a number from" in said
    assert "1234" not in said
    assert line(CHAT, chat("a", n=99)).endswith('cause="less_than_equal: n"')
    for schema, cause in [(HARMFUL_SCHEMAS["deep"], ": it is nested too deeply"), ({"pattern": "(secret"}, "")]:
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        assert line(CHAT, chat("a", response_format=wanted)).endswith(f'cause="invalid_schema{cause}"')
    assert line("/a%0Ab?secret").startswith("GET /a%0Ab 404 ")
    counted = 'kvfold:request_refusals_total{code="context_length_exceeded",status="400"} 1.0'
    assert counted in server.call("/metrics").text


def test_an_answer_that_a_shutdown_ends_says_so():
    problem = problem_of(Cancelled("The request was cancelled."))
    assert (problem.status, "stopping" in problem.message, "stopping" in problem.cause) == (503, True, True)


def test_a_request_counts_once_in_the_queue(server):
    assert len(server.call(TEXT, {"prompt": ["a"] * 256, "max_tokens": 2}).json["choices"]) == 256


def test_a_body_of_countless_values_is_refused_unparsed(server):
    assert "500,000 opening brackets" in server.call(CHAT, b"[" + b"[]," * 600_000).text


def test_a_response_holds_a_bounded_number_of_entries(server, monkeypatch):
    monkeypatch.setattr(work, "MAX_HELD_ENTRIES", 100)
    scored = {"prompt": "abcde", "logprobs": 4, "max_tokens": 1, "ignore_eos": True}
    for body, status in [
        (scored | {"echo": True, "n": 3}, 200),
        (scored | {"echo": True, "n": 5, "stream": True}, 413),
        (scored | {"max_tokens": 21}, 413),
        (scored | {"max_tokens": 21, "stream": True}, 200),
    ]:
        reply = server.call(TEXT, body)
        assert (reply.status, "may hold 100 tokens" in reply.text) == (status, status == 413)


def test_a_stream_that_is_not_read_pauses_and_then_goes_on(server):
    body = chat("a", n=16, max_tokens=80, logprobs=True, top_logprobs=20, stream=True)
    before, connection = server.engine.stats().new_tokens, server.send(CHAT, body)

    def is_still():
        """While another request takes two steps."""
        made = server.engine.stats().new_tokens
        server.call(TEXT, {"prompt": "a", "max_tokens": 2, "ignore_eos": True})
        return made > before + work.MAX_UNREAD_EVENTS and server.engine.stats().new_tokens == made + 2

    assert soon(is_still)
    made = server.engine.stats().new_tokens
    events = stream_events(connection.getresponse().read().decode())
    assert server.engine.stats().new_tokens > made
    assert (
        sum(len(x["choices"][0]["logprobs"]["content"]) for x in events if x["choices"][0].get("logprobs")) == 16 * 80
    )


def test_a_client_that_never_reads_is_dropped(server, monkeypatch):
    monkeypatch.setattr(listening, "UNREAD_SECONDS", 0.1)
    before = server.engine.stats().cancelled
    connection = server.send(CHAT, chat("a", n=16, max_tokens=9000, logprobs=True, top_logprobs=20, stream=True))
    assert soon(lambda: server.engine.stats().cancelled > before, 60)
    connection.close()


def test_connections_that_ask_nothing_end_or_give_way(server, monkeypatch):
    def connected(data):
        (connection := socket.create_connection(("127.0.0.1", server.port))).sendall(data)
        return connection

    monkeypatch.setattr(listening, "MAX_CONNECTIONS", 3)
    unfinished = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"
    held = [connected(data) for data in (b"", unfinished) * 3]
    assert server.call("/health").status == 200
    assert is_closed(held[0])
    monkeypatch.setattr(listening, "HEAD_SECONDS", 0.05)
    held += [connected(b""), connected(b"GET /health HTTP/1.1\r\n")]
    assert all(map(is_closed, held[-2:]))
    for connection in held:
        connection.close()


def test_large_bodies_that_are_slow_to_prepare_hold_up_no_small_one(monkeypatch):
    may_go_on, waiting, parsed = threading.Event(), [], service.parsed

    def slow(path, body):
        if len(body) > service.SMALL_BODY_BYTES:
            waiting.append(path)
            may_go_on.wait(60)
        return parsed(path, body)

    monkeypatch.setattr(service, "parsed", slow)
    with serving(scripted_service()) as server, ThreadPoolExecutor(20) as clients:
        large = [clients.submit(server.call, CHAT, chat("a", user="a" * 100_000)) for _ in range(20)]
        assert soon(lambda: len(waiting) > 1)
        assert server.call(CHAT, chat("a")).status == 200
        assert not any(x.done() for x in large)
        may_go_on.set()
        assert {x.result().status for x in large} == {200}


@pytest.mark.parametrize("stores_always", [False, True])
def test_store_false_reuses_memory_and_writes_nothing(model, tmp_path, stores_always):
    engine, asked = Engine(model, TOKENIZER, "exact", tmp_path), chat("A private note. " * 9, store=False)
    with serving(Service(engine, model, TOKENIZER, "tiny", stores_always=stores_always)) as server:
        server.call(CHAT, asked)
        reply = server.call("/v1/responses", {"input": asked["messages"], "store": False, "max_output_tokens": 3})
        assert reply.json["usage"]["input_tokens_details"]["cached_tokens"] > 140
    assert any(path.is_file() for path in tmp_path.rglob("*")) == stores_always
