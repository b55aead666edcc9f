"""The engine's scheduling and its cache, against stock generate()."""

import asyncio
import multiprocessing
import random
import threading
from functools import cache, partial
from queue import SimpleQueue

import models
import pytest
import torch

import kvfold
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.hf.attaching.steps import runnable
from kvfold.hf.loading import load_model, load_tokenizer
from kvfold.runtime.feed import Feed
from kvfold.serving import job as jobs_module
from kvfold.serving.engine import Engine
from kvfold.serving.memory import Holdings
from kvfold.serving.requests import (
    Cancelled,
    ContextExceeded,
    Delta,
    EngineClosed,
    Failed,
    Finished,
    Progress,
    QueueFull,
    Request,
    Sampling,
    Started,
    TooLarge,
)

KINDS = ["llama", "gemma3_text", "qwen3_5_text"]  # attention, sliding windows, and a hybrid


def tokens(count, seed=0):
    return models.prompt(count, seed=seed)[0].tolist()


@cache
def _stock(family, prompt, new):
    return models.generate(models.pair(family)[0], torch.tensor([prompt]), new=new)[0][0, len(prompt) :].tolist()


def stock(family, prompt, new=5):
    return _stock(family, tuple(prompt), new)


def engine_for(family="llama", setting="exact", **options):
    return Engine(models.pair(family)[1], setting=setting, **options)


def answer(job):
    return job.result().choices[0].token_ids


def submit_together(engine, requests):
    """The engine sees all of them before its next step."""
    has_begun, gate = threading.Event(), threading.Event()
    engine.submit(Request([1], 0, share_all=False), lambda event: (has_begun.set(), gate.wait()))
    has_begun.wait()
    try:
        return [engine.submit(request) for request in requests]
    finally:
        gate.set()


def assert_no_leak(engine):
    engine.forget()
    assert (engine.stats().used_bytes, engine.stats().running, engine.stats().waiting) == (0, 0, 0)


@pytest.mark.parametrize("family", KINDS)
def test_answers_equal_stock_whatever_else_runs(family, tmp_path):
    shared, dice = tokens(70), random.Random(0)
    prompts = [shared + tokens(3, 1), shared + tokens(55, 2), tokens(1, 3), tokens(62, 4), shared[:40] + tokens(22, 5)]
    limit = {"llama": 110_000, "gemma3_text": 100_000, "qwen3_5_text": 75_000}[family]
    peaks = []
    with engine_for(family, max_bytes=limit, chunk_size=32, store=tmp_path) as engine:
        order = dice.choices(prompts, k=2) + prompts
        jobs = submit_together(engine, [Request(prompt, 5, n=dice.choice([1, 2])) for prompt in order])
        engine.submit(Request(tokens(50, 6), 4), lambda event: peaks.append(engine.stats().used_bytes))
        engine.submit(Request(shared + tokens(9, 7), 30)).cancel()
        for prompt, job in zip(order, jobs, strict=True):
            assert [x.token_ids for x in job.result().choices] == [stock(family, prompt)] * job.request.n
    assert max(peaks) <= engine.stats().max_bytes
    assert engine.stats().failed == 0
    assert_no_leak(engine)


def test_a_hybrid_stays_within_the_limit_while_states_are_copied_and_loaded(tmp_path, monkeypatch):
    dice, peaks = random.Random(0), []
    prompts = [tokens(40, seed % 4) + tokens(dice.randrange(1, 60), 10 + seed) for seed in range(12)]
    with engine_for("qwen3_5_text", max_bytes=200_000, chunk_size=32, store=tmp_path) as engine:

        def measured(method, *arguments, **options):
            result = method(*arguments, **options)
            engine.flush()  # so that every run is the same
            peaks.append(engine.stats().used_bytes)
            return result

        scheduler = engine._scheduler
        for owner, name in [(scheduler, "_run"), (scheduler.memory, "keep"), (scheduler.memory, "place")]:
            monkeypatch.setattr(owner, name, partial(measured, getattr(owner, name)))
        for _ in range(4):
            requests = [Request(dice.choice(prompts), dice.randrange(1, 8), n=dice.choice([1, 2])) for _ in range(20)]
            for job in submit_together(engine, requests):
                job.result()
    assert 190_000 < max(peaks) <= 200_000


