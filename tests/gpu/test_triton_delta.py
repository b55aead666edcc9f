"""The delta rule's Triton kernel against a float64 loop."""

import pytest
import torch
from delta.delta_cases import assert_matches, inputs, loop
from gpu_helpers import target_for
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DTYPES

import kvfold


def check(arguments, **options):
    device = target_for("triton").device
    moved = [x if x is None else x.to(device, copy=True) for x in arguments]
    results = kvfold.gated_delta_rule(*moved, backend="triton", **options)
    assert [x.dtype for x in results] == [arguments[2].dtype, torch.float32]
    assert_matches([x.cpu() for x in results], loop(*arguments, **options))
    assert all(x is None or torch.equal(x.cpu(), given) for x, given in zip(moved, arguments, strict=True))


@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_decode_step(dtype, channels):
    check(inputs(1, heads=2, key_heads=1, dk=128, dv=128, channels=channels, dtype=dtype), normalize_qk=True)


@settings(max_examples=10)
@given(
    tokens=st.integers(1, 3),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 50)),
    key_rows=st.integers(1, 2),
    head_map=st.sampled_from(["grouped", "modulo"]),
    channels=st.booleans(),
    has_state=st.booleans(),
)
def test_any_shape_and_option(tokens, widths, key_rows, head_map, channels, has_state):
    *tensors, state = inputs(tokens, 2, 4, *widths, key_rows=key_rows, key_heads=2, channels=channels)
    check([*tensors, state.mT.contiguous().mT if has_state else None], head_map=head_map, scale=0.4)
