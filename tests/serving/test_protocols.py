"""The real clients against scripted tokens, since a small model calls tools badly."""

import asyncio
import base64
import json
import re
from itertools import count
from types import SimpleNamespace

import pydantic
import pytest
from servers import scripted_service, serving, stream_events

from kvfold.documents.conversion import MAX_SECONDS
from kvfold.errors import InvalidInput
from kvfold.server import service
from kvfold.serving.requests import ContextExceeded, EngineClosed, QueueFull, TooLarge
from kvfold.text import attachments

ASKED = [{"role": "user", "content": "Is it raining?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "The forecast.", "input_schema": PARAMETERS}]
CALLS = [{"city": "Zürich", "days": 2}, {"city": "Oslo"}]
SCRIPT = "Two cities.\n</think>\n\nI will look." + "".join(
    f'\n<tool_call>\n{{"name": "weather", "arguments": {json.dumps(call, ensure_ascii=False)}}}\n</tool_call>'
    for call in CALLS
)
SECOND_TURN = (
    "<|im_start|>user\nIs it raining?<|im_end|>\n<|im_start|>assistant\n<think>Two cities.</think>I will look."
    + "".join(
        f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': x}, ensure_ascii=False)}\n</tool_call>"
        for x in CALLS
    )
    + "<|im_end|>\n<|im_start|>tool\nWet<|im_end|>\n<|im_start|>tool\nDry<|im_end|>\n<|im_start|>assistant\n"
)
BODIES = {
    "/v1/chat/completions": {"messages": ASKED},
    "/v1/completions": {"prompt": "Once"},
    "/v1/responses": {"input": "Is it raining?"},
    "/v1/messages": {"messages": ASKED, "max_tokens": 9},
}


@pytest.fixture(scope="module")
def running():
    import anthropic  # here, since the two take seconds, which every process that collects tests would pay
    import openai

    with serving(scripted_service(), api_key="key") as running:
        running.openai = openai.OpenAI(
            base_url=f"{running.url}/v1", api_key="key", max_retries=0, _strict_response_validation=True
        )
        running.anthropic = anthropic.Anthropic(
            base_url=running.url, api_key="key", max_retries=0, _strict_response_validation=True
        )
        with running.openai, running.anthropic:
            yield running


@pytest.fixture
def server(running):
    running.engine.reset()
    running.post = lambda path, body: running.call(path, body, {"x-api-key": "key"})
    return running


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny"]
    assert [model.id for model in server.anthropic.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").max_model_len == 4096
    with pytest.raises(Exception, match=r"404.*runs only tiny"):
        server.openai.models.retrieve("other")


@pytest.mark.parametrize("stream", [False, True])
def test_chat_with_reasoning_and_tools(server, stream):
    server.engine.script = SCRIPT
    options = {"model": "any", "messages": ASKED, "tools": CHAT_TOOLS, "reasoning_effort": "low", "n": 2}
    if stream:
        from openai.lib.streaming.chat import ChatCompletionStreamState

        state = ChatCompletionStreamState()
        for chunk in server.openai.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    else:
        reply = server.openai.chat.completions.create(**options, store=True, user="me", metadata={"a": "b"})
    assert reply.model == "tiny"
    assert reply.usage.prompt_tokens_details.cached_tokens == 3
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * (len("Two cities.\n") + 1)
    assert len(reply.choices) == 2
    for choice in reply.choices:
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two cities.", "I will look.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CALLS
        assert choice.finish_reason == "tool_calls"
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["Wet", "Dry"], strict=True)
    ]
    server.openai.chat.completions.create(model="any", messages=[*ASKED, message.model_dump(), *results])
    assert server.engine.prompt == SECOND_TURN


@pytest.mark.parametrize("stream", [False, True])
def test_responses_with_reasoning_and_tools(server, stream):
    server.engine.script = SCRIPT
    tools = [{"type": "function", **WEATHER}]
    options = {"model": "any", "input": ASKED, "tools": tools, "reasoning": {"effort": "high"}}
    if stream:
        with server.openai.responses.stream(**options) as events:
            seen = list(events)
            reply = events.get_final_response()
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        assert "".join(x.delta for x in seen if x.type == "response.output_text.delta") == "I will look."
    else:
        reply = server.openai.responses.create(**options, include=["reasoning.encrypted_content"])
    reasoning, _, *calls = reply.output
    assert (reasoning.content[0].text, reply.output_text, reply.status) == ("Two cities.", "I will look.", "completed")
    assert [json.loads(call.arguments) for call in calls] == CALLS
    assert reply.usage.input_tokens_details.cached_tokens == 3
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["Wet", "Dry"], strict=True)
    ]
    server.openai.responses.create(model="any", input=[*ASKED, *reply.output, *results])
    assert server.engine.prompt == SECOND_TURN
    server.openai.responses.create(model="any", input=results, previous_response_id=reply.id)
    assert server.engine.prompt == SECOND_TURN
    references = [{"type": "item_reference", "id": item.id} for item in reply.output]
    server.openai.responses.create(model="any", input=[*ASKED, *references, *results])
    assert server.engine.prompt == SECOND_TURN
    unkept = server.openai.responses.create(model="any", input="Hi", store=False)
    for identifier, more in [(reply.id, {"cache_salt": "another"}), (unkept.id, {})]:
        with pytest.raises(Exception, match=r"400.*Previous response.*not found"):
            server.openai.responses.create(model="any", input="More", previous_response_id=identifier, extra_body=more)


