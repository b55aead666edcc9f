"""Attention matching: the fit against plain algebra, and the policy through a cache."""

from types import SimpleNamespace

import pytest
import torch
from models import assert_close, build, generate, logits, pair, prompt
from oracle import assert_no_leaks, histories
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvfold
from kvfold.evaluation.reading import read_family
from kvfold.pages import Budget
from kvfold.policies import fit, matching
from kvfold.policies.fit import Head, Queries
from kvfold.runtime import compression, refit
from kvfold.serving.requests import TooLarge
from kvfold.setting import Setting


@pytest.fixture
def model():
    return pair("llama")[1]


def read(model, ids, policy, format="exact", **options):
    return kvfold.prefill(model, ids, kvfold.Cache(model, format, policy, **options), chunk_size=128)


def divergence(model, ids, cache):
    more = prompt(40, seed=5)
    expected = logits(model, torch.cat([ids, more], 1))[0, -40:].float().log_softmax(-1)
    return float((expected.exp() * (expected - logits(model, more, cache)[0].float().log_softmax(-1))).sum(-1).mean())


@pytest.mark.parametrize("softcap", [0.0, 2.0])
@pytest.mark.parametrize("seed", range(3))
def test_the_fit_solves_its_two_regressions(seed, softcap, monkeypatch):
    monkeypatch.setattr(fit, "_ITERATIONS", 30)
    torch.manual_seed(seed)
    whole, free = Head(torch.randn(50, 8), torch.randn(50, 6), torch.randn(50) / 4), torch.arange(20) % 5 > 0
    references = Queries(torch.randn(300, 8) / 2, torch.randn(300) + 2, softcap)
    found = fit.fit_head(whole, Head(*(x[:20] for x in whole)), free, references)

    def ridge(x, y):
        gram = x.T @ x
        return torch.linalg.solve(gram + fit._RIDGE * gram.diag().mean() * torch.eye(len(gram)), x.T @ y)

    scores = references.vectors.double() @ whole.keys.double().T
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + whole.biases
    weights = torch.cat([scores, references.outside[:, None]], 1).softmax(1)
    values, biases = whole.values.double(), whole.biases[:20].double()
    biases[free] += (1 + ridge(weights[:, :20][:, free], weights[:, 20:50].sum(1))).log()
    now = torch.cat([scores[:, :20] - whole.biases[:20] + biases, references.outside[:, None]], 1).softmax(1)[:, :20]
    values[:20][free] += ridge(now[:, free], weights[:, :50] @ values - now @ values[:20])
    assert_close(found.biases, biases.float(), 1e-3)
    assert_close(found.values, values[:20].float(), 1e-3)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_the_references_give_the_models_own_attention_in_the_replay(family, monkeypatch):
    (stock, model), ids, masses = pair(family), prompt(150), []

    def record(whole, kept, free, references):
        masses.append(fit.answers_of(whole, references).masses[:, 0])
        return kept

    monkeypatch.setattr(refit, "fit_head", record)
    monkeypatch.setattr(Queries, "split", lambda self: (self, self))
    heads = len(read(model, ids, kvfold.AttentionMatching(0.5, recent=4)).held_positions(1))
    weights = stock(ids.repeat(1, 2), output_attentions=True).attentions[1][0, :, 150:, :150].detach()
    expected = weights.sum(-1).chunk(heads)[-1].T.flatten()
    assert_close(masses[-1][: len(expected)], expected, 0.02)  # the queries have 8 bits


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_a_score_is_the_norm_of_the_models_own_attention_in_the_replay(family, monkeypatch):
    monkeypatch.setattr(matching, "_BLOCK_LOGITS", 1)
    (stock, model), ids, scores = pair(family), prompt(150), []
    monkeypatch.setattr(kvfold.AttentionMatching, "score", lambda _, x: scores.append(x.attention) or x.attention)
    read(model, ids, kvfold.AttentionMatching(0.5))
    weights = stock(ids.repeat(1, 2), output_attentions=True).attentions[1][0, :, 150:, :150].detach()
    assert_close(scores[0], weights.reshape(len(scores[0]), -1, 150).norm(dim=1), 1e-3)


