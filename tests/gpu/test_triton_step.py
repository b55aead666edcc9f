"""A planned step on the Triton kernels: its results, and what it costs the host."""

import time
from collections import Counter

import pytest
import torch
from gpu_helpers import target_for, tolerance
from models import assert_same, build, generate, logits, pair, prompt
from oracle import relative_error
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvfold
from kvfold.backends.base import Softmax
from kvfold.cache.pools import Pools
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.cache.settings import Architecture, Settings
from kvfold.cache.spec import Geometry
from kvfold.runtime.feed import Feed
from kvfold.runtime.step import Step

READS = {"cpu", "item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__int__", "__index__", "__array__"}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.names.append(function.__name__)
        return function(*arguments, **(options or {}))


@pytest.fixture
def target():
    return target_for("triton")


@pytest.fixture
def host(target, monkeypatch):
    """Stubs the kernels out. Lists each launch with its arguments, and each upload."""
    if target.device.type != "cpu":
        pytest.skip("The counts do not depend on the device.")
    from kvfold.backends import memory

    def start(kernel, grid, arguments, options):
        events.append((kernel.__name__, kernel, grid, arguments, options))
        if kernel.__name__ == "merge_kernel":
            arguments[3].zero_()

    def upload(*arguments):
        events.append(("upload",))
        return memory.upload(*arguments)

    events = []
    monkeypatch.setattr("kvfold.backends.triton.launch.start", start)
    for module in ("", ".step", ".memory"):
        monkeypatch.setattr(f"kvfold.backends.triton{module}.upload", upload)
    return events


def run_steps(target, settings, windows, steps, asked=None):
    """The outputs of each step and layer, and the last sequences. A step is each row's count of tokens."""
    model, pools, outputs = Architecture(len(windows), dict(enumerate(windows))), Pools(target.backend.name), []
    sequences = [Sequence(Settings.of(model, pools, **options)) for options in settings]
    geometries = dict.fromkeys(range(len(windows)), Geometry(1, 16, 16, torch.float32, torch.float32, target.device))
    torch.manual_seed(0)
    for counts in steps:
        step = Step([Feed(x, encode_ids([1] * n)) for x, n in zip(sequences, counts, strict=True)], geometries)
        shape = (len(counts), counts[0]) if len(set(counts)) == 1 else (1, sum(counts))
        for layer, window in enumerate(windows):
            queries, keys, values = torch.randn(*shape, 4, 16).to(target.device).transpose(1, 2).split([2, 1, 1], 1)
            fewer = asked if counts is steps[-1] else None
            queries = queries[:, :, : sum(fewer)] if fewer else queries
            softmax = Softmax(1, False, 0.25, 0.0, window)
            outputs.append(step.attend(layer, queries, keys + 1, values, softmax, fewer).cpu().flatten())
        sequences = step.commit()
    return torch.cat(outputs), sequences


@pytest.mark.parametrize(
    ("settings", "windows", "steps", "asked"),
    [
        ([{"format": ("int4", "int2")}] * 2, [0], [[82, 0], [1, 3]], None),
        ([{"format": "fp8_e4m3", "scales": {0: (0.004, 1.0), 1: (1.0, 1.0)}}] * 2, [0, 0], [[3, 3], [1, 1]], None),
        ([{"format": "exact"}, {"format": "fp8_e5m2"}], [0, 5], [[80, 2], [3, 2]], [1, 2]),
    ],
    ids=["packed", "batch with fixed scales", "two formats and a window"],
)
def test_steps_match_the_reference(target, settings, windows, steps, asked):
    (actual, ours), (expected, theirs) = (
        run_steps(one, settings, windows, steps, asked) for one in (target, target_for("torch"))
    )
    assert relative_error(actual, expected) < tolerance(target)
    assert sum(x.clipped for x in ours) == sum(x.clipped for x in theirs)
    for one, other in zip(ours, theirs, strict=True):
        for layer in range(len(windows)):
            torch.testing.assert_close(one.history(layer).decode(), other.history(layer).decode(), check_device=False)


@pytest.mark.parametrize("format", ["exact", "int8", "int4", "fp8_e4m3"])
def test_a_step_takes_two_uploads_and_three_launches_a_layer(host, format):
    model, uploads = pair("gemma3_text")[1], []
    cache = kvfold.Cache(model, format, backend="triton")
    with torch.no_grad():
        for ids in prompt(90, 3).split([60, 20, *[1] * 10], 1):
            host.clear()
            model(ids, cache=cache)
            names = Counter(event[0] for event in host)
            uploads.append(names.pop("upload"))
            assert 0 < names.total() <= 3 * model.config.num_hidden_layers
    assert set(uploads) == {1, 2}  # the second is for page tables, when one has changed


def test_a_first_prefill_uses_flash_and_encodes_its_pages_side_by_side(host):
    model = pair("llama")[1]
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        actual = model(prompt(256), cache=kvfold.Cache(model, "exact", backend="triton")).logits
        assert relative_error(actual, pair("llama")[0](prompt(256)).logits) < 1e-4
    assert [(event[0], event[2][1]) for event in host if event[0] != "upload"] == [("append_kernel", 4)] * 2


