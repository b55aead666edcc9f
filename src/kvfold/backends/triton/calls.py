"""The launches for one layer's records. They are worked out once, and serve every layer that is stored alike.

Nothing here reads from the device, so nothing waits for it.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Softmax
from kvfold.backends.ranges import fresh_layout, require, window_of
from kvfold.backends.triton.append import append_kernel
from kvfold.backends.triton.attend import attend_kernel
from kvfold.backends.triton.launch import launch
from kvfold.backends.triton.merge import merge_kernel, merged_rows
from kvfold.backends.triton.records import COUNT, START, STOP, Records
from kvfold.backends.triton.variants import Kind, Reader, decoding_rows, queries_for, reader_for, writer_for
from kvfold.formats import MAX_WIDTH, PAGE_TOKENS
from kvfold.formats.rotation import _signs

_PROGRAMS_PER_PROCESSOR = 16  # several waves, so that the last one is a small part of the time
_LEAST_SHARE = 4  # tiles: fewer do not repay rotating the queries
_MOST_SPLITS = 256
_QUERIES_AT_ONCE = 2048  # which bounds the partial results


class Askers(NamedTuple):
    """Each row's real queries: where they start among all the tokens of the tensor, and how many they are."""

    firsts: list[int]
    counts: list[int]

    @staticmethod
    def packed(counts: list[int]) -> "Askers":
        return Askers([0, *accumulate(counts)][:-1], counts)

    def array(self) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
        return np.array(self, np.int64).T.ravel()


