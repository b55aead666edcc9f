"""The chunked form of the delta rule, in float32 on any device."""

import torch
from torch import Tensor

from kvfold.backends.delta_call import NORM_EPSILON, DeltaCall

# A gate for each channel makes a chunk's table of decays as many times larger as keys are wide.
_CHUNK, _CHANNEL_CHUNK = 64, 8


def run(call: DeltaCall, state: Tensor | None) -> tuple[Tensor, Tensor]:
    device = call.v.device
    state = torch.zeros(call.state_shape, dtype=torch.float32, device=device) if state is None else state.float()
    g, size = (call.g, _CHANNEL_CHUNK) if call.g.ndim == 4 else (call.g[..., None], _CHUNK)
    output = torch.empty(call.v.shape, dtype=call.v.dtype, device=device)
    with torch.autocast(device.type, enabled=False):
        for start in range(0, output.shape[1], size):
            span = slice(start, start + size)
            q, k = (_for_each_head(x[:, span].float(), call) for x in (call.q, call.k))
            inputs = q * call.scale, k, call.v[:, span], g[:, span], call.beta[:, span, :, None]
            chunk, state = _advance(state, *(x.float().transpose(1, 2) for x in inputs))
            output[:, span] = chunk.transpose(1, 2)
    return output, state.contiguous()


def _for_each_head(x: Tensor, call: DeltaCall) -> Tensor:
    """From [key rows, tokens, key heads, width] to [rows, tokens, heads, width]."""
    rows, _, heads, _ = call.v.shape
    if call.normalize:
        x = x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
    if (group := heads // x.shape[2]) > 1:
        x = x.repeat(1, 1, group, 1) if call.modulo else x.repeat_interleave(group, 2)
    return x if rows == len(x) else x.repeat_interleave(rows // len(x), 0)


def _advance(state: Tensor, *chunk: Tensor) -> tuple[Tensor, Tensor]:
    """q, k, v, g and beta are [rows, heads, tokens, width], where beta's width is 1 and g's may be."""
    q, k, v, g, beta = chunk
    since_start, between = g.cumsum(2).exp(), _decays_between(g)
    if g.shape[-1] == 1:
        key_overlap, query_overlap = ((x @ k.mT * between[..., 0]).tril() for x in (k, q))
    else:
        decayed = between * k[:, :, None]
        key_overlap, query_overlap = ((decayed @ x[..., None])[..., 0].tril() for x in (k, q))
    updates = beta * (v - (k * since_start) @ state)
    if q.shape[2] > 1:
        updates = torch.linalg.solve_triangular(beta * key_overlap, updates, upper=False, unitriangular=True)
    output = (q * since_start) @ state + query_overlap @ updates
    return output, torch.addcmul((k * between[:, :, -1]).mT @ updates, since_start[:, :, -1, :, None], state)


def _decays_between(g: Tensor) -> Tensor:
    """[..., i, j, channel] is the decay over tokens j + 1 to i.

    Each is summed afresh: a difference of running sums would lose the weak decays that follow a strong one.
    """
    tokens = torch.arange(g.shape[2], device=g.device)
    return torch.where((tokens[:, None] > tokens)[..., None], g[:, :, :, None], 0).cumsum(2).exp()
