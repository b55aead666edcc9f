import math
from functools import partial
from pathlib import Path

import pytest
import torch
from delta_cases import assert_matches, inputs, loop, webgpu_device
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import kvfold
from kvfold import _native

VECTORS = load_file(Path(__file__).parents[1] / "data" / "gated_delta.safetensors")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
both_gates = pytest.mark.parametrize("channels", [False, True], ids=["scalar", "per-channel"])


@pytest.fixture(params=["torch", "webgpu", *_native.supported_builds()])
def rule(request):
    """Each backend, and the cpu one under each build."""
    name, before = request.param, _native.current_build()
    if name == "webgpu":
        webgpu_device()
    elif name != "torch":
        _native.select_build(name)
        name = "cpu"
    yield partial(kvfold.gated_delta_rule, backend=name)
    _native.select_build(before)


@pytest.mark.parametrize("case", sorted({name.rpartition(".")[0] for name in VECTORS}))
def test_conformance_vectors(rule, case):
    output, state = rule(
        *(VECTORS[f"{case}.{name}"] for name in ("q", "k", "v", "g", "beta", "initial_state")), head_map="modulo"
    )
    torch.testing.assert_close(output, VECTORS[f"{case}.output"], atol=1e-5, rtol=0)
    torch.testing.assert_close(state, VECTORS[f"{case}.final_state"], atol=1e-5, rtol=0)


def scattered(x, how):
    """The same values in another arrangement of memory."""
    if how == "reversed axes":
        axes = list(reversed(range(x.ndim)))
        return x.permute(axes).contiguous().permute(axes)
    if how == "gaps":
        return torch.stack([torch.full_like(x, math.nan), x], -1)[..., 1]
    if how == "slice":
        return torch.cat([torch.full_like(x, math.nan), x], -1)[..., x.shape[-1] :]
    return x


@given(data=st.data())
def test_any_call_equals_the_loop(rule, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 999)))
    key_rows, key_heads = pick(1, 2), pick(1, 2, 3)
    tensors = inputs(
        pick(5, 0, 1, 2, 3, 8, 17, 33, 64, 65, 131),
        rows=key_rows * pick(1, 2),
        heads=key_heads * pick(1, 2, 3),
        dk=pick(16, 1, 3, 20, 64, 128, 130),
        dv=pick(16, 1, 7, 33, 48, 96, 128, 150),
        key_rows=key_rows,
        key_heads=key_heads,
        channels=pick(False, True),
    )
    options = {"scale": pick(None, 0.5), "head_map": pick("grouped", "modulo"), "normalize_qk": pick(False, True)}
    if options["normalize_qk"]:
        tensors[:2] = [x * pick(7, 1e-3) for x in tensors[:2]]
    tensors = [scattered(x.to(pick(*DTYPES)), pick("dense", "reversed axes", "gaps", "slice")) for x in tensors]
    tensors = tensors[: pick(6, 5)]
    before = [x.clone() for x in tensors]
    output, state = rule(*tensors, **options)
    assert_matches((output, state), loop(*tensors, **options))
    assert (output.dtype, state.dtype) == (tensors[2].dtype, torch.float32)
    assert output.is_contiguous()
    assert state.is_contiguous()
    state.fill_(math.nan)
    assert all(map(torch.equal, tensors, before))


@both_gates
@pytest.mark.parametrize("pieces", [[64, 66], [63, 1, 0, 66], [1] * 130], ids=["two", "four", "single"])
def test_pieces_equal_the_whole(rule, channels, pieces):
    *tensors, state = inputs(130, channels=channels)
    expected, outputs = loop(*tensors, state), []
    for piece in zip(*(x.split(pieces, 1) for x in tensors), strict=True):
        output, state = rule(*piece, state)
        outputs.append(output)
    assert_matches((torch.cat(outputs, 1), state), expected)


@both_gates
@pytest.mark.parametrize("log_decay", [math.log(1e-12), -5.0, -1e4, -math.inf])
@pytest.mark.parametrize("share", [1.0, 0.2])
def test_strong_decay(rule, channels, log_decay, share):
    tensors = inputs(150, channels=channels)
    tensors[3][torch.rand_like(tensors[3]) < share] = log_decay
    assert_matches(rule(*tensors), loop(*tensors))


@both_gates
def test_2000_steps_of_bfloat16_keep_a_float32_state(rule, channels):
    tensors = inputs(2000, dk=32, channels=channels, dtype=torch.bfloat16)
    tensors[3] /= 256
    output, state = rule(*tensors)
    assert state.dtype == torch.float32
    assert_matches((output, state), loop(*tensors), 1e-4)


@both_gates
def test_a_masked_token_leaves_the_state_exactly_as_it_was(rule, channels):
    q, k, v, g, beta, state = inputs(70, channels=channels)
    assert torch.equal(rule(q, k, v, 0 * g, 0 * beta, state)[1], state)


@both_gates
def test_one_key_repeated(rule, channels):
    q, k, v, g, beta, state = inputs(100, channels=channels)
    tensors = q, k[:, :1].expand_as(k), v, 0 * g, torch.ones_like(beta), state
    assert_matches(rule(*tensors), loop(*tensors))


@pytest.mark.parametrize("index", range(6))
def test_nan_shows_in_its_own_row_only(rule, index):
    tensors = inputs(20, rows=2)
    expected = loop(*tensors)
    tensors[index][0, 1] = math.nan
    output, state = rule(*tensors)
    assert output[0].isnan().any()
    assert_matches((output[1], state[1]), [x[1] for x in expected])


def test_an_empty_batch(rule):
    output, state = rule(*inputs(3, rows=0))
    assert (output.shape, state.shape) == ((0, 3, 2, 16), (0, 2, 16, 16))


def test_autocast_and_the_default_dtype_change_nothing(rule):
    tensors = inputs(20)[:5]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert_matches(rule(*tensors), loop(*tensors))
    finally:
        torch.set_default_dtype(torch.float32)


@both_gates
def test_the_widest_heads(rule, channels):
    for tensors in (inputs(300, 1, 1, 1024, 3, channels=channels), inputs(3, 1, 1, 16, 1024, channels=channels)):
        assert_matches(rule(*tensors), loop(*tensors))


@both_gates
def test_a_gate_above_zero_grows_the_state(rule, channels):
    tensors = inputs(30, channels=channels)
    tensors[3] += 1.2
    for x, wanted in zip(rule(*tensors), loop(*tensors), strict=True):
        assert (x - wanted).norm() < 1e-4 * wanted.norm()
