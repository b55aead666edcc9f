"""`Model.run`, which is the only way to run a step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from kvfold.cache import sequence
from kvfold.cache.spec import Geometry
from kvfold.models.program import Batch, Program
from kvfold.runtime.feed import Feed
from kvfold.runtime.step import GeometryChanged, Listener, Step


class Pass(Protocol):
    """A step as one caller has asked for it."""

    def whole(self) -> tuple[Program, Batch, Sequence[int] | None] | None:
        """If the model's program can take it from token ids to logits: that, its tokens, and which need logits."""

    def result(self, logits: Tensor) -> Any:
        """What the caller gets for the program's logits."""

    def run_own_code(self) -> Any:
        """The same from the model's own code, which may still hand its layers to the program."""


class Origin(Protocol):
    """The library that the model came from."""

    def geometries(self, is_new: bool) -> Mapping[int, Geometry]:
        """The keys and values that each layer gave when last tried. For a new sequence it is tried if it has moved."""

    def probe(self) -> Mapping[int, Geometry]:
        """The same, tried now."""

    def packed(self, step: Step, logits_at: Sequence[int]) -> Pass: ...


class Model:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def run(
        self,
        feeds: list[Feed],
        logits_at: Sequence[int] | None = None,
        listener: Listener | None = None,
        dress: Callable[[Step], Pass] | None = None,
    ) -> tuple[Any, list[sequence.Sequence]]:
        """One step for any sequences of the model. What the policies have to do is left pending.

        Returns the logits after each feed, or else at `logits_at` among all their tokens, and the new sequences. With
        a `listener`, nothing is stored and there are none. `dress` is for a caller that wants another kind of pass.
        """
        while True:
            geometries, step = self._origin.geometries(not feeds[0].sequence.ids), Step.__new__(Step)
            try:
                Step.__init__(step, feeds, geometries, listener)
                wanted = [first - 1 for first in step.firsts[1:]] if logits_at is None else logits_at
                own = dress(step) if dress else self._origin.packed(step, wanted)
                if (whole := own.whole()) is None:
                    result = own.run_own_code()
                else:
                    result = own.result(whole[0].run(step, *whole[1:]))
                return result, [] if listener else step.commit()
            except GeometryChanged:
                if self._origin.probe() == geometries:
                    raise
            finally:
                step.close()
