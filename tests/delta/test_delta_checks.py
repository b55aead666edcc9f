import pytest
import torch
from delta_cases import assert_matches, inputs, loop

import kvfold


def call(**changes):
    arguments = dict(zip(("q", "k", "v", "g", "beta", "initial_state"), inputs(3, 2, 4, 8, 6), strict=True))
    return kvfold.gated_delta_rule(**arguments | changes)


def keys(*shape):
    return dict.fromkeys("qk", torch.zeros(shape))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": [1.0]}, "q must be a dense tensor"),
        ({"q": torch.zeros(3, 4, 8)}, "q must have the shape"),
        ({"q": torch.zeros(2, 3, 4, 8, device="meta")}, "q must be a dense tensor"),
        ({"k": torch.zeros(2, 3, 4, 8).to_sparse()}, "k must be a dense tensor"),
        ({"k": torch.zeros(2, 3, 2, 8)}, "k must have the shape"),
        ({"v": torch.zeros(2, 4, 4, 6)}, "v must have the shape"),
        ({"v": torch.zeros(2, 3, 4, 6).double()}, "v must be float32"),
        ({"v": torch.zeros(2, 3, 4, 0)}, "1 to 1,024 channels"),
        ({"v": torch.zeros(2, 3, 4, 1025)}, "1 to 1,024 channels"),
        ({"g": torch.zeros(2, 3, 4, 6)}, "g must have the shape"),
        ({"g": None}, "g must be a dense tensor"),
        ({"beta": torch.zeros(2, 3, 4, dtype=torch.int32)}, "beta must be float32"),
        ({"initial_state": torch.zeros(2, 4, 6, 8)}, r"initial_state must have the shape \[2, 4, 8, 6\]"),
        (keys(2, 3, 3, 8), "multiple of the 3 heads"),
        (keys(2, 3, 0, 8), "multiple of the 0 heads"),
        (keys(3, 3, 4, 8), "batch size"),
        (keys(0, 3, 4, 8), "batch size"),
        ({"scale": float("nan")}, "scale must be a finite number"),
        ({"head_map": "tiled"}, "head_map must be"),
        ({"normalize_qk": "no"}, "normalize_qk must be"),
        ({"backend": "cuda"}, "Unknown backend"),
        ({"backend": []}, "Unknown backend"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    with pytest.raises(kvfold.InvalidInput, match=message):
        call(**changes)


@pytest.mark.parametrize("channels", [False, True])
def test_the_torch_backend_has_gradients(channels):
    tensors = [x.requires_grad_() for x in inputs(70, channels=channels)]
    actual, expected = (
        torch.autograd.grad(sum(x.square().sum() for x in result), tensors)
        for result in (kvfold.gated_delta_rule(*tensors, backend="torch"), loop(*tensors))
    )
    assert_matches(actual, expected, 1e-4)


def test_the_kernels_run_under_autograd_and_refuse_a_gradient():
    tensors = inputs(4)
    tensors[1].requires_grad_()
    result = kvfold.gated_delta_rule(*tensors)
    assert_matches(result, loop(*tensors))
    for x in result:
        with pytest.raises(kvfold.InvalidInput, match="no gradient"):
            x.sum().backward()
