"""The server on a real engine, against stock transformers."""

import base64
import io
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch
import transformers as hf
from models import build, save_vision_model
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from servers import Running, byte_tokenizer, serving, soon, stream_events

from kvfold.server import listening
from kvfold.server.recipe import ServiceRecipe
from kvfold.server.service import Service
from kvfold.serving.engine import Engine
from kvfold.setting import Setting

CHAT, ASKED = "/v1/chat/completions", [{"role": "user", "content": "The pier opens at six. " * 9}]
SCHEMA = {
    "type": "object",
    "properties": {"wet": {"$ref": "#/$defs/flag"}, "city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["wet", "city"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions
TOKENIZER = byte_tokenizer()


def tiny():
    return build("llama", vocab_size=len(TOKENIZER), eos_token_id=TOKENIZER.eos_token_id, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def server():
    import openai

    model = tiny()
    with serving(Service(Engine(model, TOKENIZER, "exact"), model, TOKENIZER, "tiny")) as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        yield server
        server.openai.close()


def test_every_protocol_gives_generates_answer_and_reuses_the_prompt(server):
    inputs = TOKENIZER.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    ids, length = inputs["input_ids"][0].tolist(), inputs["input_ids"].shape[1]
    expected = TOKENIZER.decode(tiny().generate(**inputs, max_new_tokens=12)[0, length:], skip_special_tokens=True)
    common = {"model": "any", "temperature": 0}
    chat = server.openai.chat.completions.create(**common, messages=ASKED, max_tokens=12)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected, length)
    chunks = server.openai.completions.create(**common, prompt=ids, max_tokens=12, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    response = server.openai.responses.create(**common, input=ASKED, max_output_tokens=12)
    assert (response.output_text, response.usage.input_tokens_details.cached_tokens) == (expected, length - 1)
    message = server.call("/v1/messages", common | {"messages": ASKED, "max_tokens": 12}).json
    assert (message["content"][0]["text"], message["usage"]["cache_read_input_tokens"]) == (expected, length - 1)
    salted = server.call(CHAT, common | {"messages": ASKED, "max_tokens": 1, "cache_salt": "other"}).json
    assert salted["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    metrics = {
        x.name: x.value for each in text_string_to_metric_families(server.call("/metrics").text) for x in each.samples
    }
    assert metrics["kvfold:prefix_cache_hits_total"] >= 3 * (length - 1)
    assert metrics["kvfold:time_to_first_token_seconds_count"] >= 5


def test_scoring_gives_a_log_probability_for_each_prompt_token_and_one_more(server):
    prompts = [TOKENIZER.encode(text) for text in ("Zürich is wet.", "Zürich is dry today.")]
    reply = server.openai.completions.create(
        model="any", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    for ids, choice in zip(prompts, reply.choices, strict=True):
        stock = tiny()(torch.tensor([ids])).logits[0].log_softmax(-1).detach()
        expected = [*stock[range(len(ids) - 1), ids[1:]].tolist(), stock[-1].max().item()]
        assert choice.logprobs.token_logprobs == [None, *(pytest.approx(x, abs=1e-4) for x in expected)]
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(stock.max(-1).values.tolist(), abs=1e-4)
        assert choice.text.startswith("Zürich is ")
        assert choice.logprobs.tokens[:4] == ["Z", "bytes:\\xc3", "bytes:\\xbc", "r"]
        assert choice.logprobs.text_offset[3] == 2


def test_a_seed_repeats_choices_and_their_log_probabilities_whole_or_streamed(server):
    body = {"messages": ASKED, "max_tokens": 6, "n": 2, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = server.call(CHAT, body).json["choices"]
    chunks = [event["choices"][0] for event in stream_events(server.call(CHAT, body | {"stream": True}).text)]
    assert whole[0]["message"] != whole[1]["message"]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["delta"].get("content", "") for chunk in own) == choice["message"]["content"]
        streamed = [entry for chunk in own if chunk.get("logprobs") for entry in chunk["logprobs"]["content"]]
        assert [x["bytes"] for x in streamed] == [x["bytes"] for x in choice["logprobs"]["content"]]
        assert all(len(entry["top_logprobs"]) == 2 for entry in streamed)


@pytest.mark.parametrize("effort", ["none", "low"])
def test_even_a_random_model_keeps_to_a_schema_and_makes_a_required_call(server, effort):
    brief = {str(TOKENIZER.convert_tokens_to_ids("</think>")): 4}
    body = {"messages": ASKED, "seed": 1, "reasoning_effort": effort, "logit_bias": brief}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    message = server.call(CHAT, body | {"response_format": format}).json["choices"][0]["message"]
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    assert ("reasoning_content" in message) == (effort == "low")
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("news", "weather")]
    choice = server.call(CHAT, body | {"tools": tools, "tool_choice": tools[1]}).json["choices"][0]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], choice["finish_reason"]) == ("weather", "tool_calls")
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_inline_images_give_generates_answer_and_are_reused_by_their_content(server, tmp_path, monkeypatch):
    def requests(colour):
        Image.new("RGB", (16, 16), colour).save(file := io.BytesIO(), "PNG")
        data, question = base64.b64encode(file.getvalue()).decode(), {"type": "text", "text": "What is it?"}
        url, source = f"data:image/png;base64,{data}", {"type": "base64", "media_type": "image/png", "data": data}
        images = {"type": "image_url", "image_url": {"url": url}}, {"type": "image", "source": source}
        chats = ([{"role": "user", "content": [image, question]}] for image in images)
        return [{"messages": chat, "max_tokens": 8, "temperature": 0} for chat in chats]

    def expected(colour):
        parts = [
            {"type": "image", "image": Image.new("RGB", (16, 16), colour)},
            {"type": "text", "text": "What is it?"},
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        new = stock.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(new, skip_special_tokens=True)

    assert "does not read images" in server.call(CHAT, requests("red")[0]).json["error"]["message"]
    folder = save_vision_model(tmp_path)
    stock, processor = hf.AutoModelForImageTextToText.from_pretrained(folder), hf.AutoProcessor.from_pretrained(folder)
    recipe = ServiceRecipe(folder, "tiny", Setting("exact"), "auto", "cpu", None, None, None, 4, 4, False)
    with serving(recipe.start()) as seeing:
        assert "kvfold:request_success_total 0.0" in seeing.call("/metrics").text
        for colour in ("red", "blue"):
            first, second = (seeing.call(*x).json for x in zip([CHAT, "/v1/messages"], requests(colour), strict=True))
            assert first["choices"][0]["message"]["content"] == second["content"][0]["text"] == expected(colour)
            assert first["usage"]["prompt_tokens_details"]["cached_tokens"] < 16
            assert second["usage"]["input_tokens"] == 1

        def counted(role, *images):
            reply = seeing.call("/tokenize", {"messages": [*ASKED, {"role": role, "content": list(images)}]})
            return processor.decode(reply.json["tokens"]) if reply.status == 200 else reply.json["error"]["message"]

        monkeypatch.setattr("kvfold.hf.images.chat.MOST_IMAGES", 3)
        good = requests("red")[0]["messages"][0]["content"][0]
        cut, other = (
            {"type": "image_url", "image_url": {"url": x}} for x in (good["image_url"]["url"][:82], "data:;base64,")
        )
        assert counted("user", cut).startswith("Image 1 is damaged")
        assert counted("user", *[good] * 4).startswith("The chat has 4 images")
        marks, text = counted("tool", good).count(processor.image_token), counted("tool", cut, other, *[good] * 3)
        assert re.search(r"could not be read\. Image 1 is damaged: .*Image 2 is damaged, or.*has 3 images", text, re.S)
        assert text.count(processor.image_token) == 2 * marks > 0


def test_sigterm_drains_and_saves_and_a_restart_reuses_the_store(cli, chat_model, monkeypatch):
    body = {"messages": ASKED * 3, "max_tokens": 30, "ignore_eos": True, "temperature": 0, "stream": True}
    body["stream_options"], ports, startup = {"include_usage": True}, [], listening.Server.startup

    async def note_the_port(self, sockets):
        await startup(self, sockets)
        ports.append(sockets[0].getsockname()[1])

    def client():
        assert soon(lambda: ports, 120)
        try:
            response = Running(ports.pop(), None).send(CHAT, body, {"x-api-key": "key"}).getresponse()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
        return stream_events(response.read().decode())[-1]["usage"]

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    monkeypatch.setattr(listening.Server, "startup", note_the_port)
    monkeypatch.setenv("KVFOLD_API_KEY", "key")
    usages = []
    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            usage = pool.submit(client)
            code, _, errors = cli("serve", "--model", chat_model, "--port", 0)
            assert code == 0, errors
            assert "at http://127.0.0.1:" in errors
            usages.append(usage.result())
    assert [usage["completion_tokens"] for usage in usages] == [30, 30]
    first, second = (usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"] for usage in usages)
    assert first == 0
    assert second > 0.9
