"""A row is one choice of one request: its tokens so far, and what it feeds to the next step."""

import sys
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvfold.cache.bundling import tokens_until_bundle
from kvfold.cache.sequence import TOKEN_BYTES, Sequence, encode_ids
from kvfold.cache.sharing import can_extend, needs_state, shortest_usable
from kvfold.hf.images.media import MediaPrompt
from kvfold.runtime.feed import DOCUMENT_TOKENS, Chunk, Drafting, Feed
from kvfold.runtime.prefixes import Match, PrefixCache
from kvfold.runtime.sampler import Sampler, logprobs_of
from kvfold.serving.drafts import MOST_DRAFTS, Drafter
from kvfold.serving.grammar import Grammar
from kvfold.serving.job import Job
from kvfold.serving.keys import Keys
from kvfold.serving.replays import Replay
from kvfold.serving.requests import Delta, FinishReason, Logprob, Usage
from kvfold.text.stream import TextStream

_NEAR_THE_END = 16  # a boundary so close to a prompt's end saves a checkpoint there
_SCORED_CHUNK, _SCORED_AT_ONCE = 256, 16  # with `echo`, each token of a chunk has logits for the whole vocabulary


@dataclass(eq=False)
class Work:
    """What the rows of one request have in common."""

    job: Job
    group: Hashable  # the places in a step are shared between these
    number: int  # in the order of coming
    ids: bytes  # of the prompt, as in `Sequence.ids`
    media: MediaPrompt | None
    keys: Keys
    hooks: frozenset[int]  # the model's, when the request came
    unborn: list["Row"] = field(default_factory=list)  # the other choices, until the first has read the prompt
    unfinished: int = 0
    usage: Usage | None = None  # None until it has started
    new_tokens: int = 0
    scores: list[Logprob] | None = None  # of the prompt, while `echo` still needs some


