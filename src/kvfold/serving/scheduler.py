"""The engine's thread: rows join and leave between any two steps, and give way to each other when memory is short."""

import logging
import sys
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from traceback import format_exception
from typing import TypeVar

import torch
from torch import Tensor

from kvfold.cache.sequence import TOKEN_BYTES, Sequence
from kvfold.errors import KVFoldError, OutOfPages, UnsupportedModel
from kvfold.hf.attaching.runner import Runner
from kvfold.runtime.sampler import likeliest
from kvfold.serving.disk import Disk
from kvfold.serving.memory import Holdings
from kvfold.serving.requests import (
    Cancelled,
    Delta,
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

Result = TypeVar("Result")

_CANCELLED = "The request was cancelled."
_NO_ROOM = (OutOfPages, torch.OutOfMemoryError)


def too_large(limit: int) -> TooLarge:
    if limit == sys.maxsize:
        return TooLarge("The device ran out of memory. Shorten the prompt, or use a smaller format.")
    return TooLarge(
        f"The request does not fit in memory even alone, and max_bytes is {limit:,}. "
        "Raise it, shorten the request, or use a smaller format."
    )


class Scheduler:
    """Other threads only put into `inbox`, add to `open`, set `is_closing`, and read."""

    def __init__(self, runner: Runner, disk: Disk | None, limit: int, max_running: int, chunk_size: int) -> None:
        self.inbox: SimpleQueue[Row | None] = SimpleQueue()  # None only wakes it
        self.open: set[Work] = set()
        self.is_closing = False
        self.counts = EngineStats(max_bytes=limit)
        self.running: list[Row] = []  # oldest first, as is the queue
        self.memory = Holdings(runner, disk, limit, self.running, self.wake)
        self._runner, self._max_running, self._chunk_size = runner, max_running, chunk_size
        self._waiting: deque[Row] = deque()
        self._is_full = False  # then no row joins until one has left

    def wake(self) -> None:
        self.inbox.put(None)

    @torch.no_grad()
    def serve(self) -> None:
        is_busy = False
        while not self.is_closing or self.open:
            try:
                self._take_messages(waits=not is_busy)
                is_busy = self._turn()
            except Exception as error:  # a fault of kvfold's own, which must leave no caller waiting
                for work in {row.work for row in (*self.running, *self._waiting)}:
                    self._fail(work, error)
        self.memory.idle.clear()
        if self.memory.disk is not None:
            self.memory.disk.close()

    def _take_messages(self, waits: bool) -> None:
        has_news = waits or not self.inbox.empty()
        while waits or not self.inbox.empty():
            message, waits = self.inbox.get(), False
            if message is not None:
                self._waiting.append(message)
        for work in {row.work for row in (*self.running, *self._waiting) if has_news and row.work.job.is_cancelled}:
            self._fail(work, Cancelled(_CANCELLED))

    def _turn(self) -> bool:
        """Returns False if nothing can happen before a message comes."""
        self._admit()
        rows = self._choose_rows()
        # Long RoPE picks one set of frequencies for a whole pass.
        for side in [[row for row in rows if row.is_long == x] for x in {row.is_long for row in rows}]:
            self._step(side)
        self.memory.trim()
        return bool(rows or (self._waiting and not self.running))

    def _admit(self) -> None:
        while self._waiting and len(self.running) < self._max_running and not (self._is_full and self.running):
            self.running.append(self._waiting.popleft())
        for row in [row for row in self.running if row.sequence is None]:
            if not self.memory.place(row):
                for later in reversed(self.running[self.running.index(row) :]):
                    if later.sequence is None:
                        self._send_back(later)
                return
            if row.sequence is not None and row.work.usage is None:
                row.work.usage = usage = Usage(len(row.request.prompt), row.length)
                self.counts.prompt_tokens += usage.prompt_tokens
                self.counts.reused_tokens += usage.reused_tokens
                row.work.job.emit(Started(usage))
            if row.length == row.total:
                self._deliver(row, Delta(row.choice, None, "", None, "length"))

    def _choose_rows(self) -> list[Row]:
        """Every row that decodes, and as many that read as keep the step short.

        A chunk is never cut to fit, since in a lossy setting an answer would then depend on the other requests.
        """
        reading = [row for row in self.running if row.sequence and row.length < row.prompted]
        if self.counts.steps % 2:  # in turns with the oldest, so that no long prompt holds up a short one or starves
            reading.sort(key=lambda row: row.prompted - row.length)
        room, left_out = self._chunk_size * 3 // 2, set()
        for row in reading:
            count = len(row.next_feed(self._chunk_size).ids) // TOKEN_BYTES
            if count > max(room, 1) and row is not reading[0]:
                left_out.add(row)
            else:
                room -= count
        return [row for row in self.running if row.sequence and row not in left_out]

    def _step(self, rows: list[Row]) -> None:
        if (outcome := self._despite_pressure(rows, self._run)) is None:
            return
        logits, places = outcome
        self.counts.steps += 1
        best = likeliest(logits)
        for row, place in places.items():
            if row.sequence is not None and row.sequence.pending:
                self._despite_pressure([row], self._compress)
            if row.sequence is not None:
                try:
                    self._advance(row, logits, place, best)
                except Exception as error:
                    self._fail(row.work, error)

    def _despite_pressure(self, rows: list[Row], action: Callable[[list[Row]], Result]) -> Result | None:
        """Makes room until the action succeeds, for the rows that are left. It is None if they were dealt with."""
        while rows := [row for row in rows if row.sequence is not None]:
            failure = None
            try:
                return action(rows)
            except _NO_ROOM:
                pass  # the traceback holds pages until this block ends
            except Exception as error:
                failure = _bare(error)
            if failure is None:
                self._make_room()
            elif len(rows) == 1:
                self._fail(rows[0].work, failure)
            else:  # one by one, so that only the row at fault fails
                for row in rows:
                    self._step([row])
                break
        return None

    def _run(self, rows: list[Row]) -> tuple[Tensor, dict[Row, range]]:
        """Moves the rows on. Returns logits, and which of them are each row's."""
        feeds, wanted, places, stop = [row.next_feed(self._chunk_size) for row in rows], list[int](), {}, 0
        for row, feed in zip(rows, feeds, strict=True):
            start, stop, first = stop, stop + len(feed.ids) // TOKEN_BYTES, len(wanted)
            if row.work.scores is not None:
                wanted += range(start, stop)
            elif len(feed.sequence.ids) + len(feed.ids) == len(row.ids):
                wanted.append(stop - 1)
            places[row] = range(first, len(wanted))
        self.memory.reserve(feeds)
        logits, sequences = self._runner.run(feeds, wanted or [stop - 1])
        logits = logits.float()
        for row, sequence in zip(rows, sequences, strict=True):
            row.sequence = _apart(sequence) if sequence.recurrent else sequence
        return logits, places

    def _compress(self, rows: list[Row]) -> None:
        def stop_if_cancelled() -> None:
            if row.work.job.is_cancelled:
                raise Cancelled(_CANCELLED)

        [row] = rows
        assert row.sequence is not None
        self.memory.reserve([])
        row.sequence = self._runner.compress(row.sequence, stop_if_cancelled)

    def _advance(self, row: Row, logits: Tensor, place: range, best: list[int | None]) -> None:
        work, length = row.work, row.length
        if length in row.stops:
            self.memory.keep(row)
        if None in best[place.start : place.stop]:
            raise UnsupportedModel("The model's logits are not numbers. Try a wider dtype, such as bfloat16.")
        if work.scores is not None and (scores := row.score(logits[place.start : place.stop])):
            work.job.emit(PromptScores(scores))
        if length < row.total:
            if length < len(row.request.prompt) and not work.new_tokens:
                work.job.emit(Progress(length))
            return
        self._deliver(row, row.generate(logits, place[-1], best[place[-1]] or 0))

    def _deliver(self, row: Row, delta: Delta) -> None:
        work = row.work
        self.counts.new_tokens += delta.token_id is not None
        work.job.emit(delta)
        if work.unborn:
            self._waiting.extendleft(reversed(work.unborn))
            work.unborn = []
        if delta.finish_reason is not None:
            assert row.sequence is not None
            assert work.usage is not None
            stats = self._runner.stats(row.sequence, work.usage.reused_tokens) if row.request.cache_stats else None
            self._leave(row)
            work.unfinished -= 1
            if not work.unfinished:
                self.counts.finished += 1
                self._end(work, Finished(work.usage._replace(new_tokens=work.new_tokens), stats))
        elif row.has_crossed_switch:
            row.reset()

    def _make_room(self) -> None:
        """Idle prefixes go first, and then the newest rows. The oldest fails only when it has all the memory."""
        memory, row = self.memory, self.running[-1]
        if memory.free_some():
            return
        if len(self.running) > 1:
            self.counts.preemptions += row.length > 0
            if row.request.share_all:
                memory.keep(row, saves=False)  # it resumes from there, unless the others need those pages too
            self._send_back(row)
        elif row.sequence and (state := row.sequence.recurrent) and (state.regular or state.turn):
            row.sequence = row.sequence._replace(recurrent=state._replace(regular=(), turn=()))
        elif memory.disk is None or not memory.disk.settle():
            row.sequence = None
            self._fail(row.work, too_large(memory.limit))

    def _send_back(self, row: Row) -> None:
        self.running.remove(row)
        row.reset()
        self._waiting.appendleft(row)
        self._is_full = True

    def _leave(self, row: Row, keeps: bool = True) -> None:
        if keeps and row.request.share_all:
            self.memory.keep(row)
        self.running.remove(row)
        row.reset()
        self._is_full = False

    def _fail(self, work: Work, error: Exception) -> None:
        is_cancelled = isinstance(error, Cancelled)
        for row in [row for row in self.running if row.work is work]:
            self._leave(row, keeps=is_cancelled)
        self._waiting = deque(row for row in self._waiting if row.work is not work)
        self._is_full = False  # it may have been the one that found no room
        self.counts.cancelled += is_cancelled
        self.counts.failed += not is_cancelled
        self._end(work, Failed(_bare(error)))

    def _end(self, work: Work, event: Finished | Failed) -> None:
        work.unborn = []
        self.memory.trim()
        self.open.discard(work)
        work.job.emit(event)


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
