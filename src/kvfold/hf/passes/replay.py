"""KVzip's scores: the model repeats the text, and each token scores the most attention that it gets."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Job, Span
from kvfold.cache.compression import Observation
from kvfold.cache.history import History
from kvfold.cache.ragged import Ragged, first
from kvfold.errors import InvalidInput
from kvfold.hf.model.context import context_length, rope_switch
from kvfold.hf.passes.forward import ForwardPass
from kvfold.hf.passes.inputs import Inputs
from kvfold.hf.passes.mode import Mode
from kvfold.hf.settings import Settings
from kvfold.hf.state import State
from kvfold.pages import Counts
from kvfold.policies import KVzip

Runner = Callable[[ForwardPass, list[int], int], None]  # a pass, its token ids, and its first position

_SMALLEST_CHUNK = 16
_SCORED = 1e-30  # zero would mean "not replayed"


class _ReplayPass(ForwardPass):
    """Stores nothing. It scores the `count` tokens that start `distance` from the end of each history."""

    def __init__(self, settings: Settings, inputs: Inputs, sinks: int, distance: int, count: int) -> None:
        super().__init__(settings, inputs, Mode())
        self.scores: dict[int, Any] = {}
        self._sinks, self._distance, self._count = sinks, distance, count

    def write(self, layer: int, past: History, keys: Tensor, values: Tensor, seen: Observation | None) -> None:
        if seen is None or layer in self.scores:
            return
        starts = past.held - self._distance
        sinks = np.minimum(starts, self._sinks)
        spans = _between(past, sinks * 0, sinks) + _between(past, starts, starts + self._count)
        weights = keys.new_zeros(1, len(sinks), 1, self._sinks + self._count + self.tokens, dtype=torch.float32)
        past.spec.body.backend.weigh(Job(seen.queries, weights, spans, None, keys, values), seen.softmax, True)
        places = sinks[:, None] + np.arange(self._count)
        self.scores[layer] = np.maximum(np.take_along_axis(weights[0, :, 0].cpu().numpy(), places, 1), _SCORED)


def score_by_replay(
    settings: Settings, config: Any, policy: KVzip, state: State, texts: list[list[int]], run: Runner
) -> State:
    """`texts` are the last tokens of each row, none of which has been evicted."""
    histories = {i: x for i, x in enumerate(state.layers) if isinstance(x, History) and settings.compresses(i)}
    scores = {layer: history.dense_attention() for layer, history in histories.items()}
    for row, (text, tokens) in enumerate(zip(texts, state.real_tokens().tolist(), strict=True)):
        if not text or (policy.budget is None and (tokens <= policy.protected_tokens or not policy.compression_ratio)):
            continue
        alone, size = state.select_rows(np.array([row])), _chunk_size(config, policy, text, tokens)
        for start in range(0, len(text), size):
            chunk, distance = text[start : start + size], len(text) - start
            ids = policy.instruction(text[:start]) + chunk
            replay = _ReplayPass(settings, Inputs(alone, len(ids), None, None), policy.sinks, distance, len(chunk))
            run(replay, ids, tokens)
            for layer, found in replay.scores.items():
                streams = row * len(found) + np.arange(len(found))
                places = (histories[layer].held[streams] - distance)[:, None] + np.arange(len(chunk))
                scores[layer][streams[:, None], places] = found
    return state.with_layers(
        {i: x._replace(attention=Ragged.of(scores[i], first(x.held))) for i, x in histories.items()}
    )


def _chunk_size(config: Any, policy: KVzip, text: list[int], tokens: int) -> int:
    """A replay follows the text, so near the end of the context it goes in smaller chunks."""
    switch = rope_switch(config)
    limit = switch if switch is not None and tokens <= switch else context_length(config)
    room = policy.chunk_size if limit is None else limit - tokens - len(policy.instruction(text))
    if room < min(_SMALLEST_CHUNK, policy.chunk_size, len(text)):
        raise InvalidInput(
            f"KVzip replays the text after its {tokens:,} tokens, and the context of {limit:,} leaves no room "
            "for that. Shorten the text a little, or use another policy."
        )
    return min(policy.chunk_size, room)


def _between(history: History, starts: Counts, stops: Counts) -> list[Span]:
    """The spans of each stream's held tokens from `starts` to `stops`."""
    spans = []
    for span in history.spans():
        part = span._replace(starts=starts.clip(0, span.stops), stops=stops.clip(0, span.stops))
        spans.append(part)
        starts, stops = starts - span.stops, stops - span.stops
    return spans
