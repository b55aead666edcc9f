"""Answers the rows that the output file lacks."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from kvfold.batch.cluster import run_on_ray
from kvfold.batch.jobs import Job
from kvfold.batch.results import Results
from kvfold.batch.tasks import Finished, Task, plan_tasks
from kvfold.batch.worker import Recipe, Worker
from kvfold.errors import InvalidInput
from kvfold.progress import progress_bar

_SECONDS_BETWEEN_LINES = 10


def run_jobs(
    jobs: Sequence[Job],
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
    batches = _run_here(recipe, plan) if ray is None else run_on_ray(ray, workers, recipe, plan)
    with progress_bar(True) as bar, closing(batches):
        shown, last_line = bar.add_task("Answering", total=len(jobs), completed=len(results.outcomes)), float("-inf")
        for finished in batches:
            results.add(finished)
            bar.advance(shown, len(finished))
            if bar.disable and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                report(f"{len(results.outcomes):,} of {len(jobs):,} rows done.")
                last_line = time.monotonic()


def _run_here(recipe: Recipe, plan: list[list[Task]]) -> Generator[Finished, None, None]:
    worker = Worker(recipe)
    for task in (task for tasks in plan for task in tasks):
        try:
            text = task.document.read()
        except InvalidInput as error:
            yield task.failed(str(error))
        else:
            yield list(zip(task.jobs, worker.answer(text, task.questions), strict=True))