@pytest.mark.parametrize("stream", [False, True])
def test_messages_with_reasoning_and_tools(server, stream):
    server.engine.script = SCRIPT
    options = {"model": "any", "messages": ASKED, "tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}}
    if stream:
        with server.anthropic.messages.stream(**options, max_tokens=999) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**options, max_tokens=999)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Two cities.", "I will look.", "tool_use")
    assert [call.input for call in calls] == CALLS
    assert thinking.signature
    assert reply.usage.cache_read_input_tokens == 3
    assert server.anthropic.messages.count_tokens(**options).input_tokens == reply.usage.input_tokens + 3
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
        for call, text in zip(calls, ["Wet", "Dry"], strict=True)
    ]
    turns = [*ASKED, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    server.anthropic.messages.create(model="any", messages=turns, max_tokens=9)
    assert server.engine.prompt == SECOND_TURN


def test_nothing_spoils_an_agents_prefix(server):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1234;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    turns = [*ASKED, {"role": "system", "content": "It is noon."}, {"role": "assistant", "content": "It is"}]
    server.anthropic.messages.create(model="any", system=system, messages=turns, max_tokens=9)
    assert server.engine.prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nIs it raining?<|im_end|>\n"
        "<|im_start|>system\nIt is noon.<|im_end|>\n<|im_start|>assistant\nIt is"
    )


