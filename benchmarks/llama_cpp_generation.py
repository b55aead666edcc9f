"""A decoding step of SmolLM2 at 8,000 tokens against llama.cpp with the same bfloat16 weights, and where ours goes.

Needs `pip install llama-cpp-python==0.3.38 gguf`.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import llama_cpp
import torch
from common import load, start, table, texts, token_ids, watching
from generation import STEPS, step_times
from kvfold.backends.cpu.attention import NativeBackend
from llama_cpp_peer import GGML_TYPES

import kvfold
from kvfold.backends.cpu import linear
from kvfold.runtime.step import Step

# The cache's type, and whether flash attention is on; quantised values need it.
PEER_SETTINGS = [("f16", False), ("f16", True), ("q8_0", True)]


def write_gguf(model: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        name = names.get_name(name, try_suffixes=(".weight",))
        if weight.ndim == 1:
            writer.add_tensor(name, weight.float().numpy())
        else:
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer_steps(peer: Any, token: int) -> list[float]:
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        peer.eval([token])
        times.append(time.perf_counter() - began)
    peer.n_tokens -= STEPS
    return times[1:]


def our_steps(model: Any, cache: Any, ids: torch.Tensor, rows: int) -> list[float]:
    return step_times(model, cache.fork(), ids[:, : cache.get_seq_length() + 1].repeat(rows, 1))


def our_reading(model: Any, ids: torch.Tensor) -> list[float]:
    began = time.perf_counter()
    kvfold.prefill(model, ids, kvfold.Cache(model), progress=False)
    return [time.perf_counter() - began]


def breakdown(model: Any, cache: Any, ids: torch.Tensor) -> None:
    spent: Counter[str] = Counter()
    with (
        watching(linear, "linear", lambda _, seconds: spent.update({"Linear layers": seconds})),
        watching(NativeBackend, "attend", lambda _, seconds: spent.update({"Attention": seconds})),
        watching(Step, "commit", lambda _, seconds: spent.update({"Appending": seconds})),
    ):
        began = time.perf_counter()
        for _ in range(4):
            step_times(model, cache.fork(), ids)
        spent["Norms, RoPE, Python and generate()"] = time.perf_counter() - began - spent.total()
    table(
        ["Part of an int8 step", "ms"],
        [[name, f"{total / 4 / STEPS * 1e3:.1f}"] for name, total in spent.most_common()],
    )


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=8000)


def main() -> None:
    options = start(__doc__, arguments)
    model, ids = load(torch.bfloat16), token_ids(texts()["manual"], options.tokens + 1)
    contenders, caches = {}, {}
    short = kvfold.prefill(model, ids[:, :64], kvfold.Cache(model), progress=False)
    for format in ("int8", "int4"):
        caches[format] = kvfold.prefill(model, ids[:, :-1], kvfold.Cache(model, format), progress=False)
    for cache, rows in ((short, 1), (caches["int8"], 1), (caches["int4"], 1), (short, 8)):
        name = f"kvfold {cache.stats().format}, a step at {rows} x {cache.get_seq_length():,} tokens"
        contenders[name] = partial(our_steps, model, cache, ids, rows)
    contenders["kvfold int8, reading 256 tokens"] = partial(our_reading, model, ids[:, :256])
    without = {name: mock.patch.dict(os.environ, KVFOLD_NO_LINEAR="1")(run) for name, run in contenders.items()}
    expected = model(ids[:, -1:], cache=caches["int8"].fork()).logits[0, -1].float()
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder) / "model.gguf")
        for kind, flash in PEER_SETTINGS:
            threads = dict.fromkeys(["n_threads", "n_threads_batch"], options.threads)
            types = dict.fromkeys(["type_k", "type_v"], GGML_TYPES[kind])
            peer = llama_cpp.Llama(str(path), n_ctx=8192, flash_attn=flash, verbose=False, **threads, **types)
            peer.eval(ids[0].tolist())
            logits = torch.tensor(llama_cpp.llama_get_logits(peer.ctx)[: len(expected)])
            assert torch.corrcoef(torch.stack([logits, expected]))[0, 1] > 0.99, "the peer runs another model"
            name = f"llama.cpp {kind}{', flash attention' * flash}, a step at {options.tokens:,} tokens"
            contenders[name] = lambda peer=peer: peer_steps(peer, int(ids[0, -1]))
        samples: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in contenders}
        for _ in range(20):
            for name, run in contenders.items():
                samples[name][0].extend(run())
                samples[name][1].extend(without.get(name, list)())
    medians = [
        [name, *(f"{statistics.median(x) * 1e3:,.1f}" if x else "" for x in both)] for name, both in samples.items()
    ]
    table(["", "ms", "With `KVFOLD_NO_LINEAR=1`"], medians)
    breakdown(model, caches["int8"], ids)


if __name__ == "__main__":
    main()
