"""KL and clipping of calibrated FP8 on SmolLM2 in float32, on text that was not used to calibrate.

2,048 tokens are read in one pass and compressed. The next 256 are scored in one pass, where they see each other
exactly, and the first 64 of them again one at a time, as in generation.
"""

import argparse
import tempfile
from typing import Any

import torch
from common import MODEL, load, start, table, texts, token_ids

import kvfold
from kvfold.documents.corpus import evaluation_corpus

PREFIX, SCORED, STEPS = 2048, 256, 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--calib-size", type=int, default=16)
    parser.add_argument("--scheme", default="kv_scale")


def log_probabilities(model: Any, cache: Any, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    kvfold.prefill(model, ids[:, :PREFIX], cache, chunk_size=PREFIX)
    fork = cache.fork()
    steps = [model(column, cache=fork).logits for column in ids[:, PREFIX : PREFIX + STEPS].split(1, 1)]
    return {
        "in one pass": model(ids[:, PREFIX:], cache=cache).logits.log_softmax(-1),
        "one at a time": torch.cat(steps, 1).log_softmax(-1),
    }


def main() -> None:
    options = start(__doc__, configure)
    with tempfile.TemporaryDirectory() as folder:
        kvfold.calibrate(
            MODEL, folder, calib_size=options.calib_size, scheme=options.scheme, dtype="float32", report=print
        )
        scales = kvfold.read_fp8_scales(folder)
    held_out = {"manual": evaluation_corpus().documents[0]} | {kind: texts()[kind] for kind in ("licence", "table")}
    model, ids = load(torch.float32), torch.cat([token_ids(text, PREFIX + SCORED) for text in held_out.values()])
    exact = log_probabilities(model, kvfold.Cache(model, "exact"), ids)
    rows = []
    for name, given in ((f"calibrated, {options.scheme}", scales), ("dynamic", None)):
        cache = kvfold.Cache(model, "fp8_e4m3", scales=given)
        for way, predicted in log_probabilities(model, cache, ids).items():
            kl = (exact[way].exp() * (exact[way] - predicted)).sum(-1).mean(1)
            rows.append([name, way, *(f"{value:.4f}" for value in (*kl, kl.mean()))])
        stats = cache.stats()
        print(f"{name}: {stats.clipped_values:,} of {stats.uncompressed_nbytes // 4:,} values clipped")
    table(["Scales", "Scored tokens", *(f"KL, {kind}" for kind in held_out), "Mean"], rows)


if __name__ == "__main__":
    main()
