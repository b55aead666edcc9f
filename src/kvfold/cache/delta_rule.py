"""`kvfold.gated_delta_rule`."""

from typing import overload

import torch
from torch import Tensor

from kvfold.autograd import refuse_gradient
from kvfold.backends import check_backend, load_backend
from kvfold.backends.delta_call import DeltaCall, check_floats, make_call
from kvfold.backends.webgpu.delta import advance
from kvfold.backends.webgpu.state import WebGPUState
from kvfold.errors import InvalidInput


@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    head_map: str = "grouped",
    backend: str = "auto",
    *,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor]: ...
@overload
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: WebGPUState,
    scale: float | None = None,
    head_map: str = "grouped",
    backend: str = "auto",
    *,
    normalize_qk: bool = False,
) -> tuple[Tensor, WebGPUState]: ...
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | WebGPUState | None = None,
    scale: float | None = None,
    head_map: str = "grouped",
    backend: str = "auto",
    *,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor | WebGPUState]:
    """For each token: `S *= exp(g)`, then `S += k (beta (v - S^T k))^T`, and the output is `scale S^T q`.

    q and k are [Bq, T, Hk, Dk], v is [B, T, H, Dv], beta is [B, T, H] and the state is [B, H, Dk, Dv].
    g is the log of the decay: [B, T, H], or [B, T, H, Dk] for a gate on each key channel.
    Row b reads q and k from row `b // (B / Bq)`. Head h reads them from head `h // (H / Hk)`, or from
    `h % Hk` if `head_map` is "modulo". `scale` defaults to `Dk ** -0.5`, and `initial_state` to zeros.
    `normalize_qk` first scales q and k to unit length.

    Returns the output, shaped and typed as v, and a new float32 state. No argument is modified.
    Given a `WebGPUState`, it runs on that device and returns another.
    """
    call = make_call(q, k, v, g, beta, scale, head_map, normalize_qk)
    device = v.device
    check_backend(backend)
    if isinstance(initial_state, WebGPUState):
        return _run_on_webgpu(call, initial_state, backend)
    kernel = load_backend(backend, device).delta_rule
    if initial_state is not None:
        check_floats("initial_state", initial_state, call.state_shape, device)
    if not v.numel():
        state = torch.zeros(call.state_shape, dtype=torch.float32, device=device)
        return v.new_empty(v.shape), state if initial_state is None else state.copy_(initial_state)
    if backend == "torch" or not torch.is_grad_enabled():
        return kernel(call, initial_state)
    with torch.no_grad():
        output, state = kernel(call, initial_state)
    inputs = call.tensors if initial_state is None else (*call.tensors, initial_state)
    return refuse_gradient(output, *inputs), refuse_gradient(state, *inputs)


def _run_on_webgpu(call: DeltaCall, state: WebGPUState, backend: str) -> tuple[Tensor, WebGPUState]:
    if backend not in ("auto", "webgpu"):
        raise InvalidInput(f"The {backend} backend cannot read a WebGPUState. Pass its to_tensor().")
    if state.shape != call.state_shape:
        raise InvalidInput(f"initial_state must have the shape {list(call.state_shape)}, not {list(state.shape)}.")
    output, state = advance(call, state)
    return refuse_gradient(output, *call.tensors), state
