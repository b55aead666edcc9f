"""A prefix store's files at an fsspec URL."""

import errno
import random
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
_CONFLICT, _PRECONDITION_FAILED = 409, 412
# In a conflict the other writer has not finished, and may yet fail.
_PASSING = (_CONFLICT, 408, 429, 500, 502, 503, 504)
_PAUSES = (0.1, 0.3, 0.9)
_JITTER = random.SystemRandom()  # it leaves the program's own seeded generator alone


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
        try:
            data = self._call("cat_file", name, **({} if most is None else {"start": 0, "end": most}))
        except FileNotFoundError:
            raise
        except OSError as error:
            # S3 refuses any range of an empty file.
            if "range" not in str(error).lower():
                raise
            data = self._call("cat_file", name)[:most]
        return memoryview(bytearray(data))

    def create(self, name: str, pieces: Sequence[memoryview]) -> None:
        if not self._is_s3:  # where it would make a bucket
            self._call("makedirs", name.rpartition("/")[0], exist_ok=True)
        try:
            self._call("pipe_file", name, b"".join(pieces), mode="create")
        except OSError as error:
            if _http_status(error) in (_CONFLICT, _PRECONDITION_FAILED):
                raise FileExistsError(errno.EEXIST, "Another writer came first", name) from error
            raise

    def names_in(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [path.rpartition("/")[2] for path in self._call("ls", folder, detail=False)]
        return []

    def items(self) -> list[Item]:
        found = {}
        with suppress(FileNotFoundError):
            for path, details in self._call("find", "", detail=True).items():
                name = path.rpartition(f"{self._subfolder}/")[2]
                found[name] = Item(name, details.get("size") or 0, _time_of(details))
        # A mark whose file is gone is listed in its place, so that pruning finds it.
        names = {name.removesuffix(_USED) for name in found}
        pairs = {name: [found[x] for x in (name, name + _USED) if x in found] for name in names}
        return [Item(name, pair[0].nbytes, max(x.used for x in pair)) for name, pair in pairs.items()]

    def touch(self, names: Sequence[str]) -> None:
        with suppress(OSError):  # the store may be read-only
            for name in names:
                self._call("pipe_file", name + _USED, b"")

    def remove(self, names: Sequence[str]) -> None:
        for name in (name + suffix for name in names for suffix in (_USED, "")):
            with suppress(FileNotFoundError):
                self._call("rm_file", name)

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

    def _call(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        """Asks again if the server says that its trouble will pass. A server that does not answer is not waited for."""
        pauses = iter(_PAUSES)
        while True:
            try:
                files, root = self._opened
                return getattr(files, method)(f"{root}/{name}".rstrip("/"), *arguments, **options)
            except Exception as error:  # each protocol's client has errors of its own
                if _http_status(error) in _PASSING and (pause := next(pauses, None)):
                    time.sleep(pause * _JITTER.uniform(1, 1.5))
                elif isinstance(error, OSError):
                    raise
                else:
                    raise OSError(str(error) or type(error).__name__) from error


def _http_status(error: BaseException) -> int | None:
    """s3fs chooses its error by a response's wording, which differs between servers. The response is the cause."""
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None


def _time_of(details: Mapping[str, Any]) -> float:
    value = next((details[key] for key in _TIME_KEYS if details.get(key)), 0)
    with suppress(TypeError, ValueError):
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
        return value.timestamp() if isinstance(value, datetime) else float(value)
    return 0.0
