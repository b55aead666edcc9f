from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from delta_cases import assert_matches, inputs, loop

import kvfold
from kvfold import _native


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("tokens", "heads", "dv"), [(23, 1, 150), (23, 5, 128), (1, 13, 128), (1, 5, 200)])
def test_threads_do_not_change_a_bit(build, threads, tokens, heads, dv):
    tensors, results = inputs(tokens, 1, heads, 128, dv, channels=True), []
    for count in (1, 2, 3):
        threads(count)
        results.append(kvfold.gated_delta_rule(*tensors, backend="cpu"))
    assert_matches(results[0], loop(*tensors))
    assert all(torch.equal(x, y) for result in results for x, y in zip(result, results[0], strict=True))


def test_calls_from_several_python_threads():
    calls = [inputs(200, dk=16 * n, dv=24 * n) for n in (1, 4, 2, 3)] * 2
    with ThreadPoolExecutor(4) as pool:
        for tensors, result in zip(calls, pool.map(lambda x: kvfold.gated_delta_rule(*x), calls), strict=True):
            assert_matches(result, loop(*tensors))


def test_subnormal_numbers_still_work_afterwards(build):
    kvfold.gated_delta_rule(*inputs(3), backend="cpu")
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_a_lazily_negated_view_keeps_its_sign():
    tensors = inputs(3)
    tensors[2] = torch.complex(tensors[2], tensors[2]).conj().imag
    assert_matches(kvfold.gated_delta_rule(*tensors, backend="cpu"), loop(*tensors))


@pytest.mark.parametrize("index", range(8))
def test_the_binding_checks_every_tensor(index):
    tensors = inputs(3, rows=2)
    tensors += [torch.empty_like(tensors[2]), torch.empty_like(tensors[5])]
    _native.delta_rule(*tensors, 1.0, False, False)
    x = tensors[index]
    for wrong in (x[:1], x[:, :1], x[:, :, :1], x[0], x[:0], x.to(torch.int8)):
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            _native.delta_rule(*tensors[:index], wrong.contiguous(), *tensors[index + 1 :], 1.0, False, False)
