"""Files that are damaged, for another model, or wrong in spite of a right checksum."""

import copy
import json
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from models import build, pair
from safetensors.torch import save_file
from storage_cases import case, continuation, filled

import kvfold
from kvfold import Cache, CacheFileError
from kvfold.storage.container import Contents, parse, serialise

_ODD_VALUES = [None, True, -1, 0, 1, 3, 149, 151, 2**31, 10**30, 0.5, float("nan"), "", "I64", "int4", [], [7], {}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model, the bytes of its cache's file, and a path to write others to."""
    model, path = pair("llama")[1], tmp_path_factory.mktemp("bad") / "cache"
    filled(model, format="int4", evict=kvfold.SnapKV(0.5), prune=kvfold.ThinK()).save(path)
    return model, path.read_bytes(), path


def refusal(saved, data):
    model, _, path = saved
    path.write_bytes(data)
    with pytest.raises(CacheFileError) as caught:
        Cache.load(path, model)
    return str(caught.value)


def signed(data):
    return data[:-16] + xxhash.xxh3_128_digest(data[:-16])


def opened(data):
    contents = parse("file", "cache", memoryview(bytearray(data)))
    del contents.tensors["checksum"]
    return contents


def closed(contents):
    return b"".join(serialise("cache", contents))


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_says_so(saved, share):
    assert "is truncated" in refusal(saved, saved[1][: int(share**3 * len(saved[1]))])


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_any_flipped_bit_is_found(saved, share, bit):
    data, place = bytearray(saved[1]), int(share**2 * len(saved[1]))
    data[place] ^= 1 << bit
    message = refusal(saved, data)
    # A larger size in the header cannot be told from a shorter file.
    assert "altered" in message or ("truncated" in message and place < 8 + int.from_bytes(saved[1][:8], "little"))


def test_other_files_are_named(saved, tmp_path):
    model, data, _ = saved
    assert "altered" in refusal(saved, data + b"\n")
    assert "altered" in refusal(saved, data.replace(b'"version":"2"', b'"version":"3"'))
    assert "is newer" in refusal(saved, signed(data.replace(b'"version":"2"', b'"version":"3"')))
    assert "not a cache" in refusal(saved, b"".join(serialise("prefix", Contents())))
    save_file({"weight": torch.ones(9)}, tmp_path / "weights")
    for path, message in (("weights", "not a kvfold cache"), ("absent", "No such file"), ("", "folder")):
        with pytest.raises(CacheFileError, match=message):
            Cache.load(tmp_path / path, model)


def test_another_model_is_named(saved):
    _, data, path = saved
    path.write_bytes(data)
    tuned = build("llama")
    tuned.model.layers[1].mlp.up_proj.weight.data[3, 3] += 1e-4
    others = [
        (tuned, "weights"),
        (build("llama").bfloat16(), "dtype"),
        (build("llama", num_hidden_layers=3), "num_hidden_layers"),
        (build("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0}), "rope_parameters"),
        (build("qwen3"), "model_type"),
    ]
    for model, message in others:
        with pytest.raises(CacheFileError, match=f"another model.*{message}"):
            Cache.load(path, kvfold.attach(model))


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        *(("body.table", value) for value in (-1, -5, 99, 2**31 - 1)),
        *(("body.lengths", value) for value in (-1, 0, 65, 2**62)),
        ("lead.lengths", 17),
        ("recent.lengths", 1000),
        *(("key_channels", value) for value in (-1, 16)),
        *(("positions.values", value) for value in (-1, 150)),
        ("scores.lengths", 76),
    ],
)
def test_no_size_or_page_id_is_trusted(saved, tensor, value):
    contents = opened(saved[1])
    contents.tensors[f"layers.1.{tensor}"].view(-1)[0] = value
    assert "malformed" in refusal(saved, closed(contents))


def test_no_name_in_a_file_is_imported(saved):
    contents = opened(saved[1])
    contents.manifest["settings"]["evict"]["name"] = "os.getcwd"
    assert "malformed" in refusal(saved, closed(contents))


@pytest.mark.parametrize("field", ["dtype", "shape", "data_offsets"])
def test_a_header_that_lies_is_refused(saved, field):
    data, length = saved[1], int.from_bytes(saved[1][:8], "little")
    for value in [*_ODD_VALUES, [0, 2**62], [-8, 8], [0, 2**40, 2**40], [1.0, 2.0]]:
        header = json.loads(data[8 : 8 + length])
        header["layers.0.body.pages"][field] = value
        text = json.dumps(header, separators=(",", ":")).encode()
        assert "malformed" in refusal(saved, signed(len(text).to_bytes(8, "little") + text + data[8 + length :]))


def places(tree):
    for key, value in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
        yield tree, key
        if isinstance(value, dict | list) and key != "config":
            yield from places(value)


def mutate(contents, choose):
    if choose.random() < 0.6:
        parent, key = choose.choice(list(places(contents.manifest)))
        if choose.random() < 0.1:
            del parent[key]
        else:
            parent[key] = copy.copy(choose.choice(_ODD_VALUES))
        return
    name, action = choose.choice(sorted(contents.tensors)), choose.randrange(7)
    x = contents.tensors.pop(name)
    if action < 3:
        contents.add(name, (x[:-1], x.flatten()[None], x.to(torch.float16))[action])
    elif action < 6 and x.numel():
        x.view(-1).view(torch.uint8)[choose.randrange(x.nbytes)] = choose.choice([0, 1, 2, 64, 127, 255])
        contents.add(name, x)


@pytest.mark.parametrize("name", ["int4", "scales", "budget", "think", "latent", "window", "mla", "hybrid"])
def test_a_fuzzed_file_is_refused_or_runs(name, tmp_path):
    (model, options), path, choose = case(name, tmp_path), tmp_path / "cache", random.Random(name)
    filled(model, **options).save(path)
    data, refused, rounds = path.read_bytes(), 0, int(os.environ.get("KVFOLD_FUZZ_ROUNDS", "50"))
    for _ in range(rounds):
        mutate(contents := opened(data), choose)
        path.write_bytes(closed(contents))
        try:
            cache = Cache.load(path, model)
        except CacheFileError:
            refused += 1
        else:
            with suppress(kvfold.InvalidInput):  # only a forward pass shows the model's head sizes and dtype
                continuation(model, cache)
            cache.save(path)
    assert 0 < refused < rounds


def fixed_model():
    """Its weights depend on no random generator."""
    model = build("qwen3_5_text")
    for number, (_, weight) in enumerate(sorted(model.named_parameters())):
        steps = (torch.arange(weight.numel()) + 977 * number) ** 2 % 1021 - 510
        weight.data = (steps / 2048).view(weight.shape)
    return kvfold.attach(model)


def version_1_run(model, cache=None):
    """The cache of tests/data/cache-v1.safetensors, and the logits of the token after it."""
    ids = torch.arange(101)[None] ** 2 % 89 + 1
    if cache is None:
        options = {"evict": kvfold.SnapKV(0.3, window=8), "prune": kvfold.ThinK(0.25), "snapshot_interval": 64}
        cache = kvfold.prefill(model, ids[:, :-1], Cache(model, ("int8", "int4"), **options))
    with torch.no_grad():
        return cache, model(ids[:, -1:], cache=cache.fork()).logits


def test_the_version_1_file_still_loads():
    model, data = fixed_model(), Path(__file__).parents[1] / "data"
    cache, logits = version_1_run(model, Cache.load(data / "cache-v1.safetensors", model))
    assert (cache.stats().tokens_seen, cache.stats().tokens_held) == (100, 70)
    expected = json.loads((data / "cache-v1-logits.json").read_text())
    torch.testing.assert_close(logits.flatten(), torch.tensor(expected), atol=2e-3, rtol=0)
