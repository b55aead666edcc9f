"""The output file, which is also the record of how far a job has come."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kvfold.batch.jobs import Job
from kvfold.errors import InvalidInput
from kvfold.storage.files import write_file

Outcome = dict[str, Any]  # an answer and its count of tokens, or an error

_LINE_START = b'{"row": '
_WAY_OUT = "Choose another --output, or delete it to start again."


class Results:
    """One line for each row. Lines are appended as answers come, and put in the rows' order at the end."""

    def __init__(self, path: Path, jobs: Sequence[Job]) -> None:
        self._path, self._jobs = path, jobs
        # Errors are left out, so that their rows are tried again.
        self.outcomes = {
            record["key"]: {"answer": record["answer"], "new_tokens": record.get("new_tokens")}
            for record in _records(path)
            if "answer" in record
        }
        if strangers := len(self.outcomes.keys() - {job.key for job in jobs}):
            raise InvalidInput(
                f"{path} holds answers ({strangers:,}) for other questions, documents or settings. {_WAY_OUT}"
            )

    def add(self, outcomes: Iterable[tuple[Job, Outcome]]) -> None:
        outcomes = list(outcomes)
        with open(self._path, "ab") as file:
            file.write(b"".join(_line(job, outcome) for job, outcome in outcomes))
            file.flush()
            os.fsync(file.fileno())
        self.outcomes.update((job.key, outcome) for job, outcome in outcomes)

    def rewrite(self) -> None:
        lines = (_line(job, self.outcomes[job.key]) for job in self._jobs if job.key in self.outcomes)
        write_file(self._path, map(memoryview, lines))


@contextmanager
def open_results(output: Path | str, jobs: Sequence[Job]) -> Iterator[Results]:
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
        results = Results(path, jobs)
        results.rewrite()
        yield results
        results.rewrite()


def _records(path: Path) -> Iterator[dict[str, Any]]:
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").rstrip(b"\0").split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            is_cut_short = number == len(lines) and _LINE_START.startswith(line[: len(_LINE_START)])
            if is_cut_short or not line.strip():
                continue
            record = None
        if not (isinstance(record, dict) and isinstance(record.get("key"), str) and {"answer", "error"} & set(record)):
            raise InvalidInput(f"Line {number} of {path} is not a result of kvfold batch. {_WAY_OUT}")
        yield record


def _line(job: Job, outcome: Outcome) -> bytes:
    record = {"row": job.row, "id": job.id, "question": job.question, **outcome, "key": job.key}
    return json.dumps(record).encode() + b"\n"
