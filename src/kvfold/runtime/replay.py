"""Runs a policy's replay: steps that store nothing, and show the policy each layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import AttentionJob, Span
from kvfold.cache.history import History
from kvfold.cache.ragged import Ragged, first
from kvfold.cache.sequence import Observation, Sequence, encode_ids
from kvfold.pages import Counts
from kvfold.policies import ReplayPolicy
from kvfold.policies.base import ReplayedLayer
from kvfold.policies.fit import References
from kvfold.runtime.feed import Feed
from kvfold.runtime.refit import heads_of
from kvfold.runtime.step import Listener

# Runs the model over one feed, in a step that has the listener.
Runner = Callable[[Feed, Listener], object]


def score_by_replay(sequence: Sequence, run: Runner) -> Sequence:
    """With the scores of the replay that is pending, if one is."""
    policy, pending = sequence.settings.evict, sequence.pending
    if not (pending and pending.replayed and pending.references is None and isinstance(policy, ReplayPolicy)):
        return sequence
    if policy.budget is None and (sequence.length <= policy.protected_tokens or not policy.compression_ratio):
        return sequence
    system = policy.system_tokens(sequence.token_ids)
    if not (count := min(pending.replayed, sequence.length - system)):
        return sequence
    found, histories = policy.replay(_Replay(sequence, count, max(policy.sinks, system), run)), []
    for history in sequence.histories:
        if not history.spec.window:
            attention, places = history.dense_attention(), (history.held - count)[:, None] + np.arange(count)
            np.put_along_axis(attention, places, torch.cat([found[x].scores for x in history.layers]).numpy(), 1)
            history = history.with_records(attention=Ragged.of(attention, first(history.held)))
        histories.append(history)
    pending = pending._replace(references={layer: x.references for layer, x in found.items() if x.references})
    return sequence._replace(histories=tuple(histories), judged_at=sequence.length, pending=pending)


class _Replay:
    def __init__(self, sequence: Sequence, count: int, sinks: int, run: Runner) -> None:
        self._sequence, self._run, model = sequence._replace(pending=None), run, sequence.settings.model
        self.text: list[int] = sequence.token_ids[-count:].tolist()
        self.length, self.sinks = sequence.length, sinks
        limit = model.rope_switch if self.length <= (model.rope_switch or 0) else model.context
        limit = model.rope_base if self.length <= (model.rope_base or 0) else limit
        self.room = None if limit is None else limit - self.length

    def run(self, ids: list[int], see: Callable[[ReplayedLayer], None], hidden: int = 0) -> None:
        def listen(layer: int, _: History, seen: Observation | None, keys: Tensor, values: Tensor) -> None:
            if seen is not None and (history := self._sequence.history(layer)) and not history.spec.window:
                with torch.autocast(keys.device.type, enabled=False):  # a policy's sums need float32
                    see(_Layer(layer, history, len(self.text), seen, keys, values))

        # A sliding window and recurrent state cannot go back, so they keep those tokens.
        shown = tuple(x if x.spec.window else x.crop(x.tokens - hidden) for x in self._sequence.histories)
        self._run(Feed(self._sequence._replace(histories=shown), encode_ids(ids)), listen)

    def count(self, references: References) -> References:
        budget, way_out = self._sequence.settings.pools.budget, "lower reference_queries, use kvzip, which holds none"
        budget.hold(references.codes, references.nbytes, "the next of its reference queries", way_out)
        return references


@dataclass
class _Layer:
    layer: int
    history: History
    text_tokens: int
    seen: Observation
    keys: Tensor
    values: Tensor

    @property
    def softcap(self) -> float:
        return self.seen.softmax.softcap

    @cached_property
    def scaled_queries(self) -> Tensor:
        return torch.unflatten(self.seen.queries.float() * self.seen.softmax.scale, 0, (len(self.keys), -1))

    @cached_property
    def own_keys(self) -> Tensor:
        return (torch.cat([self.values, self.keys], -1) if self.history.spec.latent else self.keys).float()

    def sink_logits(self) -> Tensor:
        if (sinks := self.seen.softmax.sinks) is None:
            sinks = self.keys.new_full((len(self.seen.queries),), -torch.inf, dtype=torch.float32)
        return sinks.view(len(self.keys), -1)

    def text_keys(self, sinks: int, start: int, stop: int) -> list[Tensor]:
        heads = heads_of(self.history.crop(self.history.tokens - self.text_tokens + stop))
        return [torch.cat([x.keys[: start - stop][:sinks], x.keys[start - stop :]]) for x in heads]

    def mean_attention(self) -> Tensor:
        held, count = self.history.held, self.keys.shape[1]
        weights = self._weigh(self.history.spans(), int(held.max()), by_maximum=False)[:, :-count]
        return weights * torch.from_numpy(first(held)) * (len(held) / (count * len(self.seen.queries)))

    def most_attention(self, sinks: int, start: int, stop: int) -> Tensor:
        starts, count = self.history.held - self.text_tokens + start, stop - start
        leading = np.minimum(starts, sinks)
        spans = self._between(leading * 0, leading) + self._between(starts, starts + count)
        weights = self._weigh(spans, sinks + count, by_maximum=True)
        return weights.gather(1, torch.from_numpy(leading[:, None] + np.arange(count)))

    def _weigh(self, spans: list[Span], most: int, by_maximum: bool) -> Tensor:
        """For each head's tokens in the spans, which are `most` at most, and then for the replay's own."""
        weights = self.keys.new_zeros(1, len(self.keys), 1, most + self.keys.shape[1], dtype=torch.float32)
        job = AttentionJob(self.seen.queries[None], weights, spans, None, self.keys[None], self.values[None])
        self.history.spec.body.backend.weigh(job, self.seen.softmax, by_maximum)
        return weights[0, :, 0].cpu()

    def _between(self, starts: Counts, stops: Counts) -> list[Span]:
        """The spans of each stream's held tokens from `starts` to `stops`."""
        spans = []
        for span in self.history.spans():
            spans.append(span._replace(starts=starts.clip(0, span.stops), stops=stops.clip(0, span.stops)))
            starts, stops = starts - span.stops, stops - span.stops
        return spans
