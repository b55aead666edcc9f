"""The prefix cache's files. A store that fails costs a warning, and the time to compute what it would have given."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kvfold.cache.sequence import Sequence, total_bytes
from kvfold.cache.sharing import Tokens
from kvfold.storage.prefixes.entries import store_prefix
from kvfold.storage.prefixes.inventory import SizeLimit
from kvfold.storage.prefixes.locations import Location
from kvfold.storage.prefixes.tree import Branch


class PrefixFiles(NamedTuple):
    location: Location
    max_bytes: int | None

    def branch(self, name: str, tokens: Tokens, documents: Collection[str] = ()) -> Branch:
        return Branch(self.location, name, tokens.astype("<i8"), sorted(documents))

    def write(self, branch: Branch, model_name: str, sequence: Sequence, earlier: Iterable[Sequence]) -> None:
        limit = self.max_bytes
        if limit is not None and (size := total_bytes([sequence])) > limit:
            message = f"The cache takes {size:,} bytes, and the store's limit is {limit:,}, so it is not stored."
            warnings.warn(message, stacklevel=1)
            return
        with self.or_warn("written"):
            if store_prefix(branch, model_name, sequence, earlier) and limit is not None:
                SizeLimit(self.location, limit).record(branch.written_bytes, size)

    @contextmanager
    def or_warn(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.warn(verb, (error.strerror or str(error)).rstrip("."))

    def warn(self, verb: str, cause: str) -> None:
        warnings.warn(f"The store {self.location} cannot be {verb} ({cause}). Going on without it.", stacklevel=1)
