"""What the benchmarks share: timing in turns, the model, and texts that need no download."""

import argparse
import inspect
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import kvfold

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def start(description: str | None, configure: Callable[[argparse.ArgumentParser], Any] = id) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=2)
    configure(parser)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    kvfold.PagedKVCache(1, 1, 1, backend="cpu")  # applies KVFOLD_CPU_BUILD
    from kvfold import _native

    print(
        f"{platform.machine()}, {_native.current_build()} build, {options.threads} threads, torch {torch.__version__}\n"
    )
    return options


def in_turns(contenders: dict[str, Callable[[], Any]], rounds: int, repeats: int = 1) -> dict[str, float]:
    """Median seconds for a call. The contenders alternate, so that a slow spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for round in range(rounds + 1):
        for name, run in contenders.items():
            for _ in range(repeats):
                began = time.perf_counter()
                run()
                if round:
                    times[name].append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in times.items()}


class StepClock:
    """A stopping criterion that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def load(dtype: torch.dtype, attached: bool = True, name: str = MODEL) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return kvfold.attach(model) if attached else model


def texts() -> dict[str, str]:
    """Four kinds of text from Python's standard library."""
    import html.entities

    library = Path(inspect.getfile(inspect)).parent
    return {
        "manual": "\n".join(topics.values())[30_000:],
        "code": inspect.getsource(argparse),
        "licence": (library / "LICENSE.txt").read_text() + topics["specialnames"],
        "table": inspect.getsource(html.entities),
    }


def token_ids(text: str, tokens: int) -> torch.Tensor:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL)(text[: 8 * tokens], return_tensors="pt", verbose=False).input_ids
    assert ids.shape[1] >= tokens
    return ids[:, :tokens]
