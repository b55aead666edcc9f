"""Linear layers, against a float64 product."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES

from kvfold import _native
from kvfold.backends import load_backend
from kvfold.backends.cpu.linear import MAX_ROWS, linear


@pytest.fixture(autouse=True)
def _as_in_a_pass():
    load_backend("cpu", torch.device("cpu"))  # finds the threads
    with torch.no_grad():
        yield


def multiply(x, weight, bias=None):
    output = x.new_full((len(x), len(weight)), torch.nan)
    _native.linear(x, weight, bias, output)
    return output


@given(st.sampled_from(DTYPES), st.integers(1, MAX_ROWS), st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_any_shape(build, dtype, rows, inputs, outputs, biased):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    expected = x.double() @ weight.double().T + bias.double() * biased
    actual = multiply(x, weight, bias if biased else None)
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_does_not_depend_on_the_batch_or_the_threads(build, dtype):
    x, weight = torch.randn(11, 1030).to(dtype), torch.randn(4099, 1030).to(dtype)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = multiply(x, weight)
        torch.set_num_threads(1)
        alone = torch.cat([multiply(row[None], weight) for row in x])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(together, alone)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_is_not_finite_stays_in_its_row_and_column(build, dtype):
    x, weight = torch.ones(3, 21, dtype=dtype), torch.ones(6, 21, dtype=dtype)
    x[1, 0], weight[2, 0], weight[4] = torch.nan, -torch.inf, torch.finfo(dtype).max
    expected = (x.double() @ weight.double().T).to(dtype)
    torch.testing.assert_close(multiply(x, weight), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_many_narrow_rows_are_multiplied_in_parts(dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((2, MAX_ROWS, 1030), (4099, 1030), (4099,)))
    actual = linear(x, weight, bias)
    assert actual.dtype == dtype
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-3)


X, WEIGHT, BIAS = torch.randn(2, 3, 8), torch.randn(5, 8), torch.randn(5)


@pytest.mark.parametrize(
    "arguments",
    [
        (X, WEIGHT, BIAS),
        (X[0, 0], torch.nn.Parameter(WEIGHT), torch.nn.Parameter(BIAS)),
        (X.transpose(0, 1), WEIGHT, None),
        (X, WEIGHT.T.contiguous().T, None),
        (X, WEIGHT, BIAS[:1]),
        (X, WEIGHT[0], None),
        (X, WEIGHT[:0], None),
        (X[:0], WEIGHT, None),
        (X.repeat(MAX_ROWS, 1, 1), WEIGHT, BIAS),
        (X.double(), WEIGHT.double(), None),
        (X._neg_view(), WEIGHT, None),
        (X[0], WEIGHT.to_sparse(), None),
        (X, WEIGHT, torch.randn(10)[::2]),
    ],
)
def test_other_calls_give_pytorchs_result(arguments):
    torch.testing.assert_close(linear(*arguments), torch.nn.functional.linear(*arguments))


def test_gradients_autocast_and_errors_are_left_to_pytorch():
    with torch.enable_grad():
        assert linear(X, torch.nn.Parameter(WEIGHT), None).requires_grad
    with torch.autocast("cpu"):
        assert linear(X, WEIGHT, None).dtype == torch.bfloat16
    assert linear(X.to("meta"), WEIGHT.to("meta"), None).is_meta
    for x in (X.half(), torch.ones(2, 4), torch.ones(())):
        with pytest.raises(RuntimeError):
            linear(x, WEIGHT, None)


@pytest.mark.parametrize(
    "change",
    [
        {"input": torch.ones(2, 7)},
        {"input": torch.ones(0, 8)},
        {"input": X.half()},
        {"input": X.transpose(0, 1)},
        {"input": torch.ones(MAX_ROWS + 1, 8), "output": torch.ones(MAX_ROWS + 1, 5)},
        {"weight": WEIGHT[0]},
        {"weight": WEIGHT[:, :0]},
        {"weight": WEIGHT.int()},
        {"bias": BIAS[:4]},
        {"bias": "x"},
        {"output": torch.ones(6, 4)},
        {"output": None},
    ],
    ids=lambda change: ",".join(change),
)
def test_the_binding_checks(change):
    arguments = {"input": X, "weight": WEIGHT, "bias": BIAS, "output": torch.empty(6, 5)}
    _native.linear(**arguments)
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        _native.linear(**arguments | change)
