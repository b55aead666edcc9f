"""The index of live prefixes, against a search of everything that was added."""

import models
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import kvfold
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.runtime.prefixes import LivePrefixes

TEXTS = st.tuples(st.sampled_from("ab"), st.lists(st.integers(1, 2), min_size=1, max_size=6))


@given(st.lists(TEXTS, max_size=8), TEXTS)
def test_it_finds_the_longest_prefix_under_the_same_key(added, wanted):
    settings, index, (key, tokens) = kvfold.Cache(models.pair("llama")[1]).state.settings, LivePrefixes(), wanted
    for other, ids in added:
        index.add(other, Sequence(settings, ids=encode_ids(ids)))
    starts = (ids[:count] for other, ids in added if other == key for count in range(len(ids) + 1))
    expected = max((start for start in starts if tokens[: len(start)] == start), key=len, default=[])
    found = index.find(key, np.array(tokens))
    assert (found.token_ids.tolist() if found else []) == expected


def test_the_least_recently_used_go_first():
    model, prompts = models.pair("llama")[1], models.prompt(20, rows=3)
    empty = kvfold.Cache(model)
    caches = [kvfold.prefill(model, prompt, empty.fork()) for prompt in prompts]
    index = LivePrefixes(max_bytes=2 * caches[0].nbytes)
    for cache in caches:
        index.add(None, cache.state.rows.sequences[0])
        index.find(None, prompts[0].numpy())
    assert [index.find(None, prompt.numpy(), 20) is not None for prompt in prompts] == [True, False, True]
