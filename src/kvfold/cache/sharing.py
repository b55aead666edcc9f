"""The rules on which prefixes one prompt may take from another, in memory and on disk alike."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # listing a store imports this module, and must not wait for PyTorch
    from kvfold.cache.sequence import Sequence
    from kvfold.cache.settings import Settings

Tokens = NDArray[np.signedinteger]


def shared_tokens(one: Tokens | list[int], other: Tokens | list[int]) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(np.not_equal(one[:length], other[:length]))
    return int(differing[0]) if len(differing) else length


def paged_layers(settings: "Settings") -> list[int]:
    """The layers whose pages depend only on the tokens up to them, so that a longer prompt's serve a shorter one."""
    return [] if settings.compressed else [layer for layer, window in settings.model.windows.items() if not window]


def needs_state(settings: "Settings") -> bool:
    """Whether pages alone are not enough. Narrow keys lose too much without their recent tokens."""
    model = settings.model
    return len(paged_layers(settings)) < len(model.windows) + len(model.recurrent) or settings.projections is not None


def can_extend(settings: "Settings") -> bool:
    """Whether a longer prompt may go on from another. Most policies choose with their prompt's end in view."""
    from kvfold.policies import ReplayPolicy

    return not settings.compressed or (not settings.prune and isinstance(settings.evict, ReplayPolicy))


def shortest_usable(settings: "Settings", length: int) -> int:
    """The shortest prefix that a prompt of `length` tokens may continue from."""
    if not can_extend(settings):
        return length
    switch = settings.model.rope_switch
    return switch + 1 if switch is not None and length > switch else 1


def shareable_prefix(sequence: "Sequence", most: int) -> "Sequence | None":
    """The longest, of up to `most` tokens, that another prompt may continue from."""
    if most >= sequence.length:
        return sequence
    if sequence.settings.compressed or sequence.settings.projections is not None:
        return None
    most = sequence.recurrent.mark_before(most) if sequence.recurrent else most
    return sequence.crop(most) if most and sequence.can_resume_at(most) else None
