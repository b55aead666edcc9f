import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import assert_close, assert_same, build, generate, logits, pair, prompt
from storage_cases import CASES, case, continuation

import kvfold
from kvfold.cache.sharing import shared_tokens
from kvfold.errors import InvalidInput
from kvfold.hf.caching.prefix_store import PrefixStore

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def model():
    return pair("llama")[1]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


def reused(folder, model, ids, limit=None, **options):
    """From the files alone, as a new process would."""
    return PrefixStore(folder, limit).prefill(model, ids, **options).stats().reused_tokens


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


def ending(ids, token, count=20):
    return torch.cat([ids, torch.full((1, count), token)], 1)


@pytest.mark.parametrize("name", CASES)
def test_a_warm_cache_is_the_cold_one(name, tmp_path, folder):
    (model, options), ids, store = case(name, tmp_path), prompt(151), PrefixStore(folder)
    cold = store.prefill(model, ids, **options)
    assert (cold.get_seq_length(), cold.stats().reused_tokens) == (150, 0)
    expected = continuation(model, kvfold.prefill(model, ids[:, :-1], kvfold.Cache(model, **options)))
    written = files(folder)
    assert torch.equal(continuation(model, cold), expected)
    for source in (store, PrefixStore(folder)):
        warm = source.prefill(model, ids, **options)
        assert warm.stats().reused_tokens == 150
        assert warm.stats().clipped_values == cold.stats().clipped_values
        assert torch.equal(continuation(model, warm), expected)
    assert files(folder) == written


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(0, 600), st.integers(1, 3), st.integers(2, 90)), min_size=2, max_size=5))
def test_any_prompts_reuse_their_longest_prefix(tmp_path_factory, prompts):
    (stock, model), folder, earlier = pair("llama"), tmp_path_factory.mktemp("tree"), []
    for shared, token, count in prompts:
        ids = ending(prompt(600)[:, :shared], token, count)
        cache = PrefixStore(folder).prefill(model, ids, format="exact")
        tokens = ids[0, :-1].tolist()
        assert cache.stats().reused_tokens == max((shared_tokens(tokens, x) for x in earlier), default=0)
        assert_close(logits(model, ids[:, -1:], cache), logits(stock, ids)[:, -1:], 1e-3)
        earlier.append(tokens)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3"])
@pytest.mark.parametrize("shared", [5, 16, 80, 100, 528, 570])
def test_a_shorter_match_is_a_crop(format, shared, model, folder):
    ids = prompt(600)
    cache = PrefixStore(folder).prefill(model, ids, format=format)
    cache.crop(shared - 599)
    other = ending(ids[:, :shared], 0)
    kvfold.prefill(model, other[:, shared:-1], cache)
    for count in (shared, shared + 19):
        warm = PrefixStore(folder).prefill(model, other, format=format)
        assert warm.stats().reused_tokens == count
        # A short crop leaves some recent tokens in memory, which stored pages lack.
        tolerance = 5e-3 if shared == 570 and format != "int8" else 0
        assert (logits(model, prompt(4), warm) - logits(model, prompt(4), cache.fork())).abs().max() <= tolerance


def test_only_what_is_new_is_stored(model, folder):
    ids = prompt(2000)
    reused(folder, model, ending(ids, 1))
    first = size(folder)
    assert reused(folder, model, ending(ids, 2)) == 2000
    assert size(folder) - first < first / 15


def test_live_caches_share_pages_and_the_store_holds_none(model, folder):
    store, ids = PrefixStore(folder), prompt(1000)
    first = store.prefill(model, ending(ids, 1))
    expected, budget = continuation(model, first), first.state.settings.pools.budget
    before = budget.used
    for path in files(folder):
        path.unlink()
    second = store.prefill(model, ending(ids, 2))
    assert second.stats().reused_tokens == 1000
    assert second.state.settings.pools.budget is budget
    assert budget.used < 1.1 * before
    assert torch.equal(continuation(model, first), expected)
    assert reused(folder, model, ending(ids, 2)) == 1019
    del first, second
    gc.collect()
    assert budget.used == 0


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_a_hybrid_resumes_from_its_last_snapshot(family, in_memory, folder):
    (stock, model), store = pair(family), PrefixStore(folder)
    first, ids = store.prefill(model, ending(prompt(70), 1), format="exact"), ending(prompt(70), 2)
    cache = (store if in_memory else PrefixStore(folder)).prefill(model, ids, format="exact")
    assert (first.stats().reused_tokens, cache.stats().reused_tokens) == (0, 64)
    assert_same(generate(model, ids, cache), generate(stock, ids), 1e-3)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_window_resumes_only_where_it_was_stored(family, folder):
    (stock, model), document = pair(family), prompt(600)
    prompts = [ending(document, 1), ending(document, 2), ending(document, 3), ending(document, 3, 40)]
    for ids, count in zip(prompts, (0, 512, 600, 619), strict=True):
        cache = PrefixStore(folder).prefill(model, ids, format="exact")
        assert cache.stats().reused_tokens == count
        assert_close(logits(model, ids[:, -1:], cache), logits(stock, ids)[:, -1:], 1e-3)


