"""Many clients at once, with disconnects, bad input, greed and too little memory. `-m slow -s` runs the full size."""

import gc
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import misbehaving
import psutil
import pytest
from models import build
from servers import byte_tokenizer, serving, soon, stream_events

from kvfold.server.service import Service
from kvfold.serving.engine import Engine

NEW, MAX_BYTES = 6, 600_000
TOKENIZER = byte_tokenizer()
JUNK = [None, -1, 0, 1e300, 2**70, "", "<|im_end|>", True, [], [[]], [-1], ["a", 1], {}, {"type": "a"}, {"9999": 1}]
FIELDS = ["messages", "input", "prompt", "system", "tools", "tool_choice", "response_format", "text", "stop", "n"]
FIELDS += ["seed", "temperature", "top_k", "top_p", "logit_bias", "logprobs", "echo", "max_tokens", "min_tokens"]
FIELDS += ["stop_sequences", "stop_token_ids", "cache_salt", "chat_template_kwargs", "thinking"]


def tiny():
    return build("llama", vocab_size=len(TOKENIZER), eos_token_id=TOKENIZER.eos_token_id, max_position_embeddings=4096)


def cases(count):
    """Chats that share their beginnings, each with its token ids and stock generate()'s answer."""
    stock, found = tiny(), []
    for number in range(count):
        text = f"Pier {number % 5} opens at six. " * (2 + 3 * (number % 5)) + f"Why {number}?"
        messages = [{"role": "user", "content": text}]
        inputs = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = inputs["input_ids"][0].tolist()
        answer = stock.generate(**inputs, max_new_tokens=NEW)[0, len(ids) :]
        found.append((messages, ids, TOKENIZER.decode(answer, skip_special_tokens=True)))
    return found


def answers(path, reply):
    """The text of each choice."""
    texts = Counter()
    for event in [reply.json] if reply.json else stream_events(reply.text):
        assert not event.get("error"), event
        if path == "/v1/responses":
            pieces = [(0, x["content"][0]["text"]) for x in event.get("output", [])] + [(0, event.get("delta", ""))]
        elif path == "/v1/messages":
            pieces = [(0, x.get("text", "")) for x in [*event.get("content", []), event.get("delta", {})]]
        else:
            choices = event["choices"]
            pieces = [
                (x["index"], x.get("message", x.get("delta", {})).get("content", x.get("text", ""))) for x in choices
            ]
        for index, piece in pieces:
            texts[index] = texts.get(index, "") + piece
    return list(texts.values())


def one_request(server, known, seed):
    dice = random.Random(seed)
    messages, ids, expected = dice.choice(known)
    path, body = dice.choice(
        [
            ("/v1/chat/completions", {"messages": messages, "max_tokens": NEW, "n": dice.choice([1, 1, 3])}),
            ("/v1/completions", {"prompt": ids, "max_tokens": NEW}),
            ("/v1/responses", {"input": messages, "max_output_tokens": NEW}),
            ("/v1/messages", {"messages": messages, "max_tokens": NEW}),
        ]
    )
    body |= {"temperature": 0, "stream": dice.random() < 0.5, "cache_salt": dice.choice([None, None, "a", "b"])}
    (kind,) = dice.choices(["good", "leaves", "junk", "cut", "huge"], [60, 12, 20, 4, 4])
    if kind == "good":
        reply = server.call(path, body)
        assert reply.status == 200, reply.text
        assert answers(path, reply) == [expected] * body.get("n", 1)
    elif kind == "leaves":
        endless = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 500, "ignore_eos": True, "n": None}
        connection = server.send(path, body | endless)
        if body["stream"]:
            connection.getresponse().read(dice.randrange(1, 900))
        connection.close()
    elif kind == "junk":
        name, value = dice.choice([*FIELDS, *body]), dice.choice(JUNK)
        if value is not None or not name.startswith("max_"):
            reply = server.call(path, body | {name: value})
            assert reply.status in (200, 400), (name, value, reply.text)
            assert "server_error" not in reply.text
    elif kind == "cut":
        assert server.call(path, json.dumps(body).encode()[: dice.randrange(40)]).status == 400
    else:
        length, status = dice.choice([(4000, 413), (5000, 400)])
        assert server.call("/v1/completions", {"prompt": [7] * length}).status == status
    return kind


def live_objects():
    """Unlike resident memory, this shows a leak of one object for each request within a short run."""
    gc.collect()
    return Counter(type(x).__name__ for x in gc.get_objects() if str(type(x).__module__).startswith("kvfold."))


@pytest.mark.parametrize(("size", "rounds"), [(128, 4), pytest.param(5000, 8, marks=pytest.mark.slow)])
def test_soak(size, rounds, tmp_path):
    model, known, kinds, resident, objects = tiny(), cases(max(size // 100, 10)), Counter(), [], []
    engine = Engine(model, TOKENIZER, "exact", tmp_path, MAX_BYTES)

    def checked_request(seed):
        assert engine.stats().used_bytes <= MAX_BYTES
        return one_request(server, known, seed)

    with serving(Service(engine, model, TOKENIZER, "tiny")) as server, ThreadPoolExecutor(64) as clients:
        for start in range(rounds):
            greedy = [x for client in misbehaving.CLIENTS[start::rounds] for x in client(server)]
            kinds.update(clients.map(checked_request, range(start, size, rounds)))
            for connection in greedy:
                connection.close()
            assert soon(lambda: engine.stats().running == engine.stats().waiting == 0)
            engine.forget()
            objects.append(live_objects())
            resident.append(psutil.Process().memory_info().rss >> 20)
        assert soon(lambda: max((live_objects() - objects[0]).values(), default=0) <= 16), objects
        engine.forget()
        stats = engine.stats()
    print(f"\n{dict(kinds)}\n{stats}\nResident MiB after each round: {resident}")
    assert max(resident) - resident[0] <= 200
    assert stats.used_bytes == 0
    assert stats.cancelled > 0
    assert stats.reused_tokens > 0
    assert rounds < 8 or resident[-1] - resident[3] <= 16
