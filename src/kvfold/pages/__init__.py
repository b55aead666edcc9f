"""Page ids, reference counts, tables and copy on write. Integers only."""

from kvfold.pages.allocator import NEW, Allocator, Budget, Counts, Ids
from kvfold.pages.table import PageTable, held_bytes

__all__ = ["NEW", "Allocator", "Budget", "Counts", "Ids", "PageTable", "held_bytes"]
