"""Linear layers, against a float64 product."""

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, relative_error

from kvfold import _native
from kvfold.backends import load_backend
from kvfold.backends.cpu.linear import try_linear
from kvfold.backends.matrices import Matrix, from_floats
from kvfold.formats.weights import pack_weight, unpack_rows

GGUF_TYPES = {8: gguf.GGMLQuantizationType.Q8_0, 4: gguf.GGMLQuantizationType.Q4_0}
ROWS = st.one_of(st.integers(1, 20), st.integers(90, 200))


@pytest.fixture(autouse=True)
def _as_in_a_pass():
    load_backend("cpu", torch.device("cpu"))  # finds the threads


def multiply(x, weight, bias=None, bits=0):
    output = x.new_full((len(x), len(weight)), torch.nan)
    matrix = from_floats(weight, bits) if bits else Matrix(weight, None, 0, *weight.shape)
    _native.linear(x, matrix._replace(bias=bias), output)
    return output


def rounded_by_gguf(weight, bits):
    whole = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % 32)).numpy()
    kind = GGUF_TYPES[bits]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(whole, kind), kind))[:, : weight.shape[1]]


@given(st.sampled_from(DTYPES), ROWS, st.integers(1, 300), st.integers(1, 300), st.booleans())
def test_any_shape(build, dtype, rows, inputs, outputs, biased):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    expected = x.double() @ weight.double().T + bias.double() * biased
    actual = multiply(x, weight, bias if biased else None)
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@given(st.sampled_from([8, 4]), st.sampled_from(DTYPES), st.integers(1, 200), st.integers(1, 70))
def test_weights_are_rounded_as_gguf_rounds_them(bits, dtype, inputs, outputs):
    weight = (torch.randn(outputs, inputs) * torch.rand(outputs, 1).round(decimals=1)).to(dtype)
    decoded = unpack_rows(pack_weight(weight, bits), f"int{bits}", torch.arange(outputs), inputs)
    assert torch.equal(decoded, rounded_by_gguf(weight, bits))


@given(st.sampled_from([8, 4]), st.sampled_from(DTYPES), st.integers(1, 600), st.integers(1, 40), st.integers(-9, 3))
def test_the_native_rounding_gives_the_same_bytes(build, bits, dtype, inputs, outputs, power):
    """Coarse values have ties and zeros of either sign."""
    weight = ((torch.randn(outputs, inputs) * torch.rand(outputs, 1)).round(decimals=1) * 10.0**power).to(dtype)
    assert torch.equal(from_floats(weight, bits).weight, pack_weight(weight, bits))


@given(st.sampled_from([8, 4]), st.sampled_from(DTYPES), ROWS, st.integers(1, 300), st.integers(1, 300))
def test_quantised_weights_of_any_shape(build, bits, dtype, rows, inputs, outputs):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,)))
    rounded = rounded_by_gguf(weight, bits).double()
    # Five deviations of what rounding the input costs.
    allowed = 5 * float(x.abs().max()) / 127 / 12**0.5 * float(rounded.norm(dim=1).max())
    expected, rounding = x.double() @ rounded.T + bias, torch.finfo(dtype).eps / 2
    torch.testing.assert_close(multiply(x, weight, bias, bits).double(), expected, rtol=rounding, atol=allowed + 1e-3)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_sums_do_not_overflow(build, bits):
    x, weight = torch.tensor([[1.0], [-1.0]]).repeat(5, 64), torch.tensor([[1.0], [-1.0]]).repeat(8, 64)
    weight[:, ::32] *= -1
    assert relative_error(multiply(x, weight, bits=bits), x @ rounded_by_gguf(weight, bits).T) < 1e-5


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("inputs", [32, 64, 4096])
def test_a_massive_input_does_not_wipe_out_its_neighbours(build, bits, inputs):
    x, weight = torch.randn(9, inputs), torch.randn(100, inputs)
    x[:, 7], weight[:, 7] = torch.logspace(2, 6, 9), 0
    expected = x.double() @ rounded_by_gguf(weight, bits).double().T
    assert ((multiply(x, weight, bits=bits) - expected).norm(dim=1) < 0.012 * expected.norm(dim=1)).all()


