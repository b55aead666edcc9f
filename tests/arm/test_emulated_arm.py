"""The 64-bit Arm builds, cross-compiled and run under qemu-user. On Arm itself the other tests run them."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import ALL_FORMATS, DTYPES, dense_attention, relative_error
from quantised import KINDS, random_matrix

import kvfold
from kvfold.backends import load_backend
from kvfold.backends.base import Span, Write
from kvfold.cache.segment import decode_span
from kvfold.formats import CODECS, Layout, codec_for
from kvfold.formats.weights import LAYOUTS, pack_weight, packed_shape

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulation is for x86-64 hosts")
base_builds = pytest.mark.parametrize("name", ["neon", "portable"])
linear_builds = pytest.mark.parametrize("name", ["neon_i8mm", "neon_dotprod", "neon", "portable"])
WEIGHT_FORMATS = [torch.float32, torch.bfloat16, torch.float16, *LAYOUTS]  # in the order of `WeightFormat`
COMPILER = "aarch64-linux-gnu-g++"
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def driver():
    if missing := [tool for tool in (COMPILER, "qemu-aarch64", "cmake") if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{', '.join(missing)} not found")
    done = subprocess.run([ROOT / "scripts" / "build-arm"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    def run(arguments, tensors, processor="max"):
        data = b"".join(x.contiguous().view(torch.uint8).numpy().tobytes() for x in tensors)
        output = subprocess.check_output(
            ["qemu-aarch64", "-cpu", processor, ROOT / "build" / "arm" / "driver", *map(str, arguments)], input=data
        )
        return torch.frombuffer(bytearray(output), dtype=torch.uint8)

    return run


@base_builds
@pytest.mark.parametrize("format", ALL_FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(128, 128, 1100, 1, 4, 0, 0, 0), (19, 80, 150, 23, 3, 0, 5, 70), (8, 24, 100, 2, 5, 1, 0, 0)],
    ids=["decode", "capped window", "latent"],
)
def test_pages_and_attention(driver, name, format, dtype, sizes):
    key_width, value_width, tokens, queries, group, latent, softcap, window = sizes
    codec, numbers = codec_for(format, dtype), list(CODECS.values())
    k, v = torch.randn(1, tokens, key_width).add(1).to(dtype), torch.randn(1, tokens, value_width).to(dtype)
    q = torch.randn(group, queries, key_width + latent * value_width).to(dtype)
    result = driver(
        [name, "attend", numbers.index(codec_for("exact", dtype)), *[numbers.index(codec)] * 2, *sizes], [k, v, q]
    )

    backend, table = load_backend("torch", torch.device("cpu")), np.arange(-(-tokens // 64), dtype=np.int32)[None]
    memory = backend.new_memory(Layout.of(codec, key_width, codec, value_width, 64))
    memory.held = memory.slab(0)
    backend.append(memory, table, np.array([0]), Write(k[None], v[None]))
    expected_pages = memory.read(table[0]).flatten()
    pages, output, weights = result.tensor_split([len(expected_pages), len(result) - 4 * tokens])
    assert torch.equal(pages, expected_pages)

    k, v = (x[:, :tokens] for x in decode_span(Span(memory, table, None, np.array([tokens]))))
    options = {"scale": 0.25, "softcap": softcap, "window": window}
    k = torch.cat([v, k], -1) if latent else k
    expected = dense_attention(q, k, v, **options)
    tolerance = 1e-3 if "int" in format else 1e-5
    assert (
        relative_error(output.view(dtype).view_as(expected), expected)
        < (3e-2 if codec.is_narrow else tolerance) + torch.finfo(dtype).eps / 2
    )
    received = dense_attention(q, k, torch.eye(tokens)[None], **options).sum((0, 1))
    assert relative_error(weights.clone().view(torch.float32), received) < tolerance


@base_builds
@pytest.mark.parametrize(("tokens", "key_width", "value_width"), [(1, 128, 128), (37, 20, 50)])
@pytest.mark.parametrize("per_channel", [False, True])
def test_delta_rule(driver, name, tokens, key_width, value_width, per_channel):
    gate_width = key_width if per_channel else 1
    q, k, v = (torch.randn(1, tokens, 1, width) for width in (key_width, key_width, value_width))
    g, beta = -torch.rand(1, tokens, 1, gate_width), torch.rand(1, tokens, 1)
    result = driver([name, "delta", tokens, key_width, value_width, gate_width], [q, k, v, g, beta])
    expected = kvfold.gated_delta_rule(q, k, v, g.squeeze(3), beta, scale=0.25, backend="torch", normalize_qk=True)
    assert relative_error(result.view(torch.float32), torch.cat([x.flatten() for x in expected])) < 1e-5


@pytest.mark.parametrize(
    ("processor", "name"), [("cortex-a53", "neon"), ("cortex-a76", "neon_dotprod"), ("max", "neon_i8mm")]
)
def test_a_processor_gets_the_best_build_that_it_can_run(driver, processor, name):
    assert bytes(driver([], [], processor).numpy()).decode() == name


def linear(driver, name, x, stored, bias, format, span_shift=0):
    sizes = [WEIGHT_FORMATS.index(x.dtype), WEIGHT_FORMATS.index(format), span_shift, *x.shape, len(bias)]
    processor = {"neon_i8mm": "max", "neon_dotprod": "cortex-a76"}.get(name, "cortex-a53")
    result = driver([name, "linear", *sizes, stored.nbytes], [x, stored, bias], processor)
    output, last = result.tensor_split([-4 * x.shape[1]])
    return output.view(x.dtype).view(len(x), -1), last.clone().view(torch.float32)


@linear_builds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_linear_layer(driver, name, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((11, 75), (70, 75), (70,)))
    output, last = linear(driver, name, x, weight, bias, dtype)
    assert relative_error(output, x.double() @ weight.double().T + bias) < 1e-6 + torch.finfo(dtype).eps / 2
    assert torch.equal(last, weight[-1].float())


@linear_builds
@pytest.mark.parametrize("kind", KINDS)
def test_quantised_weights(driver, name, kind):
    matrix, weight = random_matrix(kind, 70, 300)
    sizes = [packed_shape(70, 300, matrix.layout, 1 << shift)[2] for shift in range(4)]
    x, bias = torch.randn(9, matrix.inputs), torch.randn(70)
    x[::2, 7] = 300
    x[8] = x[0]  # which is in a tile, while the last row is alone
    output, last = linear(driver, name, x, matrix.weight, bias, matrix.layout, sizes.index(matrix.weight.shape[2]))
    assert (output - (x.double() @ weight.double().T + bias)).norm(dim=1).max() < 0.01 * weight.norm()
    assert torch.equal(output[8], output[0])
    assert torch.equal(last, weight[-1])


@base_builds
@pytest.mark.parametrize("bits", [8, 4])
def test_rounding_weights(driver, name, bits):
    expected = pack_weight(weight := torch.randn(13, 300).round(decimals=1), bits).flatten()
    assert torch.equal(
        driver([name, "round", WEIGHT_FORMATS.index(f"int{bits}"), 13, 300, len(expected)], [weight]), expected
    )
