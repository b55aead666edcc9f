"""Eviction, against a full cache in which the evicted entries are hidden."""

import copy
from dataclasses import dataclass

import pytest
import torch
from models import assert_close, assert_same, build, generate, logits, pair, prompt
from oracle import FORMATS, assert_no_leaks, dense_attention, histories, relative_error
from transformers import AttentionInterface

import kvfold
from kvfold.hf.attaching.running import running
from kvfold.policies import POLICIES

every_policy = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)
PLAIN = {name: policy for name, policy in POLICIES.items() if not policy.refits}
every_plain_policy = pytest.mark.parametrize("policy", PLAIN.values(), ids=PLAIN)


@pytest.fixture
def model():
    return pair("llama")[1]


def held(cache, row=0):
    return [[head.tolist() for head in cache.held_positions(layer, row)] for layer in range(len(cache))]


class MaskedReference:
    """Keeps every key at its original position, and hides those that a kvfold cache has evicted."""

    def __init__(self, family):
        self.model, self.keys, self.values, self.seen = build(family), {}, {}, 0
        AttentionInterface.register("masked_reference", self.attend)
        self.model.config._attn_implementation = "masked_reference"

    def attend(self, module, query, key, value, mask, scaling, **_):
        layer, new = module.layer_idx, range(self.seen, self.seen + key.shape[2])
        for store, x in ((self.keys, key), (self.values, value)):
            store[layer] = torch.cat([store.get(layer, x[0, :, :0]), x[0]], 1)
        outputs = []
        for head, queries in enumerate(query[0].chunk(key.shape[1])):
            visible = [*(self.visible[layer][head] if self.seen else []), *new]
            keys, values = (store[layer][head, visible][None] for store in (self.keys, self.values))
            outputs.append(dense_attention(queries, keys, values, scaling))
        return torch.cat(outputs).float().transpose(0, 1)[None], None

    def follow(self, model, ids, cache, tolerance=1e-4):
        self.visible = held(cache)
        positions = torch.arange(self.seen, self.seen + ids.shape[1])[None]
        expected = logits(self.model, ids, position_ids=positions, use_cache=False)
        assert relative_error(logits(model, ids, cache), expected) < tolerance
        self.seen += ids.shape[1]
        assert cache.get_seq_length() == self.seen


@every_plain_policy
@pytest.mark.parametrize(
    "amount", [{"compression_ratio": 0.68}, {"budget": 32}, {"budget": 48, "adaptive": True}], ids=str
)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.thinned(2)
def test_steps_and_later_turns_equal_the_masked_reference(model, policy, amount, backend):
    cache, reference = kvfold.Cache(model, "exact", policy(**amount), backend=backend), MaskedReference("llama")
    for seed, tokens in enumerate([100, *[1] * 10, 5, 130, 1]):
        reference.follow(model, prompt(tokens, seed=seed), cache)
        assert cache.stats().tokens_held <= amount.get("budget", 68 + 15 if seed < 12 else 80)
    assert_no_leaks(cache.state.settings.pools, cache)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_compaction_copies_codes_and_never_requantises(model, format):
    cache = kvfold.Cache(model, format, kvfold.KeyDiff(budget=150, adaptive=True))
    logits(model, prompt(300), cache)

    def contents():
        history = histories(cache)[0]
        history = history._replace(recent=history.recent.truncate(history.held * 0))
        rows = torch.cat(history.decode(), -1)
        return {(head, at): rows[head, n] for head, places in enumerate(held(cache)[0]) for n, at in enumerate(places)}

    before = contents()
    for seed in range(4):
        logits(model, prompt(30, seed=seed), cache)
    after = contents()
    assert 50 < len(before.keys() & after.keys()) < len(before)
    assert all(torch.equal(before[key], after[key]) for key in before.keys() & after.keys())


@every_plain_policy
def test_bytes_are_those_of_the_kv_heads_and_the_budget(policy):
    model = kvfold.attach(build("llama", num_attention_heads=8, head_dim=64))
    cache = kvfold.Cache(model, "exact", policy(budget=64))
    logits(model, prompt(256), cache)
    data = 2 * 2 * 64 * 2 * 64 * 4
    assert data <= cache.nbytes < (1.55 if policy in (kvfold.KVzip, kvfold.PyramidKV) else 1.02) * data
    assert cache.state.settings.pools.budget.used <= cache.nbytes


