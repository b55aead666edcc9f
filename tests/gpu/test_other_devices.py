"""The torch backend as MPS and XPU need it. Neither is present, so the operations are watched on the CPU."""

import pytest
import torch
from gpu_helpers import layout_of
from oracle import FORMATS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvfold
from kvfold.formats import CODECS
from kvfold.formats.codecs import decode, encode


class Watch(TorchDispatchMode):
    """The dtypes of all results, and the size of the largest that is not a view of an argument."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.largest = set(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        is_new = not any(value.alias_info for value in operation._schema.returns)
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.dtypes.add(x.dtype)
                self.largest = max(self.largest, x.nbytes * is_new)
        return result


def watched(format, tokens):
    kv = kvfold.PagedKVCache(1, 1, 16, format, backend="torch")
    seq, (keys, values), queries = kv.allocate_sequence(), torch.randn(2, 1, tokens, 16), torch.randn(2, 3, 16)
    with Watch() as watch:
        kv.append(0, seq, keys, values)
        kv.attend(0, seq, queries, softcap=5.0, sinks=queries[:, 0, 0])
    return watch


@pytest.mark.parametrize("format", FORMATS)
def test_temporaries_are_bounded_and_of_types_that_mps_has(format):
    watched(format, 20)  # makes the constant tables, on the CPU
    short, long = watched(format, 1100), watched(format, 3300)
    assert 0 < long.largest == short.largest
    floats = {dtype for dtype in long.dtypes if dtype.is_floating_point}
    assert floats <= {torch.float32, torch.float16, torch.bfloat16}


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_codes_are_those_of_pytorch(name):
    codec = CODECS[name]
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    halves = halves[halves.abs() <= codec.largest]
    x = torch.cat([halves, halves.nextafter(2 * halves), halves.nextafter(0 * halves), 1e-30 * halves])
    plane, expected = layout_of(name, 1).values, x.clamp(-codec.largest, codec.largest).to(codec.dtype)
    coded, _ = encode(plane, x[None, :, None], fixed_scale=torch.ones(1, 1))
    assert torch.equal(coded.codes.flatten(), expected.view(torch.uint8))
    assert torch.equal(decode(plane, coded).flatten(), expected.float())
