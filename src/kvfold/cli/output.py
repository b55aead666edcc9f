"""Results go to standard output; progress and figures go to standard error. All that is printed passes through here."""

import sys
import time
from datetime import timedelta
from typing import Self

from kvfold.terminal import printable, without_sequences

_SECONDS_BETWEEN_NOTES = 10


def note(message: str, end: str = "\n") -> None:
    print(printable(message), end=end, file=sys.stderr, flush=True)


def show(text: str) -> None:
    text = printable(text) if sys.stdout.isatty() else without_sequences(text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


class ReadingProgress:
    """The tokens that have been read, and the time left: a bar on a terminal, and now and then a line elsewhere."""

    def __init__(self, tokens: int) -> None:
        from kvfold.progress import progress_bar  # here, because a server's client must not wait for it

        self._bar, self._total, self._noted = progress_bar(True), tokens, time.monotonic()
        self._task = self._bar.add_task("Reading", total=tokens)
        self._done = 0  # by the earlier parts

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def begin(self, description: str) -> None:
        self._bar.update(self._task, description=description)

    def reach(self, tokens: int) -> None:
        self._bar.update(self._task, completed=self._done + tokens, total=self._total)
        (task,), now = self._bar.tasks, time.monotonic()
        if self._bar.disable and task.time_remaining and now - self._noted >= _SECONDS_BETWEEN_NOTES:
            left, self._noted = timedelta(seconds=task.time_remaining), now
            note(f"{task.description}: {task.completed:,.0f} of {self._total:,} tokens, about {left} left.")

    def end(self, tokens: int, reused: int) -> None:
        """Reused tokens took no time, so they leave the count rather than raise the speed."""
        self._done, self._total = self._done + tokens - reused, self._total - reused
        self.reach(0)