def test_langchain(server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI

    class Forecast(pydantic.BaseModel):
        city: str

    async def streamed():
        return "".join([chunk.content async for chunk in chat.astream("Hi")])

    chat = ChatOpenAI(base_url=f"{server.url}/v1", api_key="key", model="any", max_tokens=50, stream_usage=True)
    assert chat.invoke("Hi").usage_metadata["input_token_details"]["cache_read"] == 3
    assert server.engine.requests[-1].max_new_tokens == 50
    assert asyncio.run(streamed()) == "Hello"
    server.engine.script = '{"city": "<think>"}'
    assert chat.with_structured_output(Forecast).invoke("Where?") == Forecast(city="<think>")
    assert server.engine.requests[-1].json_schema["required"] == ["city"]
    server.engine.script = '<tool_call>\n{"name": "Forecast", "arguments": {"city": "</tool_call>"}}\n</tool_call>'
    assert chat.with_structured_output(Forecast, method="function_calling").invoke("Where?").city == "</tool_call>"


def test_a_reply_that_is_cut_short_says_so(server):
    server.engine.script, server.engine.ending = 'Well.\n<tool_call>\n{"name": "wea', "length"
    choice = server.openai.chat.completions.create(model="any", messages=ASKED, tools=CHAT_TOOLS).choices[0]
    assert (choice.message.content, choice.message.tool_calls) == (server.engine.script, None)
    assert choice.finish_reason == "length"
    assert server.openai.responses.create(model="any", input="Hi").incomplete_details.reason == "max_output_tokens"
    assert server.anthropic.messages.create(model="any", messages=ASKED, max_tokens=2).stop_reason == "max_tokens"


def test_only_one_call_unless_parallel_ones_are_allowed(server):
    server.engine.script = SCRIPT
    reply = server.openai.chat.completions.create(
        model="any", messages=ASKED, tools=CHAT_TOOLS, parallel_tool_calls=False
    )
    assert len(reply.choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("path", BODIES)
def test_a_silent_stream_gets_events_that_say_nothing(server, path, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_SECONDS", 0.01)
    server.engine.may_go_on.clear()
    response = server.send(path, BODIES[path] | {"stream": True}, {"x-api-key": "key"}).getresponse()
    silent = b"".join(response.readline() for _ in range(18)).decode()
    server.engine.may_go_on.set()
    assert len(stream_events(silent)) >= 6
    assert '"H"' not in silent
    assert '"H"' in response.read().decode()


@pytest.mark.parametrize("path", BODIES)
def test_errors_come_in_the_protocols_form(server, path):
    for error, status in [(ContextExceeded, 400), (TooLarge, 413), (QueueFull, 429), (EngineClosed, 503)]:
        server.engine.refusal = error("Why.")
        for stream in (False, True):
            reply = server.post(path, BODIES[path] | {"stream": stream})
            assert (reply.status, reply.json["error"]["message"]) == (status, "Why.")
            assert (reply.json.get("type") == "error") == (path == "/v1/messages")
            assert ("retry-after" in reply.headers) == (status == 429)
            if status == 400 and path != "/v1/messages":
                assert reply.json["error"]["code"] == "context_length_exceeded"
    server.engine.refusal, server.engine.ending = None, TooLarge("Why.")
    assert server.post(path, BODIES[path]).status == 413
    last = stream_events(server.post(path, BODIES[path] | {"stream": True}).text)[-1]
    assert last.get("response", last)["error"]["message"] == "Why."


@pytest.mark.parametrize("size", [5000, 200_000])
def test_an_overflow_is_in_each_vendors_words(server, size):
    asked = [{"role": "user", "content": "a" * size}]
    said = server.post("/v1/messages", {"messages": asked, "max_tokens": 9}).json["error"]["message"]
    tokens, context = map(int, re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", said).groups())
    assert (tokens, context) == (pytest.approx(size, rel=0.01), 4096)
    error = server.post("/v1/chat/completions", {"messages": asked}).json["error"]
    assert (error["code"], error["message"][:44]) == (
        "context_length_exceeded",
        "This model's maximum context length is 4096 ",
    )
    assert "exceeds the context window" in server.post("/v1/responses", {"input": asked}).json["error"]["message"]
    last = stream_events(server.post("/v1/responses", {"input": asked, "stream": True}).text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert not server.engine.requests


@pytest.mark.parametrize("stream", [False, True])
def test_calls_go_back_to_codexs_kinds_of_tool(server, stream):
    inner = {"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": False, "description": "a"}
    tools = [
        {"type": "namespace", "name": "sky", "description": "a", "tools": [inner]},
        {"type": "custom", "name": "patch"},
        {"type": "tool_search", "execution": "client", "description": "a", "parameters": PARAMETERS},
        {"type": "web_search"},
    ]
    calls = [("sky__weather", {"days": 2}), ("patch", {"input": " a\nb"}), ("tool_search", {"city": "a"})]
    said = "".join(f"<tool_call>\n{json.dumps({'name': x, 'arguments': y})}\n</tool_call>" for x, y in calls)
    server.engine.script = said
    reply = server.openai.responses.create(model="any", input="Go", tools=tools, stream=stream, truncation="auto")
    function, custom, search = output = (list(reply)[-1].response if stream else reply).output
    assert (function.namespace, function.name, custom.input) == ("sky", "weather", " a\nb")
    assert (search.type, search.arguments) == ("tool_search_call", {"city": "a"})
    assert "web_search" not in (first := server.engine.prompt)
    results = [
        {"type": "function_call_output", "call_id": function.call_id, "output": "Wet"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [inner | {"name": "tides"}]},
    ]
    server.openai.responses.create(
        model="any", input=[{"role": "user", "content": "Go"}, *output, *results], tools=tools
    )
    assert server.engine.prompt.startswith(first + said)
    assert '{"name": "tides"' in server.engine.prompt


def test_files_reach_the_prompt_as_text(server):
    data = base64.b64encode("Café at six.".encode("utf-16")).decode()
    file = {"file_data": f"data:text/plain;base64,{data}", "filename": "hours.txt"}
    source = {"type": "base64", "media_type": "text/plain", "data": data}
    for path, key, part in [
        ("/v1/chat/completions", "messages", {"type": "file", "file": file}),
        ("/v1/responses", "input", {"type": "input_file", **file}),
        ("/v1/messages", "messages", {"type": "document", "title": "hours.txt", "source": source}),
    ]:
        content = [part, {"type": "text", "text": "When?"}]
        assert server.post(path, BODIES[path] | {key: [{"role": "user", "content": content}]}).status == 200
        assert "hours.txt ---\nCafé at six.\n--- End of the document ---\n\nWhen?" in server.engine.prompt


def with_notebooks(*texts):
    picture = {"output_type": "display_data", "data": {"image/png": "AAAA"}}
    cells = [{"cell_type": "code", "source": text, "outputs": [picture]} for text in texts]
    files = [base64.b64encode(json.dumps({"nbformat": 4, "cells": [cell]}).encode()).decode() for cell in cells]
    content = [{"type": "file", "file": {"file_data": data, "filename": "a.ipynb"}} for data in files]
    return {"messages": [{"role": "user", "content": content}]}


def test_the_model_is_told_what_of_a_file_is_not_read(server):
    for _ in range(2):  # converted, and then remembered
        assert server.post("/v1/chat/completions", with_notebooks("plot()")).status == 200
        assert "[a.ipynb has 1 picture, from which nothing is read.]\n--- End of" in server.engine.prompt


def test_a_requests_files_share_one_limit_of_time_and_a_retry_goes_on(server, monkeypatch):
    monkeypatch.setattr(attachments, "time", SimpleNamespace(monotonic=count(step=MAX_SECONDS).__next__))
    reply = server.post("/v1/chat/completions", with_notebooks("first()", "second()"))
    assert reply.status == 400
    assert "and the files before it" in reply.json["error"]["message"]
    assert server.post("/v1/chat/completions", with_notebooks("first()", "second()")).status == 200


@pytest.mark.parametrize(
    ("media_type", "data", "cause"),
    [
        ("application/pdf", "0M8R4A==", "is encrypted"),
        ("application/pdf", "?", "not valid base64"),
        ("image/png", "AAAA", "does not read images"),
        ("image/png", "?", "not valid base64"),
    ],
)
def test_what_cannot_be_read_is_refused_from_a_user_and_explained_in_a_tools_result(server, media_type, data, cause):
    url, source = f"data:{media_type};base64,{data}", {"type": "base64", "media_type": media_type, "data": data}
    after = {"type": "text", "text": "The rest."}
    for path, key, part in [
        ("/v1/chat/completions", "messages", {"type": "file", "file": {"file_data": url}}),
        ("/v1/responses", "input", {"type": "input_file", "file_data": url}),
        ("/v1/messages", "messages", {"type": "image" if "image" in media_type else "document", "source": source}),
    ]:
        reply = server.post(path, BODIES[path] | {key: [{"role": "user", "content": [part]}]})
        assert (reply.status, cause in reply.json["error"]["message"]) == (400, True)
        result = {
            "/v1/chat/completions": {"role": "tool", "content": [part, after]},
            "/v1/responses": {"type": "function_call_output", "output": [part, after]},
            "/v1/messages": {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "a", "content": [part, after]}],
            },
        }[path]
        relayed = {"role": "user", "content": [part, after]}  # as opencode sends what a tool returned
        for messages in ([result], [result, relayed, *ASKED]):
            assert server.post(path, BODIES[path] | {key: [*ASKED, *messages]}).status == 200
            notes = re.findall(rf"could not be read\. .*{cause}.*\]\nThe rest\.", server.engine.prompt)
            assert len(notes) == 1 + (relayed in messages)
        assert server.post(path, BODIES[path] | {key: [*ASKED, result, *ASKED, relayed]}).status == 400


def test_audio_is_refused_from_a_user_and_explained_in_a_tools_result(server):
    parts, cause = [{"type": "input_audio", "audio_url": "data:audio/wav;base64,AAAA"}], "does not read audio"
    for path, key, result in [
        ("/v1/chat/completions", "messages", {"role": "tool", "content": parts}),
        ("/v1/responses", "input", {"type": "function_call_output", "output": parts}),
    ]:
        assert cause in server.post(path, {key: [{"role": "user", "content": parts}]}).json["error"]["message"]
        assert (server.post(path, {key: [*ASKED, result]}).status, cause in server.engine.prompt) == (200, True)


def test_a_results_files_past_the_limit_are_explained_and_a_bad_one_is_tried_once(server, monkeypatch):
    def converted(data, name, *_, **__):
        tried.append(name)
        raise InvalidInput(f"{name} is damaged.")

    tried, files = [], [{"type": "file", "file": {"file_data": "AAAA", "filename": "bad.pdf"}}] * 33
    monkeypatch.setattr(attachments, "converted", converted)
    assert server.post("/v1/chat/completions", {"messages": [*ASKED, {"role": "tool", "content": files}]}).status == 200
    assert [server.engine.prompt.count(x) for x in ("bad.pdf is damaged", "already has 32 files")] == [32, 1]
    reply = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": files}]})
    assert (reply.status, "33 files" in reply.json["error"]["message"], tried) == (400, True, ["bad.pdf"])


def test_a_hosted_search_is_left_out_of_a_chat_completion(server):
    server.post("/v1/chat/completions", {"messages": ASKED})
    plain = server.engine.prompt
    body = {"messages": ASKED, "web_search_options": {"search_context_size": "low"}}
    assert (server.post("/v1/chat/completions", body).status, server.engine.prompt) == (200, plain)


def test_a_deferred_tool_is_described_where_it_is_found(server):
    tools = [*ANTHROPIC_TOOLS, ANTHROPIC_TOOLS[0] | {"name": "tides", "defer_loading": True}]
    server.anthropic.messages.create(model="any", messages=ASKED, tools=tools, max_tokens=9)
    assert "tides" not in (first := server.engine.prompt)
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "tides"}]}
    turns = [*ASKED, {"role": "assistant", "content": [call]}, {"role": "user", "content": [found]}]
    server.anthropic.messages.create(model="any", messages=turns, tools=tools, max_tokens=9)
    assert '{"name": "tides"' in server.engine.prompt.removeprefix(first)
    assert server.engine.prompt.startswith(first)


