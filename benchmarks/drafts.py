"""Tokens a second with and without drafts: on rewriting a function with one name changed, and on free prose.

It also checks that both give the same tokens.
"""

import inspect
import statistics
import textwrap
import time
from typing import Any

from common import start, table

import kvfold
from kvfold.serving.requests import Delta
from kvfold.text.tokens import encode_chat

FUNCTION = "\n".join(inspect.getsource(textwrap.dedent).splitlines()[:40])
TASKS = {
    "Rewriting a function": f"```python\n{FUNCTION}\n```\n\nRepeat this code exactly, with `margin` renamed to `edge`.",
    "Free prose": "Write a long essay on how harbours have shaped the towns around them.",
}


def configure(parser: Any) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--new-tokens", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=2)


def answer(model: Any, prompt: list[int], new_tokens: int, draft: bool) -> tuple[list[Any], float, str]:
    """The tokens, their rate after the first, and how many drafts were accepted."""
    with kvfold.Engine(model, draft=draft) as engine:
        events = engine.submit(kvfold.Request(prompt, new_tokens))
        tokens, times = zip(*((x.token_id, time.perf_counter()) for x in events if isinstance(x, Delta)), strict=True)
        stats = engine.stats()
    return list(tokens), (len(times) - 1) / (times[-1] - times[0]), f"{stats.accepted_tokens} of {stats.drafted_tokens}"


def main() -> None:
    options, rows = start(__doc__, configure), []
    model, tokenizer = kvfold.load(options.model, weights=options.weights)
    for name, task in TASKS.items():
        prompt = encode_chat(tokenizer, [{"role": "user", "content": task}], enable_thinking=False)
        runs = [answer(model, prompt, options.new_tokens, draft) for draft in (False, True) * options.rounds]
        plain, drafted = (statistics.median(rate for _, rate, _ in runs[first::2]) for first in (0, 1))
        is_same = all(tokens == runs[0][0] for tokens, *_ in runs)
        rates = f"{plain:.1f}", f"{drafted:.1f}", f"{drafted / plain:.2f}"
        rows.append([name, str(len(runs[0][0])), *rates, runs[1][2], "yes" if is_same else "no"])
    table(["Task", "Tokens", "Without, tokens/s", "With drafts", "Times as fast", "Accepted", "The same tokens"], rows)


if __name__ == "__main__":
    main()
