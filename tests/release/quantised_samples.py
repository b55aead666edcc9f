"""How tests/data/quantised-v2 was made, by a release with float experts: `python quantised_samples.py DIR`."""

import json
import sys
from pathlib import Path

from samples import IDS, fixed_model, next_logits

import kvfold

TOKENS = IDS[:, :33]
QUANTISED = [("llama", "int8"), ("llama", "int4"), ("deepseek_v3", "int8"), ("gpt_oss", "int4")]


def quantised_model(family, weights):
    return kvfold.quantize_weights(fixed_model(family), weights)


def write_samples(data):
    logits = {}
    for family, weights in QUANTISED:
        model = quantised_model(family, weights)
        cache = kvfold.PrefixStore(data / "store").prefill(model, TOKENS, format="int8", progress=False)
        cache.save(data / f"{family}-{weights}.safetensors")
        logits[f"{family}-{weights}"] = [round(x, 4) for x in next_logits(model, cache).tolist()]
    (data / "logits.json").write_text(json.dumps(logits) + "\n")


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]))
