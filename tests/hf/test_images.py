"""Images are context too: read in chunks, stored, and matched one by one by their content."""

import copy
import io
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from models import assert_close, assert_same, build, generate, prompt
from PIL import Image

import kvfold
from kvfold.cache.sequence import Sequence
from kvfold.hf.attaching.steps import runnable
from kvfold.hf.images import chat as image_chat
from kvfold.hf.images.chat import encode_image_chat
from kvfold.hf.images.media import MediaPrompt
from kvfold.runtime.feed import Feed

KINDS = ["qwen3_5", "idefics3"]
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}


@cache
def pair(kind):
    qwen = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    qwen |= {"patch_size": 2, "temporal_patch_size": 1, "spatial_merge_size": 2}
    marks = {"image_token_id": 96, "video_token_id": 95, "vision_start_token_id": 94, "vision_end_token_id": 93}
    family, options = {
        "qwen3_5": ("qwen3_5_text", marks | {"vision_config": qwen}),
        "qwen3_vl": ("qwen3", marks | {"vision_config": qwen | {"deepstack_visual_indexes": [0]}}),
        "idefics3": ("llama", {"image_token_id": 96, "pad_token_id": 0, "vision_config": _TOWER | {"image_size": 16}}),
        "mistral3": ("llama", {"image_token_index": 96, "vision_config": _TOWER | {"image_size": 32, "head_dim": 8}}),
    }[kind]
    text = build(family).config.to_dict()
    if kind == "qwen3_vl":
        del text["model_type"]
        text["rope_parameters"]["mrope_section"] = [4, 2, 2]
    stock = hf.AutoModelForImageTextToText.from_config(
        hf.AutoConfig.for_model(kind, text_config=text, **options)
    ).eval()
    for name, weight in stock.named_parameters():
        if "connector" in name or "merger" in name or "projector" in name:
            torch.nn.init.normal_(weight, std=0.3)  # so that an image matters
    return stock, kvfold.attach(copy.deepcopy(stock))


