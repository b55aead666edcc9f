"""Size and KL of the integer formats on SmolLM2 in float32, and what outlying key channels cost them.

6,000 tokens are compressed, and the next 256 are scored in one pass. A prompt's first pass is exact in every format, so
each text is read once, and every cache is filled from those keys and values.
"""

from typing import Any

import numpy as np
import torch
from common import MODEL, load, start, table, texts, token_ids
from transformers import DynamicCache

import kvfold
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.hf.attaching.steps import probe
from kvfold.runtime.feed import Feed
from kvfold.runtime.step import Step
from kvfold.storage.cache_file import Rows

SCORED = 256
FORMATS = ["int8", "int4", ("int4", "int2"), ("int2", "int4"), "int2"]
# RoPE pairs, from the fastest (0) to the slowest (31), and their gains.
OUTLIERS = {"2 fast pairs x16": {0: 16, 3: 16}, "2 slow pairs x11": {28: 11, 31: 11}}
OUTLIERS["6 pairs x0.1 to x90"] = {2: 90, 9: 0.1, 14: 5.6, 20: 2.8, 25: 23, 30: 1.5}


def filled(
    model: Any, cache: kvfold.Cache, ids: torch.Tensor, exact: DynamicCache, gains: torch.Tensor
) -> kvfold.Cache:
    step = Step([Feed(Sequence(cache.state.settings), encode_ids(ids[0].numpy()))], probe(model))
    for index, layer in enumerate(exact.layers):
        step.append(index, layer.keys * gains, layer.values, None)
    cache.state.rows = Rows(step.commit(), ids.shape[1])
    return cache


def scale_keys(model: Any, gains: torch.Tensor) -> None:
    """The queries are divided, so the model computes what it did."""
    for layer in model.model.layers:
        for projection, factors in ((layer.self_attn.k_proj, gains), (layer.self_attn.q_proj, 1 / gains)):
            projection.weight.view(-1, len(gains), projection.in_features).mul_(factors[:, None])


def measure(model: Any, ids: torch.Tensor) -> dict[str, tuple[float, float]]:
    """Each case's KL, and how many times smaller than bfloat16 it is."""
    prompt, scored, exact, results = ids[:, :-SCORED], ids[:, -SCORED:], DynamicCache(config=model.config), {}
    model(prompt, cache=exact, logits_to_keep=1)
    expected = model(scored, cache=exact).logits[0].log_softmax(-1)
    exact.crop(-SCORED)

    def run(name: str, cache: kvfold.Cache, gains: torch.Tensor) -> None:
        stats = filled(model, cache, prompt, exact, gains).stats()
        actual = model(scored, cache=cache).logits[0].log_softmax(-1)
        kl = float((expected.exp() * (expected - actual)).sum(-1).mean())
        results[name] = kl, stats.uncompressed_nbytes / 2 / stats.nbytes

    for format in FORMATS:
        run(format if isinstance(format, str) else ",".join(format), kvfold.Cache(model, format), torch.ones(64))
    for name, pairs in OUTLIERS.items():
        gains, unaware = torch.tensor([pairs.get(c % 32, 1.0) for c in range(64)]), kvfold.Cache(model, "int4")
        scale_keys(model, gains)
        run(f"int4, {name}", kvfold.Cache(model, "int4"), gains)
        run(f"int4, {name}, key gains off", unaware, gains)
        scale_keys(model, 1 / gains)
    return results


def main() -> None:
    def configure(parser: Any) -> None:
        parser.add_argument("--model", default=MODEL, help="a SmolLM2")
        parser.add_argument("--tokens", type=int, default=6000)

    options = start(__doc__, configure)
    model = load(torch.float32, name=options.model)
    by_text = {kind: measure(model, token_ids(text, options.tokens + SCORED)) for kind, text in texts().items()}
    rows = []
    for name in next(iter(by_text.values())):
        kls, ratios = np.array([results[name] for results in by_text.values()]).T
        rows.append([name, f"{ratios.mean():.2f}", *(f"{kl:.5f}" for kl in (kls.mean(), *kls))])
    table(["", "Times smaller than bfloat16", "Mean KL", *by_text], rows)


if __name__ == "__main__":
    main()
