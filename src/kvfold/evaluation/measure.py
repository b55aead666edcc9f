"""Runs the trials under one cache setting."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kvfold.documents.samples import right_padded
from kvfold.errors import InvalidInput
from kvfold.evaluation.trials import Trial
from kvfold.hf.cache import Cache
from kvfold.hf.prefill import prefill
from kvfold.setting import Setting

# Trials run as rows of one batch, up to this many tokens: a step costs little more for several rows.
_BATCH_TOKENS = 8192
_TIMED_STEPS = 12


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


class Bench:
    """The first setting that it measures is the reference for the rest."""

    def __init__(self, model: Any, tokenizer: Any, trials: Sequence[Trial]) -> None:
        self.model, self.tokenizer, self.trials = model, tokenizer, trials
        self._reference: Tensor | None = None

    def new_cache(self, setting: Setting, **options: Any) -> Cache:
        return Cache(self.model, **setting.cache_options(self.tokenizer), **options)

    def read(self, setting: Setting, prompts: list[list[int]], **options: Any) -> Cache:
        return prefill(self.model, torch.tensor(prompts), self.new_cache(setting, **options), progress=False)

    @torch.no_grad()
    def measure(self, setting: Setting) -> Measurement:
        rows = max(_BATCH_TOKENS // len(self.trials[0].prompt), 1)
        parts, in_prompt, after, nbytes, clipped, speed = [], [], [], 0, 0, 0.0
        for start in range(0, len(self.trials), rows):
            trials = self.trials[start : start + rows]
            cache = self.read(setting, [trial.prompt for trial in trials])
            nbytes, clipped = nbytes + cache.nbytes, clipped + cache.stats().clipped_values
            speed = speed or self._speed(cache.fork(), trials[0])
            steps = self._steps(cache.fork(), torch.tensor([trial.continuation[:-1] for trial in trials]))
            parts.append(torch.stack(list(steps), 1).float().log_softmax(-1))

            questions = torch.tensor([trial.question[:-1] for trial in trials], device=self.model.device)
            self.model(input_ids=questions, cache=cache, use_cache=True)
            found = self.finds_keys(cache, trials)
            after += found
            del cache
            if setting != Setting(setting.format):  # a format alone does not depend on what follows
                found = self.finds_keys(self.read(setting, [x.prompt + x.question[:-1] for x in trials]), trials)
            in_prompt += found

        predicted = torch.cat(parts)
        if predicted.isnan().any():
            raise InvalidInput(f"The model's logits are not finite with {setting}. Try --dtype float32.")
        reference = self._reference = predicted if self._reference is None else self._reference
        targets = torch.tensor([trial.continuation[1:] for trial in self.trials])
        divergence = (reference.exp() * (reference - predicted)).where(reference.isfinite(), 0.0).sum(-1)
        return Measurement(
            setting=str(setting),
            nbytes=round(nbytes / len(self.trials)),
            kl=max(float(divergence.mean()), 0.0),
            top1_agreement=float((predicted.argmax(-1) == reference.argmax(-1)).double().mean()),
            perplexity=float(predicted.gather(-1, targets[..., None]).double().mean().neg().exp()),
            found_in_prompt=in_prompt,
            found_after=after,
            tokens_per_second=speed,
            clipped_values=clipped,
        )

    def _steps(self, cache: Cache, ids: Tensor) -> Iterator[Tensor]:
        """Logits [rows, vocabulary], a token at a time as in generation: tokens of one pass see each other exactly."""
        for column in ids.to(self.model.device).split(1, 1):
            yield self.model(input_ids=column, cache=cache, use_cache=True).logits[:, -1].cpu()

    def finds_keys(self, cache: Cache, trials: Sequence[Trial]) -> list[bool]:
        """Greedy decoding gives the key exactly if each of its tokens is the likeliest after those before it."""
        ids, real = right_padded([trial.question[-1:] + trial.answer for trial in trials])
        chosen = torch.stack([logits.argmax(-1) for logits in self._steps(cache, ids[:, :-1])], 1)
        return list(((chosen == ids[:, 1:]) | ~real[:, 1:]).all(1).tolist())

    def _speed(self, cache: Cache, trial: Trial) -> float:
        """Tokens a second for the first row alone."""
        cache.batch_select_indices(torch.tensor([0]))
        times = [time.perf_counter()]
        times += (
            time.perf_counter() for _ in self._steps(cache, torch.tensor([trial.continuation[:-1][:_TIMED_STEPS]]))
        )
        return 1 / statistics.median(end - start for start, end in pairwise(times))