def test_what_a_chat_asks_of_the_engine(server):
    end, thinking = server.engine.tokenizer.eos_token_id, {"type": "enabled", "budget_tokens": 5}
    server.post("/v1/messages", BODIES["/v1/messages"] | {"thinking": thinking, "stop_token_ids": [7]})
    server.post("/v1/chat/completions", {"messages": ASKED, "ignore_eos": True, "store": False, "verbosity": "low"})
    first, second = server.engine.requests
    assert (first.reasoning.budget, first.stop_token_ids, first.store) == (5, [7, end], True)
    assert (second.stop_token_ids, second.store) == ([], False)


def test_tokenize_and_detokenize(server):
    server.post("/v1/chat/completions", {"messages": ASKED, "tools": CHAT_TOOLS})
    reply = server.post("/tokenize", {"model": "any", "messages": ASKED, "tools": CHAT_TOOLS}).json
    ids = server.engine.requests[-1].prompt
    assert reply == {"count": len(ids), "max_model_len": 4096, "tokens": ids, "token_strs": None}
    assert server.post("/detokenize", {"tokens": ids}).json == {"prompt": server.engine.prompt}
    assert server.post("/tokenize", {"prompt": "ab", "return_token_strs": True}).json["token_strs"] == ["a", "b"]
    assert [server.post("/tokenize", {}).status, server.post("/detokenize", {"tokens": [9999]}).status] == [400, 400]