@pytest.mark.parametrize(
    "options", [{"evict": kvfold.SnapKV(0.5)}, {"prune": kvfold.ThinK()}, {"evict": kvfold.H2O(budget=64)}]
)
def test_a_cache_scored_with_one_question_serves_no_other(options, model, folder):
    store, asked = PrefixStore(folder), ending(prompt(200), 1)
    caches = [
        store.prefill(model, ids, **options) for ids in (asked, ending(prompt(200), 2), ending(asked, 2), prompt(200))
    ]
    assert [cache.stats().reused_tokens for cache in caches] == [0, 0, 0, 0]


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_kvzip_document_serves_every_question(in_memory, model, folder):
    store, document, policy = PrefixStore(folder), prompt(301), kvfold.KVzip(0.5)
    whole, written = store.prefill(model, document, evict=policy), files(folder)
    for ids in (ending(document, 1), ending(document, 2)):
        cache = (store if in_memory else PrefixStore(folder)).prefill(model, ids, evict=policy)
        assert cache.stats().reused_tokens == 300
        expected = whole.fork()
        logits(model, ids[:, 300:-1], expected)
        assert torch.equal(continuation(model, cache), continuation(model, expected))
    assert files(folder) == written
    assert store.prefill(model, document[:, :250], evict=policy).stats().reused_tokens == 0
    assert [reused(folder, model, ending(document, 1, 300), evict=policy) for _ in range(2)] == [300, 600]


def test_other_settings_miss(model, folder):
    store = PrefixStore(folder)
    options = [
        {},
        {"format": "int4"},
        {"format": "fp8_e4m3"},
        *({"format": "fp8_e4m3", "scales": {0: (1.0, 1.0), 1: (1.0, x)}} for x in (1.0, 2.0)),
        *({"evict": x} for x in (kvfold.SnapKV(0.5), kvfold.SnapKV(0.6), kvfold.PyramidKV(0.5))),
        {"prune": kvfold.ThinK()},
    ]
    caches = [store.prefill(model, prompt(100), **some) for some in options]
    assert not any(cache.stats().reused_tokens for cache in caches)


def test_other_models_miss(folder):
    store, ids, model = PrefixStore(folder), prompt(100), kvfold.attach(build("llama"))
    caches = [store.prefill(model, ids)]
    assert reused(folder, kvfold.attach(build("llama", "sdpa")), ids) == 99
    weight = model.model.layers[0].self_attn.k_proj.weight
    weight.data[5, 7] += 1e-3  # PyTorch does not count this as a change
    caches.append(store.prefill(model, ids))
    weight.data = weight.data.flip(0)
    caches.append(store.prefill(model, ids))
    model.model.rotary_emb.inv_freq /= 2
    caches.append(store.prefill(model, ids))
    with torch.autocast("cpu"):
        caches.append(store.prefill(model, ids))
    caches.append(store.prefill(model.bfloat16(), ids))
    rope = {"rope_type": "default", "rope_theta": 500.0}
    caches.append(store.prefill(kvfold.attach(build("llama", rope_parameters=rope)), ids))
    assert not any(cache.stats().reused_tokens for cache in caches)


def test_other_adapters_miss(folder):
    import peft

    config, ids = peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False), prompt(100)
    model = peft.get_peft_model(build("llama"), config)
    model.add_adapter("other", copy.deepcopy(config))
    kvfold.attach(model.eval())
    counts = [reused(folder, model, ids)]
    with model.disable_adapter():
        counts.append(reused(folder, model, ids))
    for name in ("other", "default"):
        model.set_adapter(name)
        counts.append(reused(folder, model, ids))
    model.base_model.model.model.layers[0].self_attn.k_proj.scale_layer(0.5)
    assert [*counts, reused(folder, model, ids)] == [0, 0, 0, 99, 0]


