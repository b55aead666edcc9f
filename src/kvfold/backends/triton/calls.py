"""The host's side of the kernels. Nothing here reads from the device, so nothing waits for it."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.backends.base import Counts, Ids, Softmax, Write
from kvfold.backends.memory import upload
from kvfold.backends.ranges import Batch, fresh_layout, require, window_of, written_range
from kvfold.backends.triton.append import append_kernel
from kvfold.backends.triton.attend import attend_kernel, merge_kernel
from kvfold.backends.triton.launch import launch, triton_type
from kvfold.backends.triton.memory import TritonMemory
from kvfold.backends.triton.planes import Shape, power_of_two, shapes_of
from kvfold.formats import Layout
from kvfold.formats.rotation import _signs

_PROGRAMS_PER_PROCESSOR = 16  # several waves, so that the last one is a small part of the time
_LEAST_SHARE = 4  # tiles: fewer do not repay rotating the queries
_MOST_SPLITS = 256
_TILE_BYTES = 32 << 10  # of keys and values together, as operands


def append_tokens(memory: TritonMemory, table: Ids, stored: Counts, write: Write) -> int | Tensor:
    firsts, counts = written_range(memory, table, stored, write)
    if not (most := int(counts.max(initial=0))):
        return 0
    device, layout, resident = memory.device, memory.layout, memory.on_device(table)
    _check_pages(resident.rows, np.maximum(stored - 1, 0), np.where(counts > 0, stored + counts, 0))
    keys, values = shapes_of(layout)
    fixed = write.fp8_scales if layout.keys.codec.is_fp8 or layout.values.codec.is_fp8 else None
    clipped = None if fixed is None else torch.zeros((), dtype=torch.int64, device=device)
    launch(
        append_kernel,
        (len(stored), min(-(-most // layout.page_tokens), _MOST_SPLITS), 2),
        device,
        upload(np.stack((resident.rows[0], stored, firsts, counts), 1), device),
        *_strided(write.keys),
        *_strided(write.values),
        _signs(keys.hadamard, device),
        _signs(values.hadamard, device),
        None if write.centres is None else upload(write.centres, device),
        None if fixed is None else upload(fixed, device),
        clipped,
        write.keys.shape[1],
        keys,
        values,
        layout.page_bytes,
        min(layout.page_tokens, max(16, 4096 // max(keys.block, values.block))),
        num_warps=8,
        num_stages=1,  # a load moved ahead of a barrier would see a page before it is written
        enable_fp_fusion=False,
        enable_reflect_ftz=False,
    )
    return 0 if clipped is None else clipped


def attend_batch(batch: Batch, softmax: Softmax, processors: int) -> None:
    """One launch for each kind of run, whatever the number of jobs, and one to merge."""
    job, queries, streams = batch.jobs[0], batch.queries, len(batch.counts)
    device, group, width = queries.device, queries.shape[1] // softmax.heads, job.output.shape[3]
    rows, window = group * queries.shape[2], window_of(softmax)
    kinds: dict[tuple[Layout, str], list[int]] = {}
    for run, span in enumerate(job.spans):
        kinds.setdefault((span.memory.layout, "pages" if span.channels is None else "pruned"), []).append(run)
    if job.keys is not None and job.values is not None:
        kinds[fresh_layout(job.keys, job.values), "fresh"] = [len(job.spans)]
    records = upload(_records(batch, [run for runs in kinds.values() for run in runs], softmax), device)

    lengths = np.minimum(batch.stops - batch.starts, window + queries.shape[2])
    longest, totals = lengths.max(1).tolist(), lengths.sum(1).tolist()
    launches, parts = [], 0
    for (layout, kind), runs in kinds.items():
        tuning = _tuning(layout, queries.dtype, min(power_of_two(rows), 64), softmax.latent)
        blocks, tile = -(-rows // tuning["ROWS"]), tuning["TILE"]
        tiles = (max(longest[run] for run in runs) + 2 * tile - 2) // tile  # a range may start inside a tile
        work = sum(totals[run] for run in runs) // tile * blocks
        share = max(_LEAST_SHARE, -(-work // (processors * _PROGRAMS_PER_PROCESSOR)), -(-tiles // _MOST_SPLITS))
        splits = max(1, round(tiles / share))
        launches.append((layout, kind, runs, tuning, (streams * blocks, splits, len(runs)), -(-tiles // splits), parts))
        parts += splits * len(runs)

    partials = torch.empty(streams, rows, max(parts, 1), width + 1, dtype=torch.float32, device=device)
    done = 0
    for layout, kind, runs, tuning, grid, share, first_part in launches:
        keys, values = shapes_of(layout)
        kept: list[Any] = [one.spans[run].channels for run in runs for one in batch.jobs] if kind == "pruned" else []
        launch(
            attend_kernel,
            grid,
            device,
            records[done],
            partials,
            *_strided(queries),
            upload(np.concatenate(kept), device) if kept else None,
            *_strided(job.keys if kind == "fresh" else None),
            *_strided(job.values if kind == "fresh" else None),
            _signs(keys.hadamard, device),
            _signs(values.hadamard, device),
            *(streams, rows, share, first_part, parts),
            *(float(softmax.scale), float(softmax.softcap) or None, window),
            *(softmax.heads, group, keys, values),
            **tuning,
        )
        done += len(runs)

    block = power_of_two(width)
    at_once = max(2, min(32, 4096 // block))
    merged_rows, merged_parts = (1, at_once) if parts > 8 else (at_once // 2, 2)
    launch(
        merge_kernel,
        (streams * -(-rows // merged_rows),),
        device,
        *(records, partials, None if softmax.sinks is None else softmax.sinks.contiguous(), job.output.stride()),
        *(rows, parts, softmax.heads, group, width, block, triton_type(job.output.dtype), merged_rows, merged_parts),
    )


def _records(batch: Batch, order: list[int], softmax: Softmax) -> Counts:
    """[runs, streams, 6], in the order of `attend.RECORD`. The merge reads the first run's, so there is one."""
    jobs, output = batch.jobs, batch.jobs[0].output
    records = np.zeros((max(len(order), 1), len(batch.counts), 6), np.int64)
    for record, run in zip(records, order, strict=False):
        if run < len(jobs[0].spans):
            memory: Any = jobs[0].spans[run].memory
            rows = np.concatenate([memory.on_device(job.spans[run].table).rows for job in jobs], 1)
            _check_pages(rows, batch.starts[run], batch.stops[run])
            record[:, 0] = rows[0]
        record[:, 1], record[:, 2], record[:, 3] = batch.starts[run], batch.stops[run], batch.reaches[run]
    records[:, :, 4] = batch.counts
    row_bytes, head_bytes, query_bytes, _ = (stride * output.element_size() for stride in output.stride())
    heads = np.arange(0, output.shape[1], output.shape[1] // softmax.heads) * head_bytes + batch.first * query_bytes
    places = (np.arange(len(output))[:, None] * row_bytes + heads).ravel()
    records[0, :, 5] = np.add.outer([job.output.data_ptr() for job in jobs], places).ravel()
    return records


def _check_pages(rows: Counts, starts: Counts, stops: Counts) -> None:
    require(not (((starts < rows[1]) | (stops > rows[2])) & (starts < stops)).any(), "a page id is not in the pool")


def _strided(x: Tensor | None) -> tuple[Tensor | None, tuple[int, ...] | None]:
    return x, None if x is None else x.stride()


@cache
def _tuning(layout: Layout, dtype: torch.dtype, rows: int, latent: bool) -> dict[str, Any]:
    """Tiles that fit the registers and the shared memory of an A100."""
    keys, values = shapes_of(layout)
    key_type, value_type = _operand_type(keys, dtype), _operand_type(values, dtype)
    token_bytes = keys.block * key_type.itemsize + values.block * value_type.itemsize
    tile = min(layout.page_tokens, max(16, power_of_two(_TILE_BYTES // token_bytes + 1) // 2))
    return {
        "KEY_TYPE": triton_type(key_type),
        "VALUE_TYPE": triton_type(value_type),
        "LATENT": latent,
        "ROWS": max(8, min(rows, tile, 8192 // max(keys.block, values.block))),
        "TILE": tile,
        # A page's address is itself loaded, so it takes two stages to be one tile ahead.
        "STAGES": 1 if tile * token_bytes > _TILE_BYTES else 5 if max(keys.bits, values.bits) <= 8 else 3,
        "num_warps": 4,
    }


def _operand_type(shape: Shape, queries: torch.dtype) -> torch.dtype:
    """Sixteen bits where that holds the codes, and the queries have no more."""
    stored = {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(shape.codec, torch.float16)
    return stored if queries in (stored, torch.bfloat16) else torch.float32
