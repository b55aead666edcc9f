"""`kvfold serve` beside its own engine and OpenVINO GenAI's continuous batching, and beside clients that misbehave.

The engines take turns. OpenVINO needs an environment of its own and an exported model: see docs/benchmarks.md.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from common import MODEL, start, table, texts

import kvfold
from kvfold.hf.loading import load_model, load_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import misbehaving
from models import build
from servers import Running, byte_tokenizer

CLIENTS, NEW_TOKENS, PREFIX_TOKENS, OWN_TOKENS, UNRELATED_TOKENS = 16, 64, 4000, 16, 128
PARTS = ["speed", "neighbours"]

Batch = Callable[[list[list[int]], int], int]  # takes prompts and a length, and returns the tokens that were made


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", help="int8 or int4; by default they are bfloat16")
    parser.add_argument("--setting", default="int8")
    parser.add_argument("--openvino", nargs=2, type=Path, metavar=("ENVIRONMENT", "MODEL"), help="their folders")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="beside each client that misbehaves")


@contextmanager
def process(command: list[Any], threads: int, **pipes: Any) -> Iterator[Any]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVFOLD_API")}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(list(map(str, command)), env=environment, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def served(threads: int, *flags: Any) -> Iterator[tuple[Running, psutil.Process]]:
    command = [sys.executable, "-m", "kvfold", "serve", "--port", 0, "--device", "cpu", *flags]
    with process(command, threads, stderr=subprocess.PIPE) as child:
        said = []
        for line in child.stderr:
            if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                yield Running(int(found[1]), None), psutil.Process(child.pid)
                return
            said.append(line)
        raise RuntimeError("".join(said))


def contenders(options: argparse.Namespace, stack: ExitStack) -> dict[str, Batch]:
    """The server has a store, as by default. The engine has none, and OpenVINO pays for neither HTTP nor text."""
    flags = ["--model", MODEL, "--dtype", "bfloat16", "-s", options.setting]
    flags += ["--store", stack.enter_context(tempfile.TemporaryDirectory())]
    server, _ = stack.enter_context(
        served(options.threads, *flags, *["--weights", options.weights] * bool(options.weights))
    )
    model = load_model(MODEL, "bfloat16", "cpu", options.weights)
    engine = stack.enter_context(kvfold.Engine(model, load_tokenizer(MODEL), options.setting))

    def over_http(prompts: list[list[int]], count: int) -> int:
        body = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        connections = [server.send("/v1/completions", body | {"prompt": prompt}) for prompt in prompts]
        return sum(json.load(x.getresponse())["usage"]["completion_tokens"] for x in connections)

    def streamed(prompts: list[list[int]], count: int) -> int:
        body = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        connections = [server.send("/v1/completions", body | {"prompt": prompt}) for prompt in prompts]
        return sum(int(re.findall(rb'"completion_tokens":(\d+)', x.getresponse().read())[-1]) for x in connections)

    def directly(prompts: list[list[int]], count: int) -> int:
        jobs = [engine.submit(kvfold.Request(prompt, count, ignore_eos=True)) for prompt in prompts]
        return sum(job.result().usage.new_tokens for job in jobs)

    def openvino(prompts: list[list[int]], count: int) -> int:
        print(json.dumps([prompts, count]), file=peer.stdin, flush=True)
        return int(peer.stdout.readline())

    found = {"kvfold serve": over_http, "kvfold serve, streamed": streamed, "kvfold's engine": directly}
    if options.openvino:
        environment, folder = options.openvino
        command = [environment / "bin/python", Path(__file__).with_name("openvino_batching.py"), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        peer = stack.enter_context(process([*command, options.threads], options.threads, **pipes))
        found["OpenVINO GenAI"] = openvino
    return found


def speed(options: argparse.Namespace) -> None:
    ids = load_tokenizer(MODEL).encode(texts()["manual"][:200_000], verbose=False)
    prefix, numbers = ids[:PREFIX_TOKENS], iter(range(1000, 40_000))

    def fresh(tokens: int) -> list[int]:
        """No other prompt has its first token."""
        first = (number := next(numbers)) * 997 % (len(ids) - tokens)
        return [number, *ids[first : first + tokens - 1]]

    jobs = {"Unrelated": lambda: fresh(UNRELATED_TOKENS), "Shared prefix": lambda: prefix + fresh(OWN_TOKENS)}
    with ExitStack() as stack:
        engines = contenders(options, stack)
        rates: dict[str, dict[str, list[float]]] = {name: {job: [] for job in jobs} for name in engines}
        for run in engines.values():
            run([prefix + fresh(OWN_TOKENS)], 2)
        for _ in range(options.rounds):
            for job, prompt in jobs.items():
                for name, run in engines.items():
                    time.sleep(0.5)  # the last one's threads stop spinning, and its store is written
                    prompts, began = [prompt() for _ in range(CLIENTS)], time.perf_counter()
                    rates[name][job].append(run(prompts, NEW_TOKENS) / (time.perf_counter() - began))
    medians = {name: [statistics.median(values) for values in row.values()] for name, row in rates.items()}
    rows = [[name, *(f"{x:.0f}" for x in row)] for name, row in medians.items()]
    for name, row in list(medians.items())[2:]:
        ratios = (f"{own / other:.2f}" for own, other in zip(medians["kvfold serve"], row, strict=True))
        rows.append([f"kvfold serve, times {name}", *ratios])
    table([f"{CLIENTS} clients, {options.weights or 'bfloat16'} weights", *(f"{job}, tokens/s" for job in jobs)], rows)


def neighbours(options: argparse.Namespace) -> None:
    """On a tiny model. Memory is that of the server and its child processes, and shared pages count once."""

    def longest(measure: Callable[[], float], end: float) -> float:
        values = [measure()]
        while time.monotonic() < end:
            time.sleep(0.05)
            values.append(measure())
        return max(values)

    def seconds(*request: Any) -> float:
        began = time.monotonic()
        assert server.call(*request).status == 200
        return time.monotonic() - began

    def megabytes() -> float:
        total = own.memory_info().rss
        for child in own.children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().uss
        return total / 1e6

    tokenizer, rows = byte_tokenizer(), []
    measures = [lambda: seconds("/v1/completions", {"prompt": "a", "max_tokens": 1}), lambda: seconds("/health")]
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 131_072}
        build("llama", eos_token_id=tokenizer.eos_token_id, **sizes).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with served(options.threads, "--model", folder, "--no-store", "--max-bytes", "100MB") as (server, own):
            for client in misbehaving.CLIENTS:
                before, end = megabytes(), time.monotonic() + options.seconds
                with ThreadPoolExecutor(3) as pool:
                    worst = [pool.submit(longest, measure, end) for measure in (*measures, megabytes)]
                    connections = client(server)
                for connection in connections:
                    connection.close()
                token, health, peak = (future.result() for future in worst)
                rows.append(
                    [client.__name__.replace("_", " "), f"{token:.2f}", f"{health:.2f}", f"{peak - before:.0f}"]
                )
    table(["Beside", "Longest wait for a token, s", "For /health, s", "Growth of memory, MB"], rows)


def main() -> None:
    options = start(__doc__, arguments)
    for part in options.only:
        {"speed": speed, "neighbours": neighbours}[part](options)


if __name__ == "__main__":
    main()