@pytest.mark.parametrize("family", KINDS)
def test_rows_that_outgrow_the_limit_wait_and_resume(family):
    prompts = [tokens(60, seed) for seed in range(3)]
    limit = {"llama": 110_000, "gemma3_text": 110_000, "qwen3_5_text": 85_000}[family]
    with engine_for(family, max_bytes=limit) as engine:
        jobs = submit_together(engine, [Request(prompt, 8) for prompt in prompts])
        assert [answer(job) for job in jobs] == [stock(family, prompt, 8) for prompt in prompts]
        assert engine.stats().preemptions > 0
        with pytest.raises(TooLarge):
            engine.submit(Request(tokens(3000)))
        assert_no_leak(engine)


def test_an_answer_that_cannot_fit_alone_is_cut_short_and_harms_no_other():
    with engine_for(max_bytes=70_000) as engine:
        endless, short = submit_together(engine, [Request(tokens(120)), Request(tokens(60, 1), 8)])
        [cut] = endless.result().choices
        assert (cut.token_ids, cut.finish_reason) == (stock("llama", tokens(120), 9), "length")
        with pytest.raises(TooLarge, match="70,000"):
            engine.generate(Request(tokens(130, 2)))
        assert answer(short) == stock("llama", tokens(60, 1), 8)
        assert_no_leak(engine)


@pytest.mark.parametrize("family", KINDS)
def test_a_new_prefix_is_read_once_and_turns_outlive_a_restart(family, tmp_path):
    shared = tokens(70)
    prompts = [shared + [seed] * 3 for seed in (1, 2, 3)]
    with engine_for(family, store=tmp_path) as engine:
        first = [job.result() for job in submit_together(engine, [Request(x, 5, cache_salt="a") for x in prompts])]
        assert [result.usage for result in first] == [(73, 0, 5), (73, 70, 5), (73, 70, 5)]
        turn = prompts[2] + first[2].choices[0].token_ids + tokens(4, 1)
        second = engine.generate(Request(turn, 5, cache_salt="a"))
        assert (second.usage.reused_tokens, second.choices[0].token_ids) == (77, stock(family, turn))
        assert engine.generate(Request(turn, 1, cache_salt="b")).usage.reused_tokens == 0
    turn += second.choices[0].token_ids + tokens(4, 2)
    with engine_for(family, store=tmp_path) as engine:
        assert engine.generate(Request(turn, 1)).usage.reused_tokens == 0
        third = engine.generate(Request(turn, 5, cache_salt="a"))
        assert (third.usage.reused_tokens, third.choices[0].token_ids) == (86, stock(family, turn))


def test_idle_prefixes_give_way_to_what_the_store_has_and_not_to_a_look_up(tmp_path):
    def reused(prompt):
        engine.flush()
        return engine.generate(Request(prompt, 1)).usage.reused_tokens

    with engine_for(store=tmp_path, max_bytes=230_000) as engine:  # six pages of 64 tokens, and a little
        assert [reused(tokens(count, seed)) for count, seed in [(256, 1), (256, 2), (257, 1)]] == [0, 0, 256]
        for path in tmp_path.rglob("*.block"):
            path.unlink()
        assert reused(tokens(330, 1)) == 257


def test_a_store_that_hangs_holds_up_no_answer(tmp_path, monkeypatch):
    store, gate = kvfold.PrefixStore(tmp_path), threading.Event()
    create = store.files.location.create
    monkeypatch.setattr(store.files.location, "create", lambda *arguments: (gate.wait(), create(*arguments)))
    with engine_for(store=store) as engine:
        answers = [answer(engine.submit(Request(tokens(60, seed), 8))) for seed in range(2)]
        gate.set()
    assert answers == [stock("llama", tokens(60, seed), 8) for seed in range(2)]
    assert (
        store.prefill(models.pair("llama")[1], torch.tensor([tokens(60, 1)]), format="exact").stats().reused_tokens
        == 59
    )


