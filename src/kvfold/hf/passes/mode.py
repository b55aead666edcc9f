"""What the caller has announced about the passes to come."""

from typing import NamedTuple

from kvfold.pages import Counts


class Chunk(NamedTuple):
    """What `prefill` knows about a pass, and generate() never tells."""

    is_first: bool
    is_last: bool
    upcoming: Counts  # [rows]: real tokens of the prompt after this pass
    prompt: list[list[int]]  # each row's real tokens, of the whole prompt


class Mode(NamedTuple):
    recording: bool = False  # a crop may follow
    drafts: int | None = None  # a crop of up to this many will follow, and commit the rest
    chunk: Chunk | None = None
