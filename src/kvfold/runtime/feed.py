"""What a step is given for each of its rows."""

from typing import Any, NamedTuple

from kvfold.cache.ragged import Mask
from kvfold.cache.sequence import TOKEN_BYTES, Sequence, Unread

# On a warm sequence, a step this long counts as a document and not as a question.
DOCUMENT_TOKENS = 256


class Drafting(NamedTuple):
    """What a caller that guesses tokens ahead has announced."""

    may_crop: bool = False
    most: int | None = None  # a crop of up to this many tokens will follow, and accept the rest
    one_by_one: bool = False  # each token sees the others as stored, so its logits are those of a step of its own


class Chunk(NamedTuple):
    """Where a step lies in a prompt. A chunked prefill knows that, and generate() never tells."""

    is_first: bool
    is_last: bool
    upcoming: int  # the prompt's tokens after this step
    prompt_tokens: int


class Feed(NamedTuple):
    sequence: Sequence
    ids: bytes  # the new tokens, as in `Sequence.ids`
    chunk: Chunk | None = None
    drafting: Drafting = Drafting()
    shifts: tuple[tuple[int, int], ...] = ()  # to add to the sequence's
    # The rest makes the rows of one batch move in step. A sequence on its own leaves it out.
    ticks: Mask | None = None  # the step's length in marks of recurrent state: True at each that is a token
    peers: int = 1  # the rows that share one budget for snapshots
    may_prune: bool | None = None
    media: Any = None  # what gives the model the images behind negative ids
    unread: Unread = ()  # to add to the sequence's

    @property
    def starts_turn(self) -> bool:
        is_long = len(self.ids) > TOKEN_BYTES if self.ticks is None else len(self.ticks) > 1
        return is_long and self.drafting.most is None and (self.chunk is None or self.chunk.is_first)
