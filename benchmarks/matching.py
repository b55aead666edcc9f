"""Attention matching against KVzip: bytes, KL and planted keys on four kinds of text, in float32.

Each text is read and replayed once, and both policies then act on that at every ratio.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from common import MODEL, load, start, table, texts
from transformers import AutoTokenizer

import kvfold
from kvfold.documents.tokens import encode_text
from kvfold.evaluation.reading import read_family
from kvfold.evaluation.trials import chat_frame
from kvfold.hf.steps import replayed
from kvfold.setting import Setting

KEYS, LABELS = 10, ("pass key", "vault code", "ticket number")
INSTRUCTION = "Some numbers are hidden in the text below. Find them and remember them."
SCORED, PASS = 256, 16  # a pass is shorter than the recent window, so it sees what single steps would

seconds: dict[str, float] = defaultdict(float)


class Document(NamedTuple):
    prompt: list[int]
    continuation: list[int]
    questions: list[tuple[list[int], list[int]]]  # each with its answer


class Unfinished(kvfold.Cache):
    """Stops before the replay that ends a prefill."""

    def _publish(self, new: Any, undo: Any = None, compress: bool = True) -> None:
        super()._publish(new, undo, compress and not (self._chunks and self._chunks[0].is_last))


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--ratios", type=float, nargs="*", default=[0.83, 0.905, 0.96])
    parser.add_argument("--budgets", type=int, nargs="*", default=[], help="each takes a reading of its own")
    parser.add_argument("--texts", nargs="+", choices=list(texts()), default=list(texts()))


@contextmanager
def timed(name: str) -> Iterator[None]:
    began = time.process_time()
    yield
    seconds[name] += time.process_time() - began


def document(tokenizer: Any, kind: str, tokens: int) -> Document:
    """The four texts share ten keys, at ten depths. Those of one text have different labels."""
    ids, number = encode_text(tokenizer, texts()[kind][: 8 * (tokens + SCORED)]), list(texts()).index(kind)
    keys, needles, questions = random.Random(0).sample(range(10_000, 100_000), KEYS), {}, []
    for index in range(number, KEYS, len(texts())):
        label, key = LABELS[index % len(LABELS)], keys[index]
        needle = f"\n\nThe {label} is {key}. Remember it. {key} is the {label}.\n\n"
        needles[(index + 0.5) / KEYS] = encode_text(tokenizer, needle)
        opening, closing = chat_frame(tokenizer, INSTRUCTION, f"What is the {label}?")
        questions.append((closing + encode_text(tokenizer, f"The {label} is "), encode_text(tokenizer, str(key))))
    size = tokens - len(opening) - sum(map(len, needles.values()))
    passage = ids[:size]
    for depth in sorted(needles, reverse=True):
        passage[round(depth * size) : round(depth * size)] = needles[depth]
    assert len(ids) >= size + SCORED
    return Document(opening + passage, ids[size : size + SCORED], questions)


def outcome(model: Any, cache: kvfold.Cache, text: Document) -> tuple[torch.Tensor, list[bool]]:
    """Log-probabilities over the continuation, and whether greedy decoding gives each key."""
    fork, found = cache.fork(), []
    logits = [model(ids, cache=fork).logits[0] for ids in torch.tensor([text.continuation]).split(PASS, 1)]
    for question, answer in text.questions:
        said = model(torch.tensor([question + answer[:-1]]), cache=cache.fork(), logits_to_keep=len(answer)).logits
        found.append(said[0].argmax(-1).tolist() == answer)
    return torch.cat(logits).log_softmax(-1), found


def compressed(model: Any, tokenizer: Any, text: Document, options: Any) -> Iterator[tuple[str, kvfold.Cache]]:
    """Every setting with a ratio."""
    settings = [Setting(options.format, name, ratio) for ratio in options.ratios for name in ("kvzip", "matching")]
    with timed("reading"):
        cache = Unfinished(model, **settings[1].cache_options(tokenizer))
        kvfold.prefill(model, torch.tensor([text.prompt]), cache, progress=False)
    with timed("replaying"):  # which gives KVzip's scores, and the reference queries besides
        sequence = replayed(model, cache._rows.sequences[0])
    for setting in settings:
        fork, policy = cache.fork(), setting.cache_options(tokenizer)["evict"]
        fork._settings = replace(cache._settings, evict=policy)
        pending = sequence.pending if policy.refits else sequence.pending._replace(references={})
        with timed(f"compacting for {setting}"):
            fork._publish(
                [cache._rows._replace(sequences=[sequence._replace(settings=fork._settings, pending=pending)])]
            )
        yield str(setting), fork


def main() -> None:
    options = start(__doc__, arguments)
    tokenizer, model = AutoTokenizer.from_pretrained(options.model), load(torch.float32, name=options.model)
    results: dict[str, list[tuple[float, float, list[bool]]]] = defaultdict(list)

    def note(name: str, cache: kvfold.Cache) -> None:
        predicted, found = outcome(model, cache, text)
        kl = float((reference.exp() * (reference - predicted)).sum(-1).mean())
        smaller = cache.stats().uncompressed_nbytes / 2 / cache.nbytes  # than bfloat16
        results[name].append((smaller, kl, found))
        print(f"{kind}, {name}: {smaller:.2f} times smaller, KL {kl:.4f}, keys {found}", flush=True)

    for kind in options.texts:
        text = document(tokenizer, kind, options.tokens)
        exact = kvfold.prefill(model, torch.tensor([text.prompt]), kvfold.Cache(model, "exact"), progress=False)
        reference, found = outcome(model, exact, text)
        results["exact"].append((1.0, 0.0, found))
        print(f"{kind}, exact: keys {found}", flush=True)
        del exact
        for name, cache in compressed(model, tokenizer, text, options) if options.ratios else ():
            note(name, cache)
        for budget in options.budgets:
            setting = Setting(options.format, "matching", budget=budget)
            with timed(f"all of {setting}"):
                ((cache, peak),) = read_family(model, tokenizer, [setting], [text.prompt])
            print(f"{kind}, {setting}: peak {peak:,} bytes, {cache._settings.pools.budget.peak:,} of them in pages")
            note(str(setting), cache)
        print("Processor seconds so far:", {name: round(x) for name, x in seconds.items()}, flush=True)

    rows = []
    for name, each in results.items():
        sizes, divergences, found = zip(*each, strict=True)
        figures = [f"{x:.4f}" for x in (*divergences, statistics.fmean(divergences))]
        rows.append([f"`{name}`", f"{min(sizes):.1f}", *figures, f"{sum(map(sum, found))}/{sum(map(len, found))}"])
    table(["Setting", "Smaller", *options.texts, "Mean KL", "Keys"], rows)


if __name__ == "__main__":
    main()
