"""Whatever a grammar allows reads back as a value that fits the schema, in every form of a call."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from functools import cache
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from chat_templates import OWN_FORMS, parsed, tokenizer_of
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from kvfold.errors import InvalidInput
from kvfold.text.chats import ChatFormat
from kvfold.text.conversation import Chat
from kvfold.text.replies import Text, ToolCall, reply_form
from kvfold.text.stream import Detokenizer
from kvfold.text.tokens import with_markers

ASKED = [{"role": "user", "content": "Why?"}]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tricks: Annotated[int, pydantic.Field(ge=0, le=9)]


class Tree(pydantic.BaseModel):
    name: str
    note: str | None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    sizes: set[Literal[1, 2]]
    counts: dict[Colour, bool]
    day: datetime.date
    key: uuid.UUID
    path: pathlib.Path
    price: decimal.Decimal
    colour: Colour | None = None
    parent: "Tree | None" = None


def holding(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


# In zod's manner.
ZOD = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | holding(
    record={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
    keyed={"type": "object", "propertyNames": {"pattern": "^k[0-9]$"}, "additionalProperties": {"type": "null"}},
    mail={"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w'+.-]+@([\w-]+\.)+[A-Za-z]{2,}$"},
    count={"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
    again={"$ref": "#/properties/count"},
    either={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "number", "minimum": 0, "maximum": 9}]},
    children={"type": "array", "items": {"$ref": "#"}, "maxItems": 0},
)
SCHEMAS = [Tree.model_json_schema(), ZOD]


@cache
def vocabulary_of(name):
    return from_tokenizer(tokenizer_of(name), slices=[])


def matcher_of(name, options):
    grammar = options.get("grammar") or "start: %json " + json.dumps(options["json_schema"])
    matcher = LLMatcher(vocabulary_of(name), LLMatcher.grammar_from_lark(grammar), log_level=0)
    assert matcher.consume_tokens(list(options.get("grammar_start", ()))), matcher.get_error()
    return matcher


def random_answer(name, chat, seed, start=""):
    """From a model that says `start` and then anything, with a liking for whatever closes a value."""
    tokenizer, rng = tokenizer_of(name), random.Random(seed)
    prompt = ChatFormat(tokenizer, None).prompt(chat)
    matcher, ids = matcher_of(name, prompt.options), tokenizer.encode(start)
    assert matcher.consume_tokens(ids), matcher.get_error()
    weights = np.zeros(len(tokenizer)) + 1e-6
    weights[tokenizer.encode("".join(map(chr, [10, *range(32, 127)])))], weights[256:] = 1, 30
    weights[tokenizer.encode('"]},@.n')] = 30
    endings, signs = [], tokenizer.encode("<~\n")
    while not matcher.is_stopped() and not (matcher.is_accepting() and ids):
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(weights)] > 0
        if not endings and allowed[signs].all() and rng.random() < 0.3:  # in bare text
            endings = tokenizer.encode("\n</parameter>") * ("<parameter=" in tokenizer.decode(ids))
        ids.append(endings.pop(0) if endings else rng.choices(range(len(weights)), (weights * allowed).tolist())[0])
        assert matcher.consume_token(ids[-1]), matcher.get_error()
        assert len(ids) < 2000, tokenizer.decode(ids)
    detokenizer = Detokenizer(tokenizer, (), prompt.options["skip_special_tokens"])
    return parsed(prompt.new_parser(), [(detokenizer.add(token), token) for token in ids])


def tools_with(schema):
    return [{"type": "function", "function": {"name": "a-b", "description": "c", "parameters": schema}}]


def check(value, schema):
    jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker(["email", "uuid"]))


@pytest.mark.parametrize("name", [*OWN_FORMS, "gemma3"])
def test_a_forced_call_fits_its_schema(name):
    for seed, schema in enumerate(SCHEMAS):
        chat = Chat(ASKED, tools_with(schema), "required", thinking=bool(seed))
        *reasoning, call = random_answer(name, chat, seed)
        assert ([x.kind for x in reasoning], type(call)) in (([], ToolCall), (["reasoning"], ToolCall)), call
        check(call.arguments, schema)


@pytest.mark.parametrize("name", [*OWN_FORMS, "gemma3"])
def test_with_strict_a_model_may_speak_or_call_but_only_rightly(name):
    tokenizer, schema = tokenizer_of(name), holding(days={"type": "integer"}, city={"type": "string"})
    prompt = ChatFormat(tokenizer, None).prompt(Chat(ASKED, tools_with(schema), strict_tools={"a-b"}))
    form = reply_form(tokenizer)
    lead = form.tags.answer_opening if form.tags else ""

    def is_allowed(said):
        matcher = matcher_of(name, prompt.options)
        return matcher.consume_tokens(tokenizer.encode(said)) and matcher.is_accepting()

    def written(**arguments):
        return form.calls.write([ToolCall("a-b", arguments)]).replace(with_markers("a").partition("a")[0], "")

    assert is_allowed(f"{lead}Just words, <b> and {{}}.")
    assert is_allowed(written(days=2, city="Oslo"))
    assert is_allowed("I will look.\n" + written(days=2, city="Oslo")) or lead or form.calls.is_bare
    assert not is_allowed(written(days="two", city="Oslo"))
    assert not is_allowed(written(days=2))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "gptoss", "gemma3"])
def test_an_answer_fits_its_schema_after_any_reasoning(name):
    for seed, schema in enumerate(SCHEMAS):
        *_, (kind, text) = random_answer(name, Chat(ASKED, json_schema=schema, thinking=True), seed)
        assert kind == "answer"
        check(json.loads(text), schema)


@pytest.mark.parametrize("prefill", ["{", '{"open":', '{"open":true,"why": "a', '{\n  "open": '])
def test_an_answer_goes_on_from_its_prefill(prefill):
    schema = holding(open={"type": "boolean"}, why={"type": "string"})
    chat = Chat([*ASKED, {"role": "assistant", "content": prefill}], json_schema=schema, continues=True)
    [(_, text)] = random_answer("smollm2", chat, 0)
    check(json.loads(prefill + text), schema)


def test_a_set_that_is_too_small_without_its_repeats_makes_no_call():
    schema = holding(both={"type": "array", "uniqueItems": True, "minItems": 2})
    prompt = ChatFormat(tokenizer_of("qwen2_5"), None).prompt(Chat(ASKED, tools_with(schema), strict_tools={"a-b"}))
    said = '<tool_call>\n{"name": "a-b", "arguments": {"both": [1, 1]}}\n</tool_call>'
    assert parsed(prompt.new_parser(), [(said,)]) == [Text("answer", said)]


def test_a_schema_that_cannot_be_followed_is_refused():
    chats = ChatFormat(tokenizer_of("qwen3_coder"), None)
    with pytest.raises(InvalidInput, match="does not hold"):
        chats.prompt(Chat(ASKED, json_schema={"$ref": "#/$defs/Missing"}))
    with pytest.raises(InvalidInput, match="cannot be enforced"):
        chats.prompt(Chat(ASKED, tools_with(ZOD | {"minProperties": 1}), "required", strict_tools={"a-b"}))
    twice = {f"d{n}": holding(a={"$ref": f"#/$defs/d{n + 1}"}, b={"$ref": f"#/$defs/d{n + 1}"}) for n in range(40)}
    with pytest.raises(InvalidInput, match="parts with its references"):
        ChatFormat(tokenizer_of("gptoss"), None).prompt(Chat(ASKED, tools_with({"$ref": "#/$defs/d0", "$defs": twice})))