class Appending:
    def __init__(self, records: Records, keys: Tensor, values: Tensor) -> None:
        _, _, self._streams, fields = records.array.shape
        self._run_words, self._signs = self._streams * fields, _rotation_signs(keys.device)
        self._device = keys.device
        self._pages = min(-(-int(records.array[..., COUNT].max(initial=0)) // PAGE_TOKENS), _MOST_SPLITS)
        self._launches = []
        for kinds in _in_pairs(records) if self._pages else ():
            for kind in kinds:
                planes = (kind.layout.keys, keys), (kind.layout.values, values)
                require(
                    all(not plane.codec.is_exact or x.dtype == plane.codec.dtype for plane, x in planes),
                    "the dtype differs from the pool's",
                )
            runs = [records.runs[kind] for kind in kinds]
            writers = [*map(writer_for, kinds), None][:2]
            self._launches.append((runs[0].start, len(runs[0]), sum(map(len, runs)), writers))

    def __call__(self, plan: Tensor, at: int, clipped_at: int, keys: Tensor, values: Tensor) -> None:
        """The layer's records start `at` a word of `plan`, and each row's count of clipped values at `clipped_at`."""
        _, heads, tokens, _ = keys.shape
        for first_run, main_runs, runs, writers in self._launches:
            launch(
                append_kernel,
                (runs * self._streams, self._pages, 2),
                self._device,
                *(plan, at + first_run * self._run_words, clipped_at, self._streams, main_runs, tokens),
                *(keys, keys.stride(), values, values.stride(), self._signs, heads, *writers),
                num_warps=8,
                num_stages=1,  # a load moved ahead of a barrier would see a page before it is written
                enable_fp_fusion=False,
                enable_reflect_ftz=False,
            )


class _Share(NamedTuple):
    """One launch of `attend_kernel`, as in its arguments."""

    first_run: int
    first_part: int
    parts: int
    numbers: tuple[int, ...]
    readers: tuple[Reader | None, Reader | None, Reader | None]


class Attending:
    """`result_width` is that of the values, or 0 to weigh. A call that `is_fixed` has grids that suit any lengths."""

    def __init__(
        self,
        records: Records,
        askers: Askers,
        queries: Tensor,
        fresh: tuple[Tensor, Tensor] | None,
        result_width: int,
        softmax: Softmax,
        processors: int,
        is_fixed: bool = False,
    ) -> None:
        layers, _, self._streams, fields = records.array.shape
        self._run_words, self._signs = self._streams * fields, _rotation_signs(queries.device)
        self._device = queries.device
        group, most, tokens = queries.shape[1] // softmax.heads, max(askers.counts), len(queries) * queries.shape[2]
        is_decoding = group * most <= decoding_rows(group) or most == 1

        pairs = _in_pairs(records) or [[]]
        readers = {x: reader_for(x, queries.dtype, False, x is not pair[0]) for pair in pairs for x in pair}
        last = None
        if fresh is not None:
            last = reader_for(Kind(fresh_layout(*fresh)), queries.dtype, True, is_decoding and bool(readers))
        every = (*readers.values(), *([last] if last else []))
        self._queries = queries_for(softmax.heads, group, is_decoding, softmax.latent, result_width, every)
        self._blocks = -(-group * min(most, _QUERIES_AT_ONCE) // self._queries.rows)
        self._pieces, self._window = range(0, tokens, _QUERIES_AT_ONCE), window_of(softmax)
        self._tokens = queries.shape[2], 1 if fresh is None else fresh[0].shape[2]
        lengths = np.minimum(records.array[..., STOP] - records.array[..., START], self._window + most)
        programs = processors * _PROGRAMS_PER_PROCESSOR

        def divide(runs: range, tile: int) -> tuple[int, int]:
            """The splits of each run, and the least tiles in one."""
            own = lengths[:, runs.start : runs.stop]
            tiles = (int(own.max()) + 2 * tile - 2) // tile  # a range may start inside a tile
            work = int(own.sum()) // layers // tile * self._blocks
            share = max(_LEAST_SHARE, -(-work // programs), -(-tiles // _MOST_SPLITS))
            splits = max(1, round(tiles / share))
            return splits, -(-tiles // splits)

        self._shares, self._parts = list[_Share](), 0
        for pair in pairs:
            main, side = [*(records.runs[kind] for kind in pair), range(0), range(0)][:2]
            splits, share = divide(main, readers[pair[0]].tile) if pair else (1, 1)
            if is_fixed:
                splits, share = min(-(-programs // (self._streams * self._blocks)), _MOST_SPLITS), _LEAST_SHARE
            own = last if pair is pairs[-1] else None
            fresh_splits = divide(range(lengths.shape[1] - 1, lengths.shape[1]), own.tile)[0] if own else 0
            parts, numbers = len(main) * splits + len(side) + fresh_splits, (len(main), splits, share, len(side))
            main_reader, side_reader = [*(readers[kind] for kind in pair), None, None][:2]
            if parts:
                self._shares.append(_Share(main.start, self._parts, parts, numbers, (main_reader, side_reader, own)))
            self._parts += parts
        self._merged_blocks = -(-group * min(most, _QUERIES_AT_ONCE) // merged_rows(result_width or 1, self._parts)[0])
        size = min(tokens, _QUERIES_AT_ONCE) * queries.shape[1] * max(self._parts, 1) * (result_width + 1)
        self._partials = torch.empty(size, dtype=torch.float32, device=queries.device)

    def attend(
        self,
        plan: Tensor,
        at: int,
        askers: Tensor,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        output: Tensor,
        output_strides: tuple[int, ...],
        softmax: Softmax,
    ) -> None:
        """`output_strides` are of [batch, heads, tokens, width]."""
        sinks, constants = None if softmax.sinks is None else softmax.sinks.contiguous(), self._queries
        blocks = self._merged_blocks
        for low in self._pieces:
            self._launch(plan, at, askers, low, queries, keys, values, softmax, None, None)
            launch(
                merge_kernel,
                (self._streams * blocks,),
                self._device,
                *(askers, self._partials, sinks, output, output_strides),
                *(blocks, low, low + _QUERIES_AT_ONCE, self._tokens[0], self._parts),
                *(constants.heads, constants.group, constants.result_width),
                enable_fp_fusion=True,
            )

    def weigh(
        self,
        plan: Tensor,
        at: int,
        askers: Tensor,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        weights: Tensor,
        softmax: Softmax,
    ) -> None:
        """Adds to `weights` [streams, tokens] if they are float64, and raises them if they are the bits of float32."""
        sinks = None if softmax.sinks is None else softmax.sinks.contiguous()
        for low in self._pieces:
            self._launch(plan, at, askers, low, queries, keys, values, softmax, None, None)
            self._launch(plan, at, askers, low, queries, keys, values, softmax, weights, sinks)

    def _launch(
        self,
        plan: Tensor,
        at: int,
        askers: Tensor,
        low: int,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        softmax: Softmax,
        weights: Tensor | None,
        sinks: Tensor | None,
    ) -> None:
        fresh = (None,) * 4 if keys is None or values is None else (keys, keys.stride(), values, values.stride())
        for first_run, first_part, parts, numbers, readers in self._shares:
            launch(
                attend_kernel,
                (self._streams * self._blocks, parts),
                self._device,
                *(plan, askers, self._partials, queries, queries.stride(), *fresh, self._signs, weights, sinks),
                *(at + first_run * self._run_words, self._streams, low, low + _QUERIES_AT_ONCE),
                *(*self._tokens, 0 if weights is None else weights.shape[1]),
                *(*numbers, first_part, self._parts),
                *(float(softmax.scale), float(softmax.softcap) or None, self._window, self._queries, *readers),
                num_warps=4,
                enable_fp_fusion=True,
            )


def _in_pairs(records: Records) -> list[list[Kind]]:
    """A launch takes one kind, and the last one also the small pages of the lead and the recent tokens."""
    pairs = [[kind] for kind in records.runs]
    if len(pairs) > 1 and pairs[-1][0].layout.page_tokens < PAGE_TOKENS:
        pairs[-2:] = [pairs[-2] + pairs[-1]]
    return pairs


@cache
def _rotation_signs(device: torch.device) -> Tensor:
    """1 or -1. Those of a smaller rotation are the first of them."""
    with torch.inference_mode(False):
        return _signs(MAX_WIDTH, torch.device("cpu")).sign().to(device)
