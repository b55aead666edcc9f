"""A safetensors file with a kind, a version, a manifest and a checksum. `docs/saving.md` describes it.

The bytes are laid out here because the checksum has to cover the header, and the very bytes that are then used.
PyTorch is imported only where a tensor is made, so that listing a store does not wait for it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import xxhash

from kvfold.errors import CacheFileError, InvalidInput

if TYPE_CHECKING:
    import torch
    from torch import Tensor

VERSIONS = {"cache": 2, "prefix": 1}  # the latest of each kind

_DTYPES = {"I64": "int64", "I32": "int32", "F32": "float32", "BF16": "bfloat16", "F16": "float16", "U8": "uint8"}
_DTYPE_NAMES = {f"torch.{dtype}": name for name, dtype in _DTYPES.items()}
_CHECKSUM_BYTES = 16
_LARGEST_HEADER = 16 << 20
_OPENING = b'{"__metadata__":{"kvfold":'
START_BYTES = 8 + len(_OPENING)


@dataclass
class Contents:
    manifest: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    version: int = 0  # of the file that they were read from

    def add(self, name: str, values: Any) -> None:
        """Takes a tensor or an array. None adds nothing."""
        import torch

        if values is not None:
            self.tensors[name] = torch.as_tensor(values).detach().cpu().contiguous()

    def view(self, name: str, dtype: torch.dtype | None, *shape: int | None) -> Tensor:
        """A tensor that still lies in the file's buffer. None stands for any dtype or size."""
        x = self.tensors[name]
        fits = x.ndim == len(shape) and all(wanted in (None, size) for wanted, size in zip(shape, x.shape, strict=True))
        require(fits and dtype in (None, x.dtype), f"{name} has the wrong shape or dtype")
        return x

    def array(self, name: str, dtype: torch.dtype, *shape: int | None) -> Any:
        return self.view(name, dtype, *shape).numpy().copy()

    def optional(self, name: str, dtype: torch.dtype, *shape: int | None) -> Any:
        return self.array(name, dtype, *shape) if name in self.tensors else None


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[str(dtype)]


def named_dtype(name: str) -> torch.dtype:
    import torch

    dtype: torch.dtype = getattr(torch, _DTYPES[name])
    return dtype


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


@contextmanager
def validating(name: str) -> Iterator[None]:
    """A checksum proves nothing about who wrote a file, so any field may be missing or of any type."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise CacheFileError(f"{name} is malformed: {problem[:300]}. Make it again.") from error


def serialise(kind: str, contents: Contents) -> list[memoryview]:
    """The file's bytes, in pieces that share the tensors' memory."""
    import torch

    manifest = json.dumps(contents.manifest, separators=(",", ":"))
    header: dict[str, Any] = {"__metadata__": {"kvfold": kind, "version": str(VERSIONS[kind]), "manifest": manifest}}
    checksum = torch.zeros(_CHECKSUM_BYTES, dtype=torch.uint8, device="cpu")
    # The widest elements come first, so that each tensor is aligned with no gap.
    tensors = [*sorted(contents.tensors.items(), key=lambda item: -item[1].element_size()), ("checksum", checksum)]
    pieces, size = [], 0
    for name, x in tensors:
        header[name] = {"dtype": dtype_name(x.dtype), "shape": x.shape, "data_offsets": [size, size + x.nbytes]}
        if x.numel():
            pieces.append(bytes_of(x))
        size += x.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise InvalidInput(f"The file's header would pass its limit of {_LARGEST_HEADER >> 20} MiB. Save fewer rows.")
    pieces = [memoryview(len(text).to_bytes(8, "little") + text), *pieces[:-1]]
    return [*pieces, memoryview(_checksum(pieces))]


def bytes_of(x: Tensor) -> memoryview:
    return x.detach().cpu().contiguous().as_strided((x.numel(),), (1,)).view(named_dtype("U8")).numpy().data


def header_end(name: str, start: memoryview) -> int:
    """Where the header ends, from the file's first bytes. It refuses other kinds of file at once."""
    if not _OPENING.startswith(bytes(start[8:START_BYTES])):
        raise CacheFileError(f"{name} is not a kvfold cache, or its start was altered. Give a file that kvfold saved.")
    if len(start) < START_BYTES:
        raise _truncated(name)
    if (length := int.from_bytes(start[:8], "little")) > _LARGEST_HEADER:
        raise _altered(name)
    return 8 + length


def peek(name: str, start: memoryview) -> Any:
    """The manifest, which nothing has checked yet."""
    with validating(name):
        return json.loads(json.loads(bytes(start[8 : header_end(name, start)]))["__metadata__"]["manifest"])


def parse(name: str, kind: str, data: memoryview, with_tensors: bool = True) -> Contents:
    """`data` is the whole file, in writable memory that the tensors then share."""
    end = header_end(name, data)
    if _checksum([data[:-_CHECKSUM_BYTES]]) != data[-_CHECKSUM_BYTES:]:
        raise _truncated(name) if _is_short(data, end) else _altered(name)
    with validating(name):
        header = json.loads(bytes(data[8:end]))
        metadata = header.pop("__metadata__")
        if (version := int(metadata["version"])) > (latest := VERSIONS[kind]):
            raise CacheFileError(
                f"{name} is newer than this kvfold: it has format version {version}, not {latest}. Upgrade kvfold."
            )
        require(version > 0, f"there is no format version {version}")
        if metadata["kvfold"] != kind:
            raise CacheFileError(f"{name} holds a kvfold {metadata['kvfold']!s:.40}, not a {kind}. Give another file.")
        tensors = {}
        if with_tensors:
            tensors = {key: _tensor(key, entry, data[end:]) for key, entry in header.items()}
            require(sum(x.nbytes for x in tensors.values()) == len(data) - end, "its tensors do not add up to its size")
        return Contents(dict(json.loads(metadata["manifest"])), tensors, version)


def _tensor(key: str, entry: Any, data: memoryview) -> Tensor:
    import torch

    dtype, shape, (start, stop) = named_dtype(entry["dtype"]), entry["shape"], entry["data_offsets"]
    numbers = [*shape, start, stop]
    require(len(shape) <= 4 and all(type(n) is int and 0 <= n <= len(data) + 2**20 for n in numbers), f"{key} is huge")
    size = math.prod(shape) * dtype.itemsize
    require(start + size == stop <= len(data) and start % dtype.itemsize == 0, f"{key} lies outside the file")
    if not size:
        require(math.prod(filter(None, shape)) < 2**40, f"{key} is huge")
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data[start:stop], dtype=dtype).view(shape)


def _checksum(pieces: Sequence[memoryview]) -> bytes:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _is_short(data: memoryview, end: int) -> bool:
    try:
        return bool(len(data) < end or len(data) < end + json.loads(bytes(data[8:end]))["checksum"]["data_offsets"][1])
    except (ValueError, TypeError, LookupError, RecursionError):
        return False


def _truncated(name: str) -> CacheFileError:
    return CacheFileError(f"{name} is truncated. Copy it or make it again.")


def _altered(name: str) -> CacheFileError:
    return CacheFileError(f"{name} was altered or damaged: it does not match its checksum. Copy it or make it again.")
