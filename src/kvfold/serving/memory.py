"""What the engine holds within its byte limit: which prefixes it keeps, and where a row starts from."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from kvfold.cache.bundling import bundling_bytes
from kvfold.cache.sequence import TOKEN_BYTES, Sequence, total_bytes, unpaged_parts
from kvfold.cache.sharing import needs_state, shared_tokens
from kvfold.errors import OutOfPages
from kvfold.formats import PAGE_TOKENS
from kvfold.hf.attaching.runner import Runner
from kvfold.runtime.feed import Feed
from kvfold.runtime.prefixes import Match, PrefixCache
from kvfold.serving.disk import Disk
from kvfold.serving.places import Places
from kvfold.serving.rows import Row

_LOADS = 3  # for one row, since the others may take the room that was made for it
_WORTH_WAITING = 32  # tokens that a row must gain by waiting for another to read them


def default_limit(device: torch.device) -> int:
    """A quarter of the device's memory, or of the container's."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1]) // 4
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // 4


class Holdings:
    def __init__(
        self, runner: Runner, prefixes: PrefixCache, limit: int, places: Places, wake: Callable[[], None]
    ) -> None:
        self.idle, self.limit = prefixes, limit
        self.disk = None if prefixes.files is None else Disk(prefixes, prefixes.files)
        self._settings, self._likely_bytes = runner.settings, runner.likely_bytes
        self._running, self._parked, self._wake = places.running, places.parked, wake
        self._budget = self._settings.pools.budget
        self._budget.limit = limit

    @property
    def used(self) -> int:
        return self._budget.used + self._unpaged()

    def reserve(self, feeds: list[Feed]) -> None:
        """The pools refuse pages past their limit. This lowers it by all else that is held, or will be after a step."""
        if self._settings.sparse is not None and (room := sum(map(self._bundling_bytes, feeds))):
            self.trim(room)  # a step would not fail for want of it, but go on without clusters
        rule, needed = self._settings.snapshots, self._unpaged()
        if rule.row_bytes:
            counts = (len(feed.ids) // TOKEN_BYTES for feed in feeds)
            needed += rule.row_bytes * sum(1 + min(-(-(x - 1) // rule.interval), rule.capacity(1) - 1) for x in counts)
            needed += rule.row_bytes * sum(feed.drafting.most or 0 for feed in feeds)
            if len(feeds) > 1:  # a state that becomes a checkpoint is copied out of its step
                needed += rule.row_bytes * sum(_ends_at_checkpoint(feed, rule.interval) for feed in feeds)
        self._budget.limit = max(self.limit - needed, 0)
        if needed and self._budget.used + needed > self.limit:
            raise OutOfPages

    def free_some(self) -> bool:
        """Drops the oldest idle prefix, or else what waits to be written. Returns whether there was any."""
        if (dropped := self.idle.drop_oldest()) is None:
            return self.disk is not None and self.disk.give_up()
        if self.disk is not None:
            self.disk.give_up(dropped.ids)
        return True

    def trim(self, room: int = 0) -> None:
        while self.used + room > self.limit and self.free_some():
            pass

    def close(self) -> None:
        self.idle.clear()
        if self.disk is not None:
            self.disk.close()

    def keep(self, row: Row, saves: bool = True) -> None:
        """Offers the row's sequence to later prompts."""
        is_compressed, is_stop = bool(self._settings.compressed), row.length in row.boundaries
        if row.sequence is None or (is_compressed and not is_stop and row.length < row.prompted):
            return
        if state := row.sequence.recurrent:  # what it shares with its step is copied
            self.trim(sum(x.is_shared for x in state.snapshots.values()) * self._settings.snapshots.row_bytes)
        if row.work.keys.hooks() != row.work.hooks or not (kept := self.idle.keep(row.key, row.sequence, is_stop)):
            return
        row.sequence = kept
        if self.disk is not None and row.key.stored and saves and (is_stop or not is_compressed):
            self.disk.save(row.key, kept, row.request.documents)

    def place(self, row: Row) -> bool:
        """Gives the row its first sequence, or leaves it waiting for one. Returns False if there is no room for it."""
        if row.loading is not None and not row.loading.done():
            return True
        if row.leader is not None and row.leader.shareable < row.awaited and row.leader in self._running:
            return True
        row.leader, tokens = None, row.reusable
        peers = [other for other in self._running if other.key.memory == row.key.memory and other is not row]
        live = [] if self._settings.compressed else [other.sequence for other in peers if other.sequence]
        stored = row.loading.result() if row.loading else Match()
        match = self.idle.match(row.key, tokens, row.shortest, live)
        is_loaded = stored is not None and stored.length > match.length
        if stored is not None:
            match = Match((stored if is_loaded else match).sequence, max(stored.known, match.known))
        if self._follow(row, match.length):
            return True
        row.claimed = self._likely_bytes(row.total - match.length)
        if not self._has_room(row, match.sequence):
            return False
        is_due = not row.loads or (stored is None and row.loads < _LOADS)
        if self.disk is not None and is_due and self.idle.may_load(row.key, tokens, row.shortest, match):
            if stored is None:  # only now is it known that the store has something worth the idle prefixes
                self.trim(self._likely_bytes(len(tokens)))
                self._budget.limit = max(self.limit - self._unpaged(), 0)
            row.loading, row.loads = (
                self.disk.load(row.key, tokens, row.shortest, match.length, self._wake),
                row.loads + 1,
            )
            return True
        if needs_state(self._settings):
            # Under a policy, only a prompt that has been compressed as a whole shows the need for a shorter document.
            older = [x for x in peers if x.sequence or not self._settings.compressed]
            match = match._replace(known=max([match.known, *(shared_tokens(x.tokens, tokens) for x in older)]))
        if is_loaded and match.sequence is not None:  # only its pages have been counted so far
            self.trim(sum(unpaged_parts([match.sequence]).values()))
        row.loading = None
        row.begin(match)
        if is_loaded or match.length in row.boundaries:  # the store may lack it, or the names of its documents
            self.keep(row, saves=match.length in row.boundaries)
        return True

    def _bundling_bytes(self, feed: Feed) -> int:
        count = len(feed.ids) // TOKEN_BYTES
        copies = sum(bundling_bytes(history, history.tokens + count) for history in feed.sequence.histories)
        return copies and copies + self._likely_bytes(count + PAGE_TOKENS)

    def _follow(self, row: Row, reused: int) -> bool:
        """Lets the row wait for an older one that is about to read the same tokens."""
        tokens, settings = row.reusable, self._settings
        least = max(min(reused + _WORTH_WAITING, len(tokens)), reused + 1, row.shortest)
        for other in self._running[: self._running.index(row)]:
            if other.key.memory == row.key.memory and other.shareable < other.prompted:
                shared = shared_tokens(other.tokens[: other.prompted], tokens)
                if settings.compressed:
                    shared = max((x for x in other.boundaries if x <= shared), default=0)
                if shared >= least and shared > other.shareable:
                    row.leader, row.awaited, least = other, shared, shared + 1
        if row.leader is not None and needs_state(settings) and not settings.compressed:
            row.leader.stops.add(row.awaited)
        return row.leader is not None

    def _has_room(self, row: Row, found: Sequence | None) -> bool:
        """Beside the rows that have begun, and older ones that are loading. A row with no company always tries."""
        begun = [other.sequence for other in self._running if other.sequence]
        loading = [other.claimed for other in self._running[: self._running.index(row)] if other.loading]
        unread = (
            other.total - other.length for other in self._running if other.sequence and other.length < other.prompted
        )
        needed = row.claimed + sum(loading) + sum(map(self._likely_bytes, unread))
        if not (begun or loading) or self.used + needed <= self.limit:
            return True
        return total_bytes([*begun, *filter(None, [found])]) + needed <= self.limit

    def _unpaged(self) -> int:
        settings = self._settings
        if not (settings.model.recurrent or settings.compressed or settings.projections):
            return 0
        held = [sequence for row in self._running + self._parked if (sequence := row.sequence)]
        held += [] if self.disk is None else self.disk.unwritten()
        return self.idle.unpaged_bytes(held)


def _ends_at_checkpoint(feed: Feed, interval: int) -> bool:
    end = (len(feed.sequence.ids) + len(feed.ids)) // TOKEN_BYTES
    return end % interval == 0 or bool(feed.chunk and feed.chunk.is_last)
