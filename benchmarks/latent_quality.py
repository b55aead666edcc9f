"""Fitted latents against ThinK and quantisation on SmolLM2: bytes held, and KL on text that the fit did not see.

The model runs in float32. Sizes are relative to a 16-bit cache, with "exact" pages counted at 16 bits.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from common import MODEL, load, start, table, texts, token_ids
from transformers import AutoTokenizer

import kvfold
from kvfold.calibration.fit import fit_projections
from kvfold.calibration.moments import measure_moments
from kvfold.documents.corpus import calibration_corpus, evaluation_corpus
from kvfold.setting import Setting
from kvfold.storage.projections import serialise_projections
from kvfold.text.samples import take_samples

SCORED, SAMPLE_TOKENS = 128, 512
SETTINGS = (
    "exact+think:0.5",
    "exact+latent:0.25",
    "int8",
    "exact+latent:0.5",
    "int8+think:0.5",
    "int8+latent:0.25",
    "int4",
    "int8+latent:0.5",
)


def configure(parser: Any) -> None:
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--samples", type=int, default=8)


def scored(model: Any, ids: torch.Tensor, setting: str) -> tuple[torch.Tensor, float]:
    """Log-probabilities of the last tokens, and the size of the cache before them."""
    cache = kvfold.Cache(model, **Setting.parse(setting).cache_options(None))
    model(ids[:, :-SCORED], cache=cache, logits_to_keep=1)
    stats = cache.stats()
    size = stats.nbytes / stats.uncompressed_nbytes * (1 if setting.startswith("exact") else 2)
    return model(ids[:, -SCORED:], cache=cache).logits[0].log_softmax(-1), size


def main() -> None:
    options = start(__doc__, configure)
    model, tokenizer = load(torch.float32), AutoTokenizer.from_pretrained(MODEL)
    samples = take_samples(tokenizer, calibration_corpus().documents, options.samples, SAMPLE_TOKENS)
    moments, rows = measure_moments(model, samples), {setting: [] for setting in SETTINGS}
    held_out = {"manual": evaluation_corpus().documents[0], "licence": texts()["licence"]}
    with tempfile.TemporaryDirectory() as folder:
        for ratio in (0.25, 0.5):
            Path(folder, str(ratio)).write_bytes(serialise_projections(fit_projections(moments, ratio)))
        for text in held_out.values():
            ids = token_ids(text, options.tokens + SCORED)
            exact, _ = scored(model, ids, "exact")
            for setting, row in rows.items():
                actual, size = scored(model, ids, setting.replace("latent:", f"latent:{folder}/"))
                row[:1] = [f"{size:.2f}"]
                row.append(f"{(exact.exp() * (exact - actual)).sum(-1).mean():.5f}")
    table(["Setting", "Size", *(f"KL, {kind}" for kind in held_out)], [[name, *row] for name, row in rows.items()])


if __name__ == "__main__":
    main()
