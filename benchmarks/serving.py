"""`kvfold serve` over HTTP, beside OpenVINO GenAI's continuous batching, `transformers serve` and llama-server.

One engine runs at a time. A peer that is too slow is stopped at a time cap, and the table says so. OpenVINO needs an
environment of its own: see docs/benchmarks.md.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import MODEL, load, start, table, texts
from peer_engines import openvino_folder, write_gguf
from server_processes import HttpServer, OpenVinoBatching
from transformers import AutoTokenizer

import kvfold

CLIENTS, OWN_TOKENS, CONVERSATIONS = 16, 16, 32
PARTS = ["batches", "one-client", "conversation", "memory"]
COLUMNS = ["Reading the prefix, s", "16 with the prefix, tokens/s", "16 unrelated, tokens/s"]


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--bits", type=int, choices=[16, 8], default=16, help="of every engine's weights")
    parser.add_argument("--setting", default="int8")
    parser.add_argument("--openvino", type=Path, help="the folder of an environment with OpenVINO GenAI")
    parser.add_argument("--llama-server", type=Path, help="the program, with llama-quantize beside it")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--files", type=Path, default=Path("build/peers"), help="keeps the peers' model files")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cap", type=float, default=25, help="seconds for a peer's batch; twice that for the prefix")
    parser.add_argument(
        "--conversations", type=int, default=2, help=f"to hold in memory; the target is {CONVERSATIONS}"
    )
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a trial")


class Prompts:
    def __init__(self, options: argparse.Namespace) -> None:
        self.tokenizer, self._shrink = AutoTokenizer.from_pretrained(options.model), options.shrink
        self._ids, self._used = self.tokenizer.encode(texts()["manual"][:200_000], verbose=False), 0
        self._encoded: dict[str, list[int]] = {}

    def size(self, tokens: int) -> int:
        return max(tokens // self._shrink, 2)

    def fresh(self, tokens: int, before: str = "") -> str:
        """After `before`, text that no earlier prompt began with."""
        self._used += 1
        first = self._used * 997 % (len(self._ids) - tokens)
        text = f"{before}\n{self._used}. " + self.tokenizer.decode(self._ids[first : first + self.size(tokens - 4)])
        self._encoded[text] = self.tokenizer.encode(text)
        return text

    def ids(self, text: str) -> list[int]:
        return self._encoded[text]


def batches(engine: Any, prompts: Prompts, cap: float) -> list[float | str]:
    """A figure for each of the columns, or why there is none."""
    count, prefix = prompts.size(64), prompts.fresh(4000)

    def speed(make: Callable[[], str]) -> float | str:
        batch = [make() for _ in range(CLIENTS)]
        began = time.perf_counter()
        try:
            return engine.complete(batch, count, cap) / (time.perf_counter() - began)
        except TimeoutError:
            return f"under {CLIENTS * count / cap:.0f} (stopped at {cap:.0f} s)"

    engine.complete([prompts.fresh(16)], 2, 2 * cap)
    began = time.perf_counter()
    try:
        engine.complete([prefix], 1, 2 * cap)
    except TimeoutError:
        reading, shared = f"over {2 * cap:.0f} (stopped)", "not reached"
    else:
        reading, shared = time.perf_counter() - began, speed(lambda: prompts.fresh(OWN_TOKENS, prefix))
        if isinstance(shared, float) and CLIENTS * count / shared < 15:  # a quick engine gets the better of two rounds
            again = speed(lambda: prompts.fresh(OWN_TOKENS, prefix))
            shared = max(shared, again) if isinstance(again, float) else shared
    return [reading, shared, speed(lambda: prompts.fresh(128))]


def kvfold_server(options: argparse.Namespace, setting: str, *flags: Any) -> HttpServer:
    command = [sys.executable, "-m", "kvfold", "serve", "--model", options.model, "--dtype", "bfloat16", "-s", setting]
    weights = ["--weights", "int8"] * (options.bits == 8)
    return HttpServer([*command, "--device", "cpu", *weights, *flags], options.threads, ignore_eos=True)


def peers(options: argparse.Namespace, prompts: Prompts) -> dict[str, Callable[[], Any]]:
    folder, threads = options.files / Path(options.model).name, options.threads
    folder.mkdir(parents=True, exist_ok=True)

    def openvino() -> Any:
        exported = openvino_folder(options.model, options.bits, folder, options.openvino)
        return OpenVinoBatching(options.openvino, exported, threads, prompts.ids)

    def transformers() -> Any:
        command = [sys.executable, "-c", "from transformers.cli.transformers import app; app()", "serve", options.model]
        command += ["--continuous-batching", "--device", "cpu", "--dtype", "bfloat16", "--cb-block-size", 256]
        command += ["--cb-num-blocks", 320, "--cb-max-batch-tokens", 512]
        return HttpServer(command, threads, model=options.model, generation_config='{"eos_token_id": -1}')

    def llama_server() -> Any:
        path = whole = folder / "f16-with-tokenizer.gguf"
        if not whole.exists():
            write_gguf(load(torch.bfloat16, False, options.model), whole, prompts.tokenizer)
        if options.bits == 8 and not (path := folder / "Q8_0-with-tokenizer.gguf").exists():
            quantize = [options.llama_server.with_name("llama-quantize"), whole, path, "Q8_0"]
            subprocess.run(quantize, check=True, capture_output=True)
        command = [options.llama_server, "-m", path, "-t", threads, "--offline", "--no-webui", "--kv-unified"]
        return HttpServer([*command, "-np", CLIENTS, "-c", CLIENTS * 4352], threads, ignore_eos=True)

    wanted = {
        "OpenVINO GenAI": options.openvino and openvino,
        "transformers serve": not options.no_transformers and options.bits == 16 and transformers,
        "llama-server": options.llama_server and llama_server,
    }
    return {name: begin for name, begin in wanted.items() if begin}


def one_client(server: HttpServer, options: argparse.Namespace, prompts: Prompts) -> None:
    model, count = load(torch.bfloat16, name=options.model), prompts.size(128)
    if options.bits == 8:
        kvfold.quantize_weights(model, "int8")
    times: dict[str, list[float]] = {"generate()": [], "kvfold serve, streamed": []}
    for _ in range(5):
        messages = [{"role": "user", "content": prompts.fresh(32)}]
        inputs = prompts.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        cache = kvfold.Cache.from_setting(model, options.setting, prompts.tokenizer)
        began = time.perf_counter()
        model.generate(**inputs, cache=cache, max_new_tokens=count, do_sample=False, eos_token_id=None)
        times["generate()"].append(time.perf_counter() - began)
        time.sleep(0.1)  # its threads stop spinning
        began = time.perf_counter()
        server.chat(messages, count)
        times["kvfold serve, streamed"].append(time.perf_counter() - began)
        time.sleep(0.1)
    speeds = {name: count / statistics.median(values[1:]) for name, values in times.items()}
    rows = [[name, f"{speed:.1f}", f"{speed / speeds['generate()']:.0%}"] for name, speed in speeds.items()]
    table([f"One client, {count} new tokens", "Tokens/s", "Of generate()"], rows)


def conversation(server: HttpServer, restart: Callable[[], HttpServer], prompts: Prompts) -> None:
    messages, rows, seconds = [{"role": "user", "content": prompts.fresh(7950)}], [], []

    def turn(name: str, server: HttpServer) -> None:
        first, answer, usage = server.chat(messages, 16)
        seconds.append(first)
        counts = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        rows.append([name, *(f"{x:,}" for x in counts), f"{first:.3f}", f"{seconds[0] / first:.0f}"])
        messages.extend([{"role": "assistant", "content": answer}, {"role": "user", "content": "Tell me more."}])

    turn("From cold", server)
    time.sleep(1)  # a person reads the answer
    turn("The next turn", server)
    server.stop(60)
    with restart() as restarted:
        turn("The next, after a restart", restarted)
    table(["A conversation", "Prompt tokens", "Reused", "First token, s", "Times as soon"], rows)


def memory(options: argparse.Namespace, prompts: Prompts) -> None:
    chats = [[{"role": "user", "content": prompts.fresh(3970)}] for _ in range(options.conversations)]
    with kvfold_server(options, "int4", "--no-store", "--max-bytes", "1GB") as server:
        tokens = sum(server.chat(chat, 1)[2]["prompt_tokens"] for chat in chats)
        metrics = server.send("/metrics").getresponse().read().decode()
        usages = [server.chat(chat, 1)[2] for chat in chats]
    used = float(re.findall(r"^kvfold:kv_cache_used_bytes (.*)", metrics, re.MULTILINE)[0]) / 1e6
    kept = sum(x["prompt_tokens_details"]["cached_tokens"] >= x["prompt_tokens"] - 64 for x in usages)
    header = ["Conversations in int4", "Tokens", "Still in memory", "MB", f"Scaled to {CONVERSATIONS}, MB"]
    scaled = used * CONVERSATIONS / len(chats)
    table(header, [[str(len(chats)), f"{tokens:,}", str(kept), f"{used:.0f}", f"{scaled:.0f}"]])


def main() -> None:
    options = start(__doc__, arguments)
    prompts, results = Prompts(options), {}
    with tempfile.TemporaryDirectory() as store:

        def begin() -> HttpServer:
            return kvfold_server(options, options.setting, "--store", store)

        with begin() as server:
            if "batches" in options.only:
                results["kvfold serve"] = batches(server, prompts, 10 * options.cap)
                print(f"kvfold serve: {results['kvfold serve']}", file=sys.stderr)
            if "one-client" in options.only:
                one_client(server, options, prompts)
            if "conversation" in options.only:
                conversation(server, begin, prompts)
    if "memory" in options.only:
        memory(options, prompts)
    if "batches" not in options.only:
        return
    for name, start_peer in peers(options, prompts).items():
        try:
            with start_peer() as peer:
                results[name] = batches(peer, prompts, options.cap)
        except Exception as error:  # one peer's failure must not cost the others' figures
            results[name] = [f"failed: {error!r:.400}", "", ""]
        print(f"{name}: {results[name]}", file=sys.stderr)
    rows = [[name, *(f"{x:.1f}" if isinstance(x, float) else x for x in row)] for name, row in results.items()]
    ours, *others = results.values()
    best = [max((row[column] for row in others if isinstance(row[column], float)), default=0) for column in (1, 2)]
    ratios = [f"{own / peer:.2f}" if peer else "" for own, peer in zip(ours[1:], best, strict=True)]
    table(
        [f"Engine, {options.bits}-bit weights", *COLUMNS], [*rows, ["Times the best peer that finished", "", *ratios]]
    )


if __name__ == "__main__":
    main()
