"""Several processes on one store."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from models import assert_close, logits, pair, prompt

from kvfold import PrefixStore
from kvfold.storage.prefixes import inventory
from kvfold.storage.prefixes.locations import open_location

# The workers are forked after the imports, which take longer than all the rest.
_WORKERS = """
import multiprocessing, os, signal, sys, warnings, torch
torch.set_num_threads(1)
from test_store_processes import PrefixStore, document, pair
folder, model, context = sys.argv[1], pair("llama")[1], multiprocessing.get_context("fork")
warnings.simplefilter("error", UserWarning)
barrier = context.Barrier(3)

def work(number):
    for token in (number, 9):
        barrier.wait()
        PrefixStore(f"{folder}/shared").prefill(model, document(token), format="exact")
    for token in (1, 2, 3) * 2:
        PrefixStore(f"{folder}/small", 500_000).prefill(model, document(token), format="exact")

def die_in_the_second_file():
    link = os.link
    def half_written(draft, path):
        if not str(path).endswith("-0.block"):
            os.truncate(draft, 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        link(draft, path)
    os.link = half_written
    PrefixStore(f"{folder}/killed").prefill(model, document(1), format="exact")

workers = [context.Process(target=work, args=(number,)) for number in (1, 2, 3)]
workers.append(context.Process(target=die_in_the_second_file))
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print(*(worker.exitcode for worker in workers))
"""

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def document(token):
    return torch.cat([prompt(30), torch.full((1, 5), token), prompt(566, seed=token)], 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("processes"), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _WORKERS, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["0", "0", "0", str(-signal.SIGKILL)], done.stderr
    return folder


def reused_and_right(folder, token):
    (stock, model), ids = pair("llama"), document(token)
    cache = PrefixStore(folder).prefill(model, ids, format="exact")
    count = cache.stats().reused_tokens
    assert_close(logits(model, ids[:, -1:], cache), logits(stock, ids)[:, -1:], 1e-3)
    return count


def test_writers_that_race_lose_nothing(folder):
    assert [reused_and_right(folder / "shared", token) for token in (1, 2, 3, 9)] == [600] * 4


def test_pruning_beside_readers_damages_nothing(folder):
    location = open_location(folder / "small")
    files = inventory.stored_files(location)
    assert 0 < sum(item.nbytes for item in files) <= 500_000
    assert list(inventory.damaged_files(location, files)) == []
    for token in (1, 2, 3):
        reused_and_right(folder / "small", token)


def test_a_killed_writer_leaves_what_it_finished(folder):
    assert len(list(folder.glob("killed/*/.*.partial"))) == 1
    assert [reused_and_right(folder / "killed", 1) for _ in range(2)] == [512, 600]
