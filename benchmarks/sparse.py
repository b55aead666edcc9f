"""Sparse attention beside the same format without it: reading, a step, the share read and the loss.

    python benchmarks/sparse.py SmolLM3-3B-Q4_K_M.gguf --tokens 32000
    python benchmarks/sparse.py HuggingFaceTB/SmolLM2-135M-Instruct --weights int8 --format int8 --tokens 7900

The caches read the text in turns. On a GGUF file, llama.cpp takes its turn at a step, as in gguf_files.py.
"""

import argparse
import statistics
import time

import torch
from cache_loss import hidden_numbers
from common import start, table
from sparse_retrieval import finds

import kvfold

SHORT, CHUNK, STEPS = 512, 512, 12


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("--weights")
    parser.add_argument("--format", default="int4")
    parser.add_argument("--thresholds", nargs="+", default=[], help="beside the default; 0 shows rounding's own KL")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--save", help="the start of the names of files for the caches")


def seconds(work, *arguments) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def peers(path: str, threads: int, prompt: list[int]) -> dict:
    import gguf_files
    import llama_cpp

    llama_cpp.llama_log_set(gguf_files.QUIET, None)
    llama_cpp.llama_backend_init()
    model, readers = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params()), {}
    for name, is_flash in (("llama.cpp", False), ("llama.cpp, flash attention", True)):
        (peer := gguf_files.Peer(model, threads, is_flash, len(prompt))).fill(prompt)
        readers[name] = peer.read
    return readers


def main() -> None:
    options = start(__doc__, arguments)
    model, tokenizer = kvfold.load(options.model, options.weights, device="cpu")
    prompt, following, questions = hidden_numbers(tokenizer, options.tokens)

    def reader(cache: kvfold.Cache):
        return lambda ids: model(torch.tensor([ids]), cache=cache, logits_to_keep=1).logits[0]

    reader(short := kvfold.Cache(model, options.format))(prompt[:SHORT])
    settings = [options.format + x for x in ("", "+sparse", *(f"+sparse:{x}" for x in options.thresholds))]
    caches = {x: kvfold.Cache.from_setting(model, x) for x in settings}
    reading = dict.fromkeys(caches, 0.0)
    for first in range(0, len(prompt), CHUNK):
        for name, cache in caches.items():
            reading[name] += seconds(reader(cache), prompt[first : first + CHUNK])
    for name, cache in caches.items() if options.save else ():
        cache.save(f"{options.save}{name}.safetensors")

    rows, expected = [], None
    for name, cache in caches.items():
        read = reader(fork := cache.fork())
        logits, shares = zip(*((read([token]), fork.stats().read_fraction) for token in following), strict=True)
        actual = torch.cat(logits).float().log_softmax(-1)
        expected = actual if expected is None else expected
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        found = sum(finds(model, cache, *pair) for pair in questions)
        figures = f"{reading[name]:.1f}", f"{statistics.fmean(shares):.1%}", f"{divergence:.4f}", str(found)
        rows.append([f"`{name}`", f"{cache.nbytes / 1e6:.0f}", *figures])
    table(["Cache", "MB", "Reading, s", "Read", "KL", "Numbers found of 10"], rows)

    readers = {f"`{options.format}` at {SHORT}": reader(short)} | {f"`{x}`": reader(caches[x]) for x in caches}
    readers |= peers(options.model, options.threads, prompt) if options.model.endswith(".gguf") else {}
    times = {name: [] for name in readers}
    for turn in range(options.rounds):
        for name, read in readers.items():
            times[name] += [seconds(read, [token]) for token in following[turn * STEPS :][:STEPS]]
    table(["Cache", "A step, ms"], [[name, f"{1000 * statistics.median(x):.2f}"] for name, x in times.items()])


if __name__ == "__main__":
    main()