@every_plain_policy
@pytest.mark.parametrize("adaptive", [False, True])
def test_three_quarters_off_saves_real_bytes(policy, adaptive):
    model = kvfold.attach(build("llama", head_dim=64, num_hidden_layers=3, num_attention_heads=2).bfloat16())
    cache = kvfold.Cache(model, "exact", policy(0.75, adaptive=adaptive))
    logits(model, prompt(4000), cache, logits_to_keep=1)
    stats = cache.stats()
    assert stats.tokens_held == 1000
    assert stats.uncompressed_nbytes / stats.nbytes >= 3.6
    lengths = {len(head) for layer in held(cache) for head in layer}
    assert (len(lengths) > 1) == (
        policy in (kvfold.PyramidKV, kvfold.KVzip) or (adaptive and policy is not kvfold.StreamingLLM)
    )


@every_plain_policy
@pytest.mark.parametrize("ratio", [0.5, 0.99])
@pytest.mark.parametrize("tokens", [1, 2, 7, 37, 97])
def test_sinks_and_the_recent_window_survive(model, policy, ratio, tokens):
    evict = policy(ratio)
    cache = kvfold.Cache(model, "int4", evict)
    logits(model, prompt(tokens), cache)
    safe = {n for n in range(tokens) if n < 4 or n >= tokens - evict.recent_tokens}
    assert all(safe <= set(head) for layer in held(cache) for head in layer)
    assert logits(model, prompt(1), cache).isfinite().all()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize(
    "evict", [kvfold.SnapKV(0.6, window=16, smoothing=5), kvfold.H2O(0.6, recent=16)], ids=["snapkv", "h2o"]
)
def test_kept_tokens_follow_the_models_own_attention(family, evict, backend):
    (stock, model), ids = pair(family), prompt(150)
    cache = kvfold.Cache(model, "exact", evict, backend=backend)
    logits(model, ids, cache)
    weights = stock(ids, output_attentions=True).attentions[1][0].detach()
    weights = weights.unflatten(0, (len(held(cache)[1]), -1))
    if isinstance(evict, kvfold.SnapKV):
        scores = torch.nn.functional.avg_pool1d(weights[:, :, -16:, :-16].sum((1, 2)), 5, 1, 2)
    else:
        scores = weights[..., :-16].sum((1, 2))
    best = scores[:, 4:].topk(60 - 20).indices + 4
    assert held(cache)[1] == [sorted([*range(4), *head.tolist(), *range(134, 150)]) for head in best]


def test_keydiff_and_streamingllm_keep_what_their_formulas_say(model):
    ids, full = prompt(100), kvfold.Cache(model, "exact")
    caches = [
        kvfold.Cache(model, "exact", policy(budget=40, recent=1)) for policy in (kvfold.KeyDiff, kvfold.StreamingLLM)
    ]
    for cache in (full, *caches):
        logits(model, ids, cache)
    units = torch.nn.functional.normalize(histories(full)[0].decode()[0], dim=-1)
    unusual = torch.cosine_similarity(units, units.mean(1, True), -1)[:, 4:99].topk(35, largest=False).indices + 4
    assert held(caches[0])[0] == [sorted([0, 1, 2, 3, *head.tolist(), 99]) for head in unusual]
    assert held(caches[1])[0][0] == [0, 1, 2, 3, *range(64, 100)]


def test_kvzip_scores_are_the_most_attention_in_a_replay():
    (stock, model), ids, policy = pair("llama"), prompt(90), kvfold.KVzip(0.5, chunk_size=50, recent=5)
    cache = kvfold.prefill(model, ids, kvfold.Cache(model, "exact", policy), chunk_size=32)
    scores = []
    for start, stop in ((0, 50), (50, 90)):
        replayed = torch.cat([ids, ids[:, max(start - 8, 0) : stop]], 1)
        weights = torch.cat(stock(replayed, output_attentions=True).attentions).detach()[:, :, 90:]
        total = (
            weights[..., : min(start, 4)].sum(-1, True)
            + weights[..., start:stop].sum(-1, True)
            + weights[..., 90:].sum(-1, True)
        )
        scores.append((weights[..., start:stop] / total).unflatten(1, (2, 2)).amax((2, 3)))
    free = torch.cat(scores, -1)[..., 4:85]
    chosen = free >= free.flatten().topk(4 * (45 - 9)).values[-1]
    assert held(cache) == [
        [[*range(4), *(head.nonzero()[:, 0] + 4).tolist(), *range(85, 90)] for head in layer] for layer in chosen
    ]


@every_plain_policy
@pytest.mark.parametrize("amount", [{"compression_ratio": 0.5}, {"budget": 40, "adaptive": True}], ids=str)
@pytest.mark.parametrize(
    "options", [{"format": "exact"}, {"format": "exact", "prune": kvfold.ThinK(0.5)}], ids=["whole", "pruned"]
)
@pytest.mark.thinned(2)
def test_each_padded_row_equals_its_run_alone(model, policy, amount, options):
    short = 35 if "prune" in options else 20
    ids, mask = prompt(100, 2), (torch.arange(100) >= torch.tensor([[100 - short], [0]])).long()
    cache = kvfold.Cache(model, evict=policy(**amount), **options)
    _, together = generate(model, ids, cache, mask, new=30)
    for row, tokens in enumerate((short, 100)):
        alone = kvfold.Cache(model, evict=policy(**amount), **options)
        expected = generate(model, ids[row : row + 1, -tokens:], alone, new=30)[1]
        assert held(cache, row) == held(alone)
        if "prune" not in options:  # how many recent keys are whole depends on the page
            assert_close(together[:, row], expected[:, 0])


