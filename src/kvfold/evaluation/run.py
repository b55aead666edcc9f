"""Compares cache settings on one model and text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvfold.errors import KVFoldError
from kvfold.evaluation.measure import Bench, Measurement
from kvfold.evaluation.sizing import best_fit, project_bytes
from kvfold.evaluation.trials import Trial
from kvfold.formats.names import NAMES
from kvfold.hf.model import check_context, text_config
from kvfold.progress import progress_bar
from kvfold.setting import Setting

DEFAULT_SETTINGS = (
    *(name for name in NAMES if name != "int2"),
    "int8+think:0.4",
    "int8+snapkv:0.75",
    "int4+kvzip:0.75",
)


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


def evaluate(
    model: Any,
    tokenizer: Any,
    source: str,
    trials: Sequence[Trial],
    settings: Sequence[Setting],
    context_length: int | None = None,
    memory_limit: int | None = None,
) -> Evaluation:
    """A setting that fails is reported, and costs the others nothing."""
    if context_length is not None:
        check_context(text_config(model), context_length)
    bench, results, failed = Bench(model, tokenizer, trials), list[Measurement](), {}
    settings = list({str(setting): setting for setting in (Setting("exact"), *settings)}.values())
    with progress_bar(True) as bar:
        task = bar.add_task("", total=len(settings))
        for done, setting in enumerate(settings):
            bar.update(task, description=f"Measuring {setting}", completed=done)
            try:
                projected = None if context_length is None else project_bytes(bench, setting, context_length)
                results.append(replace(bench.measure(setting), projected_nbytes=projected))
            except KVFoldError as error:
                if not results:
                    raise
                failed[str(setting)] = str(error)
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
    )
