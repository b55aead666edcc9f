"""The engine: any number of requests on one model, in shared steps and over one cache."""

import atexit
import itertools
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Self

from torch import nn

from kvfold.cache.sequence import encode_ids
from kvfold.checks import whole_number
from kvfold.hf.attaching.runner import Runner
from kvfold.hf.caching.prefix_store import PrefixStore, prefix_cache
from kvfold.hf.model import input_device
from kvfold.runtime.sampler import Sampler
from kvfold.serving.checks import checked
from kvfold.serving.grammar import GrammarCompiler
from kvfold.serving.job import Job, refuse_fork
from kvfold.serving.keys import Keys
from kvfold.serving.memory import default_limit
from kvfold.serving.requests import EngineClosed, EngineStats, Event, Logprob, QueueFull, Request, Result, TooLarge
from kvfold.serving.rows import Row, Work
from kvfold.serving.scheduler import Scheduler
from kvfold.setting import Setting
from kvfold.sizes import parse_size
from kvfold.text.stream import TextStream


class Engine:
    """Runs the model in a thread of its own until `close`. The model must not change meanwhile.

    Every method may be called from any thread.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any = None,
        setting: str | Setting = "int8",
        store: str | os.PathLike[str] | PrefixStore | None = None,
        max_bytes: int | str | None = None,
        *,
        max_running: int = 64,
        max_waiting: int = 1024,
        chunk_size: int = 512,
        draft: bool = True,
    ) -> None:
        sizes = whole_number("max_running", max_running, 1), whole_number("chunk_size", chunk_size, 1)
        self._max_waiting, self._tokenizer = whole_number("max_waiting", max_waiting, 1), tokenizer
        self._runner = runner = Runner(model, setting, tokenizer)
        limit = default_limit(input_device(runner.model)) if max_bytes is None else parse_size(max_bytes, "max_bytes")
        store = store if isinstance(store, PrefixStore | None) else PrefixStore(store)
        self._prefixes = prefix_cache(runner.model, runner.settings, store, limit)
        self._keys = Keys(runner, store is not None)
        self.context_length = runner.context
        self._grammars = GrammarCompiler(tokenizer, runner.vocabulary, runner.end_tokens)
        self._scheduler, self._lock = Scheduler(runner, self._prefixes, limit, *sizes, bool(draft)), threading.Lock()
        self._owner, self._numbers = os.getpid(), itertools.count()
        self._thread = threading.Thread(target=self._scheduler.serve, name="kvfold-engine", daemon=True)
        self._thread.start()
        atexit.register(self._abort)  # a thread that is in native code while Python ends can crash it

    def submit(
        self, request: Request, on_event: Callable[[Event], object] | None = None, group: Hashable = None
    ) -> Job:
        """Returns at once, or raises if the request is wrong or cannot be taken. `on_event` has to be quick.

        Requests with the same `group` count as one, in their share of a step and towards `max_waiting`.
        """
        runner, scheduler, group = self._runner, self._scheduler, object() if group is None else group
        self._check_open(group)
        request = checked(request, runner.vocabulary, runner.context, self._tokenizer is not None)
        if runner.least_bytes(len(request.prompt)) > scheduler.memory.limit:
            raise TooLarge.for_limit(scheduler.memory.limit)
        grammar = self._grammars.compile(request)
        media = runner.media(request.prompt, request.model_inputs)
        ids = encode_ids(request.prompt if media is None else media.ids[0])
        work = Work(
            Job(request, on_event, scheduler.inbox.put),
            group,
            next(self._numbers),
            ids,
            media,
            self._keys,
            self._keys.hooks(),
            unfinished=request.n,
        )
        work.scores = [Logprob(int(request.prompt[0]), None)] if request.echo else None
        ends = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else runner.end_tokens)
        rows = []
        for choice in range(request.n):
            own, text = grammar and grammar.copy(), None
            controls = runner.generation_config, ends, request.min_new_tokens, own.mask if own else None
            sampler = Sampler(request.sampling, request.prompt, choice, *controls)
            if self._tokenizer is not None:
                options = request.stop, request.skip_special_tokens, request.reasoning
                text = TextStream(self._tokenizer, request.prompt, *options)
            rows.append(Row(work, choice, self._prefixes, sampler, own, text, ends))
        work.unborn = rows[1:]
        with self._lock:
            self._check_open(group)
            scheduler.open[work.job] = work
            scheduler.inbox.put(rows[0])
        return work.job

    def generate(self, request: Request) -> Result:
        """Waits for the whole answer."""
        return self.submit(request).result()

    def stats(self) -> EngineStats:
        refuse_fork(self._owner)
        scheduler = self._scheduler
        running = len({row.work for row in scheduler.places.running.copy() if row.sequence is not None})
        waiting, memory = max(len(scheduler.open) - running, 0), scheduler.memory
        now = {"running": running, "waiting": waiting, "used_bytes": memory.used, "prefixes": len(self._prefixes)}
        return replace(scheduler.counts, **now)

    def forget(self) -> None:
        """Drops the idle prefixes from memory, once the store has them."""
        self.flush()
        self._prefixes.clear()

    def flush(self) -> None:
        """Waits until the store has all that the finished requests left for it."""
        refuse_fork(self._owner)
        if (disk := self._scheduler.memory.disk) is not None:
            disk.flush()

    def close(self, timeout: float | None = None) -> None:
        """Takes no more requests, lets the others finish for `timeout` seconds, cancels the rest, and saves."""
        if os.getpid() != self._owner:
            return
        with self._lock:
            self._scheduler.is_closing = True
        for job in self._scheduler.open.copy():
            job.drain()
        self._scheduler.wake()
        if threading.current_thread() is not self._thread:
            try:
                self._thread.join(timeout)
            finally:
                for job in self._scheduler.open.copy():
                    job.cancel()
            self._thread.join()
            self._grammars.close()
            atexit.unregister(self._abort)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(None if kind is None else 0)

    def _abort(self) -> None:
        self.close(0)

    def _check_open(self, group: Hashable) -> None:
        refuse_fork(self._owner)
        scheduler, places = self._scheduler, self._scheduler.places
        if scheduler.is_closing:
            raise EngineClosed("The engine is closed, and takes no more requests.")
        if len(scheduler.open) < self._max_waiting:
            return
        groups = {work.group for work in scheduler.open.copy().values()}
        # One that has only just come, and will have a place in the next step, is not waiting.
        served = len({row.work.group for row in places.running.copy()}) if places.short_of_memory else places.count
        if group not in groups and len(groups) - served >= self._max_waiting:
            raise QueueFull(f"{self._max_waiting:,} requests are waiting already. Try again later.")
