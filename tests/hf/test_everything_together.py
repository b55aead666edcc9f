"""Random use of every feature of a model's cache at once, against dense tensors."""

import tempfile
import warnings
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from models import build, logits, pair, prompt
from oracle import FORMATS, assert_no_leaks, dense_attention, histories, relative_error
from torch.nn.functional import pad
from transformers import AttentionInterface, DynamicCache

import kvfold
from kvfold.cache.compaction import begin_turn
from kvfold.cache.projection import LayerProjection
from kvfold.policies import POLICIES
from kvfold.storage.projections import serialise_projections

picks = st.integers(0, 1000)
policies = st.builds(
    lambda kind, amount, adaptive: kind(**amount, adaptive=adaptive),
    st.sampled_from(list(POLICIES.values())),
    st.sampled_from([{"compression_ratio": 0.6}, {"budget": 24}, {"budget": 90}]),
    st.booleans(),
)


def dense_step(module, query, key, value, mask, scaling, source, **_):
    """Float64 attention over the decoded history of the cache `source`, and the new tokens."""
    rows, projections = source.state.rows.sequences, source.state.settings.projections
    history = [row.history(module.layer_idx) for row in rows]
    projection = projections[module.layer_idx] if projections and history else None
    if projection:
        query, key, value = projection.encode(query, key, value)
    keys, values = key.flatten(0, 1), value.flatten(0, 1)
    if history and key.shape[2] > 1 and history[0].spec.recent_tokens:
        history = list(map(begin_turn, history))
    decoded = [[x[head, :held] for x in row.decode()] for row in history for head, held in enumerate(row.held)]
    biases = [row.dense_biases()[head, :held] for row in history for head, held in enumerate(row.held)]
    outputs = []
    for stream, queries in enumerate(query.flatten(0, 1).chunk(len(keys))):
        seen = keys[stream], values[stream]
        if history:
            seen = [torch.cat(pair) for pair in zip(decoded[stream], seen, strict=True)]
            # A bias is one more channel of the keys, which every query meets with the same weight.
            seen[0] = torch.cat([seen[0], pad(biases[stream], (0, key.shape[2]))[:, None]], 1)
            queries = pad(queries, (0, 1), value=1 / scaling)
        outputs.append(dense_attention(queries, seen[0][None], seen[1][None], scaling))
    output = torch.cat(outputs).float().unflatten(0, query.shape[:2]).transpose(1, 2)
    return projection.decode(output) if projection else output, None


