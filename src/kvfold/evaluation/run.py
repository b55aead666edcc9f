"""Compares cache settings on one model and text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvfold.errors import KVFoldError
from kvfold.evaluation.measure import Bench, Measurement
from kvfold.evaluation.reading import families
from kvfold.evaluation.sizing import Sizer, best_fit
from kvfold.evaluation.tasks import Case
from kvfold.evaluation.trials import Trial
from kvfold.hf.model import check_context, text_config
from kvfold.progress import progress_bar
from kvfold.setting import Setting

DEFAULT_SETTINGS = ("exact", "int8", "int4", "int4+matching:0.7", "int4+matching:0.9")


class Quantized(NamedTuple):
    weights: str
    load: Callable[[], Any]


@dataclass(frozen=True)
class Evaluation:
    model: str
    dtype: str
    device: str
    source: str  # of the text
    prompt_tokens: int
    scored_tokens: int  # in each trial
    depths: list[float]  # of each trial's key
    results: list[Measurement]  # the uncompressed run comes first
    failed: dict[str, str]  # why each of the other settings could not run
    context_length: int | None
    memory_limit: int | None
    best: str | None  # None if there is no limit, or nothing fits
    task_tokens: int = 0  # the longest prompt of a task


def evaluate(
    model: Any,
    tokenizer: Any,
    source: str,
    trials: Sequence[Trial],
    settings: Sequence[Setting],
    context_length: int | None = None,
    memory_limit: int | None = None,
    cases: Sequence[Case] = (),
    quantized: Quantized | None = None,
    replays_once: bool = False,
) -> Evaluation:
    """A setting that fails is reported, and costs the others nothing.

    The reference is `model` with an exact cache. Given `quantized`, every setting then runs on that model.
    """
    if context_length is not None:
        check_context(text_config(model), context_length)
    bench, results, failed, weights = (
        Bench(model, tokenizer, trials, cases),
        list[Measurement](),
        dict[str, str](),
        None,
    )
    named = {str(setting): setting for setting in (Setting("exact"), *settings)}
    runs, sizer = [[Setting("exact")]] * bool(quantized) + families(list(named.values())), Sizer(bench)
    with progress_bar(True) as bar:
        task = bar.add_task("", total=len(runs))
        for done, family in enumerate(runs):
            bar.update(task, description=f"Measuring {', '.join(map(str, family))}", completed=done)
            if quantized and done == 1:
                bench.model, weights = quantized.load(), quantized.weights
            try:
                sizes = [sizer.project(x, context_length) if context_length else (None, None) for x in family]
                for result, (size, peak) in zip(bench.measure_family(family, replays_once), sizes, strict=True):
                    results.append(replace(result, weights=weights, projected_nbytes=size, projected_peak_nbytes=peak))
            except KVFoldError as error:
                if not results:
                    raise
                failed |= dict.fromkeys(map(str, family), str(error))
    results.sort(key=lambda result: list(named).index(result.setting))
    best = None if memory_limit is None else best_fit(results, memory_limit)
    return Evaluation(
        model=str(model.name_or_path),
        dtype=str(model.dtype).removeprefix("torch."),
        device=str(model.device),
        source=source,
        prompt_tokens=len(trials[0].prompt),
        scored_tokens=len(trials[0].continuation) - 1,
        depths=[trial.depth for trial in trials],
        results=results,
        failed=failed,
        context_length=context_length,
        memory_limit=memory_limit,
        best=None if best is None else best.setting,
        task_tokens=max((len(case.prompt) for case in cases), default=0),
    )
