"""Local files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

PARTIAL = ".partial"


def write_file(path: Path, pieces: Iterable[memoryview], *, replace: bool = True, durable: bool = True) -> None:
    """Without `replace`, a file that exists stays, and FileExistsError is raised."""
    draft = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with open(draft, "xb") as file:
            if replace and path.is_file():
                os.chmod(draft, path.stat().st_mode & 0o777)
            file.writelines(pieces)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if replace or not _link(draft, path):
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _link(draft: Path, path: Path) -> bool:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except OSError:  # a file system with no hard links
        return False
    return True


def read_file(path: Path, most: int | None = None) -> memoryview:
    """A private copy. A mapped file could change after its checksum was taken."""
    with open(path, "rb") as file:
        import numpy as np  # here, because `ask --server` seldom reads a file of the store

        size = os.fstat(file.fileno()).st_size
        data = np.empty(size if most is None else min(size, most), np.uint8).data
        return data[: file.readinto(data)]
