"""When the policies act on a pass, and on which of its tokens."""

from typing import NamedTuple

import numpy as np

from kvfold.cache.compression import Compression
from kvfold.cache.spec import RECENT_TOKENS
from kvfold.errors import InvalidInput
from kvfold.hf.passes.inputs import Inputs
from kvfold.hf.passes.mode import Mode
from kvfold.hf.state import Pending
from kvfold.policies import KVzip

# On a warm cache, a pass this long counts as a document and not as a question.
DOCUMENT_TOKENS = 256


class Timing(NamedTuple):
    pending: Pending
    waits: bool  # only a budget is enforced in the middle of a prefill
    at_once: bool  # a first pass shrinks each layer before the next one runs, so the whole prompt is never held

    @staticmethod
    def of(compression: Compression, inputs: Inputs, mode: Mode) -> "Timing":
        pending, replays = _pending(inputs, mode), isinstance(compression.evict, KVzip)
        if replays and pending.final and pending.prompted.any():
            replay = mode.chunk.prompt if mode.chunk and not compression.has_budget else _real_ids(inputs)
            pending = pending._replace(replay=replay)
        waits = bool(mode.chunk and not mode.chunk.is_last and not compression.has_budget)
        return Timing(pending, waits, not (inputs.state.seen or waits or replays or mode.drafts is not None))

    @property
    def is_owed(self) -> bool:
        """Whether the policies act after the pass."""
        return not (self.waits or self.at_once)


def _pending(inputs: Inputs, mode: Mode) -> Pending:
    before, tokens, real, _ = inputs
    counts = np.full(before.rows, tokens) if real is None else real.sum(1)
    if mode.chunk is not None:
        # All rows choose their channels at once, so they wait for one whose prompt has hardly begun.
        has_begun = (before.real_tokens() + counts > RECENT_TOKENS) | (mode.chunk.upcoming == 0)
        prompted = np.array([bool(ids) for ids in mode.chunk.prompt])
        return Pending(counts, prompted, True, {}, None, bool(has_begun.all()))
    prompted = (counts > 1) & (not before.seen or mode.drafts is None)
    return Pending(counts, prompted, not before.seen or tokens >= DOCUMENT_TOKENS, {}, None)


def _real_ids(inputs: Inputs) -> list[list[int]]:
    if inputs.ids is None:
        raise InvalidInput("KVzip replays the prompt, so it needs input_ids and not inputs_embeds.")
    ids = inputs.ids.cpu().numpy()
    return [row.tolist() for row in (ids if inputs.real is None else map(np.compress, inputs.real, ids))]
