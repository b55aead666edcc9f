"""A policy's replay, a pass at a time, so that other requests can run between its passes."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch

from kvfold.cache.sequence import Sequence
from kvfold.serving.requests import Cancelled

Compress = Callable[[Sequence, Callable[[], None]], Sequence]


class Replay:
    """A policy's code is one long call, so it gets a thread to be suspended in. That runs only during `advance`."""

    def __init__(self, compress: Compress, sequence: Sequence) -> None:
        self._may_go_on: SimpleQueue[bool] = SimpleQueue()
        self._outcomes: SimpleQueue[Sequence | BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(compress, sequence), name="kvfold-replay", daemon=True)
        self._thread.start()

    def advance(self) -> Sequence | None:
        """Returns the compressed sequence, once there is one."""
        self._may_go_on.put(True)
        if isinstance(outcome := self._outcomes.get(), BaseException):
            try:
                raise outcome
            finally:
                del outcome  # or this frame and the error would keep each other, and the pages, alive
        return outcome

    def abandon(self) -> None:
        self._may_go_on.put(False)
        self._thread.join()

    @torch.no_grad()
    def _run(self, compress: Compress, sequence: Sequence) -> None:
        try:
            if self._may_go_on.get():
                self._outcomes.put(compress(sequence, self._give_way))
        except Cancelled:
            pass
        except BaseException as error:
            self._outcomes.put(error)

    def _give_way(self) -> None:
        self._outcomes.put(None)
        if not self._may_go_on.get():
            raise Cancelled