def variants_of(events):
    """What Triton would compile: it tells launches apart by their constants, types and alignments."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import create_function_from_signature

    backend, binders, variants = triton.compiler.make_backend(GPUTarget("cuda", 90, 32)), {}, set()
    for name, kernel, _, arguments, options in (event for event in events if event[0] != "upload"):
        if name not in binders:
            function = triton.JITFunction(kernel.fn, **kernel.kwargs)
            binders[name] = create_function_from_signature(function.signature, function.params, backend)
        variants.add((name, *map(str, binders[name](*arguments, **options)[1:])))
    return variants


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3"])
def test_a_document_and_a_question_compile_five_kernels_and_later_questions_none(host, format):
    model, ids = pair("llama")[1], prompt(900)
    cache = kvfold.Cache(model, format, backend="triton")
    kvfold.prefill(model, ids[:, :600], cache, chunk_size=256)
    generate(model, ids[:, :613], cache.fork(), new=3)
    first = variants_of(host)
    for tokens in (1, 2, 5, 16, 33, 300):
        generate(model, ids[:, : 600 + tokens], cache.fork(), new=2)
    assert len(first) <= 5
    assert variants_of(host) == first


@pytest.mark.parametrize("by_maximum", [False, True])
def test_scoring_takes_two_launches_and_few_operations_at_any_length(host, target, by_maximum):
    from kvfold.backends.base import AttentionJob

    kv, calls = kvfold.PagedKVCache(1, 8, 128, "int4", **target.options), Calls()
    kv.append(0, seq := kv.allocate_sequence(), *torch.zeros(2, 8, 8192, 128))
    job = AttentionJob(torch.empty(1, 32, 8192, 128), torch.zeros(1, 8, 1, 8192), kv._history(0, seq).spans())
    host.clear()
    with calls:
        target.backend.weigh(job, Softmax(8, False, 0.1), by_maximum)
    assert Counter(event[0] for event in host) == {"upload": 1, "attend_kernel": 2 * 8192 // 2048}
    assert len([name for name in calls.names if name not in ("__get__", "stride", "__len__")]) < 30
    assert not READS & set(calls.names)


def test_a_launch_that_compiles_says_so(target, monkeypatch, capsys):
    from kvfold.backends.triton import attend, launch

    def wait_for_notice(*_):
        for _ in range(500):
            if said := capsys.readouterr().err:
                return notices.append(said)
            time.sleep(0.01)

    notices = []
    monkeypatch.setattr(launch, "_NOTICE_SECONDS", 0.0)
    monkeypatch.setattr(launch, "start", wait_for_notice)
    launch._start_first(attend.attend_kernel, (1,), (), {})
    assert "compiling its attend kernel" in notices[0]


@pytest.mark.parametrize("options", [{"format": "int4"}, {"format": "fp8_e4m3", "scales": {0: (1, 1), 1: (1, 1)}}])
def test_decoding_reads_nothing_back_and_still_knows_its_tokens(host, options, tmp_path):
    model, mask, calls, passes = kvfold.attach(build("llama")), torch.ones(2, 20, dtype=torch.long), Calls(), []
    cache, mask[0, :3] = kvfold.Cache(model, backend="triton", **options), 0
    model.register_forward_pre_hook(lambda *_: calls.names.clear())
    model.register_forward_hook(lambda *_: passes.append(READS & set(calls.names)))
    with calls:
        ids = generate(model, prompt(20, 2), cache, mask, new=4)[0]
        token = ids[:, -1:].clone()
        for _ in range(2):
            logits(model, token, cache)
    assert passes[0]
    assert passes[1:] == [set()] * 5
    token.zero_()
    cache.crop(-1)
    cache.save(tmp_path / "cache")
    for each in (cache, kvfold.Cache.load(tmp_path / "cache", model)):
        assert [x.token_ids.tolist() for x in each.state.rows.sequences] == [ids[0, 3:].tolist(), ids[1].tolist()]


class Recording(TorchDispatchMode):
    """A CUDA graph's behaviour on the CPU: it runs the same operations on the same memory, and no other Python."""

    def __init__(self):
        super().__init__()
        self.actions = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.namespace == "kvfold":
            with self:
                return operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments)
        assert operation is not torch.ops.aten._local_scalar_dense.default
        result = operation(*arguments, **(options or {}))

        def again():
            for old, new in zip(
                tree_leaves(result), tree_leaves(operation(*arguments, **(options or {}))), strict=True
            ):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.actions.append(again)
        return result


def test_a_captured_step_replays_with_later_plans(target, monkeypatch):
    from kvfold.backends.triton import launch

    def capture(call, device):
        start, recording = launch.start, Recording()
        with monkeypatch.context() as patch, recording:
            patch.setattr(launch, "start", lambda *x: recording.actions.append(lambda: start(*x)))
            result = call()
        captures.append(recording)
        return lambda: [action() for action in recording.actions], result

    model, captures = kvfold.attach(build("llama", num_hidden_layers=1, num_key_value_heads=1).to(target.device)), []
    if target.device.type == "cpu":
        monkeypatch.setattr("kvfold.hf.attaching.graphs.capture", capture)
        monkeypatch.setattr("kvfold.backends.triton.calls._PROGRAMS_PER_PROCESSOR", 2)  # the interpreter is slow
    monkeypatch.setenv("KVFOLD_CUDA_GRAPHS", "1")
    for tokens, new in ((62, 5), (9, 2)):  # into a new page, and then with another cache
        ids = prompt(tokens).to(target.device)
        cache, other = (kvfold.Cache(model, "exact", backend=name) for name in ("triton", "torch"))
        assert_same(generate(model, ids, cache, new=new), generate(model, ids, other, new=new))
        assert cache.state.ran[1] == "The step ran as a CUDA graph."
    assert len(captures) == (target.device.type == "cpu")
    model.lm_head = torch.nn.Linear(64, 5, device=target.device)
    assert generate(model, ids, cache, new=2)[1].shape[2] == 5
    model.lm_head.register_forward_hook(lambda *call: call[2] * 0)
    assert not generate(model, ids, cache, new=2)[1].any()
