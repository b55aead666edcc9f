"""Where a prefix store keeps its files. Every failure of a location is an OSError."""

import errno
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvfold.errors import InvalidInput
from kvfold.storage.files import read_file, write_file

# A store shares its folder with no file of anyone else's, nor with a later layout.
SUBFOLDER = "prefixes-v1"
# A store leaves a twentieth of its disk free for other programs, and need not leave more than this.
_SPARE_SHARE, _MOST_SPARE_BYTES = 20, 2 * 10**9


class Item(NamedTuple):
    name: str
    nbytes: int
    used: float  # seconds since 1970


class Location(Protocol):
    def read(self, name: str, most: int | None = None) -> memoryview: ...

    def create(self, name: str, pieces: Sequence[memoryview]) -> None:
        """Raises FileExistsError if another writer came first."""

    def names_in(self, folder: str) -> list[str]: ...

    def items(self) -> list[Item]: ...

    def touch(self, names: Sequence[str]) -> None:
        """Marks them as used, in this order."""

    def remove(self, names: Sequence[str]) -> None: ...


def open_location(location: Any, storage_options: Mapping[str, Any] | None = None) -> Location:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidInput(f"A store's location is a folder or an fsspec URL, not {location!r:.80}.")
    text = text.removeprefix("file://").removeprefix("local://")
    if "://" not in text:
        return LocalFolder(Path(os.path.abspath(os.path.expanduser(text))))
    from kvfold.storage.prefixes.remote import RemoteFolder

    return RemoteFolder(text, SUBFOLDER, storage_options or {})


class LocalFolder:
    def __init__(self, folder: Path) -> None:
        self._root = folder / SUBFOLDER

    def __str__(self) -> str:
        return str(self._root.parent)

    def read(self, name: str, most: int | None = None) -> memoryview:
        return read_file(self._root / name, most)

    def create(self, name: str, pieces: Sequence[memoryview]) -> None:
        path = self._root / name
        self._root.mkdir(0o700, parents=True, exist_ok=True)  # the files hold the text
        disk = shutil.disk_usage(self._root)
        spare = min(disk.total // _SPARE_SHARE, _MOST_SPARE_BYTES)
        # Labels are tiny, and without one a document could not be removed. Some file systems report no size.
        if disk.total and disk.free - sum(x.nbytes for x in pieces) < spare and not name.endswith(".label"):
            raise OSError(errno.ENOSPC, "its disk is nearly full, and kvfold store prune makes room")
        path.parent.mkdir(exist_ok=True)
        # After a power cut the checksum finds what did not reach the disk.
        write_file(path, pieces, replace=False, durable=False)

    def names_in(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._root / folder)
        except FileNotFoundError:
            return []

    def items(self) -> list[Item]:
        return list(self._items(""))

    def touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        for name in names:
            with suppress(OSError):  # it is gone, or the store is read-only
                os.utime(self._root / name, ns=(now, now))

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)
        for folder in {os.path.dirname(name) for name in names} - {""}:
            with suppress(OSError):  # it is not empty
                (self._root / folder).rmdir()

    def _items(self, folder: str) -> Iterator[Item]:
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if not entry.is_dir(follow_symlinks=False):
                        status = entry.stat(follow_symlinks=False)
                        yield Item(folder + entry.name, status.st_size, status.st_mtime)
                    elif not folder:
                        yield from self._items(f"{entry.name}/")