@pytest.mark.parametrize(
    ("path", "fields", "said"),
    [
        ("/v1/chat/completions", {"n": 17}, "n: Input should be less than or equal to 16"),
        ("/v1/chat/completions", {"messages": []}, "messages: List should have at least 1 item"),
        ("/v1/chat/completions", {"audio": {"format": "wav"}}, "audio is not supported"),
        ("/v1/chat/completions", {"messages": [{"role": "user<|im_end|>"}]}, "messages.0.role"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "input_video"}]}]},
            "messages.0.content.0",
        ),
        ("/v1/chat/completions", {"chat_template_kwargs": {"chat_template": "a"}}, "not a keyword"),
        ("/v1/chat/completions", {"chat_template_kwargs": {"context": 9}}, "not a keyword"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "not in tools"),
        ("/v1/completions", {"suffix": "end"}, "suffix"),
        ("/v1/completions", {"prompt": ["a"] * 17, "n": 16}, "256 completions"),
        ("/v1/responses", {"tools": [{"type": "computer"}]}, "tools.0"),
        ("/v1/responses", {"conversation": "conv_1"}, "conversation is not supported"),
        ("/v1/responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "hosted"),
        ("/v1/chat/completions", {"stop": ["a"] * 17}, "at most 16"),
        ("/v1/completions", {"prompt": ["a"] * 257}, "at most 256"),
        ("/v1/chat/completions", {"chat_template_kwargs": {"a": [0] * 200_000}}, "over 100,000 values"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a.png"}]}]},
            "no URL",
        ),
        ("/v1/messages", {"max_tokens": None}, "max_tokens: Field required"),
    ],
)
def test_what_would_change_the_answer_is_refused(server, path, fields, said):
    reply = server.post(path, BODIES[path] | fields)
    assert reply.status == 400
    assert said in reply.json["error"]["message"]
    assert not server.engine.requests
