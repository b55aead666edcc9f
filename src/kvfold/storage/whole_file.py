"""Makes a small file appear whole, or not at all."""

import os
import shutil
import tempfile
from pathlib import Path

from kvfold.errors import InvalidInput


def write_whole(path: Path, data: bytes) -> None:
    """A file that is replaced keeps its permissions."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            with open(draft := Path(scratch, path.name), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror}. Free some space, or choose another.") from error
