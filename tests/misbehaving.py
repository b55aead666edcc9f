"""Clients that ask for too much, for the soak test and for benchmarks/serving.py.

Each takes a `servers.Running`, and returns its connections. It goes on misbehaving until they are closed.
"""

import socket

from servers import HARMFUL_SCHEMAS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def _with_schema(server, kind):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": HARMFUL_SCHEMAS[kind]}}
    return [server.send(CHAT, HELLO | {"max_tokens": 4, "response_format": wanted})]


def deep_schema(server):
    return _with_schema(server, "deep")


def long_pattern(server):
    return _with_schema(server, "pattern")


def echoed_log_probabilities(server):
    """One request past the limit, and one just within it."""
    body = {"max_tokens": 1, "echo": True, "logprobs": 20, "n": 16}
    return [server.send(TEXT, body | {"prompt": prompt}) for prompt in (["abcd" * 750] * 3, "abcd" * 220)]


def four_slow_requests(server):
    body = HELLO | {"max_tokens": 1, "chat_template_kwargs": {"unused": [0] * 500_000}}
    return [server.send(CHAT, body) for _ in range(4)]


def silent_connections(server):
    return [socket.create_connection(("127.0.0.1", server.port)) for _ in range(140)]


def every_row(server):
    return [server.send(TEXT, {"prompt": list("abcd"), "n": 16, "max_tokens": 100_000, "ignore_eos": True})]


def many_prompts(server):
    return [server.send(TEXT, {"prompt": ["a"] * 256, "max_tokens": 100_000, "ignore_eos": True})]


def unread_stream(server):
    body = {"n": 16, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "stream": True}
    return [server.send(CHAT, HELLO | body)]


CLIENTS = [
    deep_schema,
    long_pattern,
    echoed_log_probabilities,
    four_slow_requests,
    silent_connections,
    every_row,
    many_prompts,
    unread_stream,
]
