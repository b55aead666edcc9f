"""The native module refuses what would take it out of bounds."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvfold import _native


def pool():
    made = _native.Pool(6, 8, 6, 8, 64, 2)
    made.set_slab(0, torch.zeros(2 * made.page_bytes + 64, dtype=torch.uint8))
    return made


def table(*ids):
    return np.array([ids], np.int32)


def counts(*values):
    return np.array(values, np.int64)


X = torch.zeros(1, 1, 4, 8)
APPEND = {"table": table(0), "stored": counts(0), "keys": X, "values": X}
APPEND |= dict.fromkeys(["firsts", "counts", "scales", "centres"])


@pytest.mark.parametrize(
    "change",
    [
        {"table": table(2)},
        {"table": table(-1)},
        {"table": table(2**31 - 1)},
        {"table": np.zeros((2, 1), np.int32)},
        {"table": np.zeros((1, 1), np.int64)},
        {"stored": counts(61)},
        {"stored": counts(-1)},
        {"stored": counts(2**63 - 1)},
        {"stored": counts()},
        {"keys": X[..., :7]},
        {"keys": X.double()},
        {"values": X[:, :, :3]},
        {"values": None},
        {"firsts": counts(5)},
        {"counts": counts(5)},
        {"firsts": counts(2), "counts": counts(3)},
        {"scales": np.ones((2, 2), np.float32)},
        {"centres": np.ones((1, 7), np.float32)},
    ],
    ids=lambda change: ",".join(change),
)
def test_append_checks(change):
    assert _native.append(pool(), **APPEND) == 0
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        _native.append(pool(), **APPEND | change)


JUNK = [
    None,
    3,
    "x",
    (),
    [None],
    X[0],
    X.int(),
    X[..., :5],
    torch.zeros(2, 3, 4, 600),
    table(7),
    counts(99),
    counts(-1),
]


def test_attend_survives_junk_in_any_place():
    def attempt(job_place=None, span_place=None, junk=None):
        span = [SimpleNamespace(pool=pool()), table(0), counts(0), counts(4), None]
        if span_place is not None:
            span[span_place] = junk
        job = [X, torch.full_like(X, torch.nan), counts(4), [tuple(span)], X, X, counts(4)]
        if job_place is not None:
            job[job_place] = junk
        try:
            _native.attend([tuple(job)], 1, False, 1.0, 0.0, 0, None)
        except (ValueError, TypeError, RuntimeError, AttributeError):
            return False
        return bool(job[1].isfinite().all())

    assert attempt()
    for junk in JUNK[1:]:
        assert not any(attempt(job_place=place, junk=junk) for place in range(7)), junk
        assert not any(attempt(span_place=place, junk=junk) for place in range(5)), junk
    assert not attempt(span_place=0)


def test_pools_are_checked():
    for arguments in [
        (9, 8, 0, 8, 64, 1),
        (0, 0, 0, 8, 64, 1),
        (0, 8, 0, 577, 64, 1),
        (0, 8, 0, 8, 48, 1),
        (0, 8, 0, 8, 64, 0),
    ]:
        with pytest.raises(ValueError, match=r"codec|head size|page"):
            _native.Pool(*arguments)
    with pytest.raises(ValueError, match="too small"):
        pool().set_slab(1, torch.zeros(10, dtype=torch.uint8))


def test_the_environment_picks_the_build():
    code = "import kvfold; from kvfold import _native; kvfold.PagedKVCache(1, 1, 8); print(_native.current_build())"
    chosen, refused = (
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"KVFOLD_CPU_BUILD": name}, capture_output=True, text=True
        )
        for name in ("portable", "sse1")
    )
    assert chosen.stdout == "portable\n"
    assert "this processor runs" in refused.stderr
