"""Attention matching against KVzip in float32: bytes, KL and planted keys on four kinds of text, or the harder tasks.

Each text is read and replayed once for each format, and both policies then act on that at every ratio.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from common import MODEL, in_turns, load, start, table, texts
from transformers import AutoTokenizer

import kvfold
from kvfold.cache.sharing import shared_tokens
from kvfold.evaluation.measure import Bench
from kvfold.evaluation.reading import Read, read_family
from kvfold.evaluation.tasks import TASKS, make_cases, share_found
from kvfold.evaluation.trials import chat_frame
from kvfold.setting import Setting
from kvfold.text.tokens import encode_text

FRONTIER = ["int8,int4+matching:0.8", "int8,int4+matching:0.88", "int8,int4+kvzip:0.88"]
FRONTIER += [f"int4+{policy}:{ratio}" for ratio in (0.83, 0.905, 0.96) for policy in ("matching", "kvzip")]
KEYS, LABELS = 10, ("pass key", "vault code", "ticket number")
INSTRUCTION = "Some numbers are hidden in the text below. Find them and remember them."
SCORED, PASS = 256, 16  # a pass is shorter than the recent window, so it sees what single steps would


class Document(NamedTuple):
    prompt: list[int]
    continuation: list[int]
    questions: list[tuple[list[int], list[int]]]  # each with its answer


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--settings", nargs="+", default=FRONTIER, help="with each format, matching comes first")
    parser.add_argument("--texts", nargs="+", choices=list(texts()), default=list(texts()))
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), help="in place of the texts")
    parser.add_argument("--times", action="store_true", help="of reading the first text, and of decoding after it")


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


def compressed(model: Any, tokenizer: Any, prompt: list[int], names: list[str]) -> Iterator[tuple[str, Read]]:
    """The exact cache comes first. A budget takes a reading of its own."""
    families = defaultdict(list)
    for setting in map(Setting.parse, ["exact", *names]):
        families[setting.format if setting.compression_ratio else setting].append(setting)
    for family in families.values():
        yield from zip(map(str, family), read_family(model, tokenizer, family, [prompt]), strict=True)


def on_texts(model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    results = defaultdict(list)
    for kind in options.texts:
        text, reference = document(tokenizer, kind, options.tokens), None
        for name, (cache, peak) in compressed(model, tokenizer, text.prompt, options.settings):
            predicted, found = outcome(model, cache, text)
            reference = predicted if reference is None else reference
            kl = float((reference.exp() * (reference - predicted)).sum(-1).mean())
            smaller = cache.stats().uncompressed_nbytes / 2 / cache.nbytes  # than bfloat16
            results[name].append((smaller, kl, found))
            print(f"{kind}, {name}: {smaller:.2f} times smaller, peak {peak:,}, KL {kl:.5f}, keys {found}", flush=True)
    rows = []
    for name, each in results.items():
        sizes, divergences, found = zip(*each, strict=True)
        figures = [f"{x:.4f}" for x in (*divergences, statistics.fmean(divergences))]
        rows.append([f"`{name}`", f"{min(sizes):.1f}", *figures, f"{sum(map(sum, found))}/{sum(map(len, found))}"])
    table(["Setting", "Smaller", *options.texts, "Mean KL", "Keys"], rows)


def on_tasks(model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    cells, bench = defaultdict(list), Bench(model, tokenizer, [])
    for case in make_cases(tokenizer, options.tasks, 1, options.tokens, None):
        expected = None
        for name, (cache, _) in compressed(model, tokenizer, case.prompt, options.settings):
            smaller = cache.stats().uncompressed_nbytes / 2 / cache.nbytes
            (reply,) = bench.replies(cache, [case])
            expected, said = expected or reply, tokenizer.decode(reply)
            cells[name].append(f"{share_found(case, said):.0%}, {shared_tokens(reply, expected) / len(expected):.0%}")
            print(f"{case.task}, {name}: {smaller:.2f} times smaller, {cells[name][-1]}, {said!r}", flush=True)
    table(["Answers found, same reply", *options.tasks], [[f"`{name}`", *row] for name, row in cells.items()])


def on_times(model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    """Each setting reads on its own here."""
    ids, reading, steps = torch.tensor([document(tokenizer, options.texts[0], options.tokens).prompt]), {}, {}
    for name in options.settings:
        cache, began = kvfold.Cache.from_setting(model, name, tokenizer), time.perf_counter()
        kvfold.prefill(model, ids, cache, progress=False)
        reading[name], steps[name] = time.perf_counter() - began, partial(model, ids[:, -1:], cache=cache)
    rows = [[f"`{name}`", f"{reading[name]:.1f}", f"{x * 1e3:.1f}"] for name, x in in_turns(steps, 100).items()]
    table(["Setting", "Reading and compressing, s", "A step, ms"], rows)


if __name__ == "__main__":
    options = start(__doc__, arguments)
    tokenizer, model = AutoTokenizer.from_pretrained(options.model), load(torch.float32, name=options.model)
    (on_times if options.times else on_tasks if options.tasks else on_texts)(model, tokenizer, options)
