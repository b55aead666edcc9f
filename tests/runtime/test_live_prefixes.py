"""The prefix cache in memory, against a search of everything that was added."""

import models
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import kvfold
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.hf.caching.prefix_store import prefix_cache
from kvfold.runtime.checkpoints import thinned
from kvfold.runtime.prefixes import Key

TEXTS = st.tuples(st.sampled_from("ab"), st.lists(st.integers(1, 2), min_size=1, max_size=6))


@given(st.lists(TEXTS, max_size=8), TEXTS)
def test_it_finds_the_longest_prefix_under_the_same_key(added, wanted):
    model, (key, tokens) = models.pair("llama")[1], wanted
    index = prefix_cache(model, settings := kvfold.Cache(model).state.settings, None)
    for other, ids in added:
        index.keep(Key(other), Sequence(settings, ids=encode_ids(ids)))
    starts = (ids[:count] for other, ids in added if other == key for count in range(len(ids) + 1))
    expected = max((start for start in starts if tokens[: len(start)] == start), key=len, default=[])
    found = index.match(Key(key), np.array(tokens)).sequence
    assert (found.token_ids.tolist() if found else []) == expected


def test_the_least_recently_used_go_first():
    model, prompts = models.pair("llama")[1], models.prompt(20, rows=3)
    empty = kvfold.Cache(model)
    caches = [kvfold.prefill(model, prompt, empty.fork()) for prompt in prompts]
    index, key = prefix_cache(model, empty.state.settings, None), Key(None)
    for cache in caches:
        index.keep(key, cache.state.rows.sequences[0])
        index.match(key, prompts[0].numpy())
    index.drop_oldest()
    assert [index.match(key, prompt.numpy(), 20).length for prompt in prompts] == [20, 0, 20]


@given(st.integers(4, 64), st.integers(1, 3000), st.booleans())
def test_thinning_keeps_both_ends_and_reads_again_in_proportion_to_an_edit(count, messages, at_once):
    lengths, kept = [50 * (x + 1) for x in range(messages if at_once else messages % 200 + 1)], []
    for some in [lengths] if at_once else [[x] for x in lengths]:
        kept = thinned([*kept, *some], count)
    assert len(kept) == min(count, len(lengths))
    assert {lengths[0], *lengths[-2:]} <= set(kept) <= set(lengths)
    if count >= 20:
        assert all(lengths[-1] - max(x for x in kept if x <= edit) <= 3 * (lengths[-1] - edit) for edit in lengths)