class Caches(RuleBasedStateMachine):
    @initialize(
        format=st.tuples(st.sampled_from(FORMATS), st.sampled_from(FORMATS)),
        evict=st.none() | policies | policies,
        narrowing=st.sampled_from([None, "prune", "latent"]),
        limit=st.sampled_from([None, 60_000, 200_000]),
    )
    def create(self, format, evict, narrowing, limit):
        torch.manual_seed(0)
        self.stock, self.model = pair("llama")
        AttentionInterface.register("dense_step", dense_step)
        self.dense = build("llama", "dense_step")
        self.folder = tempfile.TemporaryDirectory()
        options = {"prune": kvfold.ThinK(0.3)} if narrowing == "prune" else {}
        if narrowing == "latent":
            basis = torch.linalg.qr(torch.randn(2, 16, 16)).Q
            projection = LayerProjection(basis, basis, 11, basis[..., :9], basis[..., :9].mT)
            options["latent"] = Path(self.folder.name) / "latent.safetensors"
            options["latent"].write_bytes(serialise_projections({0: projection, 1: projection}))
        self.limit, self.loss = limit, 0.4 if format != ("exact", "exact") else 1e-5
        self.tolerance = 1.5e-2 if "int4" in format else 5e-3  # int4 is multiplied in 8-bit arithmetic
        # Each cache, with the tokens of its rows.
        self.caches = [(kvfold.Cache(self.model, format, evict, max_bytes=limit, **options), prompt(0))]
        self.stores = [self.caches[0][0].state.settings.pools]

    def pick(self, number):
        self.place = number % len(self.caches)
        return self.caches[self.place]

    @rule(
        number=picks,
        counts=st.lists(st.sampled_from([1, 1, 2, 17, 64, 130]), min_size=1, max_size=3),
        chunked=st.booleans(),
    )
    def feed(self, number, counts, chunked):
        for count in counts:
            cache, ids = self.pick(number)
            new, before = prompt(count, len(ids), seed=number + ids.shape[1]), cache.stats()
            positions = torch.arange(ids.shape[1], ids.shape[1] + count)[None]
            try:
                expected = logits(self.dense, new, position_ids=positions, use_cache=False, source=cache)
                with warnings.catch_warnings(action="ignore"):  # that there was no room to compress
                    if chunked:
                        kvfold.prefill(self.model, new, cache, chunk_size=50)
                    else:
                        assert relative_error(logits(self.model, new, cache), expected) < self.tolerance
            except kvfold.OutOfPages:
                assert cache.stats() == before
                return
            self.caches[self.place] = cache, torch.cat([ids, new], 1)

    @precondition(lambda self: len(self.caches) < 3)
    @rule(number=picks)
    def fork(self, number):
        cache, ids = self.pick(number)
        self.caches.append((cache.fork(), ids))

    @precondition(lambda self: len(self.caches) > 1)
    @rule(number=picks)
    def drop(self, number):
        del self.caches[number % len(self.caches)]

    @rule(number=picks, count=st.sampled_from([0, 1, 16, 65]))
    def crop(self, number, count):
        cache, ids = self.pick(number)
        cache.crop(-min(count, ids.shape[1]))
        self.caches[self.place] = cache, ids[:, : cache.get_seq_length()]

    @rule(number=picks, order=st.lists(picks, min_size=1, max_size=3))
    def reorder(self, number, order):
        cache, ids = self.pick(number)
        rows = torch.tensor(order) % len(ids)
        cache.reorder_cache(rows)
        self.caches[self.place] = cache, ids[rows]

    @rule(number=picks)
    def save_and_load(self, number):
        cache, ids = self.pick(number)
        cache.save(path := Path(self.folder.name) / "cache.safetensors")
        loaded = kvfold.Cache.load(path, self.model, max_bytes=self.limit and max(self.limit, cache.nbytes))
        for row in range(len(cache.state.rows.sequences)):
            for old, new in zip(histories(cache, row), histories(loaded, row), strict=True):
                assert all(map(torch.equal, old.decode(), new.decode()))
        self.caches[self.place] = loaded, ids
        self.stores.append(loaded.state.settings.pools)

    @invariant()
    def the_first_layer_holds_each_rows_own_values(self):
        for cache, ids in self.caches:
            assert cache.get_seq_length() == ids.shape[1]
            if ids.shape[1]:
                logits(self.stock, ids, stock_cache := DynamicCache(), logits_to_keep=1)
                values, projections = stock_cache.layers[0].values, cache.state.settings.projections
                values = values @ projections[0].value_down if projections else values
                for row in range(len(ids)):
                    history = histories(cache, row)[0]
                    decoded, is_fitted = history.decode()[1], history.dense_biases().any(1)
                    for head, places in enumerate(cache.held_positions(0, row)):
                        expected = values[row, head, places]
                        error = (decoded[head, : len(places)] - expected).norm(dim=-1)
                        assert is_fitted[head] or (error <= self.loss * expected.norm(dim=-1)).all()

    @invariant()
    def pages_are_accounted_for(self):
        for store in self.stores:
            assert_no_leaks(store, *(cache for cache, _ in self.caches))

    def teardown(self):
        self.caches = []
        assert not any(store.budget.used for store in self.stores)
        self.folder.cleanup()


TestCaches = Caches.TestCase
TestCaches.settings = settings(max_examples=40, stateful_step_count=15)
