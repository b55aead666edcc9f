"""Sixteen questions on one document with SmolLM2: kvfold batch against a deep-copied DynamicCache for each.

Both read the document once, and give answers of the same fixed length.
"""

import copy
import time
from typing import Any

import torch
from common import MODEL, load, start, table, texts, token_ids
from transformers import AutoTokenizer, DynamicCache

import kvfold
from kvfold.batch.questions import answer_questions
from kvfold.serving.answers import Answerer
from kvfold.text.prompts import Prompts

TOPICS = "loops", "the with statement", "class attributes", "names that are not bound"
FORMS = (
    "What does it say about {}?",
    "Give an example of {}.",
    "Summarise {}.",
    "Which errors can come from {}, and why?",
)
QUESTIONS = [form.format(topic) for topic in TOPICS for form in FORMS]


def configure(parser: Any) -> None:
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--dtype", default="bfloat16")


def stock_seconds(model: Any, prompts: Prompts, new_tokens: int) -> tuple[float, float]:
    began, cache = time.perf_counter(), DynamicCache(config=model.config)
    model(torch.tensor([prompts.prefix()]), cache=cache, logits_to_keep=1)
    read = time.perf_counter()
    for question in QUESTIONS:
        ids = torch.tensor([prompts.conversation([question])])
        model.generate(ids, attention_mask=torch.ones_like(ids), cache=copy.deepcopy(cache), max_new_tokens=new_tokens)
    return read - began, time.perf_counter() - read


def kvfold_seconds(model: Any, prompts: Prompts, new_tokens: int) -> tuple[float, float]:
    with kvfold.Engine(model, prompts.tokenizer) as engine:
        began, answerer = time.perf_counter(), Answerer(engine, prompts)
        answerer.read()
        read = time.perf_counter()
        outcomes = answer_questions(answerer, QUESTIONS, new_tokens)
        assert all(outcome["new_tokens"] == new_tokens for outcome in outcomes)
        return read - began, time.perf_counter() - read


def main() -> None:
    options = start(__doc__, configure)
    dtype, tokenizer = getattr(torch, options.dtype), AutoTokenizer.from_pretrained(MODEL)
    stock, model = load(dtype, attached=False), load(dtype)
    stock.generation_config.suppress_tokens = model.generation_config.suppress_tokens = [tokenizer.eos_token_id]
    prompts = Prompts(tokenizer, tokenizer.decode(token_ids(texts()["manual"], options.tokens)[0]), None)
    theirs, ours = stock_seconds(stock, prompts, options.new_tokens), kvfold_seconds(model, prompts, options.new_tokens)
    parts = zip(("Reading", "Answering", "Both"), (*theirs, sum(theirs)), (*ours, sum(ours)), strict=True)
    rows = [[name, f"{one:.1f}", f"{other:.1f}", f"{one / other:.2f}"] for name, one, other in parts]
    table([f"{options.tokens:,} tokens", "transformers, s", "kvfold int8, s", "Times as fast"], rows)


if __name__ == "__main__":
    main()
