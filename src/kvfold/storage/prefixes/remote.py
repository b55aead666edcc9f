"""A prefix store's files at an fsspec URL."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import fsspec

from kvfold.errors import InvalidInput
from kvfold.storage.prefixes.locations import Item

# Object stores cannot change a file's time, so an empty file beside it is written again at each use.
_USED = ".used"
_TIME_KEYS = ("LastModified", "mtime", "last_modified", "updated", "created")
# By default s3fs tries for minutes, which is longer than most prefills take.
_IMPATIENT = {"connect_timeout": 3, "read_timeout": 15, "retries": {"total_max_attempts": 1}}


class RemoteFolder:
    def __init__(self, url: str, subfolder: str, options: Mapping[str, Any]) -> None:
        self._url, self._subfolder, self._options = url, subfolder, dict(options)
        self._is_s3 = url.startswith(("s3://", "s3a://"))
        try:
            fsspec.get_filesystem_class(re.split("::|://", url)[0])
        except (ImportError, ValueError) as error:
            remedy = "Run pip install s3fs" if self._is_s3 else "Give a folder, or install that protocol's package"
            raise InvalidInput(f"Cannot use the store {self}: {str(error).rstrip('.')}. {remedy}.") from error

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*", "", self._url)  # without passwords and tokens

    def read(self, name: str, most: int | None = None) -> memoryview:
        with self._connected() as (files, root):
            try:
                data = files.cat_file(f"{root}/{name}", **({} if most is None else {"start": 0, "end": most}))
            except FileNotFoundError:
                raise
            except OSError as error:
                # S3 refuses any range of an empty file.
                if "range" not in str(error).lower():
                    raise
                data = files.cat_file(f"{root}/{name}")[:most]
            return memoryview(bytearray(data))

    def create(self, name: str, pieces: Sequence[memoryview]) -> None:
        with self._connected() as (files, root):
            path = f"{root}/{name}"
            if not self._is_s3:  # where it would make a bucket
                files.makedirs(path.rpartition("/")[0], exist_ok=True)
            files.pipe_file(path, b"".join(pieces), mode="create")

    def names_in(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._connected() as (files, root):
            return [path.rpartition("/")[2] for path in files.ls(f"{root}/{folder}", detail=False)]
        return []

    def items(self) -> list[Item]:
        found = {}
        with suppress(FileNotFoundError), self._connected() as (files, root):
            for path, details in files.find(root, detail=True).items():
                name = path.rpartition(f"{self._subfolder}/")[2]
                found[name] = Item(name, details.get("size") or 0, _time_of(details))
        # A mark whose file is gone is listed in its place, so that pruning finds it.
        names = {name.removesuffix(_USED) for name in found}
        pairs = {name: [found[x] for x in (name, name + _USED) if x in found] for name in names}
        return [Item(name, pair[0].nbytes, max(x.used for x in pair)) for name, pair in pairs.items()]

    def touch(self, names: Sequence[str]) -> None:
        with suppress(OSError), self._connected() as (files, root):  # the store may be read-only
            for name in names:
                files.pipe_file(f"{root}/{name}{_USED}", b"")

    def remove(self, names: Sequence[str]) -> None:
        for name in (name + suffix for name in names for suffix in (_USED, "")):
            with suppress(FileNotFoundError), self._connected() as (files, root):
                files.rm_file(f"{root}/{name}")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        options = {"use_listings_cache": False, "skip_instance_cache": True, **self._options}
        if self._is_s3:
            configured = options.get("config_kwargs", fsspec.config.conf.get("s3", {}).get("config_kwargs", {}))
            options["config_kwargs"] = _IMPATIENT | configured
        files, path = fsspec.url_to_fs(self._url, **options)
        if self._is_s3:
            files.retries = 2
        return files, f"{path.rstrip('/')}/{self._subfolder}"

    @contextmanager
    def _connected(self) -> Iterator[tuple[Any, str]]:
        try:
            yield self._opened
        except OSError:
            raise
        except Exception as error:  # each protocol's client has errors of its own
            raise OSError(str(error) or type(error).__name__) from error


def _time_of(details: Mapping[str, Any]) -> float:
    value = next((details[key] for key in _TIME_KEYS if details.get(key)), 0)
    with suppress(TypeError, ValueError):
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
        return value.timestamp() if isinstance(value, datetime) else float(value)
    return 0.0
