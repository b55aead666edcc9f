import errno
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from models import build, generate, logits, pair, prompt
from safetensors import safe_open
from storage_cases import CASES, case, continuation, filled

import kvfold
from kvfold import Cache
from kvfold.cache.compaction import refit
from kvfold.errors import CacheFileError
from kvfold.hf.identity import _device_digest, _digest

_RESUME = """
import sys, pathlib, torch, kvfold
from safetensors.torch import save_file
from storage_cases import CASES, continuation, pair
folder, results = pathlib.Path(sys.argv[1]), {}
for name, (family, _) in CASES.items():
    model = pair(family)[1]
    results[name] = continuation(model, kvfold.Cache.load(folder / name, model))
save_file(results, folder / "results")
"""


@pytest.fixture
def model():
    return pair("llama")[1]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.safetensors"


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_cache_is_the_saved_one(name, tmp_path, path):
    model, options = case(name, tmp_path)
    cache = filled(model, **options)
    logits(model, prompt(1), cache)
    cache.save(path)
    loaded = Cache.load(path, model)
    assert loaded.stats() == cache.stats()
    assert torch.equal(continuation(model, loaded), continuation(model, cache))
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_every_kind_resumes_bit_for_bit_in_a_new_process(tmp_path):
    expected = {}
    for name in CASES:
        model, options = case(name, tmp_path)
        cache = filled(model, **options)
        cache.save(tmp_path / name)
        expected[name] = continuation(model, cache)
    (tmp_path / "latent.safetensors").unlink()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", _RESUME, tmp_path], env=environment, check=True)
    with safe_open(tmp_path / "results", "pt") as results:
        assert [name for name in CASES if not torch.equal(results.get_tensor(name), expected[name])] == []


def test_only_the_new_tokens_are_computed(model, path):
    cache, ids, widths = filled(model), torch.cat([prompt(150), prompt(5, seed=1)], 1), []
    cache.save(path)
    with model.get_input_embeddings().register_forward_hook(lambda _, given, __: widths.append(given[0].shape[1])):
        resumed = generate(model, ids, Cache.load(path, model), new=2)
    assert widths == [5, 1]
    assert torch.equal(resumed[1], generate(model, ids, cache, new=2)[1])


def test_an_empty_cache_loads(model, path):
    Cache(model, "int4").save(path)
    assert Cache.load(path, model).stats() == Cache(model, "int4").stats()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_padded_rows_keep_sharing_their_pages(family, path):
    model, ids = pair(family)[1], prompt(140, 2)
    mask = (torch.arange(140) >= torch.tensor([[0], [135]])).long()
    cache = kvfold.prefill(model, ids[:, :-1], Cache(model, "int4"), attention_mask=mask[:, :-1])
    cache.batch_repeat_interleave(3)
    cache.save(path)
    loaded, ids, mask = Cache.load(path, model), ids.repeat_interleave(3, 0), mask.repeat_interleave(3, 0)
    assert sum(x.allocator.collect() for x in loaded.state.settings.pools.by_kind.values()) == sum(
        x.allocator.collect() for x in cache.state.settings.pools.by_kind.values()
    )
    assert torch.equal(*(generate(model, ids, x, mask, do_sample=True)[1] for x in (loaded, cache)))


def test_snapshots_and_drafts_survive(path):
    model = pair("qwen3_5_text")[1]
    cache = filled(model)
    cache.activate_past_recording(5)
    logits(model, prompt(5), cache)
    cache.save(path)
    loaded = Cache.load(path, model)
    for count in (-3, -88):
        cache.crop(count)
        loaded.crop(count)
        assert torch.equal(continuation(model, loaded), continuation(model, cache))


@pytest.mark.parametrize("format", ["exact", "int8", "int4", "fp8_e4m3"])
@pytest.mark.parametrize("width", [16, 10])
def test_no_stale_byte_reaches_the_file(format, width, tmp_path):
    model, files = kvfold.attach(build("llama", head_dim=width)), []
    for stale in (0x00, 0x55):
        cache = filled(model, 90, format=format)
        keeper = cache.fork()  # holds the slabs open
        for pool in cache.state.settings.pools.by_kind.values():
            pool.memory.slab(0).data.fill_(stale)
        cache.reset()
        kvfold.prefill(model, prompt(150), cache).save(tmp_path / "file")
        files.append((tmp_path / "file").read_bytes())
        del keeper
    assert files[0] == files[1]


