"""Two properties of every real template: what it writes reads back, and all that it is given reaches the prompt."""

import random

import pytest
from chat_templates import EVERY, OWN_FORMS, parsed, tokenizer_of

from kvfold.cache.sharing import shared_tokens
from kvfold.text.calls import COMMON, LFM, Offer
from kvfold.text.chats import ChatFormat
from kvfold.text.conversation import Chat, joined
from kvfold.text.replies import Text, ToolCall, reply_form
from kvfold.text.stream import Detokenizer
from kvfold.text.tokens import encode_chat

PLACE = {"type": "object", "properties": {"x-y": {"type": "integer"}, "tags": {"type": "array"}}}
FIELDS = {
    "old-text": {"type": "string", "description": "a"},
    "place": {"$ref": "#/$defs/Place", "description": "a"},
    "whole": {"type": "boolean", "description": "a"},
    "new": {"type": "string", "description": "a"},
    "limit": {"anyOf": [{"type": "number"}, {"type": "null"}], "description": "a"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": [], "$defs": {"Place": PLACE}}
TOOLS = [{"type": "function", "function": {"name": "edit-file", "description": "Edits.", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Why?"}
AWKWARD = ["a", "é語", " ", "    ", "\n", "\n\n", "\t", "\\n", "'", '"', "{", "}", "]", ": ", "12", "null", "<b>"]
TAGS = ["<tool_call>", "</tool_call>", "</parameter>", "<parameter=new>", "</function>", "<think>", "<|im_end|>"]
# These can make a form ambiguous.
SYNTAX = [
    *("\n</parameter>\n<parameter=other>\n", "\n</parameter>\n</function>\n</tool_call>", "</arg_value>", '<|"|>'),
    *("</arg_value><arg_key>other</arg_key><arg_value>", "</arg_value></tool_call>", '<|"|>,other:<|"|>'),
    *('<|"|>}<tool_call|>', "', other='", "')]<|tool_call_end|>", "'), g(", '", other="'),
]


def tags_for(name):
    return TAGS[:-1] if name.startswith("muse_spark") else TAGS  # it defaces what looks like a special token


def awkward(rng, pieces):
    return "".join(rng.choices(pieces, k=rng.randrange(5)))


def random_call(rng, pieces):
    values = {
        "old-text": awkward(rng, pieces),
        "place": {"x-y": -3, "tags": [awkward(rng, AWKWARD), {"deep": [True, None, 1.5]}]},
        "whole": rng.random() < 0.5,
        "new": awkward(rng, pieces),
        "limit": rng.choice([None, 2, 0.25]),
    }
    return ToolCall("edit-file", {key: value for key, value in values.items() if rng.random() < 0.7})


def written(tokenizer, message):
    """The prompt's tokens and the answer's, as the template writes the message."""
    form = reply_form(tokenizer)
    tools, choices = TOOLS if form.template.rendered([QUESTION], TOOLS) else None, []
    for thinks in (True, False):
        options = {"enable_thinking": thinks, "thinking": thinks}
        asked = encode_chat(tokenizer, [QUESTION], tools, **options)
        whole = encode_chat(tokenizer, [QUESTION, message], tools, add_generation_prompt=False, **options)
        shared = shared_tokens(asked, whole)
        choices.append((shared == len(asked), -shared, whole[:shared], whole[shared:]))
    _, _, prompt, answer = max(choices)
    return prompt, answer[: next((n for n, token in enumerate(answer) if token in form.end_tokens), None)]


def read_back(tokenizer, message, rng):
    form, (prompt, answer) = reply_form(tokenizer), written(tokenizer, message)
    detokenizer = Detokenizer(tokenizer, prompt, form.request_fields(prompt)["skip_special_tokens"])
    tokens, offer = [(detokenizer.add(token), token) for token in answer], Offer({"edit-file": SCHEMA})
    parts, runs = parsed(form.parser(prompt, offer), tokens), [["", None]]
    for text, token in tokens:
        if token >= 256:
            runs += [[text, token], ["", None]]
        else:
            runs[-1][0] += text
            runs += [["", None]] * (rng.random() < 0.1)
    assert parsed(form.parser(prompt, offer), runs) == parts
    return parts, "".join(text for text, _ in tokens)


@pytest.mark.parametrize("name", EVERY)
def test_reasoning_and_text_read_back(name):
    tokenizer, rng = tokenizer_of(name), random.Random(name)
    if name == "inkling":
        pytest.skip("only a tokenizer's own description tells its parts apart")
    for _ in range(8):
        content = awkward(rng, AWKWARD) + "Answer" + awkward(rng, AWKWARD + tags_for(name))
        reasoning = (
            awkward(rng, AWKWARD) + "Thought" + awkward(rng, AWKWARD + tags_for(name)) if rng.random() < 0.5 else ""
        )
        message = {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
        parts, text = read_back(tokenizer, message, rng)
        *thoughts, (kind, answer) = parts
        assert thoughts == [Text("reasoning", reasoning.strip())] * ("Thought" in text)
        # A template may trim, and line breaks after </think> only set the answer apart.
        trimmed = [content.strip(), content.lstrip("\n"), content.lstrip(), content.rstrip()]
        exact = content.lstrip("\n") if "</think>" in text else content
        assert kind == "answer"
        if name in ("laguna", "laguna_v2"):  # they write a line break before the end of the turn
            answer = answer.removesuffix("\n")
        assert answer == exact or (answer in trimmed and content not in text[text.find(answer) - 1 :][1:])


@pytest.mark.parametrize("name", EVERY)
def test_calls_read_back_or_are_not_made(name):
    tokenizer, rng = tokenizer_of(name), random.Random(name)
    form, made = reply_form(tokenizer), 0
    assert form.template.call_form or name not in OWN_FORMS
    for number in range(24):
        is_plain = number % 2 == 0
        many = not form.reads_own_calls or form.template.shows("uCtt")
        pieces = AWKWARD + tags_for(name) + SYNTAX * 2 * (not is_plain and form.reads_own_calls)
        calls = [random_call(rng, pieces) for _ in range(rng.choice([1, 1 + many]))]
        if form.reads_own_calls:
            given = [{"id": f"call{n}", "function": call._asdict()} for n, call in enumerate(calls)]
            message = form.template.call_style.applied({"role": "assistant", "content": "", "tool_calls": given})
        else:
            message = {"role": "assistant", "content": joined(["I will look.", form.calls.write(calls)], "\n")}
        parts, text = read_back(tokenizer, message, rng)
        found = [part for part in parts if isinstance(part, ToolCall)]
        assert found == calls or (not found and form.calls.notation.is_raw), text
        assert found or not is_plain or "<parameter=new>" in str(calls), text
        made += bool(found)
    assert made >= 12


def random_conversation(rng):
    """Its messages, and for each a word that has to show."""
    messages, words = [], []

    def add(role, **more):
        words.append(word := f"word{len(words):02}")
        content = f"{awkward(rng, AWKWARD + TAGS[:5])}{word}{awkward(rng, [*AWKWARD, *TAGS, '</think>'])}"
        messages.append({"role": role, "content": content, **more})

    for _ in range(rng.randint(1, 6)):
        if (kind := rng.choice(["system", "user", "user", "assistant", "calls", "calls", "tool"])) != "calls":
            add(kind)
            continue
        calls = [
            {
                "id": f"call_{len(words)}_{n}",
                "function": {"name": "edit-file", "arguments": {"new": f"{len(words)}n{n}v"}},
            }
            for n in range(rng.randint(1, 2))
        ]
        add("assistant", tool_calls=calls, reasoning_content="Hm.")
        if rng.random() < 0.5:
            messages[-1]["content"], words[-1] = "", ""
        for call in calls[: rng.choice([0, 2, 2, 2])]:
            add("tool", tool_call_id=call["id"])
    if messages[-1]["role"] == "assistant":
        add("user")
    return messages, list(filter(None, words))


@pytest.mark.parametrize("name", EVERY)
def test_every_message_reaches_the_prompt_in_order(name):
    tokenizer, rng = tokenizer_of(name), random.Random(name)
    chats = ChatFormat(tokenizer, None)
    for _ in range(15):
        messages, words = random_conversation(rng)
        prompt = chats.prompt(Chat(messages, tools := rng.choice([TOOLS, []]), thinking=rng.random() < 0.5))
        text = tokenizer.decode(prompt.token_ids)
        places = [text.find(word) for word in words]
        assert (-1 not in places, places) == (True, sorted(places)), text
        assert all(x["function"]["arguments"]["new"] in text for m in messages for x in m.get("tool_calls", ())), text
        assert "old-text" in text or not tools


@pytest.mark.parametrize("name", EVERY)
def test_an_agents_turn_begins_with_the_one_before(name):
    """Up to its last boundary, where a hybrid keeps its state."""
    tokenizer = tokenizer_of(name)
    chats, before = ChatFormat(tokenizer, None), None
    messages = [{"role": "system", "content": "Be careful."}, QUESTION]
    for turn in range(3):
        prompt = chats.prompt(Chat(messages, TOOLS, thinking=True))
        if before:
            # These two keep the reasoning of the last answer only.
            last = -4 if name in ("lfm2_2_5_v4", "lfm2_2_5_vl_v2") and turn > 1 else -1
            assert shared_tokens(before.token_ids, prompt.token_ids) >= before.options["boundaries"][last]
            assert len(before.token_ids) - before.options["boundaries"][-1] < 40
        call = {"id": f"call{turn}", "function": {"name": "edit-file", "arguments": {"new": "a"}}}
        before, messages = (
            prompt,
            [
                *messages,
                {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
                {"role": "tool", "content": "Done.", "tool_call_id": call["id"]},
                {"role": "system", "content": f"{9 - turn} turns are left."},
            ],
        )


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("qwen3_5_think", ["<|im_end|>"]),
        ("gptoss", ["<|call|>", "<|return|>"]),
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("gemma4_v10", ["<turn|>", "<|tool_response>"]),
        ("llama3_1", ["<|eot_id|>"]),
    ],
)
def test_an_answer_ends_where_the_template_ends_a_turn(name, ends):
    tokenizer = tokenizer_of(name)
    assert tokenizer.convert_ids_to_tokens(reply_form(tokenizer).end_tokens) == ["</s>", *ends]


def test_a_template_that_lists_tools_and_writes_no_call_keeps_its_words():
    assert (reply_form(tokenizer_of("lfm2")).calls, reply_form(tokenizer_of("gemma3")).calls) == (LFM, COMMON)
    tokenizer = tokenizer_of("lfm2")
    stock = tokenizer.apply_chat_template([QUESTION], TOOLS, add_generation_prompt=True, return_dict=False)
    prompt = ChatFormat(tokenizer, None).prompt(Chat([QUESTION], TOOLS))
    assert prompt.token_ids == stock


@pytest.mark.parametrize(
    ("name", "thinking", "effort", "said"),
    [
        ("gptoss", True, "xhigh", "Reasoning: high"),
        ("gptoss", False, "none", "Reasoning: low"),
        ("gptoss", None, None, "Reasoning: medium"),
        ("mistral_medium_3_5", True, "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", True, None, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", None, "high", '"reasoning_effort": "none"'),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(name, thinking, effort, said):
    prompt = ChatFormat(tokenizer := tokenizer_of(name), None).prompt(
        Chat([QUESTION], thinking=thinking, effort=effort)
    )
    assert said in tokenizer.decode(prompt.token_ids)


def test_gpt_oss_as_the_model_orders_its_headers():
    tokenizer = tokenizer_of("gptoss")
    said = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.edit-file <|constrain|>json<|message|>{"new": "a"}'
    )
    parser = ChatFormat(tokenizer, None).prompt(Chat([QUESTION], TOOLS)).new_parser()
    parts = parsed(parser, [(tokenizer.decode([token]), token) for token in tokenizer.encode(said)])
    assert parts == [Text("reasoning", "Hm."), Text("answer", "One moment."), ToolCall("edit-file", {"new": "a"})]


@pytest.mark.parametrize("said", ['{"name": "Ann"}', '{"used": {"name": "edit-file"}}', 'So {"name": "edit-file"}'])
def test_json_that_is_no_call_stays_llamas_answer(said):
    parser = ChatFormat(tokenizer_of("llama3_1"), None).prompt(Chat([QUESTION], TOOLS)).new_parser()
    assert parsed(parser, [(said,)]) == [Text("answer", said)]


@pytest.mark.parametrize(("name", "closing"), [("qwen3", "\n</think>\n\n"), ("glm4_7", "</think>")])
def test_a_spent_budget_closes_the_reasoning_as_the_template_does(name, closing):
    tokenizer = tokenizer_of(name)
    reasoning = reply_form(tokenizer).request_fields([], budget=5)["reasoning"]
    assert tokenizer.decode(reasoning.closing_ids) == closing


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "gemma3", "qwen3_vl"])
def test_the_images_of_results_reach_the_prompt(name):
    def encode_images(messages, tools, **options):
        prompts.append(tokenizer.decode(ids := encode_chat(tokenizer, messages, tools, **options)))
        assert [x["image"] for m in messages for x in m["content"] if isinstance(x, dict) and "image" in x] == images
        return ids, {}

    tokenizer, prompts, images = tokenizer_of(name), [], [b"a", b"b"]
    calls = [{"id": x, "type": "function", "function": {"name": "look", "arguments": {}}} for x in "ab"]
    messages = [{"role": "user", "content": "Look."}, {"role": "assistant", "content": "", "tool_calls": calls}]
    for x in "ab":
        parts = [{"type": "text", "text": f"Result {x}."}, {"type": "image", "image": x.encode()}]
        messages.append({"role": "tool", "tool_call_id": x, "content": parts})
    chats = ChatFormat(tokenizer, None, encode_images=encode_images, image_faults=lambda given: [None] * len(given))
    chats.prompt(Chat(messages))
    assert (prompts[0].count("image|>") + prompts[0].count("image_pad") + prompts[0].count("of_image")) == 2
    assert prompts[0].index("Result a.") < prompts[0].index("Result b.")
