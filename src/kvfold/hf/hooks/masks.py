"""The mask function of an attached model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from kvfold.errors import UnsupportedModel

_ROWS_AT_ONCE = 256


class PagedLength(int):
    """A key length from a kvfold cache: the only sign that a mask function gets of which cache is in use."""

    window: int

    def __new__(cls, length: int, window: int) -> "PagedLength":
        self = super().__new__(cls, length)
        self.window = window
        return self


def paged_window(mask: Any) -> int | None:
    """The window that a mask of `_paged_mask` stands for, 0 for none; or None for any other mask."""
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[3] == 0:
        return mask.shape[1] - 1
    return None


def mask_or_eager(**options: Any) -> Any:
    return _paged_mask(**options) if isinstance(options["kv_length"], PagedLength) else eager_mask(**options)


def mask_or_sdpa(**options: Any) -> Any:
    if isinstance(options["kv_length"], PagedLength):
        return _paged_mask(**options)
    # With this, a missing mask always means causal from the lower right.
    if options["q_length"] not in (1, options["kv_length"]):
        options["allow_is_causal_skip"] = False
    return sdpa_mask(**options)


def _paged_mask(
    batch_size: int,
    q_length: int,
    mask_function: Callable[..., Any] = causal_mask_function,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor:
    """A 4-D mask with no elements, which survives slicing and moving. Its shape carries the window."""
    window = local_size or 0
    is_plain = options.get("allow_is_causal_skip", True) and (
        local_size is not None or mask_function is causal_mask_function
    )
    if not is_plain:
        window = options["kv_length"].window
        _require_causal(batch_size, q_length, window, mask_function, device, options)
    return torch.empty(batch_size, 1 + window, q_length, 0, dtype=torch.bool, device=device)


def _require_causal(
    rows: int, queries: int, window: int, mask_function: Any, device: torch.device | str, options: dict[str, Any]
) -> None:
    """Models overlay their masks for images and more; on plain text the overlay often changes nothing."""
    keys, offset = int(options["kv_length"]), options.get("q_offset", 0)
    for first in range(offset, offset + queries, _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, offset + queries - first)
        mask = sdpa_mask(
            rows,
            count,
            keys,
            q_offset=first,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=options.get("use_vmap", False),
            device=device,
        )
        age = torch.arange(first, first + count, device=device)[:, None] - torch.arange(keys, device=device)
        if mask is None or (mask != ((age >= 0) & (age < (window or keys)))).any():
            raise UnsupportedModel(
                "This input needs a mask that is not causal (bidirectional or in blocks, as for images). "
                "Use a stock cache for it."
            )
