"""Checks kvfold on a CUDA GPU: conformance, then the attention kernel, then whole generate() steps.

Run it from a clone. It needs PyTorch, Triton and transformers, builds nothing and downloads nothing.
It exits with 1, and times nothing, if the kernels give a wrong result.
"""

import argparse
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import pairwise
from types import ModuleType
from typing import Any

# kvfold imports it for files and images, which this check does not use.
if find_spec("xxhash") is None:
    sys.modules["xxhash"] = ModuleType("xxhash")

import gpu_attention  # first, since it finds kvfold in the clone  # isort: skip
import torch
import transformers as hf
from common import StepClock, table

import kvfold
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.hf.attaching.graphs import SWITCH
from kvfold.hf.attaching.steps import attachment_of
from kvfold.runtime.feed import Feed
from kvfold.runtime.step import Step
from kvfold.storage.cache_file import Rows

ROUNDING = 6e-3  # of bfloat16 attention
LOGIT_ROUNDING = 0.1  # in bfloat16, the second layer rounds some of its keys to other codes
NEW_TOKENS = 24


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


def build(options: argparse.Namespace, layers: int, width: int, vocabulary: int) -> Any:
    heads = {"num_attention_heads": options.query_heads, "num_key_value_heads": options.kv_heads}
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "head_dim": options.head_dim}
    rest = {"vocab_size": vocabulary, "max_position_embeddings": 131_072, "eos_token_id": None, "pad_token_id": 0}
    with torch.device(options.device):
        config = hf.LlamaConfig(num_hidden_layers=layers, initializer_range=width**-0.5, **heads, **sizes, **rest)
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tensor_checks(options: argparse.Namespace, format: Any) -> Iterator[tuple[str, float, float]]:
    """Against the reference encoder on the CPU, and float64 attention over the decoded pages."""
    shape = options.kv_heads, options.check_tokens, options.head_dim
    (keys, values), pages = torch.randn(2, *shape).bfloat16(), []
    for backend, device in (("torch", "cpu"), ("triton", options.device)):
        kv = kvfold.PagedKVCache(1, *shape[::2], format, dtype=torch.bfloat16, device=device, backend=backend)
        seq = kv.allocate_sequence()
        for part in (slice(-1), slice(-1, None)):
            kv.append(0, seq, (keys[:, part] + 1).to(device), values[:, part].to(device))
        pages.append(torch.cat([x.memory.read(x.table.ravel()).cpu().flatten() for x in kv._history(0, seq).spans()]))
    yield "bytes that differ", int((pages[0] != pages[1]).sum()), 0
    queries = torch.randn(options.query_heads, 1, options.head_dim).bfloat16()
    keys, values = (x.cpu().double() for x in kv.get_kv(0, seq, dtype=torch.float32))
    weights = (queries.double().view(options.kv_heads, -1, options.head_dim) @ keys.mT / options.head_dim**0.5).softmax(
        2
    )
    yield (
        "attention",
        error(kv.attend(0, seq, queries.to(options.device)), (weights @ values).view_as(queries)),
        ROUNDING,
    )


def model_checks(options: argparse.Namespace) -> Iterator[tuple[str, float, float]]:
    """A small model's logits, against the same model on the torch backend."""
    model = kvfold.attach(build(options, 2, 256, 512))
    ids = torch.randint(512, (2, options.check_tokens + 13), device=options.device)

    def logits(backend: str, **settings: Any) -> torch.Tensor:
        cache = kvfold.Cache(model, backend=backend, **settings)
        parts = ids.split([options.check_tokens, 9, 1, 1, 1, 1], 1)
        return torch.cat([model(part, cache=cache).logits[:, -1] for part in parts])

    cases = {format: {"format": format} for format in options.step_formats}
    for name, settings in (cases | {"int8 with H2O": {"evict": kvfold.H2O(compression_ratio=0.3)}}).items():
        yield f"{name}: a model", error(logits("triton", **settings), logits("torch", **settings)), LOGIT_ROUNDING
    if options.graphs:
        expected, os.environ[SWITCH] = logits("triton"), "1"
        try:
            yield "int8: CUDA graphs", error(logits("triton"), expected), LOGIT_ROUNDING
        except kvfold.BackendUnavailable as problem:
            print(f"Left out CUDA graphs: {problem}", file=sys.stderr)
            options.graphs = False
        finally:
            del os.environ[SWITCH]


def conformance(options: argparse.Namespace) -> bool:
    def checks() -> Iterator[tuple[str, float, float]]:
        for format in (*options.formats, ("int4", "int2")):
            yield from ((f"{format}: {name}", *rest) for name, *rest in tensor_checks(options, format))
        yield from model_checks(options)

    rows = [[name, f"{found:.3g}", f"{most:g}", "ok" if found <= most else "WRONG"] for name, found, most in checks()]
    table(["Check", "Error", "At most", "Result"], rows)
    return all(row[3] == "ok" for row in rows)


