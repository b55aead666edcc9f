"""Answers the rows that the output file lacks."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

from kvfold.batch.cluster import run_on_ray
from kvfold.batch.jobs import BatchJob, Document
from kvfold.batch.results import Results
from kvfold.batch.tasks import Finished, Task, plan_tasks
from kvfold.batch.worker import Recipe, Worker
from kvfold.errors import InvalidInput
from kvfold.hf.loading import load_context_length, load_tokenizer, quieten_transformers
from kvfold.progress import progress_bar
from kvfold.text.prompts import check_fit

_SECONDS_BETWEEN_LINES = 10


def run_jobs(
    jobs: Sequence[BatchJob],
    results: Results,
    recipe: Recipe,
    batch_size: int,
    ray: str | None,
    workers: int | None,
    report: Callable[[str], object],
) -> None:
    """Progress is a bar on a terminal, and elsewhere a line to `report` now and then."""
    results.add((job, {"error": job.problem}) for job in jobs if job.problem)
    if not (plan := plan_tasks((job for job in jobs if job.key not in results.outcomes), batch_size)):
        return
    workers_here = ExitStack()
    batches = _run_here(recipe, plan, workers_here) if ray is None else run_on_ray(ray, workers, recipe, plan)
    with workers_here, progress_bar(True) as bar, closing(batches):
        shown, last_line = bar.add_task("Answering", total=len(jobs), completed=len(results.outcomes)), float("-inf")
        for finished in batches:
            results.add(finished)
            bar.advance(shown, len(finished))
            if bar.disable and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                report(f"{len(results.outcomes):,} of {len(jobs):,} rows done.")
                last_line = time.monotonic()


def _run_here(recipe: Recipe, plan: list[list[Task]], cleanup: ExitStack) -> Generator[Finished, None, None]:
    """The weights load with the first document that fits the context."""
    quieten_transformers()
    context, tokenizer = load_context_length(recipe.model), cache(lambda: load_tokenizer(recipe.model))
    worker = cache(lambda: cleanup.enter_context(closing(Worker(recipe))))
    for tasks in plan:
        try:
            text = tasks[0].document.read()
        except InvalidInput as error:
            yield from (task.failed(str(error)) for task in tasks)
            continue
        # No token is shorter than a byte, so a short text needs no tokenizer here.
        is_long = context is not None and len(text.encode("utf-8", "replace")) > context
        if is_long and (problem := _overflow(tokenizer(), tasks[0].document, context)):
            yield from (task.failed(problem) for task in tasks)
            continue
        for task in tasks:
            yield list(zip(task.jobs, worker().answer(text, task.questions, task.paths), strict=True))


def _overflow(tokenizer: Any, document: Document, context: int | None) -> str | None:
    try:
        check_fit(tokenizer, document.sources(), [], context)
    except InvalidInput as error:
        return str(error)
    return None
