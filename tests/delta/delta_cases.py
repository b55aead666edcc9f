"""Random inputs, and the rule as a float64 loop that shares no code with any backend."""

import os

import pytest
import torch
from torch.nn.functional import normalize

from kvfold import BackendUnavailable
from kvfold.backends.webgpu.device import open_device


def inputs(tokens, rows=1, heads=2, dk=16, dv=16, *, key_rows=None, key_heads=None, channels=False, dtype=None):
    """q, k, v, g, beta and a state."""
    q, k = normalize(torch.randn(2, key_rows or rows, tokens, key_heads or heads, dk), dim=-1)
    v, beta = torch.randn(rows, tokens, heads, dv), torch.rand(rows, tokens, heads)
    g = -0.3 * torch.rand(rows, tokens, heads, *[dk] * channels)
    return [*(x.to(dtype) for x in (q, k, v, g, beta)), torch.randn(rows, heads, dk, dv)]


def loop(q, k, v, g, beta, initial_state=None, scale=None, head_map="grouped", normalize_qk=False):
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    (key_rows, tokens, key_heads, dk), (rows, _, heads, dv) = q.shape, v.shape
    if normalize_qk:
        q, k = (x / ((x * x).sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    row = [b // (rows // key_rows) for b in range(rows)]
    head = [h % key_heads if head_map == "modulo" else h // (heads // key_heads) for h in range(heads)]
    q, k = q[row][:, :, head], k[row][:, :, head]
    state = v.new_zeros(rows, heads, dk, dv) if initial_state is None else initial_state.double()
    output = torch.zeros_like(v)
    for t in range(tokens):
        state = state * g[:, t].exp().reshape(rows, heads, -1, 1)
        update = beta[:, t, :, None] * (v[:, t] - (state * k[:, t, :, :, None]).sum(2))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        output[:, t] = (state * q[:, t, :, :, None]).sum(2) * (dk**-0.5 if scale is None else scale)
    return output, state


def assert_matches(actual, expected, tolerance=1e-5):
    """An output in 16 bits may also be one rounding away."""
    for x, wanted in zip(actual, expected, strict=True):
        rounding = 0 if x.dtype == torch.float32 else torch.finfo(x.dtype).eps
        torch.testing.assert_close(x.double(), wanted.double(), atol=tolerance, rtol=tolerance + rounding)


def webgpu_device():
    """CI has to run the shaders. Elsewhere, a machine may lack an adapter."""
    try:
        return open_device()
    except BackendUnavailable as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