@every_plain_policy
@pytest.mark.parametrize("format", ["exact", "int4"])
@pytest.mark.thinned(2)
def test_a_budget_holds_through_chunks_and_decoding(model, policy, format):
    cache, sizes = kvfold.Cache(model, format, policy(budget=96)), []

    def check(*_):
        if running.forward is None:
            assert cache.stats().tokens_held <= 96
            sizes.append(cache.nbytes)

    ids = prompt(513)
    with model.register_forward_hook(check):
        kvfold.prefill(model, ids[:, :512], cache, chunk_size=64)
        generate(model, ids, cache, new=200)
    assert len(sizes) == 208
    assert max(sizes[108:]) <= 1.25 * max(sizes[:108])


def test_chunked_prefill_never_holds_the_old_pages_beside_all_the_new():
    model = kvfold.attach(build("llama", num_hidden_layers=12))
    room = kvfold.prefill(model, prompt(256 + 128), kvfold.Cache(model, "exact")).nbytes
    cache = kvfold.Cache(model, "exact", kvfold.SnapKV(budget=256), max_bytes=int(1.1 * room))
    assert kvfold.prefill(model, prompt(1500), cache, chunk_size=128).stats().tokens_held == 256


@every_policy
def test_a_ratio_in_chunks_keeps_what_one_pass_keeps(model, policy):
    caches = [kvfold.Cache(model, "exact", policy(0.6)) for _ in range(2)]
    logits(model, prompt(300), caches[0])
    kvfold.prefill(model, prompt(300), caches[1], chunk_size=100)
    assert held(caches[0]) == held(caches[1])


@every_plain_policy
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "deepseek_v2", "qwen3_next"])
@pytest.mark.parametrize(
    "mode", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 64}], ids=str
)
@pytest.mark.thinned(3)
def test_policies_compose_with_generation_modes(policy, family, mode):
    stock, model = pair(family)
    ids, prune = prompt(10).repeat(1, 15), None if "deepseek" in family else kvfold.ThinK(0.3)
    roomy = kvfold.Cache(model, "exact", policy(budget=4000))
    assert_same(generate(model, ids, roomy, **mode), generate(stock, ids, **mode))
    cache = kvfold.Cache(model, "int4", policy(budget=70, adaptive=True), prune)
    assert generate(model, ids, cache, new=20, **mode)[1].isfinite().all()
    evicted = [history.held.mean() for history in histories(cache) if not history.spec.window]
    assert sum(evicted) <= 70 * len(evicted)
    assert_no_leaks(cache.state.settings.pools, cache)


@every_policy
def test_rejected_drafts_leave_no_trace(model, policy):
    ids, caches = prompt(125), [kvfold.Cache(model, "exact", policy(budget=60)) for _ in range(2)]
    logits(model, ids[:, :120], caches[0])
    caches[1].activate_past_recording()
    logits(model, ids, caches[1])
    assert caches[1].stats().tokens_held == 125
    caches[1].crop(-5)
    assert held(caches[1]) == held(caches[0])
    assert_close(*(logits(model, ids[:, :2], cache) for cache in caches))


def test_a_turn_after_assisted_decoding_is_compressed(model):
    cache = kvfold.Cache(model, evict=kvfold.KeyDiff(0.5))
    generate(model, prompt(10).repeat(1, 10), cache, new=1, prompt_lookup_num_tokens=4)
    assert not cache.is_recording_past(0)
    logits(model, prompt(300), cache)
    assert cache.stats().tokens_held == 200


@every_policy
def test_scores_move_with_forks_and_reordered_rows(model, policy):
    ids, more = prompt(90, 2), prompt(30, 2, seed=1)
    cache, swapped = (kvfold.Cache(model, "int8", policy(budget=50), kvfold.ThinK()) for _ in range(2))
    logits(model, ids, cache)
    logits(model, ids.flip(0), swapped)
    before, fork = held(cache), copy.deepcopy(cache)
    fork.reorder_cache(torch.tensor([1, 0]))
    assert_close(logits(model, more, fork), logits(model, more, swapped), 1e-3)
    assert held(fork, 1) == held(swapped, 1)
    assert held(cache) == before


