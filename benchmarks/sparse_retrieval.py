"""What sparse attention loses on `eval`'s retrieval tasks. Each long text is read once, and asked many questions."""

import argparse
import random
import re

import torch
from common import start, table

import kvfold
from kvfold.evaluation.tasks import make_cases
from kvfold.text.tokens import encode_text

_LINE = re.compile(r"The secret \w+ for (\S+) is (\S+)\.\n")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", default=["int4", "int4+sparse"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--tasks", nargs="+", default=["niah_multikey_2", "niah_multikey_3"])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--questions", type=int, default=50)


def questions(tokenizer, case, count: int) -> list[tuple[list[int], list[int]]]:
    """The case's own question about other lines of its text, each with its answer."""
    pairs, asked = _LINE.findall(tokenizer.decode(case.prompt)), tokenizer.decode(case.question)
    name = next(name for name, value in pairs if value == case.answers[0])
    chosen = random.Random(0).sample(pairs, min(count, len(pairs)))
    return [
        (tokenizer.encode(asked.replace(name, other), add_special_tokens=False), encode_text(tokenizer, f" {value}"))
        for other, value in chosen
    ]


def finds(model, cache: kvfold.Cache, question: list[int], answer: list[int]) -> bool:
    """Whether greedy decoding gives exactly the answer. Its tokens go one at a time, as they would be generated."""
    cache, ids = cache.fork(), question
    for token in answer:
        if model(torch.tensor([ids]), cache=cache, logits_to_keep=1).logits.argmax() != token:
            return False
        ids = [token]
    return True


def main() -> None:
    options = start(__doc__, arguments)
    model, tokenizer = kvfold.load(options.model, None if options.model.endswith(".gguf") else "int8", device="cpu")
    rows = []
    for case in make_cases(tokenizer, options.tasks, 1, options.tokens, None):
        asked = questions(tokenizer, case, options.questions)
        for setting in options.settings:
            cache = kvfold.prefill(model, torch.tensor([case.prompt]), kvfold.Cache.from_setting(model, setting))
            found = sum(finds(model, cache, *pair) for pair in asked)
            rows.append([f"`{case.task}`", f"`{setting}`", f"{found} of {len(asked)}"])
    table(["Task", "Cache", "Found"], rows)


if __name__ == "__main__":
    main()
