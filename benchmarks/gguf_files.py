"""kvfold beside llama.cpp on one GGUF file: loading, memory, reading and a step; or, with --kl, their error.

    python benchmarks/gguf_files.py SmolLM3-3B-Q4_K_M.gguf --long
    python benchmarks/gguf_files.py SmolLM2-135M-Instruct-Q4_K_M.gguf --kl
    python benchmarks/gguf_files.py HuggingFaceTB/SmolLM3-3B --weights int8     (loading alone)

It needs llama-cpp-python. The two take turns. llama.cpp counts at the better of flash attention on and off, with its
default float16 cache, and kvfold has its default int8 cache. For --long, kvfold reads the whole text. llama.cpp would
take minutes, so its cache is filled with moved copies of the first tokens' keys and values, which cost a step as much.
"""

import argparse
import ctypes
import statistics
import time
from pydoc_data.topics import topics

import llama_cpp as lc
import numpy as np
import psutil
import torch
import transformers

import kvfold
from kvfold.hf import loading
from kvfold.hf.files.gguf_file import GgufFile
from kvfold.hf.identity import describe_model

SHORT, LONG, STEPS = 512, 8000, 16
QUIET = lc.llama_log_callback(lambda *arguments: None)


class Peer:
    def __init__(self, model, threads, is_flash, length):
        options = lc.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_seq_max, options.kv_unified = length + 256, SHORT, 2, True
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(is_flash)
        self.context, self.batch = lc.llama_init_from_model(model, options), lc.llama_batch_init(SHORT, 0, 1)
        self.memory, self.length = lc.llama_get_memory(self.context), 0
        self.vocabulary = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))

    def clear(self):
        lc.llama_memory_clear(self.memory, False)
        self.length = 0

    def read(self, ids, every=False):
        batch = self.batch
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at], batch.logits[at] = token, self.length + at, every or at == len(ids) - 1
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert not lc.llama_decode(self.context, batch)
        self.length += len(ids)
        shape = len(ids) if every else 1, self.vocabulary
        return torch.from_numpy(np.ctypeslib.as_array(lc.llama_get_logits(self.context), shape))

    def fill(self, ids):
        self.clear()
        self.read(ids[:500])
        state = (ctypes.c_uint8 * lc.llama_state_seq_get_size(self.context, 0))()
        lc.llama_state_seq_get_data(self.context, state, len(state), 0)
        while self.length < len(ids):
            assert lc.llama_state_seq_set_data(self.context, state, len(state), 1)
            lc.llama_memory_seq_add(self.memory, 1, -1, -1, self.length)
            lc.llama_memory_seq_cp(self.memory, 1, 0, -1, -1)
            lc.llama_memory_seq_rm(self.memory, 1, -1, -1)
            self.length += 500
        assert lc.llama_memory_seq_pos_max(self.memory, 0) == len(ids) - 1


class Ours:
    def __init__(self, model, format="int8"):
        self.model, self.format = model, format
        self.clear()

    def clear(self):
        self.cache = kvfold.Cache(self.model, self.format)

    def read(self, ids, every=False):
        return self.model(torch.tensor([ids]), cache=self.cache, logits_to_keep=0 if every else 1).logits[0]

    def fill(self, ids):
        self.clear()
        for start in range(0, len(ids), SHORT):
            self.read(ids[start : start + SHORT])


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def step(engine, ids):
    return statistics.median(seconds(engine.read, [token]) for token in ids[:STEPS])


def report(what, times, unit=1):
    ours, *peers = (min(each) * unit for each in times)
    listed = " and ".join(f"{x:.1f}" for x in peers)
    print(f"{what}: {ours:.1f}; llama.cpp {listed} (flash attention on and off); {min(peers) / ours:.2f} times as fast")