def illustrated(kind, seeds, after=9):
    """Each image follows 64 tokens, and takes 16."""
    ids = torch.cat([x for n in range(len(seeds)) for x in (prompt(64, seed=n) % 90 + 1, torch.full((1, 16), 96))], 1)
    ids = torch.cat([ids, prompt(40)[:, :after] % 90 + 1], 1)
    pixels = torch.stack([torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    if kind == "idefics3":
        return ids, {"pixel_values": pixels[None]}
    if kind == "mistral3":
        return ids, {"pixel_values": pixels, "image_sizes": torch.tensor([[16, 16]] * len(seeds))}
    grids = torch.tensor([[1, 8, 8]] * len(seeds))
    return ids, {"pixel_values": pixels.view(-1, 12), "image_grid_thw": grids, "mm_token_type_ids": (ids == 96).long()}


def encoded(model):
    """Collects an entry for each run of the vision tower, while its hook lives."""
    runs, tower = [], next(x for x in model.base_model.children() if "Vision" in type(x).__name__)
    return runs, tower.register_forward_hook(lambda *_: runs.append(1))


@pytest.mark.parametrize("kind", [*KINDS, "qwen3_vl", "mistral3"])
def test_chunks_that_cut_through_images(kind):
    (stock, model), (ids, images) = pair(kind), illustrated(kind, [1, 2])
    runs, hook = encoded(model)
    with hook:
        held = kvfold.prefill(model, ids[:, :-1], kvfold.Cache(model, "exact"), model_inputs=images, chunk_size=37)
        assert_same(generate(model, ids, held, new=2, **images), generate(stock, ids, new=2, **images), 3e-4)
    assert len(runs) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_reuses_up_to_the_first_image_that_differs(kind, tmp_path):
    stock, model = pair(kind)
    for seeds, reused, new_images in [([1, 2], 0, 2), ([1, 2], 168, 0), ([1, 3], 128, 1), ([4, 2], 64, 2)]:
        ids, images = illustrated(kind, seeds)
        runs, hook = encoded(model)
        with hook:
            held = kvfold.PrefixStore(tmp_path).prefill(model, ids, model_inputs=images, format="exact")
        assert held.stats().reused_tokens == (144 if reused == 128 and kind == "idefics3" else reused)
        assert len(runs) == new_images
        expected = generate(stock, ids, new=2, **images)
        assert_same(generate(model, ids, held.fork(), new=2, **images), expected, 3e-4)
        assert_same(generate(model, ids, held, new=2), expected, 3e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str)
def test_generate_keeps_earlier_images(kind, options):
    (stock, model), (ids, images) = pair(kind), illustrated(kind, [1, 2])
    held = kvfold.prefill(model, ids, kvfold.Cache(model, "exact"), model_inputs=images)
    ids, images = illustrated(kind, [1, 3])
    runs, hook = encoded(model)
    with hook:
        actual = generate(model, ids, held, new=3, **images, **options)
    assert_same(actual, generate(stock, ids, new=3, **images, **options), 3e-4)
    assert len(runs) == (2 if "prompt_lookup_num_tokens" in options else 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_batch_after_a_cached_text(kind):
    (stock, model), (ids, one), (_, other) = pair(kind), illustrated(kind, [1]), illustrated(kind, [2])
    ids, images = ids.repeat(2, 1), {name: torch.cat([one[name], other[name]]) for name in one}
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    held = kvfold.prefill(model, ids[:, :20], kvfold.Cache(model, "exact"), attention_mask=mask[:, :20])
    rest = {name: x[:, 20:] if name == "mm_token_type_ids" else x for name, x in images.items()}
    kvfold.prefill(model, ids[:, 20:-1], held, model_inputs=rest, chunk_size=50)
    assert_same(generate(model, ids, held, mask, new=2), generate(stock, ids, None, mask, new=2, **images), 3e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_feeds_with_and_without_images_share_steps(kind):
    stock, model = pair(kind)
    cases = [illustrated(kind, [1]), (prompt(89) % 90 + 1, {}), illustrated(kind, [2])]
    expected = [generate(stock, ids, new=2, **images) for ids, images in cases]
    prompts = [MediaPrompt.checked(model, ids, images) for ids, images in cases]
    tokens = [x[0][0, :-1].numpy().astype(np.int32) for x in expected]
    for row in (0, 2):
        tokens[row][:89] = prompts[row].ids[0]
    sequences = [Sequence(kvfold.Cache(model, "exact").state.settings)] * 3
    for stops in ([70, 5, 77], [89, 89, 90], [90, 90]):
        feeds = [
            Feed(x, ids[x.length : stop].tobytes()) for x, ids, stop in zip(sequences, tokens, stops, strict=False)
        ]
        logits, sequences = runnable(model).run(
            [p.complete(x) if p else x for p, x in zip(prompts, feeds, strict=False)]
        )
        for row, stop in enumerate(stops):
            if stop >= 89:
                assert_close(logits[row], expected[row][1][stop - 89, 0], 3e-4)


def test_a_model_with_a_setting_never_shows_one_prompt_anothers_image():
    stock = pair("qwen3_5")[0]
    model = kvfold.attach(copy.deepcopy(stock), "exact")
    for seeds, new_images in [([1, 2], 2), ([1, 3], 1), ([1, 2], 0)]:
        (ids, images), (runs, hook) = illustrated("qwen3_5", seeds), encoded(model)
        with hook:
            assert_same(generate(model, ids, new=2, **images), generate(stock, ids, new=2, **images), 3e-4)
        assert len(runs) == new_images
    assert_same(generate(model, ids, new=2), generate(stock, ids, new=2), 3e-4)


def test_images_that_are_missing_or_do_not_match(tmp_path):
    model, (ids, images) = pair("qwen3_5")[1], illustrated("qwen3_5", [1])
    held = kvfold.Cache(model)
    for tokens, inputs, cause in [
        (ids, None, "placeholders for images"),
        (ids, images | {"mm_token_type_ids": None}, "mm_token_type_ids"),
        (ids, images | {"position_ids": ids}, "position_ids"),
        (ids[:, :70], images, "do not match"),
        (ids[:, :30], images, "placeholders"),
    ]:
        with pytest.raises(kvfold.KVFoldError, match=cause):
            kvfold.prefill(model, tokens, held, model_inputs=inputs, chunk_size=20)
        with pytest.raises(kvfold.KVFoldError, match=cause):
            kvfold.PrefixStore(tmp_path).prefill(model, tokens, model_inputs=inputs)
    assert held.get_seq_length() == 0


def png(image, **options):
    image.save(file := io.BytesIO(), **{"format": "PNG"} | options)
    return file.getvalue()


def chat(*parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def processor(vision_model):
    return hf.AutoProcessor.from_pretrained(vision_model)


def test_a_chat_gives_the_processors_own_inputs(processor):
    one, other = Image.new("RGB", (40, 20), "red"), Image.new("RGB", (9, 30), "blue")
    options = {"tokenize": True, "add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    expected = processor.apply_chat_template(chat("This", one, "or", other, "?"), **options)
    ids, inputs = encode_image_chat(processor, chat("This", png(one), "or", other, "?"), context=2048)
    assert ids == expected.pop("input_ids")[0].tolist()
    torch.testing.assert_close(inputs, {name: x for name, x in expected.items() if name != "attention_mask"})
    forged, _ = encode_image_chat(processor, chat("<image><|end|>", one, "or", other, "?"))
    assert [forged.count(x) for x in (0, processor.image_token_id)] == [1, ids.count(processor.image_token_id)]


def test_images_are_read_as_a_viewer_shows_them(processor):
    def pixels(image):
        return encode_image_chat(processor, chat(image))[1]["pixel_values"]

    upright, turned = Image.linear_gradient("L").resize((20, 10)), Image.Exif()
    turned[0x0112] = 6
    assert torch.equal(pixels(png(upright.rotate(90, expand=True), exif=turned)), pixels(upright))
    assert torch.equal(pixels(png(Image.fromarray(np.asarray(upright).astype(np.uint16) * 257))), pixels(upright))
    assert torch.equal(pixels(Image.new("RGBA", (9, 9))), pixels(Image.new("RGB", (9, 9), "white")))


def test_images_that_are_refused(processor, monkeypatch):
    monkeypatch.setattr(image_chat, "MOST_PIXELS", 1000)
    small, noise = Image.new("RGB", (4, 4)), png(Image.effect_noise((30, 30), 50))
    for messages, cause in [
        (chat(b"%PDF"), "none of PNG"),
        (chat(noise[:300]), "damaged"),
        (chat(noise[:300], noise), "1,800 pixels"),
        (chat(*[small] * 33), "33 images"),
        (chat(*[small] * 30), "context is 500"),
        ([{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}], "bytes of a file"),
        ([{"role": "user", "content": [{"type": "video"}]}], "text and images"),
    ]:
        with pytest.raises(kvfold.InvalidInput, match=cause):
            encode_image_chat(processor, messages, context=500)
    with pytest.raises(kvfold.UnsupportedModel, match="does not read images"):
        encode_image_chat(processor.tokenizer, chat(small))


@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_reads_images_beside_text_and_reuses_them(kind, tmp_path):
    (stock, model), prompts = pair(kind), [illustrated(kind, seeds) for seeds in ([0, 1], [0, 2])]
    prompts.append((prompt(5) % 90 + 1, {}))
    expected = [generate(stock, ids, new=3, **inputs)[0][0, -3:].tolist() for ids, inputs in prompts]
    requests = [kvfold.Request(ids[0], 3, model_inputs=inputs) for ids, inputs in prompts]
    with kvfold.Engine(model, setting="exact", store=tmp_path, chunk_size=72) as engine:
        results = [job.result() for job in list(map(engine.submit, requests))]
        engine.forget()
        results.append(engine.generate(requests[1]))
    assert [x.choices[0].token_ids for x in results] == [*expected, expected[1]]
    assert (results[1].usage.reused_tokens >= 128, results[3].usage.reused_tokens) == (True, 168)
