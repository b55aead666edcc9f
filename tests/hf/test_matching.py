"""Attention matching: the fit against plain algebra, and the policy through a cache."""

from types import SimpleNamespace

import pytest
import torch
from models import assert_close, build, generate, logits, pair, prompt
from oracle import assert_no_leaks, histories

import kvfold
from kvfold.evaluation.reading import read_family
from kvfold.policies import fit
from kvfold.policies.fit import Head, Queries
from kvfold.runtime import refit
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
    assert_close(masses[-1], weights.sum(-1).chunk(heads)[-1].T.flatten(), 0.02)  # the queries have 8 bits


@pytest.mark.parametrize(
    ("family", "format", "dtype"),
    [
        ("llama", "exact", torch.float32),
        ("llama", "int4", torch.float16),
        ("gemma2", "fp8_e4m3", torch.bfloat16),
        ("qwen3", ("int4", "int2"), torch.float32),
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


def test_latents_are_evicted_with_no_fit():
    cache = read(pair("deepseek_v3")[1], prompt(200), kvfold.AttentionMatching(0.5))
    assert cache.stats().tokens_held == 100
    assert not histories(cache)[0].has_biases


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
    model, counts = kvfold.attach(build("llama", num_hidden_layers=3)), []
    room = read(model, prompt(2 * 192 + 128), None).nbytes
    monkeypatch.setattr(refit, "fit_head", lambda *x: counts.append(len(x[3].vectors)) or fit.fit_head(*x))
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
