"""Size against retrieval on SmolLM2 in bfloat16: ten pass keys, at ten depths, in four kinds of text."""

import argparse

import torch
from common import MODEL, load, start, texts
from transformers import AutoTokenizer

from kvfold.evaluation.measure import Bench
from kvfold.evaluation.trials import make_trials
from kvfold.setting import Setting


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="+", type=Setting.parse, help="such as int4+kvzip:0.8")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--in-prompt", action="store_true", help="compress the question too, instead of asking after")


def main() -> None:
    options = start(__doc__, arguments)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    per_text = [make_trials(tokenizer, [text], 10, options.tokens, 1, None) for text in texts().values()]
    trials = [per_text[index % len(per_text)][index] for index in range(10)]
    bench = Bench(load(torch.bfloat16), tokenizer, trials)
    print("| Setting | Times smaller | Found | By depth |\n| --- | --- | --- | --- |")
    for setting in options.settings:
        found, savings = [], []
        for trial in trials:
            cache = bench.read(setting, [trial.prompt + trial.question[:-1] * options.in_prompt])
            savings.append(cache.stats().uncompressed_nbytes / cache.nbytes)
            if not options.in_prompt:
                bench.model(torch.tensor([trial.question[:-1]]), cache=cache)
            found += bench.finds_keys(cache, [trial])
        marks = "".join("-+"[each] for each in found)
        print(f"| `{setting}` | {min(savings):.1f} | {sum(found)} | `{marks}` |", flush=True)


if __name__ == "__main__":
    main()
