"""Counts of bytes, as people write and read them."""

from contextlib import suppress
from numbers import Integral

from kvfold.errors import InvalidInput


def parse_size(size: int | str, name: str = "The value") -> int:
    """Bytes, from a count or from text such as "500MB" or "2 GiB". `name` is what an error calls it."""
    count = -1.0
    if isinstance(size, Integral) and not isinstance(size, bool) and size >= 0:
        return int(size)
    if isinstance(size, str):
        import bitmath  # here, so that --help stays instant

        with suppress(ValueError):
            count = bitmath.parse_string(size.strip(), system=bitmath.SI, strict=False).bytes
    if not 0 <= count < 1e30:
        raise InvalidInput(f"{name} is {size!r:.80}, which is not a size. Give bytes, or such as 500MB or 2GiB.")
    return round(count)


def readable_bytes(count: float) -> str:
    from rich.filesize import decimal

    return decimal(round(count))