@pytest.mark.parametrize(
    ("setting", "shares"),
    [
        ("int4", [100, 150]),
        ("int8+snapkv:0.5+think:0.25", [0, 0]),
        ("exact+h2o:48", [0, 0]),
        ("int8+kvzip:0.5", [0, 150]),
        ("int8+matching:0.5", [0, 150]),
    ],
)
def test_a_lossy_setting_answers_as_its_cache_does_and_keeps_the_rules(setting, shares, chat_model, tmp_path):
    model, tokenizer, document = load_model(chat_model), load_tokenizer(chat_model), tokens(150)
    prompts = [document + tokens(6, seed) for seed in (1, 2)]
    read = kvfold.prefill(model, torch.tensor([document]), kvfold.Cache.from_setting(model, setting, tokenizer))
    expected = [models.generate(model, torch.tensor([x]), read.fork(), new=4)[0][0, 156:].tolist() for x in prompts]
    requests = [Request(prompt, 4, boundaries=[150], share_all=False) for prompt in prompts]
    with Engine(model, tokenizer, setting, tmp_path) as engine:
        results = [job.result() for job in submit_together(engine, requests)]
        assert [x.choices[0].token_ids for x in results] == expected
        assert [x.usage.reused_tokens for x in results] == [0, 150]
        engine.forget()
        again = engine.generate(requests[1])
        assert (again.choices[0].token_ids, again.usage.reused_tokens) == (expected[1], 150)
        reused = [engine.generate(Request([*document[:x], 0, 1, 2], 1)).usage.reused_tokens for x in (100, 150)]
        assert reused == shares
        assert_no_leak(engine)


def test_a_replay_policy_shares_documents_and_whole_turns_and_can_be_stopped(chat_model, monkeypatch):
    prompts = [tokens(260) + tokens(20, seed) for seed in (1, 2)]
    with Engine(load_model(chat_model), load_tokenizer(chat_model), "int8+kvzip:0.5") as engine:
        requests = [Request(prompt, 3, boundaries=[260, 275], ignore_eos=True) for prompt in prompts]
        results = [job.result() for job in submit_together(engine, requests)]
        turn = prompts[0] + results[0].choices[0].token_ids + tokens(9)
        results.append(engine.generate(Request(turn, 1, boundaries=[260, 288])))
        jobs = SimpleQueue()
        monkeypatch.setattr(kvfold.KVzip, "replay", lambda self, replay: jobs.get().cancel() or replay.run([1], None))
        jobs.put(job := engine.submit(Request(tokens(99, 3))))
        with pytest.raises(Cancelled):
            job.result()
    assert [result.usage.reused_tokens for result in results] == [0, 260, 282]


def test_others_run_between_the_passes_of_a_replay(chat_model, monkeypatch):
    model, tokenizer, order = load_model(chat_model), load_tokenizer(chat_model), []
    monkeypatch.setattr(kvfold.KVzip, "_chunk_size", lambda self, replay: 20)
    requests = [Request(tokens(400), 2), Request(tokens(400), 2), Request(tokens(30, 1), 3, ignore_eos=True)]
    with Engine(model, tokenizer, "int8+kvzip:0.5") as engine:
        alone = [engine.generate(request).choices for request in requests]
        engine.forget()
        emit = jobs_module.Job.emit
        monkeypatch.setattr(jobs_module.Job, "emit", lambda job, event: (order.append((job, event)), emit(job, event)))
        jobs = submit_together(engine, requests)
        assert [job.result().choices for job in jobs] == alone
        assert [job.result().usage.reused_tokens for job in jobs] == [0, 399, 0]
        assert [job for job, event in order if isinstance(event, Delta) and job in jobs][:3] == [jobs[2]] * 3
        assert_no_leak(engine)


@pytest.mark.parametrize("limits", [{"max_running": 4}, {"max_bytes": 300_000}])
def test_a_group_of_endless_requests_keeps_no_other_out(limits):
    with engine_for(max_waiting=1, **limits) as engine:
        hogs = [engine.submit(Request(tokens(20, seed), 400, n=4), group="hog") for seed in range(8)]
        events = iter(hogs[0])
        while next(x for x in events if isinstance(x, Delta)).choice != 3:
            pass
        assert answer(engine.submit(Request(tokens(60), 8))) == stock("llama", tokens(60), 8)
        assert engine.stats().finished == 1
        for hog in hogs:
            hog.cancel()
    assert_no_leak(engine)


