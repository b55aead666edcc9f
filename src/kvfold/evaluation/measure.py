"""Runs the trials and the tasks under cache settings."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvfold.cache.sharing import shared_tokens
from kvfold.errors import InvalidInput
from kvfold.evaluation.reading import left_padded, read_family, replays
from kvfold.evaluation.tasks import Case, share_found
from kvfold.evaluation.trials import Trial
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.prefill import prefill
from kvfold.hf.model import end_tokens
from kvfold.setting import Setting
from kvfold.text.samples import right_padded

Item = TypeVar("Item", Trial, Case)

ALL_TASKS = "all"
# Prompts run as rows of one batch, up to this many tokens: a step costs little more for several rows.
_BATCH_TOKENS = 8192
_TIMED_STEPS = 12


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float | None  # the standard error of the mean; None with one sample

    @staticmethod
    def of(samples: Sequence[float]) -> "Estimate":
        error = statistics.stdev(samples) / len(samples) ** 0.5 if len(samples) > 1 else None
        return Estimate(statistics.fmean(samples), error)


@dataclass(frozen=True)
class TaskScore:
    correct: Estimate  # the share of the answers that a reply holds
    agreement: Estimate  # the share of the uncompressed reply that comes before the first difference


@dataclass(frozen=True)
class Measurement:
    setting: str
    nbytes: int  # held for one prompt
    kl: float  # mean nats for each scored token, from the uncompressed run
    top1_agreement: float
    perplexity: float
    found_in_prompt: list[bool]  # for each trial, with the question in the prompt that is compressed
    found_after: list[bool]  # with the question asked after compression
    tokens_per_second: float
    clipped_values: int
    projected_nbytes: int | None = None  # an estimate for the user's context length
    projected_peak_nbytes: int | None = None
    peak_nbytes: int = 0  # the most that was held for one prompt while it was read
    kl_error: float | None = None  # the standard error over trials
    tasks: dict[str, TaskScore] = field(default_factory=dict)  # by name, and then of all together
    weights: str | None = None  # None is the model's own
    read_fraction: float = 1.0  # of the history, on average over the scored tokens


class _Outcome(NamedTuple):
    """Of one batch of trials under one setting."""

    predicted: Tensor  # [trials, scored tokens, vocabulary] log-probabilities
    found_after: list[bool]
    nbytes: int
    peak_nbytes: int
    clipped: int
    speed: float
    read_fraction: float


class Bench:
    """The first setting that it measures is the reference for the rest, even if `model` is replaced afterwards."""

    def __init__(self, model: Any, tokenizer: Any, trials: Sequence[Trial], cases: Sequence[Case] = ()) -> None:
        self.model, self.tokenizer, self.trials, self.cases = model, tokenizer, trials, cases
        self._reference: tuple[Tensor, list[list[int]]] | None = None

    def new_cache(self, setting: Setting, **options: Any) -> Cache:
        return Cache(self.model, **setting.cache_options(self.tokenizer), **options)

    def read(self, setting: Setting, prompts: list[list[int]], **options: Any) -> Cache:
        return prefill(self.model, torch.tensor(prompts), self.new_cache(setting, **options), progress=False)

    def measure(self, setting: Setting) -> Measurement:
        return self.measure_family([setting])[0]

    @torch.no_grad()
    def measure_family(self, family: Sequence[Setting], replays_once: bool = False) -> list[Measurement]:
        """Of one of `reading.families`. With `replays_once`, a replay policy gets no question in its prompt."""
        outcomes: list[list[_Outcome]] = [[] for _ in family]
        in_prompt: list[list[bool]] = [[] for _ in family]
        replies: list[list[list[int]]] = [[] for _ in family]
        is_format = family[0] == Setting(family[0].format, sparse=family[0].sparse)  # it does not look ahead

        def read(prompts: list[list[int]]) -> Iterator[tuple[int, tuple[Cache, int]]]:
            return enumerate(read_family(self.model, self.tokenizer, family, prompts))

        for trials in _batches(self.trials):
            for index, (cache, peak) in read([trial.prompt for trial in trials]):
                outcomes[index].append(self._outcome(cache, peak, trials))
                in_prompt[index] += outcomes[index][-1].found_after if is_format else []
            if not (is_format or (replays_once and replays(family[0]))):
                for index, (cache, _) in read([trial.prompt + trial.question[:-1] for trial in trials]):
                    in_prompt[index] += self.finds_keys(cache, trials)
        for cases in _batches(self.cases):
            for index, (cache, _) in read([case.prompt for case in cases]):
                replies[index] += self.replies(cache, cases)
        return list(map(self._summary, family, outcomes, in_prompt, replies))

    def finds_keys(self, cache: Cache, trials: Sequence[Trial]) -> list[bool]:
        """Greedy decoding gives the key exactly if each of its tokens is the likeliest after those before it."""
        ids, real = right_padded([trial.question[-1:] + trial.answer for trial in trials])
        chosen = torch.stack([logits.argmax(-1) for logits in self._steps(cache, ids[:, :-1])], 1)
        return list(((chosen == ids[:, 1:]) | ~real[:, 1:]).all(1).tolist())

    def replies(self, cache: Cache, cases: Sequence[Case]) -> list[list[int]]:
        """Greedy replies to the cases whose prompts the cache holds, up to and with the end of the turn."""
        ids, new = (x.to(self.model.device) for x in left_padded([case.question for case in cases]))
        mask = torch.cat([left_padded([case.prompt for case in cases])[1].to(new), new], 1)
        ends = end_tokens(self.model) | {self.tokenizer.eos_token_id}
        replies: list[list[int]] = [[] for _ in cases]
        going = list(range(len(cases)))
        while going:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            output = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True)
            ids = output.logits[:, -1:].argmax(-1)
            for row, token in zip(going, ids[:, 0].tolist(), strict=True):
                replies[row].append(token)
            stay = [replies[x][-1] not in ends and len(replies[x]) < cases[x].reply_tokens for x in going]
            going = [row for row, stays in zip(going, stay, strict=True) if stays]
            if going and not all(stay):
                cache.batch_select_indices(torch.tensor(stay))
            ids, mask = ids[stay], torch.nn.functional.pad(mask[stay], (0, 1), value=1)
        return replies

    def _outcome(self, cache: Cache, peak: int, trials: Sequence[Trial]) -> _Outcome:
        sizes = cache.nbytes, peak, cache.stats().clipped_values
        speed = self._speed(cache.fork(), trials[0]) if trials[0] is self.trials[0] else 0.0
        fork, scored = cache.fork(), torch.tensor([trial.continuation[:-1] for trial in trials])
        logits, fractions = zip(*((x, fork.stats().read_fraction) for x in self._steps(fork, scored)), strict=True)
        predicted = torch.stack(logits, 1).float().log_softmax(-1)
        del fork
        questions = torch.tensor([trial.question[:-1] for trial in trials], device=self.model.device)
        self.model(input_ids=questions, cache=cache, use_cache=True)
        return _Outcome(predicted, self.finds_keys(cache, trials), *sizes, speed, statistics.fmean(fractions))

    def _summary(
        self, setting: Setting, outcomes: list[_Outcome], in_prompt: list[bool], replies: list[list[int]]
    ) -> Measurement:
        predicted = torch.cat([x.predicted for x in outcomes])
        if predicted.isnan().any():
            raise InvalidInput(f"The model's logits are not finite with {setting}. Try --dtype float32.")
        reference, expected = self._reference = self._reference or (predicted, replies)
        targets = torch.tensor([trial.continuation[1:] for trial in self.trials])
        divergence = (reference.exp() * (reference - predicted)).where(reference.isfinite(), 0.0).sum(-1)
        kl = Estimate.of(divergence.mean(1).tolist())
        return Measurement(
            setting=str(setting),
            nbytes=round(sum(x.nbytes for x in outcomes) / len(self.trials)),
            peak_nbytes=round(sum(x.peak_nbytes for x in outcomes) / len(self.trials)),
            kl=max(kl.mean, 0.0),
            kl_error=kl.error,
            top1_agreement=float((predicted.argmax(-1) == reference.argmax(-1)).double().mean()),
            perplexity=float(predicted.gather(-1, targets[..., None]).double().mean().neg().exp()),
            found_in_prompt=in_prompt,
            found_after=[found for x in outcomes for found in x.found_after],
            tasks=self._task_scores(replies, expected),
            tokens_per_second=outcomes[0].speed,
            read_fraction=sum(x.read_fraction * len(x.predicted) for x in outcomes) / len(self.trials),
            clipped_values=sum(x.clipped for x in outcomes),
        )

    def _task_scores(self, replies: list[list[int]], expected: list[list[int]]) -> dict[str, TaskScore]:
        scores: dict[str, list[tuple[float, float]]] = {case.task: [] for case in self.cases}
        for case, reply, other in zip(self.cases, replies, expected, strict=True):
            score = share_found(case, self.tokenizer.decode(reply)), shared_tokens(reply, other) / len(other)
            for name in (case.task, ALL_TASKS):
                scores.setdefault(name, []).append(score)
        return {name: TaskScore(*map(Estimate.of, zip(*pairs, strict=True))) for name, pairs in scores.items()}

    def _steps(self, cache: Cache, ids: Tensor) -> Iterator[Tensor]:
        """Logits [rows, vocabulary], a token at a time as in generation: tokens of one pass see each other exactly."""
        for column in ids.to(self.model.device).split(1, 1):
            yield self.model(input_ids=column, cache=cache, use_cache=True).logits[:, -1].cpu()

    def _speed(self, cache: Cache, trial: Trial) -> float:
        """Tokens a second for the first row alone."""
        cache.batch_select_indices(torch.tensor([0]))
        times = [time.perf_counter()]
        times += (
            time.perf_counter() for _ in self._steps(cache, torch.tensor([trial.continuation[:-1][:_TIMED_STEPS]]))
        )
        return 1 / statistics.median(end - start for start, end in pairwise(times))


def _batches(items: Sequence[Item]) -> list[Sequence[Item]]:
    rows = max(_BATCH_TOKENS // max((len(item.prompt) for item in items), default=1), 1)
    return [items[start : start + rows] for start in range(0, len(items), rows)]
