import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from delta_cases import assert_matches, inputs, loop, webgpu_device

import kvfold
from kvfold.backends.webgpu.device import open_device
from kvfold.backends.webgpu.state import WebGPUState


@pytest.fixture
def device():
    return webgpu_device()


def record(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or real(*args, **options))
    return calls


def test_a_state_stays_on_the_device_between_steps(device, monkeypatch):
    *tensors, initial = inputs(12, rows=2)
    state, outputs = WebGPUState(initial), []
    uploads, downloads = (record(monkeypatch, device, name) for name in ("write", "download"))
    for step in zip(*(x.split([1, 1, 0, 10], 1) for x in tensors), strict=True):
        output, state = kvfold.gated_delta_rule(*step, state)
        outputs.append(output)
    assert max(buffer.size for buffer, *_ in uploads + downloads) < state.nbytes == initial.nbytes
    assert_matches((torch.cat(outputs, 1), state.to_tensor()), loop(*tensors, initial))


def test_an_earlier_state_can_be_continued_again(device):
    initial = inputs(0)[5]
    state = WebGPUState(initial)
    for start in (state, copy.deepcopy(state), state):
        tensors = inputs(3)[:5]
        output, final = kvfold.gated_delta_rule(*tensors, start, backend="webgpu")
        assert_matches((output, final.to_tensor()), loop(*tensors, initial))
    assert torch.equal(state.to_tensor(), initial)


def test_a_state_is_checked(device):
    *tensors, initial = inputs(3)
    with pytest.raises(kvfold.InvalidInput, match="to_tensor"):
        kvfold.gated_delta_rule(*tensors, WebGPUState(initial), backend="cpu")
    with pytest.raises(kvfold.InvalidInput, match="initial_state must have the shape"):
        kvfold.gated_delta_rule(*tensors, WebGPUState(initial[:, :1]))
    for wrong in (None, initial[0], initial.long(), initial[:, :0]):
        with pytest.raises(kvfold.InvalidInput, match="state"):
            WebGPUState(wrong)


def test_other_lengths_and_batches_reuse_the_pipeline(device, monkeypatch):
    kvfold.gated_delta_rule(*inputs(3), backend="webgpu")
    compiled = record(monkeypatch, device.raw, "create_compute_pipeline")
    kvfold.gated_delta_rule(*inputs(9, rows=3, heads=4, dv=5), backend="webgpu")
    assert not compiled


@pytest.mark.parametrize(("binding_bytes", "workgroups"), [(2048, 100), (7000, 100), (1 << 20, 2)])
def test_work_is_cut_to_the_limits_of_the_device(device, monkeypatch, binding_bytes, workgroups):
    monkeypatch.setattr(device, "max_binding_bytes", binding_bytes)
    monkeypatch.setattr(device, "max_workgroups", workgroups)
    dispatches = record(monkeypatch, device, "dispatch")
    tensors = inputs(40, rows=4, key_rows=2, key_heads=1, channels=True)
    assert_matches(kvfold.gated_delta_rule(*tensors, backend="webgpu"), loop(*tensors))
    assert max(buffer.size for _, buffers, _ in dispatches for buffer in buffers) <= binding_bytes
    assert max(max(counts) for *_, counts in dispatches) <= workgroups


def test_a_row_that_no_buffer_can_hold_is_refused(device, monkeypatch):
    monkeypatch.setattr(device, "max_binding_bytes", 2047)
    with pytest.raises(kvfold.InvalidInput, match="2,048 bytes"):
        kvfold.gated_delta_rule(*inputs(3), backend="webgpu")


def test_a_failed_allocation_is_our_error(device):
    with pytest.raises(kvfold.OutOfPages, match="cannot allocate"):
        device.zeros(1 << 60)


def no_adapter(**options):
    raise RuntimeError("no suitable adapter")


@pytest.mark.parametrize(
    ("wgpu", "message"),
    [
        (None, r"\.\[webgpu\]"),
        (SimpleNamespace(gpu=SimpleNamespace(request_adapter_sync=no_adapter), GPUError=OSError), "vulkan-drivers"),
    ],
)
def test_a_missing_package_or_adapter_names_the_way_out(monkeypatch, wgpu, message):
    monkeypatch.setitem(sys.modules, "wgpu", wgpu)
    with pytest.raises(kvfold.BackendUnavailable, match=message):
        open_device.__wrapped__()
