"""A store's limit holds, at a cost that is linear in the number of writes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from models import pair, prompt

from kvfold import PrefixStore
from kvfold.storage.prefixes import inventory
from kvfold.storage.prefixes.inventory import SizeLimit, prune, stored_files
from kvfold.storage.prefixes.locations import LocalFolder


class CountingFolder(LocalFolder):
    listed = 0

    def items(self):
        self.listed += len(found := super().items())
        return found

    def names_in(self, folder):
        self.listed += len(found := super().names_in(folder))
        return found


def write(location, number, limit):
    """With a new object each time, as a new process has."""
    location.create(f"{number:032x}-0.block", [memoryview(bytes(10))])
    if limit is not None:
        SizeLimit(location, limit).record(10, 10)


def held(location):
    return sum(item.nbytes for item in stored_files(location))


@pytest.fixture(autouse=True)
def _no_store_is_small(monkeypatch):
    monkeypatch.setattr(inventory, "_FILES_CHEAP_TO_LIST", 0)


@pytest.mark.parametrize("writes", [150, 1500])
@pytest.mark.parametrize("fills", [False, True])
def test_the_cost_of_a_write_does_not_grow(writes, fills, tmp_path):
    location, limit = CountingFolder(tmp_path), 10 * writes // 3 if fills else 10**9
    for number in range(writes):
        write(location, number, limit)
        if number % 37 == 0:
            assert 0.9 * min(limit, 10 * number) <= held(LocalFolder(tmp_path)) <= limit
    assert location.listed < 25 * writes
    assert location.read(f"{writes - 1:032x}-0.block")
    prune(location, 0)
    assert location.items() == []


def test_writers_at_the_same_time_lose_no_count(tmp_path):
    location = LocalFolder(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write(location, number, 10**6), range(400)))
    write(location, 400, 4009)
    assert held(location) <= 4009


def test_writers_with_no_limit_are_seen_within_an_hour(tmp_path, monkeypatch):
    location, later = LocalFolder(tmp_path), time.time() + 3601
    for number in range(20):
        write(location, number, None if number else 100)
    monkeypatch.setattr(time, "time", lambda: later)
    write(location, 20, 100)
    assert held(location) == 90


def test_a_prefix_store_tallies_what_it_writes(tmp_path):
    model, location = pair("llama")[1], LocalFolder(tmp_path)
    PrefixStore(tmp_path, 10**9).prefill(model, prompt(100))
    limit = int(4.5 * held(location))
    for seed in range(1, 9):
        PrefixStore(tmp_path, limit).prefill(model, prompt(100, seed=seed))
        assert held(location) <= limit
    assert PrefixStore(tmp_path, limit).prefill(model, prompt(100, seed=8)).stats().reused_tokens == 99