def test_long_rope_keeps_its_two_ranges_apart(folder):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    stock = build("llama", rope_parameters=rope, max_position_embeddings=256)
    model = kvfold.attach(copy.deepcopy(stock))
    prompts = [prompt(100)[:, :50], prompt(100), prompt(100)[:, :40], ending(prompt(100)[:, :30], 0, 70), prompt(100)]
    for ids, count in zip(prompts, (0, 0, 39, 0, 99), strict=True):
        cache = PrefixStore(folder).prefill(model, ids, format="exact")
        assert cache.stats().reused_tokens == count
        assert_close(logits(model, ids[:, -1:], cache), logits(stock, ids)[:, -1:], 1e-3)


def test_the_least_recently_used_go_first(model, folder):
    one, two, three = (ending(torch.tensor([[token]]), token, 600) for token in (1, 2, 3))
    reused(folder, model, one)
    limit = int(2.1 * size(folder))
    (folder / "notes.txt").write_text("mine")
    assert [reused(folder, model, ids, limit) for ids in (two, one, three, one, three)] == [0, 600, 0, 600, 600]
    assert size(folder) <= limit
    assert reused(folder, model, two, limit) == 0
    before = files(folder)
    with pytest.warns(UserWarning, match="not stored"):
        reused(folder, model, prompt(2000), limit)
    assert files(folder) == before
    assert (folder / "notes.txt").exists()


@pytest.mark.parametrize("damage", ["empty", "truncated", "header", "pages", "swapped"])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_damaged_entry_is_a_miss_with_a_warning(damage, family, folder):
    model, ids, options = pair(family)[1], prompt(560), {"format": "exact", "snapshot_interval": 1024}
    expected = continuation(model, PrefixStore(folder).prefill(model, ids, **options))
    for path in files(folder):
        data, other = bytearray(path.read_bytes()), next(x for x in files(folder) if x != path)
        if damage in ("header", "pages"):
            data[100 if damage == "header" else -100] ^= 1
        path.write_bytes({"empty": b"", "truncated": data[:-30], "swapped": other.read_bytes()}.get(damage, data))
        with pytest.warns(UserWarning, match="damaged entry"):
            cache = PrefixStore(folder).prefill(model, ids, **options)
        assert cache.stats().reused_tokens < 559
        assert_close(continuation(model, cache), expected, 1e-3)
        assert reused(folder, model, ids, **options) == 559


def test_a_folder_that_cannot_be_used_costs_a_warning(model, folder):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="Going on without it"):
        assert PrefixStore(folder).prefill(model, prompt(50)).get_seq_length() == 49


def test_threads_share_a_store(model, folder):
    store, prompts = PrefixStore(folder), [ending(prompt(100), token, 100) for token in (1, 2, 3, 1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        caches = list(pool.map(lambda ids: store.prefill(model, ids, format="exact"), prompts))
    for ids, cache in zip(prompts, caches, strict=True):
        assert_close(logits(model, ids[:, -1:], cache), logits(pair("llama")[0], ids)[:, -1:], 1e-3)
        assert reused(folder, model, ids, format="exact") == 199


def test_a_cache_limit_holds_for_a_stored_prefix(model, folder):
    nbytes = PrefixStore(folder).prefill(model, prompt(300)).nbytes
    assert reused(folder, model, prompt(300), max_bytes=nbytes) == 299
    with pytest.raises(kvfold.OutOfPages):
        reused(folder, model, prompt(300), max_bytes=nbytes // 2)


def test_bad_arguments_are_refused(model, folder):
    assert PrefixStore(folder).prefill(model, prompt(1)).get_seq_length() == 0
    for ids in (prompt(5, 2), prompt(0), prompt(5).float(), prompt(5) + 100, [1, 2], prompt(40000)):
        with pytest.raises(InvalidInput):
            PrefixStore(folder).prefill(model, ids)
    for arguments in ((None,), ("",), (folder, -1), ("nonesuch://bucket",)):
        with pytest.raises(InvalidInput):
            PrefixStore(*arguments)
    assert not folder.exists()
