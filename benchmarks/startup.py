"""How soon `kvfold ask` prints its first token about a text that it has read before, with and without a server.

The yardstick is a program that only imports PyTorch and transformers and loads the model and its tokenizer.
"""

import argparse
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import MODEL, start, table, texts, token_ids
from transformers import AutoTokenizer

KVFOLD = [sys.executable, "-m", "kvfold"]
LOADING = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
print("Loaded", flush=True)
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=5)


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(command: list[str]) -> tuple[float, float]:
    """By the clock until its first output, and of processor time until it ends."""
    began, used = time.perf_counter(), processor_seconds()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        os.read(process.stdout.fileno(), 1)
        waited = time.perf_counter() - began
        errors = process.communicate()[1]
    if process.returncode:
        sys.exit(errors.decode())
    return waited, processor_seconds() - used


@contextmanager
def serving() -> Iterator[str]:
    with subprocess.Popen([*KVFOLD, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
        finally:
            server.terminate()


def main() -> None:
    options = start(__doc__, configure)
    text = AutoTokenizer.from_pretrained(MODEL).decode(token_ids(texts()["manual"], options.tokens)[0])
    with tempfile.TemporaryDirectory() as folder:
        (document := Path(folder, "manual.txt")).write_text(text)
        os.environ.update(KVFOLD_STORE=folder, OMP_NUM_THREADS=str(options.threads))
        ask = [*KVFOLD, "ask", str(document), "--max-new-tokens", "1"]
        with serving() as url:
            os.environ["HF_HUB_OFFLINE"] = "1"  # the server has downloaded the model, and the network is not timed
            commands = {"ask": ask, "ask --server": [*ask, "--server", url]}
            for command in commands.values():
                seconds([*command, "-q", "Who wrote this?"])
            times: dict[str, list[tuple[float, float]]] = {name: [] for name in ("Import and load", *commands)}
            for round in range(options.rounds):
                times["Import and load"].append(seconds([sys.executable, "-c", LOADING, MODEL]))
                for name, command in commands.items():
                    times[name].append(seconds([*command, "-q", f"{round + 1}. What is this text about?"]))
    medians = {name: list(map(statistics.median, zip(*pairs, strict=True))) for name, pairs in times.items()}
    floor = medians["Import and load"][0]
    rows = [[name, f"{clock:.2f}", f"{clock / floor:.2f}", f"{cpu:.2f}"] for name, (clock, cpu) in medians.items()]
    table([f"{options.tokens:,} tokens", "First output, s", "Times the first row", "Processor time, s"], rows)


if __name__ == "__main__":
    main()
