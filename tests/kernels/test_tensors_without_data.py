"""What has a shape and no memory never reaches a kernel, and a kernel is never left out of a trace."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import kvfold

SHAPE = 1, 20, 2, 16


def fake():
    with FakeTensorMode():
        return torch.randn(SHAPE)[:, 3:]


def shrunk(size):
    view = (whole := torch.randn(SHAPE))[:, 3:]
    whole.untyped_storage().resize_(size)
    return view


CALLS = {
    "attention": lambda x: kvfold.attention(x, x, x),
    "delta rule": lambda x: kvfold.gated_delta_rule(x, x, x, -torch.ones(x.shape[:3]), torch.ones(x.shape[:3])),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "make", [fake, lambda: shrunk(0), lambda: shrunk(64), lambda: torch._efficientzerotensor(SHAPE)[:, 3:]]
)
def test_they_are_refused(call, make):
    with pytest.raises(kvfold.InvalidInput, match="with data"):
        CALLS[call](make())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda call, x: make_fx(call)(x)], ids=["jit", "fx"])
def test_tracing_is_refused(call, trace):
    with pytest.raises(kvfold.InvalidInput, match="traced"):
        trace(CALLS[call], torch.randn(SHAPE))
