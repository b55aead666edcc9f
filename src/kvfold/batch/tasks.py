"""Cuts a job into tasks: some questions about one document."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvfold.batch.jobs import BatchJob, Document
from kvfold.batch.results import Outcome

Finished = list[tuple[BatchJob, Outcome]]


class Task(NamedTuple):
    document: Document
    jobs: Sequence[BatchJob]

    @property
    def questions(self) -> list[str]:
        return [job.question or "" for job in self.jobs]

    @property
    def paths(self) -> list[str]:
        """Of the files or folders that hold the document's text."""
        sources = (job.document.source for job in self.jobs if job.document)
        return sorted({os.path.abspath(source) for source in sources if not isinstance(source, str)})

    def failed(self, message: str) -> Finished:
        return [(job, {"error": message}) for job in self.jobs]


def plan_tasks(jobs: Iterable[BatchJob], batch_size: int) -> list[list[Task]]:
    """For each document, wherever its rows lie in the file. Questions of like length go together."""
    by_text: dict[str, tuple[Document, list[BatchJob]]] = {}
    for job in jobs:
        if job.document is not None:
            by_text.setdefault(job.document.digest, (job.document, []))[1].append(job)
    plan = []
    for document, rows in by_text.values():
        rows.sort(key=lambda job: len(job.question or ""))
        plan.append([Task(document, rows[start : start + batch_size]) for start in range(0, len(rows), batch_size)])
    return plan
