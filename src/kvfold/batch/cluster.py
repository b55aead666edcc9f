"""Runs a job's tasks on the actors of a Ray cluster. Only this process writes results, so each is written once."""

import sys
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from kvfold.batch.results import Outcome
from kvfold.batch.tasks import Finished, Task
from kvfold.batch.worker import Recipe, Worker
from kvfold.errors import BackendUnavailable, InvalidInput, KVFoldError
from kvfold.ray_cluster import cause_of, connect, share_out

_ATTEMPTS = 3
_PATIENCE_SECONDS = 60


class _RemoteWorker:
    """Sends errors and warnings back as values, which Ray would wrap in tracebacks or leave in its logs."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._worker: Worker | None = None

    def answer(
        self, text: str | None, questions: Sequence[str], paths: Sequence[str]
    ) -> tuple[list[Outcome] | str, list[str]]:
        """With no text, it only loads the model."""
        result: list[Outcome] | str
        with warnings.catch_warnings(record=True) as caught:
            try:
                self._worker = self._worker or Worker(self._recipe)
                result = [] if text is None else self._worker.answer(text, questions, paths)
            except KVFoldError as error:
                result = str(error)
        return result, [str(warning.message) for warning in caught]


@dataclass
class _Slot:
    actor: Any
    tasks: deque[Task] = field(default_factory=deque)  # the rest of its document
    running: Task | None = None
    failed_starts: int = 0


def run_on_ray(
    address: str, workers: int | None, recipe: Recipe, plan: list[list[Task]]
) -> Generator[Finished, None, None]:
    with redirect_stdout(sys.stderr):  # Ray prints there when a worker dies, which would spoil --json
        ray = connect(address)
        try:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            count, resources = share_out(nodes, workers, recipe.device)
            kind = ray.remote(**resources)(_RemoteWorker)
            yield from _Schedule(ray, kind, recipe, plan).run(min(count, sum(map(len, plan))))
        finally:
            ray.shutdown()


class _Schedule:
    """A document stays with one worker. Once the store has it, idle workers share its remaining questions."""

    def __init__(self, ray: Any, kind: Any, recipe: Recipe, plan: list[list[Task]]) -> None:
        self._ray, self._kind, self._recipe = ray, kind, recipe
        self._unread, self._left = deque(map(deque, plan)), sum(map(len, plan))
        self._stored: dict[str, deque[Task]] = {}
        self._calls: dict[Any, _Slot] = {}
        self._idle: list[_Slot] = []
        self._deaths = Counter[str]()

    def run(self, workers: int) -> Iterator[Finished]:
        for _ in range(workers):
            self._start(_Slot(None))
        while self._left:
            ready, _ = self._ray.wait(list(self._calls), timeout=_PATIENCE_SECONDS)
            if not ready and not any(slot.running for slot in self._calls.values()):
                warnings.warn("No worker has started yet. The cluster may be busy, or loading the model.", stacklevel=1)
            for call in ready:
                yield from self._collect(call)
            yield from self._hand_out()

    def _start(self, slot: _Slot) -> None:
        slot.actor = self._kind.remote(self._recipe)
        self._calls[slot.actor.answer.remote(None, [], [])] = slot

    def _hand_out(self) -> Iterator[Finished]:
        for slot in list(self._idle):
            while slot.running is None:
                if not slot.tasks and self._unread:
                    slot.tasks = self._unread.popleft()
                slot.tasks = slot.tasks or max(self._stored.values(), key=len, default=slot.tasks)
                if not slot.tasks:
                    break
                task = slot.tasks.popleft()
                try:
                    text = task.document.read()
                except InvalidInput as error:
                    self._left -= 1
                    yield task.failed(str(error))
                    continue
                self._idle.remove(slot)
                slot.running, self._calls[slot.actor.answer.remote(text, task.questions, task.paths)] = task, slot

    def _collect(self, call: Any) -> Iterator[Finished]:
        slot = self._calls.pop(call)
        task, slot.running = slot.running, None
        try:
            result, messages = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            yield from self._replace(slot, task, cause_of(error))
            return
        if isinstance(result, str):
            raise InvalidInput(f"On a Ray worker: {result}")
        for message in messages:
            warnings.warn(message, stacklevel=1)
        self._idle.append(slot)
        slot.failed_starts = 0
        if task is not None:
            self._left -= 1
            if self._recipe.store is not None:
                self._stored[task.document.digest] = slot.tasks
            self._stored = {name: tasks for name, tasks in self._stored.items() if tasks}
            yield list(zip(task.jobs, result, strict=True))

    def _replace(self, slot: _Slot, task: Task | None, cause: str) -> Iterator[Finished]:
        if task is None:
            slot.failed_starts += 1
            if slot.failed_starts == _ATTEMPTS:
                raise BackendUnavailable(f"A Ray worker cannot start ({cause}). Each node needs kvfold and the model.")
        else:
            self._deaths[task.jobs[0].key] += 1
            if self._deaths[task.jobs[0].key] < _ATTEMPTS:
                slot.tasks.appendleft(task)
            else:
                self._left -= 1
                yield task.failed(f"{_ATTEMPTS} workers failed on this batch ({cause}). Try a smaller --batch-size.")
            if slot.tasks:  # the replacement may never find a place
                self._unread.appendleft(slot.tasks.copy())
                slot.tasks.clear()
        warnings.warn(f"A Ray worker was lost ({cause}). Another takes its place.", stacklevel=1)
        self._ray.kill(slot.actor)
        self._start(slot)
