"""The engine's thread: rows join and leave between any two steps, and give way to each other when memory is short."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from traceback import format_exception
from typing import Any

import torch
from torch import Tensor

from kvfold.cache.sequence import TOKEN_BYTES, Sequence
from kvfold.errors import KVFoldError, OutOfPages, UnsupportedModel
from kvfold.hf.attaching.runner import Runner
from kvfold.runtime.feed import Feed
from kvfold.runtime.prefixes import PrefixCache
from kvfold.runtime.sampler import likeliest
from kvfold.serving.drafts import STEP_TOKENS, least_chance
from kvfold.serving.job import Job
from kvfold.serving.memory import Holdings
from kvfold.serving.places import Places
from kvfold.serving.replays import Replay
from kvfold.serving.requests import (
    Cancelled,
    Delta,
    EngineClosed,
    EngineStats,
    Failed,
    Finished,
    Progress,
    PromptScores,
    Started,
    TooLarge,
    Usage,
)
from kvfold.serving.rows import Row, Work

_NO_ROOM = (OutOfPages, torch.OutOfMemoryError)


class Scheduler:
    """Other threads only put into `inbox`, add to `open`, set `is_closing`, and read."""

    def __init__(
        self, runner: Runner, prefixes: PrefixCache, limit: int, max_running: int, chunk_size: int, draft: bool
    ) -> None:
        # A request's first row; a job that was cancelled, paused or resumed; or None, which only wakes the thread.
        self.inbox: SimpleQueue[Row | Job | None] = SimpleQueue()
        self.wake = partial(self.inbox.put, None)  # no method, whose cycle would keep the model after the engine
        self.open: dict[Job, Work] = {}
        self.is_closing = False
        self.counts = EngineStats(max_bytes=limit)
        self.places = Places(max_running)
        self.memory = Holdings(runner, prefixes, limit, self.places, self.wake)
        self._runner, self._chunk_size, self._turns = runner, chunk_size, 0
        # A policy acts after each token, and PyTorch rounds fitted latents by the shape of a step.
        self._may_draft = draft and not runner.settings.compressed and runner.settings.projections is None

    def serve(self) -> None:
        is_busy = False
        torch.set_grad_enabled(False)  # for this thread alone
        try:
            while not self.is_closing or self.open:
                self._take_messages(waits=not is_busy)
                try:
                    is_busy = self._turn()
                except Exception as error:  # a fault of kvfold's own, which no one row can be blamed for
                    for work in {row.work for row in self.places.running}:
                        self._fail(work, error)
                    is_busy = True
        finally:
            self.is_closing = True
            for work in list(self.open.values()):
                self._fail(work, EngineClosed("The engine's thread has ended."))
            self.memory.close()

    def _take_messages(self, waits: bool) -> None:
        for _ in range(max(self.inbox.qsize(), waits)):
            if isinstance(message := self.inbox.get(), Row):
                self.places.add([message] if message.work.job in self.open else [])
            elif message is not None and (work := self.open.get(message)):
                if message.is_cancelled:
                    self._fail(work, Cancelled("The request was cancelled."))
                elif message.is_paused:
                    self.places.pause(work)
                else:
                    self.places.resume(work)

    def _turn(self) -> bool:
        """Returns False if nothing can happen before a message comes."""
        self.places.has_changed = False
        self._turns += 1
        self._admit()
        running = self.places.running
        for row in [row for row in running if row.awaits_grammar and row.sequence is not None]:
            self._for_row(self._ask_grammar, row)
        if replaying := [row for row in running if row.sequence is not None and row.sequence.pending]:
            self._for_row(self._replay, self._in_turns(replaying, lambda row: row.length)[0])
        feeds = self._choose_feeds()
        # Long RoPE picks one set of frequencies for a whole pass.
        for is_long in {row.is_long for row in feeds}:
            self._step({row: feeds.pop(row) for row in list(feeds) if row.is_long == is_long})
            self.places.has_changed = True
        self.memory.trim()
        return bool(replaying) or self.places.has_changed

    def _for_row(self, action: Callable[..., object], row: Row, *arguments: Any) -> None:
        """A failure ends this row's request, and no other."""
        try:
            if row.work.job in self.open:
                action(row, *arguments)
        except Exception as error:
            self._fail(row.work, error)

    def _admit(self) -> None:
        self.places.fill()
        for row in [row for row in self.places.running if row.sequence is None]:
            if row in self.places.running:
                self._for_row(self._begin, row)

    def _begin(self, row: Row) -> None:
        running, work = self.places.running, row.work
        if not self.memory.place(row):
            for later in reversed(running[running.index(row) :]):
                if later.sequence is None:
                    self.places.put_back(later, lacks_memory=later is row)
        elif row.sequence is not None:
            if work.usage is None:
                work.usage = Usage(len(row.request.prompt), row.length)
                self.counts.prompt_tokens += work.usage.prompt_tokens
                self.counts.reused_tokens += work.usage.reused_tokens
                work.job.emit(Started(work.usage))
            if row.length == row.total:
                self._deliver(row, row.cut_short())

    def _in_turns(self, rows: list[Row], cost: Callable[[Row], int]) -> list[Row]:
        """The oldest and the cheapest go first in turns, so that no long prompt holds up a short one or starves."""
        return sorted(rows, key=cost) if self._turns % 2 else rows

    def _choose_feeds(self) -> dict[Row, Feed]:
        """Of every row that decodes, and of as many that read as keep the step short.

        A chunk is never cut to fit, since in a lossy setting an answer would then depend on the other requests.
        """
        ready = [x for x in self.places.running if x.sequence and not (x.awaits_grammar or x.sequence.pending)]
        reading = [row for row in ready if row.length < row.prompted]
        if self._may_draft and not reading and (feeds := self._drafting_feeds(ready)):
            return feeds
        feeds = self._feeds_of([row for row in ready if row not in reading] if reading else ready)
        room, is_first = self._chunk_size * 3 // 2, True
        for row in self._in_turns(reading, lambda row: row.prompted - row.length):
            try:
                feed = row.next_feed(self._chunk_size) if row.sequence is not None else None
            except Exception as error:
                feed = None
                self._fail(row.work, error)
            if feed is not None:
                # With `echo`, each token has logits for the whole vocabulary.
                cost = len(feed.ids) // TOKEN_BYTES * (1 if row.work.scores is None else 3)
                if cost <= max(room, 1) or is_first:
                    feeds[row], room, is_first = feed, room - cost, False
        return feeds

    def _drafting_feeds(self, rows: list[Row]) -> dict[Row, Feed]:
        """Empty if drafts would not pay, or might change an answer: only native kernels ignore a step's shape."""
        feeds, room = dict[Row, Feed](), STEP_TOKENS - len(rows)
        for row in rows if (chance := least_chance(len(rows))) < 1 else ():
            feeds[row] = row.drafting_feed(room, chance)
            room -= len(row.drafts)
        has_drafts = room < STEP_TOKENS - len(rows)
        return {} if has_drafts and not self._runner.is_native else feeds

    def _step(self, feeds: dict[Row, Feed]) -> None:
        """Makes room until the step succeeds, for the rows that are left. It empties `feeds`, which hold pages."""
        while rows := [row for row in feeds if row.sequence is not None and row in self.places.running]:
            try:
                logits, places = self._run(rows, [feeds[row] for row in rows])
                feeds.clear()
                break
            except _NO_ROOM as error:
                failure: Exception = _too_large(error, self.memory.limit)
            except Exception as error:
                failure = _bare(error)
            feeds.clear()
            if any(row.drafts for row in rows):
                pass  # they are the first thing to give up
            elif isinstance(failure, TooLarge):
                self._make_room(failure)
            elif len(rows) == 1:
                self._fail(rows[0].work, failure)
            else:  # one by one, so that only the row at fault fails
                for row in rows:
                    self._step(self._feeds_of([row]))
                return
            feeds |= self._feeds_of(rows)
        else:
            return
        self.counts.steps += 1
        best = likeliest(logits)
        for row, place in places.items():
            if row.sequence is not None:
                self._for_row(self._check_drafts if row.drafts else self._settle, row, logits, place, best)

    def _feeds_of(self, rows: list[Row]) -> dict[Row, Feed]:
        return {row: row.next_feed(self._chunk_size) for row in rows if row.sequence is not None}

    def _run(self, rows: list[Row], feeds: list[Feed]) -> tuple[Tensor, dict[Row, range]]:
        """Moves the rows on. Returns logits, and which of them are each row's."""
        wanted, places, stop = list[int](), {}, 0
        for row, feed in zip(rows, feeds, strict=True):
            start, stop, first = stop, stop + len(feed.ids) // TOKEN_BYTES, len(wanted)
            if row.drafts or row.work.scores is not None:
                wanted += range(start, stop)
            elif len(feed.sequence.ids) + len(feed.ids) == len(row.ids):
                wanted.append(stop - 1)
            places[row] = range(first, len(wanted))
        self.memory.reserve(feeds)
        logits, sequences = self._runner.run(feeds, wanted or [stop - 1])
        logits = logits.float()
        for row, sequence in zip(rows, sequences, strict=True):
            row.sequence = _apart(sequence) if sequence.recurrent and not row.drafts else sequence
        return logits, places

    def _check_drafts(self, row: Row, logits: Tensor, place: range, best: list[int | None]) -> None:
        """Chooses each token as it would with no drafts, and goes on for as long as that is the one that was fed."""
        assert row.sequence is not None
        deltas, drafts, row.drafts = list[Delta](), row.drafts, []
        self.counts.drafted_tokens += len(drafts)
        for index, draft in zip(place, [*drafts, None], strict=True):
            row.choose(logits, index, _checked(best[index]))
            if not row.has_mask(self.wake):
                break
            deltas.append(delta := row.report())
            if delta.token_id != draft or delta.finish_reason is not None:
                break
            self.counts.accepted_tokens += 1
        row.sequence = _apart(row.sequence.crop(row.total - 1))
        for delta in deltas:
            self._deliver(row, delta)

    def _settle(self, row: Row, logits: Tensor, place: range, best: list[int | None]) -> None:
        """Lets the policies act on the row's step. A replay takes turns of its own, and the logits wait for it."""
        while row.sequence is not None and row.sequence.pending:
            if row.sequence.pending.replayed:
                row.logits = logits[place.start : place.stop].clone()
                return
            try:
                self.memory.reserve([])
                row.sequence = self._runner.compress(row.sequence, lambda: None)
                break
            except _NO_ROOM as error:
                failure = _too_large(error, self.memory.limit)
            self._make_room(failure)
        if row.sequence is not None:
            self._advance(row, logits, place, best)

    def _replay(self, row: Row) -> None:
        assert row.sequence is not None
        row.replay, failure = row.replay or Replay(self._runner.compress, row.sequence), None
        try:
            self.memory.reserve([])
            if (compressed := row.replay.advance()) is None:
                return
        except _NO_ROOM as error:
            failure = _too_large(error, self.memory.limit)
        row.replay.abandon()
        row.replay = None
        if failure is not None:
            self._make_room(failure)
        elif (logits := row.logits) is not None:
            row.sequence, row.logits = compressed, None
            self._advance(row, logits, range(len(logits)), likeliest(logits))

    def _advance(self, row: Row, logits: Tensor, place: range, best: list[int | None]) -> None:
        work, length = row.work, row.length
        if length in row.stops:
            self.memory.keep(row)
        for index in place:
            _checked(best[index])
        if work.scores is not None and (scores := row.score(logits[place.start : place.stop])):
            work.job.emit(PromptScores(scores))
        if length < row.total:
            if length < len(row.request.prompt) and not work.new_tokens:
                work.job.emit(Progress(length))
        elif row.request.max_new_tokens == 0:
            self._deliver(row, row.cut_short())
        else:
            row.choose(logits, place[-1], _checked(best[place[-1]]))
            if not row.awaits_grammar:
                self._deliver(row, row.report())

    def _ask_grammar(self, row: Row) -> None:
        """A row stays out of the steps until its grammar has the next mask, and has said whether it is complete."""
        if row.has_mask(self.wake) and row.unreported:
            self._deliver(row, row.report())

    def _deliver(self, row: Row, delta: Delta) -> None:
        work = row.work
        self.counts.new_tokens += delta.token_id is not None
        work.job.emit(delta)
        if work.unborn:
            self.places.add(reversed(work.unborn), is_urgent=True)
            work.unborn = []
        if delta.finish_reason is not None:
            usage = work.usage or Usage(len(row.request.prompt), 0)
            sequence = row.sequence or Sequence(self._runner.settings)
            stats = self._runner.stats(sequence, usage.reused_tokens) if row.request.cache_stats else None
            del sequence
            if row.request.share_all:
                self.memory.keep(row)
            self.places.leave(row)
            row.reset()
            work.unfinished -= 1
            if not work.unfinished:
                self.counts.finished += 1
                self._end(work, Finished(usage._replace(new_tokens=work.new_tokens), stats))
        elif row.has_crossed_switch:
            row.reset()
            self.places.has_changed = True

    def _make_room(self, failure: TooLarge) -> None:
        """What no running row needs goes first, and then the newest rows. The last stops only when it has all."""
        memory, places = self.memory, self.places
        if memory.free_some():
            return
        if places.parked:
            self.counts.preemptions += 1
            places.parked.pop().reset()
            return
        row = places.least_entitled()
        if len(places.running) > 1:
            self.counts.preemptions += row.length > 0
            if row.request.share_all:
                memory.keep(row, saves=False)  # it resumes from there, unless the others need those pages too
            row.reset()
            places.put_back(row, lacks_memory=True)
        elif row.sequence and (state := row.sequence.recurrent) and (state.regular or state.turn):
            row.sequence = row.sequence._replace(recurrent=state._replace(regular=(), turn=()))
        elif memory.disk is None or not memory.disk.settle():
            if row.total > len(row.request.prompt):
                self._deliver(row, row.cut_short())
            else:
                self._fail(row.work, failure)

    def _fail(self, work: Work, error: Exception) -> None:
        if work.job not in self.open:
            return
        is_cancelled, error = isinstance(error, Cancelled), _bare(error)
        for row in self.places.remove(work):
            if is_cancelled and row.request.share_all:
                with suppress(Exception):  # it only saves time later
                    self.memory.keep(row)
            row.reset()
        self.counts.cancelled += is_cancelled
        self.counts.failed += not is_cancelled
        self._end(work, Failed(error))

    def _end(self, work: Work, event: Finished | Failed) -> None:
        work.unborn = []
        self.places.resume(work)
        self.memory.trim()
        del self.open[work.job]
        work.job.emit(event)


def _checked(best: int | None) -> int:
    if best is None:
        raise UnsupportedModel("The model's logits are not numbers. Try a wider dtype, such as bfloat16.")
    return best


def _too_large(error: Exception, limit: int) -> TooLarge:
    if isinstance(error, torch.OutOfMemoryError) or error.__cause__ is not None:
        return TooLarge("The device ran out of memory. Shorten the prompt, or use a smaller format.")
    return TooLarge.for_limit(limit)


def _apart(sequence: Sequence) -> Sequence:
    """A snapshot of recurrent state would keep that of its whole step alive."""
    state = sequence.recurrent
    if state is not None and any(snapshot is state.now for snapshot in (*state.regular[-1:], *state.turn)):
        return sequence._replace(recurrent=state.alone())
    return sequence


def _bare(error: Exception) -> Exception:
    """Without its traceback, whose frames hold pages. An unexpected one is logged first."""
    if error.__traceback__ is not None and not isinstance(error, KVFoldError):
        logging.getLogger(__name__).error("A step failed unexpectedly.\n%s", "".join(format_exception(error)))
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