@given(st.sampled_from(DTYPES), st.integers(1, 100), st.integers(1, 40))
def test_an_embedding_is_read_by_rows(build, dtype, width, count):
    weight, rows, output = (
        torch.randn(count, width),
        torch.randint(count, (2, 3)),
        torch.empty(2, 3, width, dtype=dtype),
    )
    _native.decode_rows(from_floats(weight, 8), rows, output)
    assert torch.equal(output, rounded_by_gguf(weight, 8)[rows].to(dtype))
    for wrong in (-1, count):
        with pytest.raises(IndexError):
            _native.decode_rows(from_floats(weight, 8), torch.full_like(rows, wrong), output)


@pytest.mark.parametrize(
    ("dtype", "bits"), [*((x, 0) for x in DTYPES), (torch.float32, 8), (torch.float32, 4)], ids=str
)
def test_a_row_does_not_depend_on_the_batch_or_the_threads(build, dtype, bits):
    x, weight = torch.randn(11, 1030).to(dtype), torch.randn(515, 1030).to(dtype)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = multiply(x, weight, bits=bits)
        torch.set_num_threads(1)
        alone = torch.cat([multiply(row[None], weight, bits=bits) for row in x])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(together, alone)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_what_is_not_finite_stays_in_its_row_and_column(build, dtype):
    x, weight = torch.ones(3, 21, dtype=dtype), torch.ones(6, 21, dtype=dtype)
    x[1, 0], weight[2, 0], weight[4] = torch.nan, -torch.inf, torch.finfo(dtype).max
    expected = (x.double() @ weight.double().T).to(dtype)
    torch.testing.assert_close(multiply(x, weight), expected, equal_nan=True)


@pytest.mark.parametrize("bits", [8, 4])
def test_rounding_does_not_hide_an_input_that_is_not_finite(build, bits):
    x = torch.ones(3, 70)
    x[0, 40], x[2, 69] = torch.nan, torch.inf
    assert multiply(x, torch.ones(6, 70), bits=bits).isfinite().sum(1).tolist() == [0, 6, 0]


X, WEIGHT, BIAS = torch.randn(2, 3, 8), torch.randn(5, 8), torch.randn(5)
INT4 = {"bits": 4, "layout": "int4", "weight": pack_weight(WEIGHT, 4)}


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
        (X.repeat(99, 1, 1), WEIGHT, BIAS),
        (X.double(), WEIGHT.double(), None),
        (X._neg_view(), WEIGHT, None),
        (X[0], WEIGHT.to_sparse(), None),
        (X, WEIGHT, torch.randn(10)[::2]),
    ],
)
def test_a_call_gets_pytorchs_result_or_is_left_to_it(arguments):
    if (output := try_linear(*arguments)) is not None:
        torch.testing.assert_close(output, torch.nn.functional.linear(*arguments))


def test_errors_are_left_to_pytorch():
    assert try_linear(X, torch.nn.Parameter(WEIGHT), BIAS) is not None
    assert try_linear(X.to("meta"), WEIGHT.to("meta"), None) is None
    for x in (X.half(), torch.ones(2, 4), torch.ones(()), "x"):
        assert try_linear(x, WEIGHT, None) is None


@pytest.mark.parametrize(
    "change",
    [
        {"input": torch.ones(2, 7)},
        {"input": torch.ones(0, 8)},
        {"input": X.half()},
        {"input": X.transpose(0, 1)},
        {"bits": 8, "layout": "int8"},
        INT4 | {"layout": "int8"},
        INT4 | {"layout": "int3"},
        INT4 | {"layout": ""},
        INT4 | {"layout": None},
        INT4 | {"layout": "q4_k"},
        INT4 | {"inputs": 33, "input": torch.ones(6, 33)},
        INT4 | {"outputs": 17, "bias": None, "output": torch.ones(6, 17)},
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
    def call(input=X, output=torch.empty(6, 5), **fields):  # noqa: B008
        _native.linear(input, Matrix(WEIGHT, BIAS, 0, 5, 8)._replace(**fields), output)

    call(), call(**INT4)
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        call(**change)
