"""What real agents send, replayed on real templates, and how much of an agent's conversation is reused."""

import copy
import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from chat_templates import tokenizer_of
from models import build
from servers import ScriptedEngine, scripted_service, serving, stream_events

from kvfold.server.service import Service
from kvfold.serving.engine import Engine

RECORDED = sorted((Path(__file__).parents[1] / "data" / "clients").glob("*.json"))
ASKED = [{"role": "user", "content": "Is it raining?"}]


@pytest.fixture(scope="module", params=["qwen3_5_think", "gptoss", "mistral_medium_3_5", "gemma3"])
def server(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptedEngine, "context_length", None)
        service = scripted_service(tokenizer_of(request.param))
    with serving(service) as server:
        yield server


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.stem)
def test_a_clients_requests_are_answered_and_the_second_goes_on_from_the_first(server, file):
    path, (first, second) = (recorded := json.loads(file.read_text()))["path"], recorded["requests"]
    reply = server.call(path, first)
    assert reply.status == 200
    assert "error" not in json.dumps(stream_events(reply.text)).replace('"error": null', "")
    before = server.engine.requests[-1]
    if reply.json:  # it refers to the answer by its id
        second = json.loads(re.sub(r"msg_\w+", reply.json["output"][0]["id"], json.dumps(second)))
    assert server.call(path, second).status == 200
    assert all(text in server.engine.prompt for text in re.findall(r"Text \w+\.", json.dumps(second)))
    shared = before.boundaries[-1]
    assert server.engine.requests[-1].prompt[:shared] == before.prompt[:shared]
    assert len(before.prompt) - shared < 40


def test_claude_codes_count_of_tokens_spoils_no_reuse(server):
    def prompt(left):
        system = f"Be brief.\n\n<total_tokens>{left} tokens left</total_tokens>"
        server.call("/v1/messages", {"system": system, "messages": ASKED, "max_tokens": 9})
        return server.engine.prompt

    assert prompt(900) == prompt(800)


def test_a_tools_result_may_hold_documents_and_search_results(server):
    blocks = [
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "First."}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Second."}]}},
        {"type": "search_result", "source": "a", "title": "b", "content": [{"type": "text", "text": "Third."}]},
    ]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = [{"type": "tool_result", "tool_use_id": "a", "content": blocks}, {"type": "text", "text": "Fourth."}]
    server.call("/v1/messages", {"messages": [*ASKED, call, {"role": "user", "content": result}], "max_tokens": 9})
    assert re.search(r"First.*Second.*Third.*Fourth", server.engine.prompt, re.DOTALL)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_each_of_an_agents_ten_turns_reuses_the_one_before(family):
    """The template rewrites what follows the last answer's start, so a hybrid needs its state from there."""
    tokenizer = tokenizer_of("qwen3_5_think")
    model = build(family, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=8192)
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
    messages, usages = [{"role": "system", "content": "Look before you answer. " * 60}, *ASKED], []
    with serving(Service(Engine(model, tokenizer), model, tokenizer, "tiny")) as server:
        for turn in range(10):
            body = {"messages": messages, "tools": tools, "max_tokens": 3, "reasoning_effort": "low"}
            usages.append(server.call("/v1/chat/completions", body).json["usage"])
            answer = {"role": "assistant", "reasoning_content": "Hm.", "content": "Wet."}
            if turn % 2:
                messages += [answer, {"role": "user", "content": f"And at {turn}?"}]
            else:
                answer["tool_calls"] = [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]
                messages += [answer, {"role": "tool", "tool_call_id": "a", "content": "Clouds."}]
    shares = [
        now["prompt_tokens_details"]["cached_tokens"] / before["prompt_tokens"] for before, now in pairwise(usages)
    ]
    assert min(shares) >= 0.95, shares


def test_with_the_real_engine_a_budget_is_a_limit_and_offsets_point_into_the_text():
    tokenizer = copy.deepcopy(tokenizer_of("qwen3_5_think"))
    model = build("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=256)
    (letter,), tokenizer.add_bos_token = tokenizer.encode("a"), True
    with serving(Service(Engine(model, tokenizer), model, tokenizer, "tiny")) as server:
        common = {"logit_bias": {letter: 100}, "temperature": 0}
        body = {"messages": ASKED, "max_tokens": 30, "thinking": {"type": "enabled", "budget_tokens": 5}}
        body["output_config"] = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
        thinking, text = server.call("/v1/messages", common | body).json["content"]
        assert (thinking["thinking"], text["text"]) == ("aaaaa", "[1]")
        body = {"prompt": "é b", "echo": True, "logprobs": 0, "max_tokens": 2}
        choice = server.call("/v1/completions", common | body).json["choices"][0]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("é baa", [0, 0, 0, 1, 2, 3, 4])
        choice = server.call("/v1/completions", common | body | {"stop": "aa"}).json["choices"][0]
        assert (choice["text"], choice["logprobs"]["text_offset"][-2:]) == ("é b", [3, 3])
