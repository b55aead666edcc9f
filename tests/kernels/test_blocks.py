"""Decoder blocks, against the same steps in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, relative_error
from torch.nn import functional

from kvfold import _native
from kvfold.backends import load_backend
from kvfold.backends.blocks import Attention, Block, Matrix, Norm

TOKENS = st.sampled_from([1, 2, 7, 100])


@pytest.fixture
def decoder():
    return load_backend("cpu", torch.device("cpu")).decoder


def rounds_inputs():
    """Whether this build and processor multiply in bfloat16, which drops the input's ninth bit and beyond."""
    ones, decoder = torch.ones(2, dtype=torch.bfloat16), load_backend("cpu", torch.device("cpu")).decoder
    difference = Matrix(torch.tensor([[1, -1]] * 4).bfloat16(), None, 0, 4, 2)
    before = Norm(torch.tensor([2.0**-10, 0]).bfloat16(), 0.0, 1.0)
    block = Block(2, before, (difference,), Matrix(ones.repeat(2, 1), None, 0, 2, 2))
    return not decoder.run((decoder.bind(block),), ones[None]).any()


def matrix(outputs, inputs, dtype=torch.float32):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return Matrix(weight, torch.randn(outputs).to(dtype), 0, outputs, inputs)


def norm(width, dtype=torch.float32):
    return Norm(torch.randn(width).to(dtype), 0.1, 1.0)


def normalised(x, by):
    return x * (x.square().mean(-1, True) + by.epsilon).rsqrt() * (by.weight.double() + by.offset)


def multiplied(x, *matrices):
    if matrices[0].weight.dtype == torch.bfloat16 and rounds_inputs():
        x = x.bfloat16().double()
    return torch.cat([x @ m.weight.double().T + m.bias for m in matrices], -1)


def assert_rounds_to(actual, expected):
    assert relative_error(actual, expected) < 1e-5 + torch.finfo(actual.dtype).eps / 2


@given(st.sampled_from(DTYPES), TOKENS, st.integers(2, 300), st.integers(1, 100), st.booleans(), st.booleans())
def test_an_mlp(build, decoder, dtype, tokens, width, middle, is_gelu, is_joined):
    inward = tuple(matrix(n, width, dtype) for n in ([2 * middle] if is_joined else [middle, middle]))
    block = Block(
        width, norm(width, dtype), inward, matrix(width, middle, dtype), None, is_gelu, norm(width, dtype), 0.5
    )
    x = torch.randn(tokens, width).to(dtype)
    gates, values = multiplied(normalised(x.double(), block.before), *inward).chunk(2, -1)
    gates = functional.gelu(gates, approximate="tanh") if is_gelu else functional.silu(gates)
    expected = x + 0.5 * normalised(multiplied(gates * values, block.outward), block.after)
    assert_rounds_to(decoder.run((decoder.bind(block),), x), expected)
    assert_rounds_to(decoder.run((decoder.bind(Block(width, block.before)),), x), normalised(x.double(), block.before))


@given(st.sampled_from(DTYPES), TOKENS, st.integers(2, 70), st.integers(1, 20), st.integers(0, 5), st.integers(1, 3))
def test_around_attention(build, decoder, dtype, tokens, width, pairs, unturned, group):
    size = 2 * pairs + unturned
    heads = Attention(0, 2 * group, 2, size, norm(size, dtype), norm(size, dtype))
    inward = tuple(matrix(n * size, width, dtype) for n in (2 * group, 2, 2))
    block = Block(width, norm(width, dtype), inward, matrix(width, 2 * group * size, dtype), heads, residual=1.0)
    x, angles = torch.randn(2, tokens, width).to(dtype), torch.randn(tokens, pairs).repeat(1, 2)
    cos, sin, bound = angles.cos().to(dtype), angles.sin().to(dtype), decoder.bind(block)
    parts = decoder.project(bound, heads, x, (cos, sin))
    for actual, each, by in zip(parts, inward, (heads.query_norm, heads.key_norm, None), strict=True):
        y = multiplied(normalised(x.double(), block.before), each).unflatten(-1, (-1, size))
        if by:
            low, high, rest = normalised(y, by).split([pairs, pairs, unturned], -1)
            turned = torch.complex(low, high) * torch.complex(cos.double(), sin.double())[:, None, :pairs]
            y = torch.cat([turned.real, turned.imag, rest], -1)
        assert_rounds_to(actual, y)
    assert_rounds_to(decoder.finish(bound, parts[0], x), x + multiplied(parts[0].flatten(2).double(), block.outward))


@given(st.sampled_from(DTYPES), st.integers(90, 420), st.integers(2, 3))
def test_threads_that_take_whole_rows_give_the_same_result(build, decoder, dtype, tokens, count):
    block = Block(48, norm(48, dtype), (matrix(80, 48, dtype),), matrix(48, 40, dtype), residual=1.0)
    bound, x, threads = (decoder.bind(block),), torch.randn(tokens, 48).to(dtype), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = decoder.run(bound, x)
        torch.set_num_threads(count)
        assert torch.equal(decoder.run(bound, x), expected)
    finally:
        torch.set_num_threads(threads)


HEADS = Attention(0, 2, 1, 4, None, None)
ATTENTION = Block(8, norm(8), (matrix(16, 8),), matrix(8, 8), HEADS)


@pytest.mark.parametrize(
    "change",
    [
        {"width": 0},
        {"width": 9},
        {"before": norm(7)},
        {"after": "x"},
        {"inward": (matrix(15, 8),)},
        {"inward": (matrix(4, 8),) * 4},
        {"inward": (matrix(8, 8), matrix(8, 8, torch.float16))},
        {"inward": (matrix(16, 8)._replace(bits=8),)},
        {"outward": None},
        {"outward": matrix(8, 9)},
        {"attention": HEADS._replace(kv_heads=0)},
        {"attention": HEADS._replace(head_width=1 << 30)},
        {"attention": HEADS._replace(layer=-1)},
        {"attention": HEADS._replace(key_norm=norm(5))},
    ],
    ids=lambda change: ",".join(change),
)
def test_a_block_is_checked(decoder, change):
    decoder.bind(ATTENTION)
    with pytest.raises((ValueError, TypeError, RuntimeError, AttributeError)):
        decoder.bind(ATTENTION._replace(**change))


def test_a_call_is_checked(decoder):
    block, mlp = decoder.bind(ATTENTION), decoder.bind(ATTENTION._replace(attention=None))
    x, table = torch.ones(1, 3, 8), torch.ones(3, 4)
    for call in (
        lambda: decoder.run((), x),
        lambda: decoder.run((None,), x),
        lambda: decoder.run((mlp,), x[..., :4].contiguous()),
        lambda: decoder.run((mlp,), x[:, :0]),
        lambda: decoder.run((block,), x, None, (table, table)),
        lambda: _native.run_blocks((mlp,), None, x, x[:, :2], None, None, {}),
        lambda: decoder.project(block, HEADS, x, (table[:2], table[:2])),
        lambda: decoder.project(block, HEADS, x, (table, table[:1])),
        lambda: decoder.project(block, HEADS, x, (torch.ones(3, 6),) * 2),
        lambda: decoder.project(block, HEADS._replace(heads=1), x, (table, table)),
        lambda: decoder.project(mlp, HEADS, x, (table, table)),
        lambda: decoder.finish(block, x[:, :2], x),
        lambda: decoder.finish(mlp, x, x),
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            call()
