"""Reading a prompt and decoding, under a stock generate(), beside llama.cpp and OpenVINO GenAI at each weight width.

It needs `pip install llama-cpp-python==0.3.38`, and for OpenVINO an environment of its own: see docs/benchmarks.md.
"""

import argparse
import math
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import MODEL, StepClock, load, start, table, texts, token_ids
from peer_engines import GGUF_WEIGHTS, OPENVINO_WEIGHTS, LlamaCpp, OpenVino, gguf_file, openvino_folder

import kvfold

SHORT, LONG, STEPS = 64, 8000, 17
COLUMNS = ["Reading 8,000 tokens, s", "A step at 64 tokens, ms", "A step at 8,000, ms"]


class Kvfold:
    def __init__(self, model: Any, format: str) -> None:
        self._model, self._cache = model, kvfold.Cache(model, format)

    def generate(self, prompt: list[int], count: int) -> list[float]:
        ids, clock, began = torch.tensor([prompt]), StepClock(), time.perf_counter()
        options = {"do_sample": False, "eos_token_id": None, "stopping_criteria": [clock], "prefill_chunk_size": 256}
        self._model.generate(
            ids, attention_mask=torch.ones_like(ids), cache=self._cache, max_new_tokens=count, **options
        )
        assert self._cache.stats().runner == "native"
        return np.diff([began, *clock.times]).tolist()


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--openvino", type=Path, help="the folder of an environment with OpenVINO GenAI")
    parser.add_argument("--no-llama-cpp", action="store_true")
    parser.add_argument("--files", type=Path, default=Path("build/peers"), help="keeps the peers' model files")
    parser.add_argument("--bits", type=int, nargs="+", default=[16, 8, 4])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--readings", type=int, default=1, help="rounds of long prompts, each with a different text")
    parser.add_argument("--quick", action="store_true", help="llama.cpp reads the long prompt at the first width only")


def engines_of(options: argparse.Namespace, bits: int, probe: torch.Tensor) -> dict[str, Any]:
    folder, model = options.files / Path(options.model).name, load(torch.bfloat16, name=options.model)
    folder.mkdir(parents=True, exist_ok=True)
    engines: dict[str, Any] = {}
    for flash in () if options.no_llama_cpp else (False, True):
        peer = LlamaCpp(gguf_file(model, bits, folder), flash, options.threads)
        peer.generate(probe[0].tolist(), 1)
        assert np.corrcoef(peer.logits(), model(probe).logits[0, -1].float())[0, 1] > 0.8, "the peer runs another model"
        engines[f"llama.cpp {GGUF_WEIGHTS[bits]}{', flash attention' * flash}"] = peer
    for precision in ("u8", "f16") if options.openvino else ():
        exported = openvino_folder(options.model, bits, folder, options.openvino)
        name = f"OpenVINO {OPENVINO_WEIGHTS[bits][0]}, {precision} cache"
        engines[name] = OpenVino(exported, precision, options.threads, options.openvino)
    if bits < 16:
        kvfold.quantize_weights(model, f"int{bits}")
    weights = "bfloat16" if bits == 16 else f"int{bits}"
    return engines | {f"kvfold {weights}, {format} cache": Kvfold(model, format) for format in ("int8", "int4")}


def step_ms(engines: dict[str, Any], prompt: list[int], rounds: int) -> dict[str, float]:
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.1)  # the engine before stops spinning
            samples[name] += engine.generate(prompt, STEPS)[1:]
    return {name: statistics.median(times) * 1e3 for name, times in samples.items()}


def reading_seconds(widths: dict[int, dict[str, Any]], prompt: list[int], is_quick: bool) -> dict[str, float]:
    seconds, first = {}, next(iter(widths.values()))
    for engines in widths.values():
        for (name, engine), alike in zip(engines.items(), first.values(), strict=True):
            if is_quick and isinstance(engine, LlamaCpp) and engine is not alike:
                engine.take_cache(alike)  # a step's time does not depend on the values in it
                seconds[name] = math.nan
            else:
                seconds[name] = engine.generate(prompt, 1)[0]
                print(f"{name} has read the prompt in {seconds[name]:.1f} s.", file=sys.stderr, flush=True)
    return seconds


def cell(figure: float, digits: int) -> str:
    return "not timed" if math.isnan(figure) else f"{figure:.{digits}f}"


def main() -> None:
    options = start(__doc__, arguments)
    ids = token_ids(texts()["manual"], (1 + options.readings) * SHORT + LONG)
    short, prompts = ids[0, :SHORT].tolist(), ids[0, 2 * SHORT :].unfold(0, LONG, SHORT).tolist()
    widths = {bits: engines_of(options, bits, ids[:, SHORT : 2 * SHORT]) for bits in options.bits}
    engines = {name: engine for group in widths.values() for name, engine in group.items()}
    at_short = step_ms(engines, short, options.rounds)
    readings = [reading_seconds(widths, prompt, options.quick) for prompt in prompts]
    reading = {name: statistics.median(each[name] for each in readings) for name in engines}
    columns = reading, at_short, step_ms(engines, prompts[-1], options.rounds)
    table(["Engine and weights", *COLUMNS], [[name, *(cell(x[name], 1) for x in columns)] for name in engines])

    def best(column: dict[str, float], names: Any, maker: str) -> float:
        return min((column[name] for name in names if name.startswith(maker)), default=math.nan)

    rows = [
        [f"{bits} bits, against {peer}", *(cell(best(x, names, peer) / best(x, names, "kvfold"), 2) for x in columns)]
        for bits, names in widths.items()
        for peer in ("llama.cpp", "OpenVINO")
    ]
    table(["Times as fast, each at its best setting", "Reading", "A step at 64", "A step at 8,000"], rows)


if __name__ == "__main__":
    main()
