"""An interrupt at any point reaches the caller, changes nothing, leaks nothing and leaves no lock held."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor

import interrupts
import pytest
import torch
from models import logits, pair, prompt
from oracle import assert_no_leaks

import kvfold
from kvfold.hf.attaching.running import running

OTHER_THREAD = ThreadPoolExecutor(1)
TOKENS = torch.randn(2, 2, 100, 32, generator=torch.Generator().manual_seed(0))


def assert_unlocked(pools):
    OTHER_THREAD.submit(pools.release).result(timeout=20)
    assert running.forward is None


class Append:
    """To a sequence that shares its last pages with a fork."""

    def __init__(self):
        self.kv = kvfold.PagedKVCache(1, 2, 32, "int4")
        self.kv.append(0, seq := self.kv.allocate_sequence(), *TOKENS)
        self.seq, self.pools, self.caches = self.kv.fork_sequence(seq), self.kv._pools, [self.kv]

    def run(self):
        self.kv.append(0, self.seq, *TOKENS)

    def state(self):
        return torch.cat([x.flatten() for seq in (0, self.seq) for x in self.kv.get_kv(0, seq)])


class OnModel:
    def __init__(self, family, action, **options):
        self.model, self.action = pair(family)[1], action
        self.base = kvfold.prefill(self.model, prompt(80), kvfold.Cache(self.model, "int4", **options))
        self.pools = self.base.state.settings.pools

    def __call__(self):
        self.cache = self.base.fork()
        self.caches = [self.base, self.cache]
        return self

    def run(self):
        self.action(self.model, self.cache)

    def state(self):
        sequences = self.cache.state.rows.sequences
        pages = [x.flatten() for row in sequences for history in row.histories for x in history.decode()]
        states = [x.flatten() for row in sequences if row.recurrent for x in row.recurrent.tensors()]
        return torch.cat([*pages, *states, *(torch.tensor(row.token_ids) for row in sequences)])


def step(model, cache):
    logits(model, prompt(1), cache)


CASES = {
    "append": lambda: Append,
    "step": lambda: OnModel("llama", step),
    "evicting step": lambda: OnModel("llama", step, evict=kvfold.H2O(budget=80)),
    "hybrid turn": lambda: OnModel("qwen3_5_text", lambda model, cache: logits(model, prompt(3), cache)),
    "prefill": lambda: OnModel("llama", lambda model, cache: kvfold.prefill(model, prompt(4), cache, chunk_size=2)),
    "crop": lambda: OnModel("llama", lambda _, cache: cache.crop(-20)),
    "repeat": lambda: OnModel("llama", lambda _, cache: cache.batch_repeat_interleave(2)),
}


def ends(make):
    case = make()
    before = case.state()
    case.run()
    return before, case.state()


@pytest.mark.parametrize("name", CASES)
def test_an_interrupt_at_every_line(name):
    make = CASES[name]()
    before, after = ends(make)
    for point in interrupts.every_point(lines := interrupts.at_line(make().run)[1]):
        case = make()
        error, ran = interrupts.at_line(case.run, point)  # the traceback stays alive below
        assert (error is not None) == (len(ran) > point), lines[point]
        assert_unlocked(case.pools)
        if error is not None:
            assert torch.equal(case.state(), before), lines[point]
            case.run()
        assert torch.equal(case.state(), after), lines[point]
        del error
        assert_no_leaks(case.pools, *case.caches)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(("name", "count"), [("append", 1500), ("step", 500), ("crop", 300)])
def test_real_signals(name, count, request):
    make, generator = CASES[name](), random.Random(0)
    before, after = ends(make)
    gc.freeze()  # what other tests have left has finalisers, which would swallow a signal
    request.addfinalizer(gc.unfreeze)
    case, began = make(), time.perf_counter()
    case.run()
    span, interrupted = time.perf_counter() - began, 0
    for _ in range(20 * count):
        case = make()
        fired, error = interrupts.after(case.run, generator.uniform(1e-6, span))
        assert fired == (error is not None)
        assert_unlocked(case.pools)
        # A signal may also land just after the call has ended.
        if fired and torch.equal(case.state(), before):
            case.run()
        assert torch.equal(case.state(), after)
        del error
        assert_no_leaks(case.pools, *case.caches)
        interrupted, span = interrupted + fired, span if fired else 0.99 * span
        if interrupted == count:
            break
    torch.set_grad_enabled(True)  # a signal may land inside no_grad(), before it has restored the mode
    assert interrupted == count


def test_a_kept_traceback_holds_no_room_that_the_retry_needs():
    model = pair("llama")[1]
    room = kvfold.prefill(model, prompt(300), kvfold.Cache(model)).nbytes
    cache = kvfold.prefill(model, prompt(100), kvfold.Cache(model, max_bytes=room))
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError) as kept:
        logits(model, prompt(200), cache)
    logits(model, prompt(200), cache)
    assert (cache.nbytes, kept.tb is not None) == (room, True)
