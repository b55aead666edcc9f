"""The output file, which is also the record of how far a job has come."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from kvfold.batch.jobs import BatchJob
from kvfold.batch.outputs import FIRST_FIELDS, LAST_FIELDS, Csv, JsonLines, Record, cell_text, read_records
from kvfold.errors import InvalidInput
from kvfold.storage.files import write_file
from kvfold.storage.migrations import ROW_KEY_CHARACTERS, batch_outcome, batch_record

Outcome = dict[str, Any]  # an answer, its count of tokens and why it ended, or an error


class ModelStamp(NamedTuple):
    stamp: str  # of the contents of its files
    changed: float | None  # when they last were, if they are the user's own


class Results:
    """One record for each row. Records are appended as answers come, and put in the rows' order at the end."""

    def __init__(
        self, path: Path, jobs: Sequence[BatchJob], is_csv: bool, redo: bool, model: ModelStamp | None
    ) -> None:
        self._path, self._jobs = path, jobs
        self._names = _output_names(dict.fromkeys(name for job in jobs for name in job.others))
        self._format = Csv(list(self._names.values())) if is_csv else JsonLines()
        records, keys = list(read_records(path)), {job.key for job in jobs}
        if model is not None and records:
            written = path.stat().st_mtime
            records = [batch_record(record, written, *model) for record in records]
        self._stamp = model.stamp if model else ""
        self.outcomes: dict[str, Outcome] = {}
        self.outdated: list[Record] = []
        self._stamps: dict[str, str] = {}  # of the answers that were there already
        for record in (record for record in records if "answer" in record):  # rows with errors are tried again
            key, stamp = record["key"][:ROW_KEY_CHARACTERS], record["key"][ROW_KEY_CHARACTERS:]
            if key in keys and (stamp == self._stamp or not (stamp and model)):
                self.outcomes[key], self._stamps[key] = batch_outcome(record), stamp
            else:
                self.outdated.append(record)
        if not redo and (earlier := sum(record["key"][:ROW_KEY_CHARACTERS] in keys for record in self.outdated)):
            raise InvalidInput(
                f"{path} holds answers ({earlier:,}) from before the model's files changed. Choose another --output, "
                "or pass --redo to answer those rows again."
            )
        if not redo and (strangers := self._not_from_edits(records)):
            raise InvalidInput(
                f"{path} holds answers ({strangers:,}) for other questions, documents or settings. Choose another "
                f"--output, or pass --redo to drop them and keep the other {len(self.outcomes):,}."
            )

    def add(self, outcomes: Iterable[tuple[BatchJob, Outcome]]) -> None:
        outcomes = list(outcomes)
        # Outdated answers stay until there is a new one, so that a job that cannot start loses nothing.
        if self.outdated and any("answer" in outcome for _, outcome in outcomes):
            self.finish()
        with open(self._path, "ab") as file:
            file.write(b"".join(self._format.line(self._record(job, outcome)) for job, outcome in outcomes))
            file.flush()
            os.fsync(file.fileno())
        self.outcomes.update((job.key, outcome) for job, outcome in outcomes)

    def rewrite(self) -> None:
        current = (self._record(job, self.outcomes[job.key]) for job in self._jobs if job.key in self.outcomes)
        lines = map(self._format.line, chain(current, self.outdated))
        write_file(self._path, map(memoryview, chain([self._format.header], lines)))

    def finish(self) -> None:
        self.outdated = []
        self.rewrite()

    def _record(self, job: BatchJob, outcome: Outcome) -> Record:
        others = {self._names[name]: value for name, value in job.others.items()}
        key = job.key + self._stamps.get(job.key, self._stamp)
        return {"row": job.row, "id": job.id, "question": job.question, **others, **outcome, "key": key}

    def _not_from_edits(self, records: list[Record]) -> int:
        """How many outdated answers cannot be traced to a row that was edited."""
        misread = {job.misread_key for job in self._jobs}
        outdated = [record for record in self.outdated if record["key"][:ROW_KEY_CHARACTERS] not in misread]
        # Only an answer that still matches shows that this is the same job, with the same settings.
        if not self.outcomes:
            return len(outdated)
        waiting = [job for job in self._jobs if job.key not in self.outcomes and not job.problem]
        ids = {cell_text(job.id) for job in waiting}
        # With no id, a row is known by its place, unless rows were added or removed.
        places = {cell_text(record.get("row")) for record in records}
        is_aligned = places == {str(job.row) for job in self._jobs}
        rows = {str(job.row) for job in waiting if job.id is None and is_aligned}
        labels = ((cell_text(record.get("id")), cell_text(record.get("row"))) for record in outdated)
        return sum(label not in ids if label else row not in rows for label, row in labels)


def _output_names(names: Iterable[str]) -> dict[str, str]:
    """For the input's other fields. One whose name is taken, such as a reference answer, becomes input_answer."""
    renamed, taken = {}, {*FIRST_FIELDS, *LAST_FIELDS}
    for name in names:
        new = name
        while new in taken or new.casefold() in (*FIRST_FIELDS, *LAST_FIELDS):
            new = f"input_{new}"
        taken.add(new)
        renamed[name] = new
    return renamed


@contextmanager
def open_results(
    output: Path | str, jobs: Sequence[BatchJob], redo: bool = False, model: ModelStamp | None = None
) -> Iterator[Results]:
    path = Path(os.path.realpath(os.path.expanduser(output)))
    if str(output) == "-" or (os.path.exists(output) and not os.path.isfile(output)):
        raise InvalidInput(f"--output must be a regular file, from which the job can resume, and {output} is not.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=0)
    except Timeout as error:
        raise InvalidInput(f"Another kvfold batch is writing {output}. Wait for it, or stop it.") from error
    except OSError as error:
        raise InvalidInput(f"Cannot write {output}: {error.strerror}. Choose another --output.") from error
    with held:
        results = Results(path, jobs, Path(output).suffix.lower() == ".csv", redo, model)
        results.rewrite()
        yield results
        results.finish()
