"""How tests/data/cache-v2.safetensors was made: `python sample_v2.py DIR`. It has int2, key gains and logit biases."""

import json
import sys
from pathlib import Path

import torch
from models import with_outlying_keys
from samples import fixed_model, next_logits, padded_rows

import kvfold
from kvfold.cache.compaction import refit


def outlying_model():
    return with_outlying_keys(fixed_model("llama"), [3, 11])


def write_sample(data):
    model, (ids, mask) = outlying_model(), padded_rows()
    cache = kvfold.Cache(model, ("int4", "int2"), evict=kvfold.KeyDiff(0.25))
    kvfold.prefill(model, ids[:, :80], cache, attention_mask=mask[:, :80])
    sequences = cache.state.rows.sequences
    for row, sequence in enumerate(sequences):
        (history,) = sequence.histories
        biases = torch.arange(history.held.max()).expand(len(history.held), -1) % 7 / 2 - 1
        fitted, _ = refit(history, sequence.settings.pools, biases, 0.5 * history.decode()[1])
        sequences[row] = sequence.grouped([fitted])
    cache.save(data / "cache-v2.safetensors")
    logits = next_logits(model, cache, attention_mask=mask).tolist()
    (data / "cache-v2-logits.json").write_text(json.dumps([round(x, 5) for x in logits]) + "\n")


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