def test_choices_that_wait_for_memory_keep_no_other_request_out():
    with engine_for(max_bytes=150_000) as engine:
        jobs, hog_ends = SimpleQueue(), []

        def watch(event):
            if engine.stats().preemptions == 1 and not hog_ends:
                hog_ends.append(0)
                jobs.put(engine.submit(Request([2], 1), lambda event: jobs.put(sum(hog_ends))))
            if isinstance(event, Delta) and event.finish_reason:
                hog_ends.append(1)

        hog = engine.submit(Request([1], n=2), watch)
        jobs.get()
        assert jobs.get() == 0
        hog.cancel()


@pytest.mark.parametrize("family", KINDS)
def test_a_paused_job_gives_up_its_place_and_goes_on_where_it_was(family):
    events, ready = SimpleQueue(), SimpleQueue()

    def pause_once(event):
        if isinstance(event, Started):
            ready.get().pause()
        events.put(event)

    with engine_for(family, max_running=1) as engine:
        ready.put(paused := engine.submit(Request(tokens(60), 8), pause_once))
        events.get()
        engine.generate(Request(tokens(9), 20, cache_salt="other"))
        assert events.qsize() == 1
        paused.resume()
    later = [events.get() for _ in range(events.qsize())]
    assert [x.token_id for x in later if isinstance(x, Delta)] == stock(family, tokens(60), 8)
    assert_no_leak(engine)


def test_a_job_that_nobody_reads_waits_for_its_reader_or_for_closing(monkeypatch):
    monkeypatch.setattr(jobs_module, "MAX_UNREAD", 12)
    with engine_for() as engine:
        first, second = submit_together(engine, [Request(tokens(60), 8, logprobs=3)] * 2)
        engine.generate(Request([1], 20))
        assert engine.stats().new_tokens == 3 + 3 + 20
        assert answer(first) == stock("llama", tokens(60), 8)
    assert answer(second) == stock("llama", tokens(60), 8)


def test_a_request_that_cannot_be_admitted_fails_alone(monkeypatch):
    place = Holdings.place
    monkeypatch.setattr(Holdings, "place", lambda self, row: 1 / (row.total != 7) and place(self, row))
    with engine_for() as engine:
        before, bad, after = submit_together(engine, [Request(tokens(count), 5) for count in (60, 7, 62)])
        with pytest.raises(ZeroDivisionError):
            bad.result()
        assert [answer(before), answer(after)] == [stock("llama", tokens(count)) for count in (60, 62)]
        assert_no_leak(engine)


def test_no_cancel_is_lost():
    def stop(event):
        raise asyncio.CancelledError

    with engine_for(max_running=2) as engine:
        engine.submit(Request([1]), stop)
        for turn in range(60):
            jobs = [engine.submit(Request([1, 2])) for _ in range(3)]
            threading.Event().wait(turn * 2e-5)
            for job in jobs:
                job.cancel()
            assert all(isinstance([*job][-1], Failed) for job in jobs)
    assert engine.stats().cancelled == 181


def test_a_burst_that_has_places_is_not_refused():
    with engine_for(max_running=9, max_waiting=1) as engine:
        assert all(answer(job) for job in submit_together(engine, [Request([1], 1)] * 9))


def test_a_request_for_memory_only_never_reaches_the_store(tmp_path):
    secret, shared = [96] * 30, [x % 90 for x in tokens(70)]
    with engine_for(store=tmp_path) as engine:
        engine.generate(Request(shared + secret, 4, store=False))
        assert engine.generate(Request(shared + secret, 1, store=False)).usage.reused_tokens == 99
        engine.flush()
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
        assert engine.generate(Request([*shared, 1], 1)).usage.reused_tokens == 70
        engine.forget()
        assert engine.generate(Request(shared + secret, 1)).usage.reused_tokens == 70
        engine.forget()
        assert engine.generate(Request(shared + secret, 1, store=False)).usage.reused_tokens == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_engine_in_a_forked_child_raises():
    def use():
        for call in (lambda: engine.submit(Request([1], 1)), job.result, engine.forget, engine.stats):
            with pytest.raises(EngineClosed, match="forked"):
                call()
        engine.close()

    with engine_for() as engine:
        job = engine.submit(Request([1], 2))
        child = multiprocessing.get_context("fork").Process(target=use, daemon=True)
        child.start()
        child.join(60)
        assert (child.exitcode, len(answer(job))) == (0, 2)