def test_a_crop_into_evicted_history_goes_by_position(model):
    cache = kvfold.Cache(model, "int4", kvfold.KeyDiff(0.5, adaptive=True))
    logits(model, prompt(200), cache)
    before = held(cache)
    cache.crop(-120)
    logits(model, prompt(1), cache)
    assert held(cache) == [[[*(n for n in head if n < 80), 80] for head in layer] for layer in before]


def test_a_policy_of_ones_own_and_one_that_fails(model):
    @dataclass(frozen=True)
    class EvenPositions(kvfold.Policy):
        def score(self, tokens):
            if tokens.positions.max() > 100:
                return tokens.values
            return (tokens.positions % 2 == 0).float()

    cache = kvfold.Cache(model, evict=EvenPositions(budget=31, sinks=0, recent=1))
    logits(model, prompt(60), cache)
    assert held(cache)[0][0] == [*range(0, 60, 2), 59]
    before = cache.stats()
    with pytest.raises(kvfold.InvalidInput, match=r"EvenPositions\.score"):
        logits(model, prompt(60), cache)
    assert cache.stats() == before


@every_policy
@pytest.mark.parametrize(
    "amount",
    [{}, {"compression_ratio": 0.5, "budget": 64}, {"budget": 100, "recent": 99}]
    + [{"compression_ratio": ratio} for ratio in (-0.1, 1, float("nan"), "0.5")]
    + [{"budget": budget} for budget in (0, 4, 64.5)],
    ids=str,
)
def test_amounts_out_of_range(policy, amount):
    with pytest.raises(kvfold.InvalidInput):
        policy(**amount)


def test_combinations_that_cannot_be_right(model):
    for family, options in [
        ("mistral", {"evict": kvfold.H2O(0.5)}),
        ("deepseek_v3", {"prune": kvfold.ThinK()}),
        ("llama", {"evict": kvfold.ThinK()}),
        ("llama", {"evict": kvfold.SnapKV}),
    ]:
        with pytest.raises(kvfold.InvalidInput):
            kvfold.Cache(pair(family)[1], **options)
    with pytest.raises(kvfold.InvalidInput, match="input_ids"):
        model(inputs_embeds=torch.randn(1, 50, 64), cache=kvfold.Cache(model, evict=kvfold.KVzip(0.5)))
    short = kvfold.attach(build("gpt2", max_position_embeddings=128))
    with pytest.raises(kvfold.InvalidInput, match="no room"):
        logits(short, prompt(120), kvfold.Cache(short, evict=kvfold.KVzip(0.5)))


@pytest.mark.parametrize(
    ("real", "options"),
    [
        (slice(0, 128), {"evict": kvfold.SnapKV(0.5, window=8)}),
        (slice(0, 128), {"prune": kvfold.ThinK(0.5)}),
        (slice(64, 192), {"evict": kvfold.StreamingLLM(budget=512), "prune": kvfold.ThinK(0.5)}),
    ],
)
def test_a_row_that_sits_out_a_chunk_is_still_scored(model, real, options):
    ids, mask = prompt(192, 2), torch.ones(2, 192, dtype=torch.long)
    mask[1], mask[1, real] = 0, 1
    cache = kvfold.prefill(model, ids, kvfold.Cache(model, "exact", **options), attention_mask=mask, chunk_size=64)
    alone = kvfold.prefill(model, ids[1:, real], kvfold.Cache(model, "exact", **options), chunk_size=64)
    cache.batch_select_indices(torch.tensor([1]))
    assert held(cache) == held(alone)
    assert_close(*(logits(model, prompt(1), each, position_ids=torch.tensor([[128]])) for each in (cache, alone)))


def test_an_interrupted_compaction_changes_nothing(model, monkeypatch):
    from kvfold.runtime import compression as module

    cache, apply = (
        kvfold.prefill(model, prompt(64), kvfold.Cache(model, evict=kvfold.H2O(budget=64))),
        module._apply,
    )
    before = cache.stats(), held(cache)
    monkeypatch.setattr(module, "_apply", lambda *args: 1 / 0 if args[1].layer else apply(*args))
    with pytest.raises(ZeroDivisionError):
        logits(model, prompt(1), cache)
    assert (cache.stats(), held(cache)) == before


@pytest.mark.filterwarnings("error:There was no room")
def test_decoding_under_a_budget_needs_no_room_for_two_caches():
    model = kvfold.attach(build("llama", num_hidden_layers=12))
    room = kvfold.prefill(model, prompt(256 + 128), kvfold.Cache(model, "exact")).nbytes
    cache = kvfold.Cache(model, "exact", kvfold.KeyDiff(budget=256), max_bytes=room)
    generate(model, prompt(256), cache, new=40)
    assert cache.stats().tokens_held <= 256
