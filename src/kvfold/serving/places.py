"""Which rows run, and which wait. The places in a step are shared evenly between groups, which are mostly requests."""

from collections import Counter, deque
from collections.abc import Iterable

from kvfold.serving.rows import Row, Work


class Places:
    """A row that gives up its place keeps its sequence, and goes on from there, unless memory is short."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.running: list[Row] = []  # in the order in which they came
        self.parked: list[Row] = []  # those that have a sequence and no place
        self.short_of_memory: set[object] = set()  # these groups get no more rows until one has left
        self.has_changed = False  # so that another turn may get further
        self._waiting: dict[object, deque[Row]] = {}
        self._paused: dict[Work, list[Row]] = {}

    def add(self, rows: Iterable[Row], is_urgent: bool = False) -> None:
        """Urgent rows go before the others of their group."""
        for row in rows:
            self.has_changed = True
            if row.work in self._paused:
                self._paused[row.work].append(row)
            else:
                queue = self._waiting.setdefault(row.work.group, deque())
                queue.insert(0 if is_urgent else len(queue), row)

    def fill(self) -> None:
        """The group with the fewest rows goes first. It takes a place from one that has at least two more."""
        if not self._waiting:
            return
        held = Counter(row.work.group for row in self.running)
        while self._waiting and len(+held) < self.count:
            group = min(self._waiting, key=lambda x: (held[x], self._waiting[x][0].work.number))
            # Nobody passes a group that waits for memory with no row at all, or it could starve.
            lacks_memory = bool(self.running) and any(x == group or not held[x] for x in self.short_of_memory)
            if lacks_memory or len(self.running) >= self.count:
                if max(held.values()) < held[group] + 2:
                    return
                self.put_back(other := self.least_entitled(), lacks_memory)
                held[other.work.group] -= 1
            self.running.append(row := self._waiting[group].popleft())
            held[group] += 1
            if not self._waiting[group]:
                del self._waiting[group]
            if row.sequence is not None:
                self.parked.remove(row)

    def least_entitled(self) -> Row:
        """The newest row of the group that has the most."""
        held = Counter(row.work.group for row in self.running)
        return max(reversed(self.running), key=lambda row: held[row.work.group])

    def put_back(self, row: Row, lacks_memory: bool = False) -> None:
        self.running.remove(row)
        if lacks_memory:
            self.short_of_memory.add(row.work.group)
        if row.sequence is None:
            row.reset()
        else:
            self.parked.append(row)
        self.add([row], is_urgent=True)

    def leave(self, row: Row) -> None:
        self.running.remove(row)
        self.short_of_memory, self.has_changed = set(), True

    def pause(self, work: Work) -> None:
        if work not in self._paused:
            for row in [row for row in self.running if row.work is work]:
                self.put_back(row)
            self._paused[work] = self._take_waiting(work)

    def resume(self, work: Work) -> None:
        self.add(self._paused.pop(work, ()), is_urgent=True)

    def remove(self, work: Work) -> list[Row]:
        """Returns all its rows."""
        self.pause(work)
        self.parked[:] = [row for row in self.parked if row.work is not work]
        return self._paused.pop(work)

    def _take_waiting(self, work: Work) -> list[Row]:
        queue = self._waiting.pop(work.group, deque())
        if others := deque(row for row in queue if row.work is not work):
            self._waiting[work.group] = others
        self.short_of_memory, self.has_changed = set(), True  # it may have been the one that found no room
        return [row for row in queue if row.work is work]
