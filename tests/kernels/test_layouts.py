"""The layouts of quantised weights, against `gguf`'s own decoding and a float64 product."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quantised import KINDS, random_gguf, random_matrix

import kvfold
from kvfold.backends.cpu.linear import look_up, multiply
from kvfold.backends.matrices import GGUF_TYPES, decode, from_codes, from_gguf


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(st.integers(1, 20), st.integers(1, 600), st.integers(1, 120), st.sampled_from([32, 64, 96, 128, 1024]))
def test_nothing_is_lost_and_products_are_right(build, kind, rows, inputs, outputs, group):
    matrix, weight = random_matrix(kind, outputs, inputs, group=group)
    assert torch.equal(decode(matrix), weight)
    assert torch.equal(look_up(matrix, torch.arange(outputs), torch.float32), weight)
    # Whole numbers up to 127 are not changed by rounding.
    x, bias = torch.randint(-127, 128, (rows, matrix.inputs)).float(), torch.randn(outputs).bfloat16()
    x[:, ::32] = 127
    error = multiply(matrix._replace(bias=bias), x) - (x.double() @ weight.double().T + bias)
    assert error.abs().max() < 1e-5 * (1 + x.norm(dim=1).max() * weight.norm(dim=1).max())


@pytest.mark.parametrize("kind", KINDS)
def test_rows_with_outliers_are_right_and_do_not_depend_on_each_other(build, kind):
    matrix, weight = random_matrix(kind, 115, 512)
    x = torch.randn(21, 512)
    x[::2, 5] *= 1e4
    x *= 1 + 50 * (torch.rand_like(x) < 0.003)
    together, expected = multiply(matrix, x), x.double() @ weight.double().T
    assert torch.equal(together, torch.cat([multiply(matrix, row[None]) for row in x]))
    # Two outliers in one block leave it 16 bits.
    assert ((together - expected).norm(dim=1) < (0.015 + x.abs().amax(1) / 2**18) * weight.norm()).all()


@pytest.mark.parametrize("kind", GGUF_TYPES)
@pytest.mark.parametrize("run", [1, 4])
def test_a_stack_of_experts_with_reordered_inputs(kind, run):
    raw, weight = random_gguf(kind, 3, 20, 768)
    order = (torch.randperm(24 // run)[:, None] * run + torch.arange(run)).flatten()
    stack, expected = from_gguf(raw, kind, order.numpy()), weight.unflatten(2, (-1, 32))[:, :, order].flatten(2)
    for packed, own in zip(stack.weight, expected, strict=True):
        assert torch.equal(decode(stack._replace(weight=packed)), own)
        assert torch.equal(look_up(stack._replace(weight=packed), torch.arange(20), torch.float32), own)


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_weights_keep_their_width(kind):
    raw, weight = random_gguf(kind, 272, 2048)  # in more than one part
    matrix = from_gguf(raw, kind)
    assert matrix.weight.nbytes <= (1.015 if kind == "IQ4_XS" else 1) * raw.nbytes
    assert torch.equal(decode(matrix), weight)


def test_one_float32_scale_serves_a_whole_tensor():
    codes, scale = torch.randint(-128, 128, (20, 300), dtype=torch.int8), torch.tensor([[1e-7 / 3]])
    assert torch.equal(decode(from_codes(codes, scale)), codes * scale)


def test_what_no_layout_holds_is_refused():
    codes, scales = torch.full((4, 64), 8, dtype=torch.int8), torch.ones(4, 1)
    for wrong in (
        lambda: from_codes(codes, scales, bits=4),
        lambda: from_codes(codes, scales * torch.inf),
        lambda: from_codes(codes, scales, group=32),
        lambda: from_codes(torch.full((4, 64), torch.nan).to(torch.float8_e4m3fn), scales),
        lambda: from_gguf(np.zeros((4, 19), np.uint8), "Q4_0"),
    ):
        with pytest.raises(kvfold.InvalidInput):
            wrong()
    with pytest.raises(kvfold.UnsupportedModel, match="Groups of 16"):
        from_codes(codes, torch.ones(4, 4))