def filled(model: Any, name: str, ids: torch.Tensor) -> Any:
    """A cache of random keys and values for all but the last of the ids. Reading them would take most of the time."""
    config, (batch, tokens) = model.config, ids[:, :-1].shape
    like = {"dtype": model.dtype, "device": model.device}
    keys, values = torch.randn(2, batch, config.num_key_value_heads, tokens, config.head_dim, **like)
    if name in ("DynamicCache", "StaticCache"):
        size = {"max_cache_len": tokens + NEW_TOKENS + 1} if name == "StaticCache" else {}
        cache = getattr(hf, name)(config=config, **size)
        for layer in range(config.num_hidden_layers):
            cache.update(keys, values, layer)
        return cache
    cache = kvfold.Cache(model, name, backend="triton")
    feeds = [Feed(Sequence(cache.state.settings), encode_ids(row)) for row in ids[:, :-1].tolist()]
    step = Step(feeds, attachment_of(model).geometries)
    for layer in range(config.num_hidden_layers):
        step.append(layer, keys, values, None)
    cache.state.rows = Rows(step.commit(), tokens)
    return cache


def step_milliseconds(model: Any, name: str, batch: int, tokens: int) -> float:
    ids, clock = torch.randint(1, model.config.vocab_size, (batch, tokens + 1), device=model.device), StepClock()
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW_TOKENS, "stopping_criteria": [clock]}
    model.generate(ids, cache=filled(model, name, ids), do_sample=False, **options)
    return 1e3 * statistics.median(b - a for a, b in pairwise(clock.times[NEW_TOKENS // 3 :]))


def steps(options: argparse.Namespace, has_time: Callable[[], bool]) -> None:
    model, times = build(options, options.layers, options.width, options.vocabulary), {}
    cases = list(zip(options.steps[::2], options.steps[1::2], strict=True))

    def measure(name: str, label: str, some: list[tuple[int, int]]) -> None:
        for case in some:
            try:
                if not has_time():
                    raise TimeoutError("there is no time left. Raise --minutes.")
                times[*case, label] = step_milliseconds(model, name, *case)
            except (TimeoutError, RuntimeError, kvfold.KVFoldError) as problem:  # such as memory, or the compiler
                print(f"Left out {label} at {case[0]} x {case[1]:,}: {str(problem).splitlines()[0]}", file=sys.stderr)
            gc.collect()
            torch.cuda.empty_cache()

    # What compiles the model takes the longest, so it comes last. generate() compiles for a StaticCache by itself.
    measure("DynamicCache", "DynamicCache", cases)
    kvfold.attach(model)
    for has_graphs in (False, True)[: 1 + options.graphs]:
        os.environ[SWITCH] = str(int(has_graphs))
        for format in options.step_formats:
            measure(format, format + ", CUDA graphs" * has_graphs, cases)
    kvfold.detach(model)
    measure("StaticCache", "StaticCache, compiled", cases[::-1])
    kvfold.attach(model).compile(backend=options.compiler, dynamic=False)
    for format in options.step_formats:
        measure(format, format + ", compiled" + ", CUDA graphs" * options.graphs, cases[::-1])

    rows = []
    for (*case, label), ms in sorted(times.items(), key=lambda item: item[0][:2]):
        peers = (times.get((*case, peer)) for peer in ("DynamicCache", "StaticCache, compiled"))
        rows.append([str(case[0]), f"{case[1]:,}", label, f"{ms:.2f}", *(f"{x / ms:.2f}" if x else "" for x in peers)])
    table(["Batch", "Tokens", "Cache", "Step ms", "DynamicCache / this", "StaticCache / this"], rows)


def main() -> None:
    began, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    gpu_attention.add_options(parser)
    parser.set_defaults(formats=["int8", "int4", "fp8_e4m3"], tokens=[32_768])
    parser.add_argument("--check-tokens", type=int, default=700)
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 1000, 16, 16_384], help="pairs of rows and tokens")
    parser.add_argument("--step-formats", nargs="+", default=["int8", "int4"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--compiler", default="inductor", help="the backend of torch.compile, for kvfold's steps")
    parser.add_argument("--no-graphs", dest="graphs", action="store_false", help="leave out CUDA graphs")
    parser.add_argument("--minutes", type=float, default=8, help="no timing starts after so many")
    options = parser.parse_args()
    device = gpu_attention.open_device(options)
    options.graphs &= device.type == "cuda"
    torch.set_grad_enabled(False)
    os.environ.pop(SWITCH, None)
    if not conformance(options):
        sys.exit("The kernels are wrong on this GPU. Use backend='torch', and please report the table above.")
    gpu_attention.report(options, device)
    steps(options, lambda: time.monotonic() - began < 60 * options.minutes)
    print(f"The check took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