class Row:
    def __init__(
        self,
        work: Work,
        choice: int,
        prefixes: PrefixCache,
        sampler: Sampler,
        grammar: Grammar | None,
        text: TextStream | None,
        end_tokens: frozenset[int],
    ) -> None:
        self.work, self.request, self.choice, self.ids = work, work.job.request, choice, work.ids
        self._settings, self._sampler, self._text, self._end_tokens = prefixes.settings, sampler, text, end_tokens
        self._prefixes = prefixes
        self._grammar, request = grammar, self.request
        # A request that only reads a document needs no logits, so its last token can be shared like the others.
        self.only_reads = request.max_new_tokens == 0 and not request.echo and self.total in request.boundaries
        self._last = len(request.prompt) - (not self.only_reads)
        self.awaits_grammar = grammar is not None
        self.unreported: tuple[int, Logprob | None] | None = None  # the token that was chosen last
        self.replay: Replay | None = None
        self._drafter = Drafter()
        self.drafts: list[int] = []  # in the step that is running
        self.loading: Future[Match | None] | None = None
        self.reset()

    def reset(self) -> None:
        """Lets go of its pages. It goes on from its tokens, once it has a place again."""
        settings, total, switch = self._settings, self.total, self._settings.model.rope_switch
        if self.loading is not None:
            self.loading.cancel()
        if self.replay is not None:
            self.replay.abandon()
        self.sequence: Sequence | None = None
        self.replay = None
        self.logits: Tensor | None = None  # of its last step, while the replay of that step goes on
        self.loading, self.loads = None, 0
        self.claimed = 0  # the bytes that it is likely to take once it has loaded
        self.leader: Row | None = None  # it is reading `awaited` tokens that this row needs too
        self.awaited = 0
        # Past its switch, long RoPE gives every token other keys, and the first pass has to reach that far.
        self.is_long = switch is not None and total > switch
        self._first_stop = switch + 1 if switch is not None and self.is_long else 1
        self.key = self.work.keys.of(self.request, self.work.hooks, self.is_long)
        # Policies treat generated tokens otherwise than a prompt's, so those are fed again one by one.
        self.prompted = max(len(self.request.prompt), self._first_stop) if settings.compressed else total
        self._plan(Match())

    def _plan(self, match: Match) -> None:
        """Sets `stops`, at which its sequence is kept for others, and `boundaries`, those at which a text ends."""
        settings, request, self._begun = self._settings, self.request, match.length
        given = {min(x, self._last) for x in request.boundaries} - {0}
        document, last = max(given, default=0), self._last
        if settings.compressed:
            least = self._first_stop * self.is_long
            tokens, given = self.tokens[: max(self.prompted - 1, least)], {max(x, least) for x in given}
            self.stops = self.boundaries = self._prefixes.stops(tokens, given, self._first_stop, match)
            return
        self.stops = self._prefixes.stops(
            self.tokens[: last if request.share_all else document], given, self._first_stop, match
        )
        if given and (needs_state(settings) or not request.share_all):
            self.stops.add(document)
        self.boundaries = self.stops & given
        is_covered = given and last - document < _NEAR_THE_END and request.n == 1
        if needs_state(settings) and request.share_all and not is_covered:
            self.stops.add(last)

    @property
    def total(self) -> int:
        return len(self.ids) // TOKEN_BYTES

    @property
    def length(self) -> int:
        return self.sequence.length if self.sequence else 0

    @property
    def shareable(self) -> int:
        """Its length, but for a last token that stands for a replay which has yet to end."""
        return self.length - bool(self.sequence and self.sequence.pending)

    @property
    def tokens(self) -> NDArray[np.int32]:
        return np.frombuffer(self.ids, np.int32)

    @property
    def reusable(self) -> NDArray[np.int32]:
        """The tokens that it may take from another. It needs the logits of the rest."""
        most = self.total - (not self.only_reads) if self.work.scores is None else len(self.work.scores) - 1
        if not self.request.share_all:
            most = min(most, max(self.request.boundaries, default=0))
        return self.tokens[: most if can_extend(self._settings) else min(most, self.document)]

    @property
    def document(self) -> int:
        """Where the last boundary is."""
        return max(self.boundaries, default=0)

    @property
    def shortest(self) -> int:
        return max(shortest_usable(self._settings, self.document), self._first_stop)

    @property
    def has_crossed_switch(self) -> bool:
        return self.total - 1 == self._settings.model.rope_switch and not self.is_long

    def begin(self, match: Match) -> None:
        found, media = match.sequence, self.work.media
        self.sequence = (media.placed(found) if media else found) if found else Sequence(self._settings)
        self._plan(match)

    def drafting_feed(self, most: int, least_chance: float) -> Feed:
        """For a row that decodes: its last token, and up to `most` guesses at the next."""
        assert self.sequence is not None
        limit, switch = self.request.max_new_tokens, self._settings.model.rope_switch
        most = min(most, MOST_DRAFTS if limit is None else limit - len(self._sampler.tokens) - 1)
        if switch is not None and not self.is_long:
            most = min(most, switch - self.total)
        for history in (x for x in self.sequence.histories if x.spec.summaries):
            most = min(most, tokens_until_bundle(history) - 2)  # or a draft would see other clusters than its own step
        self.drafts = self._drafter.guess(self.ids, most, least_chance)
        if not self.drafts:
            return Feed(self.sequence, self.ids[-TOKEN_BYTES:])
        drafting = Drafting(may_crop=True, most=len(self.drafts), one_by_one=True)
        return Feed(self.sequence, self.ids[-TOKEN_BYTES:] + encode_ids(self.drafts), drafting=drafting)

    def next_feed(self, chunk_size: int) -> Feed:
        self.drafts = []
        feed = self._next_tokens(chunk_size)
        return feed if self.work.media is None else self.work.media.complete(feed)

    def _next_tokens(self, chunk_size: int) -> Feed:
        assert self.sequence is not None
        start = self.sequence.length
        if start >= self.prompted:
            return Feed(self.sequence, self.ids[start * TOKEN_BYTES : (start + 1) * TOKEN_BYTES])
        first = max(x for x in (self._begun, *self.boundaries) if x <= start)
        last = min(x for x in (self.prompted, *self.boundaries) if x > start and x >= self._first_stop)
        if self._settings.compressed and start >= self.document and last - first < DOCUMENT_TOKENS:
            return Feed(self.sequence, self.ids[start * TOKEN_BYTES : last * TOKEN_BYTES])  # as generate() would
        size = chunk_size if self.work.scores is None else min(chunk_size, _SCORED_CHUNK)
        stop = max(min(start + size, last, *(x for x in self.stops if x > start)), self._first_stop)
        chunk = Chunk(start == first, stop == last, last - stop, last - first)
        return Feed(self.sequence, self.ids[start * TOKEN_BYTES : stop * TOKEN_BYTES], chunk)

    def score(self, logits: Tensor) -> list[Logprob] | None:
        """Takes the logits of the tokens that were just fed. Returns the prompt's scores once it has all."""
        scores, prompt = self.work.scores, self.request.prompt
        assert scores is not None
        if tokens := list(map(int, prompt[len(scores) : self.length + 1])):
            first = len(scores) - 1 - (self.length - len(logits))
            for start in range(0, len(tokens), _SCORED_AT_ONCE):
                some = tokens[start : start + _SCORED_AT_ONCE]
                scores += logprobs_of(logits[first + start :][: len(some)], some, self.request.logprobs or 0)
        if len(scores) < len(prompt):
            return None
        self.work.scores = None
        return scores

    def choose(self, logits: Tensor, row: int, best: int) -> None:
        """Adds the next token. `report` follows, once the grammar has answered."""
        top, forced = self.request.logprobs, self._text.forced_token if self._text else None
        token = self._sampler.choose(logits, row, best) if forced is None else forced
        self._sampler.tokens.append(token)
        self.ids += token.to_bytes(TOKEN_BYTES, sys.byteorder)
        self.work.new_tokens += 1
        self.unreported = token, None if top is None else logprobs_of(logits[row : row + 1], [token], top)[0]
        if self._grammar is not None:
            self._grammar.accept(token)
            self.awaits_grammar = True

    def has_mask(self, wake: Callable[[], None]) -> bool:
        self.awaits_grammar = self._grammar is not None and not self._grammar.is_ready(wake)
        return not self.awaits_grammar

    def report(self) -> Delta:
        assert self.unreported is not None
        (token, logprob), self.unreported = self.unreported, None
        is_end = token in self._end_tokens
        reason: FinishReason | None = None
        if is_end or (self._grammar and self._grammar.is_complete):
            reason = "stop"
        elif len(self._sampler.tokens) == self.request.max_new_tokens:
            reason = "length"
        return self._delta(token, None if is_end else token, logprob, reason)

    def cut_short(self) -> Delta:
        """Ends the answer with the tokens that it has."""
        token, logprob = self.unreported or (None, None)
        return self._delta(token, None if token in self._end_tokens else token, logprob, "length")

    def _delta(
        self, token: int | None, shown: int | None, logprob: Logprob | None, reason: FinishReason | None
    ) -> Delta:
        if self._text is None:
            return Delta(self.choice, token, "", logprob, reason)
        text, stop_string = self._text.add(shown, reason is not None), self._text.stop_string
        return Delta(self.choice, token, text, logprob, reason if stop_string is None else "stop", stop_string)