def divergence(path, engines, texts):
    """From the file's decoded weights, run by transformers in float32."""
    file = GgufFile([path])
    stock = transformers.AutoModelForCausalLM.from_config(file.config()).eval()
    weights = file.weights(stock.config, {key: tuple(x.shape) for key, x in stock.state_dict().items()})
    stock.load_state_dict({key: x.values() for key, x in weights.items()}, strict=False)
    totals = dict.fromkeys(engines, 0.0)
    for ids in texts:
        expected = stock(torch.tensor([ids])).logits[0].log_softmax(-1)
        for name, engine in engines.items():
            engine.clear()  # half in one pass, and half in short ones that read the cache
            parts = [ids[: SHORT // 2], *(ids[at : at + 16] for at in range(SHORT // 2, SHORT, 16))]
            actual = torch.cat([engine.read(part, every=True).float().log_softmax(-1) for part in parts])
            totals[name] += (expected.exp() * (expected - actual)).sum(-1).mean().item() / len(texts)
    for name, total in totals.items():
        print(f"KL of {name}: {total:.5f}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--long", action="store_true", help=f"also a step at {LONG:,} tokens")
    parser.add_argument("--kl", action="store_true", help="the error, in place of the speed")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    loading.quieten_transformers()
    paths, resident = loading.weight_files(options.model), lambda: psutil.Process().memory_info().rss
    for path in paths:  # into the page cache
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass

    size, libraries, start = sum(path.stat().st_size for path in paths), resident(), time.perf_counter()
    model, tokenizer = kvfold.load(options.model, options.weights, device="cpu")
    describe_model(model)
    print(f"Loading, with the store's check of the weights: {time.perf_counter() - start:.1f} s")
    loaded = resident() - libraries
    ids = tokenizer("\n".join(topics[name] for name in ("specialnames", "formatstrings"))).input_ids[:LONG]
    (ours := Ours(model)).read(ids[:SHORT])
    stats = ours.cache.stats()
    for when, used in (("loading", loaded), (f"{SHORT} tokens", resident() - libraries - stats.nbytes)):
        print(f"Resident after {when}, beyond the libraries and the cache: {used:,}, {used / size:.3f} times the files")
    print(f"The runner is {stats.runner}. {stats.fallback_reason or ''}")
    if paths[0].suffix != ".gguf":
        return

    lc.llama_log_set(QUIET, None)
    lc.llama_backend_init()
    before, start = resident(), time.perf_counter()
    theirs = lc.llama_model_load_from_file(bytes(paths[0]), lc.llama_model_default_params())
    print(f"llama.cpp loads in {time.perf_counter() - start:.1f} s, with {resident() - before:,} bytes resident")
    peers = [Peer(theirs, options.threads, is_flash, LONG if options.long else SHORT) for is_flash in (True, False)]
    if options.kl:
        engines = {"kvfold, exact cache": Ours(model, "exact"), "kvfold, int8 cache": ours}
        engines |= {"llama.cpp, flash attention": peers[0], "llama.cpp, plain attention": peers[1]}
        divergence(paths[0], engines, [ids[at : at + SHORT] for at in (0, LONG // 2)])
        return

    engines = [ours, *peers]
    reading, steps = [[] for _ in engines], [[] for _ in engines]
    for _ in range(options.rounds):
        for engine, reads, times in zip(engines, reading, steps, strict=True):
            engine.clear()
            reads.append(seconds(engine.read, ids[:SHORT]))
            times.append(step(engine, ids))
    report(f"Reading {SHORT} tokens, s", reading)
    report(f"A step at {SHORT}, ms", steps, 1000)
    if options.long:
        print(f"kvfold reads {LONG:,} tokens in {seconds(ours.fill, ids):.1f} s")
        for peer in peers:
            peer.fill(ids)
        rounds = [[step(engine, ids) for engine in engines] for _ in range(options.rounds)]
        report(f"A step at {LONG:,}, ms", zip(*rounds, strict=True), 1000)


if __name__ == "__main__":
    main()
