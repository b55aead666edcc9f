"""A cache's options by name, as the command line gives them."""

from dataclasses import dataclass
from typing import Any

from kvfold.formats import Format, parse_format


@dataclass(frozen=True)
class Setting:
    format: str = "int8"  # or "KEYS,VALUES"

    def __post_init__(self) -> None:
        parse_format(self._format)

    def __str__(self) -> str:
        return self.format

    def cache_options(self, tokenizer: Any) -> dict[str, Any]:
        """The keyword arguments of `kvfold.Cache`."""
        return {"format": self._format}

    @property
    def _format(self) -> Format:
        keys, comma, values = self.format.partition(",")
        return (keys.strip(), values.strip()) if comma else keys