def test_a_long_prompt_holds_up_neither_answers_nor_a_short_prompt():
    with engine_for(chunk_size=32) as engine:
        long, short = submit_together(engine, [Request(tokens(20_000, 1), 1), Request(tokens(60), 8)])
        assert answer(short) == stock("llama", tokens(60), 8)
        long.cancel()
        with pytest.raises(Cancelled):
            long.result()
        assert engine.generate(Request(tokens(20_000, 1)[:130], 1)).usage.reused_tokens == 129


def test_a_step_of_two_rows_may_want_only_its_last_logits():
    """Gemma 4 has a short cut for that, which suits one row."""
    stock_model, model = models.pair("gemma4_text")
    empty = Sequence(kvfold.Cache(model, "exact").state.settings)
    logits, _ = runnable(model).run([Feed(empty, encode_ids(tokens(count))) for count in (5, 9)], [13])
    models.assert_close(logits[0], models.logits(stock_model, models.prompt(9))[0, -1])


def test_rows_on_both_sides_of_long_rope():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    options = {"original_max_position_embeddings": 32, "max_position_embeddings": 128, "rope_parameters": rope}
    model, prompts = models.build("phi3", **options), [tokens(50)[:count] for count in (10, 30, 50)]
    expected = [models.generate(model, torch.tensor([x]), use_cache=False)[0][0, len(x) :].tolist() for x in prompts]
    with Engine(model, setting="exact", chunk_size=8) as engine:
        assert [answer(job) for job in submit_together(engine, [Request(x, 6) for x in prompts])] == expected
        with pytest.raises(ContextExceeded):
            engine.submit(Request(tokens(129)))
        last = engine.generate(Request(tokens(127))).choices[0]
        assert (len(last.token_ids), last.finish_reason) == (2, "length")


def test_one_bad_request_harms_no_other():
    def trap(module, arguments, output):
        if (arguments[0] == 0).any():
            raise RuntimeError("A fault in the model")
        return output.masked_fill((arguments[0] == 96)[..., None], float("nan"))

    def broken(event):
        raise ValueError

    model, good = models.build("llama"), [x % 95 + 1 for x in tokens(20)]
    model.get_input_embeddings().register_forward_hook(trap)
    with Engine(model, setting="exact") as engine:
        jobs = submit_together(engine, [Request([5, 0], 3), Request([96, 5], 3), Request(good, 3)])
        engine.submit(Request([3, 4]), broken)
        with pytest.raises(RuntimeError, match="A fault"):
            jobs[0].result()
        with pytest.raises(kvfold.UnsupportedModel, match="not numbers"):
            jobs[1].result()
        assert answer(jobs[2]) == stock("llama", good, 3)
    assert (engine.stats().failed, engine.stats().cancelled) == (2, 1)
    assert_no_leak(engine)


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": x} for x in ([], [97], [-1], [1.5], "text", [[1], [2, 3]], [2**70], None)),
        *({"sampling": Sampling(**x)} for x in ({"temperature": float("nan")}, {"top_p": 2}, {"logit_bias": {97: 1}})),
        *({"n": 17}, {"max_new_tokens": -1}, {"logprobs": 21}, {"stop": ["x"]}, {"boundaries": [3]}, {"cache_salt": 1}),
    ],
)
def test_a_wrong_request_is_refused_at_once(fields):
    with engine_for() as engine, pytest.raises(kvfold.InvalidInput):
        engine.submit(Request(**{"prompt": [1, 2]} | fields))


def test_streams_cancelling_a_full_queue_and_closing():
    async def read(job):
        return [event async for event in job]

    engine = engine_for(chunk_size=32, max_running=1, max_waiting=1)
    events = asyncio.run(read(engine.submit(Request(tokens(60), 2))))
    assert [type(event) for event in events] == [Started, Progress, Delta, Delta, Finished]
    endless = iter(engine.submit(Request([1])))
    next(endless)
    queued = engine.submit(Request(tokens(60), 8))
    with pytest.raises(QueueFull):
        engine.submit(Request([1]))
    endless.close()
    assert answer(queued) == stock("llama", tokens(60), 8)
    late = engine.submit(Request([2]))
    engine.close(0)
    with pytest.raises(Cancelled):
        late.result()
    with pytest.raises(EngineClosed):
        engine.submit(Request([1]))
    assert_no_leak(engine)
