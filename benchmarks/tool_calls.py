"""Whether the server makes the calls that a stock generate() makes on the model's own template.

    python benchmarks/tool_calls.py [MODEL]

Both are greedy, in bfloat16 and without reasoning, and both read the tools once and then answer all requests together.
The model has to write its calls as JSON between <tool_call> tags.
"""

import asyncio
import json
import re
import sys

import torch
import transformers as hf

from kvfold.server.log import Record
from kvfold.server.service import Service
from kvfold.serving.engine import Engine

NEW_TOKENS = 56


def tool(name, description, **fields):
    parameters = {"type": "object", "properties": {x: {"type": y} for x, y in fields.items()}, "required": list(fields)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "The forecast for a city.", city="string", days="integer"),
    tool("run-command", "Runs a shell command.", command="string"),
    tool("write_file", "Writes text to a file.", path="string", text="string"),
]
CITIES = ["Oslo", "Zürich", "São Paulo", "Nairobi", "New York", "Kyoto", "Lima", "Perth", "Kraków", "Cork"]
COMMANDS = ["ls -la", "git status", "df -h", 'echo "a b"', "pwd", "uname -r", "wc -l a.py", "date", "make test", "id"]
TEXTS = ["hello", "<b>bold</b>", "x = 1", "it's late", "50% off", "a, b", "{}", "C:\\temp", "café", "</tool_call>"]
QUESTIONS = [
    *(f"What will the weather be in {city} for the next {n + 2} days?" for n, city in enumerate(CITIES)),
    *(f"Run this command: {command}" for command in COMMANDS),
    *(f"Write `{text}` to the file note{n}.txt." for n, text in enumerate(TEXTS)),
]


def stock_answers(model, tokenizer):
    options = {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    prompts = [tokenizer.apply_chat_template([{"role": "user", "content": x}], **options) for x in QUESTIONS]
    shared = next(n for n, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)
    cache = model(torch.tensor([prompts[0][:shared]]), use_cache=True, logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(len(prompts))
    width = max(map(len, prompts))
    ids = torch.tensor([x[:shared] + [-1] * (width - len(x)) + x[shared:] for x in prompts])
    options = {"attention_mask": (ids >= 0).long(), "cache": cache, "max_new_tokens": NEW_TOKENS}
    made = model.generate(ids.clamp(min=0), do_sample=False, **options)[:, width:]
    return list(map(len, prompts)), tokenizer.batch_decode(made, skip_special_tokens=True)


def calls_in(text):
    decoder = json.JSONDecoder()
    try:
        return [decoder.raw_decode(text, found.end())[0] for found in re.finditer(r"<tool_call>\s*", text)]
    except ValueError:
        return []


async def served_answers(service):
    async def ask(question):
        body = {"messages": [{"role": "user", "content": question}], "tools": TOOLS, "temperature": 0}
        data = json.dumps(body | {"max_tokens": NEW_TOKENS}).encode()
        _, whole = [piece async for piece in service.answer("/v1/chat/completions", data, Record())]
        return json.loads(whole)

    return await asyncio.gather(*map(ask, QUESTIONS))


def main(name="HuggingFaceTB/SmolLM3-3B"):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    with torch.no_grad():
        lengths, texts = stock_answers(model, tokenizer)
    with Engine(model, tokenizer, "exact") as engine:
        replies = asyncio.run(served_answers(Service(engine, model, tokenizer, name)))
    same = called = 0
    for question, text, reply in zip(QUESTIONS, texts, replies, strict=True):
        message = reply["choices"][0]["message"]
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [{"name": x["name"], "arguments": json.loads(x["arguments"])} for x in functions]
        same, called = same + (calls == calls_in(text)), called + bool(calls)
        if calls != calls_in(text) or not calls:
            print(f"{question}\n  stock:  {text!r}\n  server: {calls or message['content']!r}")
    alike = sum(reply["usage"]["prompt_tokens"] == length for reply, length in zip(replies, lengths, strict=True))
    print(f"Of {len(QUESTIONS)} requests, {same} got the same calls, and {alike} a prompt of the same length.")
    print(f"The server made a call in {called}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
