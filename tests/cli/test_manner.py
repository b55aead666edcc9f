"""How `ask` asks: a system message, sampling, thinking and images."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from models import build, save_chat_model, save_vision_model
from PIL import Image

from kvfold.documents.sources import Image as ImageFile
from kvfold.hf.images.prompts import ImagePrompts
from kvfold.hf.loading import load_model, load_processor, load_tokenizer
from kvfold.runtime.sampler import Sampler
from kvfold.serving.answers import Answerer
from kvfold.serving.engine import Engine
from kvfold.text.prompts import END_OF_DOCUMENTS, Prompts

TEXT = "The harbour opens at six."


def ask(cli, model, *flags, stdin=TEXT):
    code, out, err = cli("ask", "--model", model, "-s", "exact", "--max-new-tokens", 6, "--json", *flags, stdin=stdin)
    assert code == 0, err
    return [json.loads(line) for line in out.splitlines()]


def test_a_system_message_and_sampling_are_the_stock_models(cli, chat_model):
    tokenizer, stock = load_tokenizer(chat_model), hf.AutoModelForCausalLM.from_pretrained(chat_model)
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"{TEXT}\n\n{END_OF_DOCUMENTS}When?"},
    ]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    for flags, options in (
        ({"temperature": 5.0}, {"do_sample": True, "top_k": 0}),
        ({"top_p": 0.9, "top_k": 9, "min_p": 0.1}, {"do_sample": True}),
        ({"repetition_penalty": 9.0}, {}),
    ):
        torch.manual_seed(7)
        ids = stock.generate(**inputs, max_new_tokens=6, **flags, **options)[0, inputs.input_ids.shape[1] :]
        typed = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        results = ask(cli, chat_model, "--system", "Be brief.", "--seed", 7, *typed, "-q", "When?", "-q", "When?")
        assert [x["answer"] for x in results] == [tokenizer.decode(ids, skip_special_tokens=True).strip()] * 2


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature=-1",
        "--temperature=nan",
        "--top-p=0",
        "--repetition-penalty=inf",
        "--api-key=a",
        "--server=x -sint4",
    ],
)
def test_flags_out_of_range_or_out_of_place_are_usage_errors(cli, flags):
    code, _, err = cli("ask", *flags.split())
    assert (code, err[:6]) == (2, "Usage:")


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ raise_exception('No') if m.role == 'system' else m.content }}{% endfor %}",
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
        None,
    ],
)
def test_a_system_message_is_never_dropped(chat_model, template):
    tokenizer = load_tokenizer(chat_model)
    tokenizer.chat_template = template
    prompt = Prompts(tokenizer, TEXT, None, system="Be <|end|> brief.").conversation(["When?"])
    assert tokenizer.decode(prompt, skip_special_tokens=True).startswith(f"Be <|end|> brief.\n\n{TEXT}")


@pytest.mark.parametrize("are_special", [False, True])
def test_reasoning_is_off_by_default_and_never_in_the_answer(cli, chat_model, tmp_path, monkeypatch, are_special):
    folder, tokenizer = shutil.copytree(chat_model, tmp_path / "model"), load_tokenizer(chat_model)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=are_special)
    tokenizer.chat_template += "{% if enable_thinking is not false %}!{% endif %}"
    tokenizer.save_pretrained(folder)
    build("llama", vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
    script, calls = "<think>\nSo é.\n</think>\n\nAt six. <|end|>", []

    def submit(engine, request, submit=Engine.submit):
        job = submit(engine, request)
        if request.max_new_tokens:
            calls.append((tokenizer.decode(request.prompt[-1]) == "!", job.request.max_new_tokens))
        return job

    monkeypatch.setattr(Engine, "submit", submit)
    monkeypatch.setattr(Sampler, "choose", lambda self, *_: tokenizer.encode(script)[len(self.tokens)])
    _, out, err = cli("ask", "--model", folder, "-q", "When?", stdin=TEXT)
    assert (out, "Thinking: So é.\n" in err) == ("At six.\n", True)
    result = json.loads(cli("ask", "--model", folder, "-q", "When?", "--thinking", "--json", stdin=TEXT)[1])
    assert (result["answer"], result["reasoning"]) == ("At six.", "So é.")
    _, out, err = cli("ask", "--model", folder, "-q", "When?", "--thinking", "--max-new-tokens", 4, stdin=TEXT)
    assert (out, "Raise --max-new-tokens" in err) == ("\n", True)
    assert calls == [
        (False, 256),
        (True, 2048 + 1 - len(f"user: {TEXT}\n\n{END_OF_DOCUMENTS}When?|assistant: !")),
        (True, 4),
    ]


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"))


def picture(seed):
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (20, 30, 3), np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    return file.getvalue()


def stock_answer(folder, pictures, turns, template=None):
    processor, stock = load_processor(folder), hf.AutoModelForImageTextToText.from_pretrained(folder)
    images = [{"type": "image", "image": Image.open(io.BytesIO(data))} for data in pictures]
    chat = [
        {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": x}]} for n, x in enumerate(turns)
    ]
    chat[0]["content"][:0] = [
        {"type": "text", "text": f"{TEXT}\n\n"},
        *images,
        {"type": "text", "text": END_OF_DOCUMENTS},
    ]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, chat_template=template, **options)
    ids = stock.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    return processor.decode(ids, skip_special_tokens=True).strip()


def test_images_are_read_once_and_told_apart_by_content(cli, vision_model, chat_model, tmp_path):
    files = text, one, other = tmp_path / "a.txt", tmp_path / "one.png", tmp_path / "other.JPG"
    for path, data in zip(files, (TEXT.encode(), picture(1), picture(2)), strict=True):
        path.write_bytes(data)
    first, second = ask(cli, vision_model, one, text, other, stdin="What?\nAnd?\n")
    assert first["answer"] == stock_answer(vision_model, [picture(1), picture(2)], ["What?"])
    assert second["answer"] == stock_answer(vision_model, [picture(1), picture(2)], ["What?", first["answer"], "And?"])

    (again,) = ask(cli, vision_model, *files, "-q", "What?")
    other.write_bytes(picture(3))
    (changed,) = ask(cli, vision_model, *files, "-q", "What?")
    assert changed["answer"] == stock_answer(vision_model, [picture(1), picture(3)], ["What?"]) != again["answer"]
    assert 80 < changed["cache"]["reused_tokens"] < 160 < again["cache"]["reused_tokens"]

    other.write_bytes(picture(3)[:90])
    assert f"{other} is damaged" in cli("ask", one, other, "--model", vision_model, "-q", "What?")[2]
    assert "does not read images" in cli("ask", one, "--model", chat_model, "-q", "What?")[2]


def test_images_are_read_again_where_the_cache_cannot_go_on(vision_model):
    prompts = ImagePrompts(load_processor(vision_model), [ImageFile("a", "image/png", picture(1))], TEXT, None)
    with Engine(load_model(vision_model), prompts.tokenizer, "exact") as engine:
        (answerer := Answerer(engine, prompts)).read()
        engine.forget()
        assert answerer.submit(["What?"], 6).wait().text == stock_answer(vision_model, [picture(1)], ["What?"])


def test_a_hybrid_that_gives_images_positions_of_their_own(cli, tmp_path):
    """Its processor also takes video, which needs torchvision."""
    tokenizer = load_tokenizer(folder := save_chat_model(tmp_path / "model"))
    tokenizer.add_tokens(["<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}{% for x in m.content %}{{ x.text or '<|image_pad|>' }}{% endfor %}:{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    sizes = {"patch_size": 2, "temporal_patch_size": 1}
    hf.Qwen2VLImageProcessorPil(**sizes, size={"shortest_edge": 16, "longest_edge": 512}).save_pretrained(folder)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64, **sizes}
    text = build("qwen3_5_text", vocab_size=len(tokenizer)).config.to_dict()
    config = hf.Qwen3_5Config(text_config=text, vision_config=tower, image_token_id=257, video_token_id=258)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (tmp_path / "a.png").write_bytes(picture(1))
    cold, warm = (ask(cli, folder, "-", tmp_path / "a.png", "-q", "What?")[0] for _ in range(2))
    assert cold["answer"] == warm["answer"] == stock_answer(folder, [picture(1)], ["What?"], tokenizer.chat_template)
    assert warm["cache"]["reused_tokens"] > len(TEXT) + 16
