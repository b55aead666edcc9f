"""A program's operations, against the same steps in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DTYPES, relative_error
from torch.nn import functional

from kvfold.backends import load_backend
from kvfold.backends import operations as op
from kvfold.backends.matrices import Matrix
from kvfold.backends.operations import Buffer, Gating, Inputs, Value

TOKENS = st.sampled_from([1, 2, 7, 100])
WIDTHS = st.integers(1, 300)
REFUSALS = ValueError, TypeError, RuntimeError, AttributeError, IndexError


def run(make, width, *given, tokens=None, **inputs):
    """`make(to, *values)` gives the operation. Each value lies inside a wider buffer, between NaNs."""
    interpreter, tokens = load_backend("cpu", torch.device("cpu")).interpreter, tokens or len(given[0])
    widths = [width, *(x.shape[1] for x in given)]
    made = make(*(Value(number, 3, size) for number, size in enumerate(widths)))
    operations = made if type(made) is list else [made]
    bound = interpreter.bind(operations, [*range(len(widths))], [Buffer(x + 6, False) for x in widths], torch.float32)
    started = interpreter.start(
        bound, Inputs(tokens, [tokens], None, [], None, {}, [], [], [], None)._replace(**inputs)
    )
    for number, x in enumerate([torch.zeros(tokens, width), *given]):
        started.write(Value(number, 0, widths[number] + 6), functional.pad(x.float(), (3, 3), value=torch.nan))
    place = 0
    while place < len(operations):
        place = started.advance(place, len(operations))
    started.read(Value(0, 0, width + 6), result := torch.empty(tokens, width + 6))
    assert result[:, :3].isnan().all()
    assert result[:, -3:].isnan().all()
    return result[:, 3:-3]


def check(actual, expected, tolerance=1e-5):
    assert relative_error(actual, expected) < tolerance


def matrix(outputs, inputs, dtype=torch.float32):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return Matrix(weight, torch.randn(outputs).to(dtype), 0, outputs, inputs)


def multiplied(x, by):
    return x.double() @ by.weight.double().T + by.bias


@given(st.sampled_from(DTYPES), TOKENS, st.integers(1, 700), st.integers(1, 3), st.booleans())
def test_normalise(build, dtype, tokens, width, heads, has_weight):
    x, weight = torch.randn(tokens, heads, width).double(), torch.randn(width).to(dtype)
    expected = x * (x.square().mean(-1, True) + 0.1).rsqrt() * (1 + has_weight * weight.double())
    fields = width, weight if has_weight else None, 0.1, 1.0
    check(run(lambda *values: op.Normalise(*values, *fields), heads * width, x.flatten(1)), expected.flatten(1))


@given(TOKENS, st.integers(1, 40), st.integers(0, 5), st.integers(0, 5), st.integers(0, 2))
def test_turn(build, tokens, pairs, before, after, pairing):
    x, angles = torch.randn(tokens, 2, before + 2 * pairs + after), torch.randn(tokens, pairs)
    first, middle, last = x.double().split([before, 2 * pairs, after], -1)
    parts = middle.chunk(2, -1) if pairing == op.HALVES else (middle[..., ::2], middle[..., 1::2])
    turned = torch.view_as_real(torch.complex(*parts) * (1j * angles.double()).exp()[:, None])
    expected = torch.cat([first, (turned if pairing == op.NEIGHBOURS else turned.mT).flatten(2), last], -1).flatten(1)
    tables, fields = [(angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))], (0, x.shape[2], before, pairing)
    check(run(lambda *values: op.Turn(*values, *fields), expected.shape[1], x.flatten(1), tables=tables), expected)


ACTIVATIONS = {
    op.IDENTITY: lambda x, y: x * y,
    op.SILU: lambda x, y: functional.silu(x) * y,
    op.GELU_TANH: lambda x, y: functional.gelu(x, approximate="tanh") * y,
    op.SIGMOID: lambda x, y: x.sigmoid() * y,
    op.SOFTPLUS: lambda x, y: functional.softplus(x) * y,
    op.CAPPED: lambda x, y: 2 * (x / 2).tanh() * y,
    op.CLAMPED: lambda x, y: x.clamp(max=2) * (1.7 * x.clamp(max=2)).sigmoid() * (y.clamp(-2, 2) + 1),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@given(st.integers(5, 300), st.sampled_from([0.01, 3, 300]), st.booleans())
def test_gate(build, activation, width, size, is_one_gate):
    x = size * torch.randn(20, 1 if is_one_gate and activation != op.CLAMPED else width)
    y, gating = 3 * torch.randn(20, width), Gating(activation, 1.7, 2.0)
    check(run(lambda *values: op.Gate(*values, gating), width, x, y), ACTIVATIONS[activation](x.double(), y.double()))


@given(TOKENS, WIDTHS, st.integers(1, 300))
def test_add_join_and_decay(build, tokens, width, heads):
    x, y, weight = torch.randn(tokens, width), torch.randn(tokens, width), torch.tensor([3.0]).bfloat16()
    check(run(lambda *values: op.Add(*values, 0.5, 2.0, weight), width, x, y), 1.5 * x.double() + 6 * y)
    assert torch.equal(run(lambda to, *parts: op.Join(to, parts), 2 * width, y, x), torch.cat([y, x], 1))
    x, rates, bias = torch.randn(tokens, heads, width % 4 + 1), torch.randn(heads), torch.randn(heads, width % 4 + 1)
    expected = -rates.double().exp()[:, None] * functional.softplus(x.double() + bias)
    check(run(lambda *values: op.Decay(*values, heads, rates, bias), bias.numel(), x.flatten(1)), expected.flatten(1))


@given(TOKENS, st.integers(1, 4), st.integers(3, 9), st.booleans(), st.booleans())
def test_route(build, tokens, groups, size, is_sigmoid, normalises):
    x, scales = torch.randn(tokens, groups * size), torch.rand(groups * size)
    bias, kept = torch.randn(groups * size) * is_sigmoid, (groups + 1) // 2 if is_sigmoid else groups
    scores = x.double().sigmoid() if is_sigmoid else x.double().softmax(1)
    merits = (scores + bias).view(tokens, groups, size)
    losers = merits.topk(2).values.sum(2).argsort(1, descending=True)[:, kept:]
    chosen = merits.scatter(1, losers[..., None].expand(-1, -1, size), -torch.inf).flatten(1).topk(3).indices
    shares = scores.gather(1, chosen)
    shares = 2.5 * scales[chosen] * shares / (shares.sum(1, True) if normalises else 1)
    actual = run(lambda *values: op.Route(*values, is_sigmoid, normalises, 2.5, bias, groups, kept, scales), 6, x)
    assert torch.equal(actual[:, :3].long(), chosen)
    check(actual[:, 3:], shares)


def test_a_router_that_is_not_finite_still_names_experts(build):
    x = torch.tensor([[torch.nan] * 6, [torch.inf] * 6, [-torch.inf] * 6])
    chosen = run(lambda *values: op.Route(*values, groups=3, chosen_groups=2), 4, x)[:, :2]
    assert ((chosen >= 0) & (chosen < 6)).all()


@given(st.sampled_from([1, 2, 7, 100, 600]), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_experts(build, tokens, width, middle, in_columns):
    x, chosen, shares = torch.randn(tokens, width), torch.rand(tokens, 5).topk(2).indices, torch.rand(tokens, 2)
    matrices = tuple((matrix(middle, width), matrix(middle, width), matrix(width, middle)) for _ in range(5))
    each = [multiplied(functional.silu(multiplied(x, a)) * multiplied(x, b), c) for a, b, c in matrices]
    expected = (torch.stack(each, 1).take_along_dim(chosen[..., None], 1) * shares[..., None]).sum(1)
    fields = [matrices]
    if in_columns:
        inward = [torch.stack([torch.stack([a[n], b[n]], 1).flatten(0, 1) for a, b, _ in matrices]) for n in (0, 1)]
        outward = [torch.stack([c[n] for *_, c in matrices]) for n in (0, 1)]
        fields = [5, inward[0].mT.contiguous(), inward[1], outward[0].mT.contiguous(), outward[1]]
    kind, routes = op.ColumnExperts if in_columns else op.Experts, torch.cat([chosen, shares], 1)
    check(run(lambda *values: kind(*values, middle, Gating(op.SILU), *fields), width, x, routes), expected)


@given(TOKENS, st.integers(1, 3), st.integers(1, 40), st.integers(1, 40), st.integers(1, 300), st.integers(0, 5))
def test_absorb(build, tokens, heads, plain, values, latent, turned):
    weight, x, y = (
        torch.randn(shape)
        for shape in [(heads, plain + values, latent), (tokens, heads, plain + turned), (tokens, heads, latent)]
    )
    fields = weight, heads, plain + values, latent
    expected = torch.cat(
        [torch.einsum("thp,hpl->thl", x[..., :plain].double(), weight[:, :plain].double()), x[..., plain:]], 2
    )
    check(
        run(lambda *z: op.Absorb(*z, *fields, 0, plain, True), expected[0].numel(), x.flatten(1)), expected.flatten(1)
    )
    expected = torch.einsum("thl,hvl->thv", y.double(), weight[:, plain:].double()).flatten(1)
    check(run(lambda *z: op.Absorb(*z, *fields, plain, values, False), heads * values, y.flatten(1)), expected, 1e-4)


@given(st.sampled_from(DTYPES), st.integers(2, 30), st.integers(1, 600), st.integers(2, 5), st.integers(0, 99))
def test_convolve_in_two_stretches(build, dtype, tokens, width, taps, cut):
    x, weight, bias = torch.randn(tokens, width), torch.randn(width, 1, taps).to(dtype), torch.randn(width).to(dtype)
    states, cut = [[torch.randn(2, taps - 1, width).to(dtype)] for _ in range(3)], 1 + cut % (tokens - 1)
    inputs = torch.cat([states[0][0][1], x.to(dtype)])
    expected = functional.silu(functional.conv1d(inputs.double().T, weight.double(), bias.double(), groups=width)).T
    options = {"states": states, "stretches": [[(0, cut, 0, 1, 1, 0), (cut, tokens - cut, 1, 0, 2, 1)]]}
    check(run(lambda *values: op.Convolve(*values, 0, taps, weight, bias, op.SILU), width, x, **options), expected)
    assert torch.equal(states[1][0][0], inputs[cut : cut + taps - 1])
    assert torch.equal(states[2][0][1], inputs[1 - taps :])


@given(st.sampled_from(DTYPES), st.integers(1, 420), st.integers(2, 3))
def test_the_number_of_threads_changes_nothing(build, dtype, tokens, count):
    x, routes = torch.randn(tokens, 48), torch.cat([torch.rand(tokens, 4).topk(3).indices, torch.rand(tokens, 3)], 1)
    first, experts = matrix(48, 48, dtype), tuple((matrix(200, 48), matrix(200, 48), matrix(48, 200)) for _ in range(4))

    def make(to, x, routes, between):
        return [op.Product(between, x, first), op.Experts(to, between, routes, 200, Gating(op.SILU), experts)]

    threads, results = torch.get_num_threads(), []
    try:
        for each in (1, count):
            torch.set_num_threads(each)
            results.append(run(make, 48, x, routes, x))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


ONES, TABLE, STATES = torch.ones(8), (torch.ones(3, 4),) * 2, [[torch.ones(1, 3, 8), torch.ones(1, 8, 8)]]


def convolve(to, x):
    return op.Convolve(to, x, 0, 4, torch.ones(32), None, 0)


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda to, x: op.Normalise(to, x, 7, None, 0.1, 0.0), {}),
        (lambda to, x: op.Normalise(to, x, 4, ONES, 0.1, 0.0), {}),
        (lambda to, x: op.Normalise(to, x._replace(offset=7), 8, ONES, 0.1, 0.0), {}),
        (lambda to, x: op.Normalise(to, x._replace(number=2), 8, ONES, 0.1, 0.0), {}),
        (lambda to, x: op.Normalise(to, "x", 8, ONES, 0.1, 0.0), {}),
        (lambda to, x: op.Product(to, x, matrix(9, 8)), {}),
        (lambda to, x: op.Product(to, x, matrix(8, 8)._replace(bits=8)), {}),
        (lambda to, x: op.Turn(to, x, 0, 4, 0, 0), {}),
        (lambda to, x: op.Turn(to, x, 0, 4, 1, 0), {"tables": [TABLE]}),
        (lambda to, x: op.Turn(to, x, 0, 4, 0, 3), {"tables": [TABLE]}),
        (lambda to, x: op.Turn(to, x, 0, 4, 0, 0), {"tables": [(torch.ones(2, 4),) * 2]}),
        (lambda to, x: op.Gate(to, x.chunks(2)[0], x, Gating(op.SILU)), {}),
        (lambda to, x: op.Join(to, (x, x)), {}),
        (lambda to, x: op.Route(to, x, groups=4, chosen_groups=1), {}),
        (lambda to, x: op.Experts(to, x, x, 8, Gating(op.SILU), ((matrix(8, 8),) * 3,)), {}),  # it is sent to expert 1
        (lambda to, x: op.Experts(to, x, x, 7, Gating(op.SILU), ((matrix(8, 8),) * 3,) * 2), {}),
        (lambda to, x: op.Absorb(to, x, torch.ones(2, 4, 4), 2, 4, 4, 1, 4, False), {}),
        (lambda to, x: op.Attend(to, x, x, x, 0, 2, 2, 1.0), {}),
        (lambda to, x: op.Embed(to, matrix(5, 8), 1.0), {}),
        (lambda to, x: op.Embed(to, matrix(5, 8), 1.0), {"ids": torch.tensor([0, 5, 1])}),
        (lambda to, x: op.Embed(to, matrix(5, 8), 1.0), {"ids": torch.tensor([0, 1])}),
        (convolve, {"states": STATES, "stretches": [[(0, 2, -1, 0, 0, 0)]]}),
        (convolve, {"states": STATES, "stretches": [[(1, 3, -1, 0, 0, 0)]]}),
        (convolve, {"states": STATES, "stretches": [[(0, 3, 0, 1, 0, 0)]]}),
        (convolve, {"states": STATES, "stretches": [[(0, 3, -1, 0, 1, 0)]]}),
        (lambda to, x: op.Delta(to, x, x, x, x, x, 1, 1), {"states": STATES, "stretches": [[(0, 3, -1, 0, 0, 0)]]}),
        (lambda to, x: op.Narrow((x,)), {"kept": [4]}),
        (lambda to, x: op.Emit(x), {"output": torch.ones(2, 8)}),
        (lambda to, x: op.Call(to, (x,), 0), {}),
        (lambda to, x: (to, x), {}),
    ],
)
def test_what_does_not_fit_is_refused(make, inputs):
    with pytest.raises(REFUSALS):
        run(make, 8, torch.ones(3, 8), **inputs)
