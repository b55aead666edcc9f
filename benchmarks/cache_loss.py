"""What each cache setting loses on the default model: KL on the text that follows, and ten numbers hidden in it."""

import argparse
import random

import torch
from common import start, table, texts

import kvfold
from kvfold.text.tokens import encode_text

PLACES = "harbour", "library", "mill", "bakery", "chapel", "station", "museum", "foundry", "orchard", "theatre"
SCORED = 192


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", default=["int8", "int4", "int4,int2"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--tokens", type=int, default=4096)


def hidden_numbers(tokenizer, tokens: int) -> tuple[list[int], list[int], list[tuple[list[int], list[int]]]]:
    """A prompt, the text that follows it, and a question about each number with its answer."""
    numbers = dict(zip(PLACES, random.Random(0).sample(range(10_000, 100_000), len(PLACES)), strict=True))
    facts = [encode_text(tokenizer, f"\nThe code of the {place} is {number}.\n") for place, number in numbers.items()]
    text = encode_text(tokenizer, texts()["manual"][: 8 * (tokens + SCORED)])
    prompt = text[: tokens - sum(map(len, facts))]
    following, span = text[len(prompt) :][:SCORED], len(prompt) // len(facts)
    for index, fact in reversed(list(enumerate(facts))):
        prompt[(place := index * span + span // 2) : place] = fact
    asking = "\n\nQuestion: What is the code of the {0}?\nAnswer: The code of the {0} is"
    questions = [(encode_text(tokenizer, asking.format(x)), encode_text(tokenizer, f" {numbers[x]}")) for x in PLACES]
    return prompt, following, questions


def main() -> None:
    options = start(__doc__, arguments)
    model, tokenizer = kvfold.load(options.model, "int8", device="cpu")
    prompt, following, questions = hidden_numbers(tokenizer, options.tokens)

    def predictions(cache: kvfold.Cache, ids: list[int]) -> torch.Tensor:
        return model(torch.tensor([ids]), cache=cache.fork()).logits[0].float().log_softmax(-1)

    def finds(cache: kvfold.Cache, question: list[int], answer: list[int]) -> bool:
        return predictions(cache, question + answer[:-1])[-len(answer) :].argmax(-1).tolist() == answer

    rows, expected = [], None
    for setting in ["exact", *options.settings]:
        cache = kvfold.prefill(model, torch.tensor([prompt]), kvfold.Cache.from_setting(model, setting, tokenizer))
        actual, stats = predictions(cache, following), cache.stats()
        expected = actual if expected is None else expected
        divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
        found = sum(finds(cache, *pair) for pair in questions)
        rows.append(
            [f"`{setting}`", f"{stats.uncompressed_nbytes / stats.nbytes:.1f}", f"{divergence:.4f}", str(found)]
        )
    table(["Cache", "Times smaller", "KL", "Numbers found of 10"], rows)


if __name__ == "__main__":
    main()