def test_the_rehearsal_reads_the_end_again_after_the_text_and_without_seeing_it(monkeypatch):
    monkeypatch.setattr(matching, "_REHEARSAL_PASS", 30)
    (stock, model), ids, found = pair("llama"), prompt(160), []
    monkeypatch.setattr(compression, "fit_layer", lambda *x: found.append(x[3]) or (x[1], 0))
    read(model, ids, kvfold.AttentionMatching(0.5))
    (heads, _, width), attention, queries = found[1].codes.shape, stock.model.layers[1].self_attn, []
    keys, expected = stock(ids).past_key_values.layers[1].keys[0], 0
    for start, stop in ((120, 150), (150, 160)):
        places = torch.cat([torch.arange(start), 160 + torch.arange(stop - start)])[None]
        given = {"position_ids": places, "attention_mask": torch.ones_like(places), "output_hidden_states": True}
        output = stock(ids[:, :stop], **given)
        x = stock.model.layers[1].input_layernorm(output.hidden_states[1])
        q = attention.q_proj(x).view(1, stop, -1, width).transpose(1, 2)
        q = apply_rotary_pos_emb(q, q, *stock.model.rotary_emb(x, places))[0][0, :, start:] * attention.scaling
        q, own = q.unflatten(0, (heads, -1)), output.past_key_values.layers[1].keys[0, :, start:]
        is_seen = torch.ones(stop - start, 160 + stop - start).tril(160)
        expected += (q @ torch.cat([keys, own], 1).mT[:, None] + is_seen.log()).softmax(-1).mean(1).sum(1)[:, :160]
        queries.append(q.transpose(1, 2).flatten(1, 2))
    queries = torch.cat(queries, 1)
    assert_close((found[1].codes * found[1].units)[:, -queries.shape[1] :], queries, queries.abs().max().item() / 200)
    torch.testing.assert_close(found[1].bonuses.float(), expected / 40 * 160 / 3, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_max_bytes_counts_the_reference_queries(family, monkeypatch):
    model, ids, policy, sizes = pair(family)[1], prompt(300), kvfold.AttentionMatching(0.75), []
    with monkeypatch.context() as patch:
        patch.setattr(compression, "fit_layer", lambda *x: sizes.append(x[3].nbytes) or (x[1], 0))
        read(model, ids, policy, "int8")
    needed = read(model, ids, None, "int8").nbytes + sum(sizes)
    cache = kvfold.Cache(model, "int8", policy, max_bytes=needed - sizes[0] // 2)
    with pytest.raises(kvfold.OutOfPages, match=r"its reference queries.* lower reference_queries"):
        kvfold.prefill(model, ids, cache)
    assert cache.get_seq_length() == cache.state.settings.pools.release() == 0
    cache = read(model, ids, policy, "int8", max_bytes=2 * needed)
    assert_no_leaks(cache.state.settings.pools, cache)


@pytest.mark.parametrize("tokens", [90, 200])
def test_a_short_prompt_keeps_tokens_beside_the_protected_ones(model, tokens):
    cache = read(model, prompt(tokens), kvfold.AttentionMatching(0.9))
    assert cache.stats().tokens_held == min(tokens, 4 + 32 + 64)


def test_the_engine_counts_the_reference_queries_too(model):
    ids, setting = prompt(300), "int8+matching:0.75"
    peak = read(model, ids, kvfold.AttentionMatching(0.75), "int8").state.settings.pools.budget.peak
    assert 0.7 * peak > 1.5 * read(model, ids, None, "int8").nbytes
    with kvfold.Engine(model, setting=setting, max_bytes=int(0.7 * peak)) as engine:
        with pytest.raises(TooLarge):
            engine.generate(kvfold.Request(ids[0].tolist(), 2))
        assert engine.stats().used_bytes == 0


@pytest.mark.parametrize(
    ("family", "format", "dtype"),
    [
        ("llama", "exact", torch.float32),
        ("llama", "int4", torch.float16),
        ("gemma2", "fp8_e4m3", torch.bfloat16),
        ("qwen3", ("int4", "int2"), torch.float32),
        ("deepseek_v3", "exact", torch.float32),
        ("deepseek_v3", "int4", torch.float32),
    ],
)
def test_it_loses_less_than_eviction_alone(family, format, dtype, monkeypatch):
    model, ids = kvfold.attach(build(family, initializer_range=0.05).to(dtype)), prompt(400)
    fitted = read(model, ids, kvfold.AttentionMatching(0.75), format)
    monkeypatch.setattr(refit, "is_better", lambda *_: False)
    plain = read(model, ids, kvfold.AttentionMatching(0.75), format)
    assert not any(history.dense_biases().any() for history in histories(plain))
    assert divergence(model, ids, fitted) < 0.9 * divergence(model, ids, plain)
    assert_no_leaks(fitted.state.settings.pools, fitted)


@pytest.mark.parametrize("spoiled", [50.0, float("nan")])
def test_a_head_whose_fit_is_worse_keeps_its_plain_tokens(model, spoiled, monkeypatch):
    calls = []

    def spoil_every_other(*arguments):
        calls.append(found := fit.fit_head(*arguments))
        return found._replace(values=found.values + spoiled) if len(calls) % 2 else found

    monkeypatch.setattr(refit, "fit_head", spoil_every_other)
    cache = read(model, prompt(300), kvfold.AttentionMatching(0.7), "int8")
    whole = histories(read(model, prompt(300), None, "int8"))[0].decode()[1]
    history, places = histories(cache)[0], cache.held_positions(0)[0]
    assert torch.equal(history.decode()[1][0, : len(places)], whole[0, places])
    assert history.dense_biases().any(1).tolist()[:2] == [False, True]


def test_a_later_document_leaves_the_earlier_fit_alone(model):
    cache = read(model, prompt(400), kvfold.AttentionMatching(0.75), "int4")
    before, fork = histories(cache)[0], cache.fork()
    kvfold.prefill(model, prompt(100, seed=1), fork)
    assert fork.stats().tokens_held == 200
    logits(model, prompt(300, seed=2), fork)
    after, old = histories(fork)[0], int(before.held[0]) - 48
    assert fork.stats().tokens_held == 200
    assert torch.equal(after.decode()[1][0, :old], before.decode()[1][0, :old])
    assert torch.equal(after.dense_biases()[0, :old], before.dense_biases()[0, :old])
    assert after.dense_biases()[0, before.held[0] :].any()
    assert cache.stats().tokens_held == 100


@pytest.mark.parametrize("seed", range(3))
def test_latents_move_only_where_that_leaves_the_logits_alone(seed):
    torch.manual_seed(seed)
    keys, free = torch.randn(200, 20), torch.arange(40) > 3
    whole, kept = (Head(keys[:count], keys[:count, :16], torch.zeros(count)) for count in (200, 40))
    reach = torch.tensor([3.0] * 4 + [0.0] * 12 + [0.1] * 4)
    training, held_out = Queries(torch.randn(800, 20) * reach + reach, torch.zeros(800), 0.0).split()
    found = fit.fit_latents(whole, kept, free, training)
    change = (found.values - kept.values).abs()
    assert torch.equal(found.keys, torch.cat([found.values, kept.keys[:, 16:]], 1))
    assert not change[~free].any()
    assert change[:, :4].mean() < 0.1 * change[:, 4:].mean()
    assert fit.is_better(found, kept, whole, held_out)


def test_a_padded_row_equals_its_run_alone(model):
    ids, mask = prompt(200, 2), (torch.arange(200) >= torch.tensor([[70], [0]])).long()
    together, alone = (kvfold.Cache(model, "exact", kvfold.AttentionMatching(0.5)) for _ in range(2))
    assert_close(generate(model, ids, together, mask)[1][:, 0], generate(model, ids[:1, 70:], alone)[1][:, 0], 0.01)


def test_autocast_does_not_reach_the_fit(monkeypatch):
    model, dtypes = kvfold.attach(build("llama")), set()

    def record(whole, kept, free, references):
        dtypes.update((references.outside.dtype, fit.answers_of(whole, references).outputs.dtype))
        return kept

    monkeypatch.setattr(refit, "fit_head", record)
    with torch.autocast("cpu"):
        read(model, prompt(150), kvfold.AttentionMatching(0.5))
    assert dtypes == {torch.float32}


def test_files_and_the_store_keep_the_fit(model, tmp_path):
    ids, options = prompt(301), {"format": "int4", "evict": kvfold.AttentionMatching(0.7), "prune": kvfold.ThinK(0.25)}
    first = kvfold.PrefixStore(tmp_path).prefill(model, ids, **options)
    first.save(tmp_path / "cache")
    stored = kvfold.PrefixStore(tmp_path).prefill(model, ids, **options)
    assert stored.stats().reused_tokens == 300
    assert histories(stored)[0].dense_biases().any()
    expected = generate(model, ids, first)[1]
    for cache in (stored, kvfold.Cache.load(tmp_path / "cache", model)):
        assert torch.equal(generate(model, ids, cache)[1], expected)


def test_a_budget_bounds_the_pages_and_the_reference_queries(monkeypatch):
    model, counts = kvfold.attach(build("llama", num_hidden_layers=4)), []
    room = read(model, prompt(2 * 192 + 128), None).nbytes
    monkeypatch.setattr(refit, "fit_head", lambda *x: counts.append(len(x[3].vectors)) or fit.fit_head(*x))
    monkeypatch.setattr(Budget, "hold", lambda *_: None)  # so that the peak is that of the pages
    cache = read(model, prompt(900), kvfold.AttentionMatching(budget=192))
    assert cache.state.settings.pools.budget.peak <= room
    assert cache.stats().tokens_held <= 192
    assert 0 < max(counts) <= 512


@pytest.mark.parametrize("budget", [600, 1400])
def test_a_budget_leaves_room_for_its_reference_queries(budget):
    model = kvfold.attach(build("llama", num_hidden_layers=8, head_dim=64, max_position_embeddings=8192))
    ids = prompt(2 * budget + 1024)[0].tolist()
    plain = read(model, prompt(2 * budget + 512), None, "int4")
    ((cache, peak),) = read_family(model, None, [Setting("int4", "matching", budget=budget)], [ids])
    assert cache.stats().tokens_held <= budget
    assert peak <= plain.nbytes + 8 * sum(int(x.held.sum()) for x in histories(plain))  # with positions and scores


def test_the_end_of_a_text_is_preferred_among_equal_scores():
    tokens = SimpleNamespace(
        positions=torch.tensor([[0, 3488, 3999, -1]]), attention=torch.tensor([[0.5, 0.5, 0.5, 0]])
    )
    scores = kvfold.AttentionMatching(budget=100).score(tokens)
    assert_close(scores, torch.tensor([[0.564, 1, 256.5, 0]]), 1e-5)


def test_early_layers_gain_tokens_from_late_ones(monkeypatch):
    model, ids = kvfold.attach(build("llama", num_hidden_layers=3)), prompt(400)

    def held():
        cache = read(model, ids, kvfold.AttentionMatching(0.6, recent=4))
        return [sum(map(len, cache.held_positions(layer))) for layer in range(3)]

    weighted = held()
    monkeypatch.setattr(kvfold.AttentionMatching, "layer_weight", kvfold.Policy.layer_weight)
    even = held()
    assert weighted[0] > even[0]
    assert weighted[2] < even[2]
    assert sum(weighted) == sum(even)