def test_backend_and_limit_are_chosen_on_loading(model, path):
    cache = filled(model)
    cache.save(path)
    loaded = Cache.load(path, model, backend="torch")
    assert loaded.stats().backend == "torch"
    torch.testing.assert_close(continuation(model, loaded), continuation(model, cache), atol=0.1, rtol=0)
    with pytest.raises(kvfold.OutOfPages):
        Cache.load(path, model, max_bytes=cache.nbytes // 2)


@pytest.mark.parametrize("format", ["int4", "int2", "fp8_e4m3"])
@pytest.mark.parametrize(("first", "turn"), [(96, 5), (96, 20), (103, 20), (70, 90)])
def test_a_cache_loads_into_the_bytes_that_it_took(model, path, format, first, turn):
    cache = kvfold.prefill(model, prompt(first), Cache(model, format))
    logits(model, prompt(turn, seed=1), cache)
    cache.save(path)
    Cache.load(path, model, max_bytes=cache.nbytes)
    loaded = Cache.load(path, model)
    for cropped in (0, turn + 1):  # the second goes back to the turn, whose pages are shared
        for each in (cache, loaded):
            each.crop(-cropped)
        assert torch.equal(*(logits(model, prompt(1, seed=2), each) for each in (cache, loaded)))


@dataclass(frozen=True)
class Oldest(kvfold.policies.Policy):
    def score(self, tokens):
        return -tokens.positions


class Letters:
    def __init__(self, modulus):
        self.modulus = modulus

    def encode(self, text, add_special_tokens):
        return [ord(letter) % self.modulus for letter in text]


@pytest.mark.parametrize(
    ("policy", "right", "wrong"),
    [
        (Oldest(budget=60), {"evict": Oldest(budget=60)}, {"evict": Oldest(budget=61)}),
        (kvfold.KVzip(0.5, tokenizer=Letters(90)), {"tokenizer": Letters(90)}, {"tokenizer": Letters(80)}),
    ],
)
def test_what_a_file_cannot_hold_is_asked_for(policy, right, wrong, model, path):
    cache = filled(model, evict=policy)
    cache.save(path)
    with pytest.raises(CacheFileError, match=f"{next(iter(right))}="):
        Cache.load(path, model)
    with pytest.raises(CacheFileError, match="another policy or tokenizer"):
        Cache.load(path, model, **wrong)
    assert torch.equal(continuation(model, Cache.load(path, model, **right)), continuation(model, cache))


def test_a_failed_save_leaves_the_old_file(model, path, monkeypatch):
    filled(model, 20).save(path)
    before = path.read_bytes()

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CacheFileError, match="No space left"):
        filled(model).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_safetensors_reads_the_file(model, path):
    filled(model).save(path)
    with safe_open(path, "pt") as file:
        assert file.metadata()["version"] == "2"
        assert file.get_tensor("layers.1.body.lengths").tolist() == [134, 134]


@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (6, 4)])
def test_a_digest_kept_for_a_device_follows_changes(device, shape):
    weight = torch.randn(shape, device=device).bfloat16()
    for change in (torch.clone, torch.neg, lambda x: x.flatten().flip(0).view(shape)):
        weight.data.copy_(change(weight))
        assert _device_digest(weight) == _digest(weight.cpu())


def test_a_file_that_could_not_be_loaded_is_not_written(model, path, monkeypatch):
    monkeypatch.setattr("kvfold.storage.container._LARGEST_HEADER", 100)
    with pytest.raises(kvfold.InvalidInput, match="header would pass its limit"):
        filled(model).save(path)
    assert not list(path.parent.iterdir())


def test_biases_are_saved_though_only_some_rows_have_them(model, path, tmp_path):
    cache = kvfold.prefill(model, prompt(150, 2), Cache(model, "int4", evict=kvfold.KeyDiff(0.5)))
    plain, sequences = continuation(model, cache), cache.state.rows.sequences
    (history,), pools = sequences[1].histories, sequences[1].settings.pools
    sequences[1] = sequences[1].grouped([refit(history, pools, torch.randn(4, history.held.max()))[0]])
    expected = continuation(model, cache)
    assert torch.equal(expected[0], plain[0])
    assert not torch.allclose(expected[1], plain[1], atol=1e-4)
    cache.save(path)
    loaded = Cache.load(path, model)
    assert torch.equal(continuation(model, loaded), expected)
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
