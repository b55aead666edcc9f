"""What attention matching loses in float32: bytes, KL and hidden numbers on some texts, or the harder tasks.

Each text is read and replayed once for each format and policy, which then acts on that at every ratio.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import in_turns, start, table, texts

import kvfold
from kvfold.cache.sharing import shared_tokens
from kvfold.evaluation.measure import Bench
from kvfold.evaluation.reading import Read, families, read_family
from kvfold.evaluation.tasks import TASKS, make_cases, share_found
from kvfold.evaluation.trials import chat_frame
from kvfold.setting import Setting
from kvfold.text.tokens import encode_text

SETTINGS = ["int4+matching:0.815", "int4+matching:0.92"]
LABELS = ("pass key", "vault code", "ticket number", "order number", "serial number")
LABELS += ("locker code", "account number", "flight code", "badge number", "invoice number")
SCORED, PASS = 192, 16  # a pass is shorter than the recent window, so it sees what single steps would


class Document(NamedTuple):
    prompt: list[int]
    continuation: list[int]
    questions: list[tuple[list[int], list[int]]]  # each with its answer


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--weights", choices=["int8", "int4"], default="int8")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--settings", nargs="+", default=SETTINGS)
    parser.add_argument("--texts", nargs="+", default=list(texts()), help=f"files, or any of {', '.join(texts())}")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), help="in place of the texts")
    parser.add_argument("--times", action="store_true", help="of reading the first text, and of decoding after it")


def document(tokenizer: Any, name: str, tokens: int) -> Document:
    """The text hides a number for each label, once, at even depths. The questions come after the compression.

    It has no system prompt, which would stay whole."""
    ids = encode_text(tokenizer, (texts().get(name) or Path(name).read_text())[: 8 * (tokens + SCORED)])
    keys, needles, questions = random.Random(0).sample(range(10**6, 10**7), len(LABELS)), {}, []
    for index, (label, key) in enumerate(zip(LABELS, keys, strict=True)):
        needles[(index + 0.5) / len(LABELS)] = encode_text(tokenizer, f"\n\nThe {label} is {key}.\n\n")
        _, closing = chat_frame(tokenizer, "", f"What is the {label}?")
        questions.append((closing + encode_text(tokenizer, f"The {label} is "), encode_text(tokenizer, str(key))))
    size = tokens - sum(map(len, needles.values()))
    passage = ids[:size]
    for depth in sorted(needles, reverse=True):
        passage[round(depth * size) : round(depth * size)] = needles[depth]
    assert len(ids) >= size + SCORED
    return Document(passage, ids[size : size + SCORED], questions)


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
    for family in families([Setting.parse(name) for name in ["exact", *names]]):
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
            figures = f"{smaller:.2f} times smaller, peak {peak:,}, KL {kl:.5f}, {sum(found)} numbers"
            print(f"{kind}, {name}: {figures}, after {time.process_time():.0f} s of CPU time", flush=True)
    rows = []
    for name, each in results.items():
        sizes, divergences, found = zip(*each, strict=True)
        figures = [f"{x:.4f}" for x in (*divergences, statistics.fmean(divergences))]
        rows.append([f"`{name}`", f"{min(sizes):.1f}", *figures, f"{sum(map(sum, found))}/{sum(map(len, found))}"])
    table(["Setting", "Smaller", *(Path(x).name for x in options.texts), "Mean KL", "Numbers"], rows)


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
    model, tokenizer = kvfold.load(options.model, options.weights, torch.float32, "cpu")
    (on_times if options.times else on_tasks if options.tasks else on_texts)(model, tokenizer, options)
