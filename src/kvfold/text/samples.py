"""Cuts documents into samples of tokens, and samples into batches."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvfold.errors import InvalidInput
from kvfold.text.tokens import encode_text, opening_tokens

Item = TypeVar("Item")

# More than ordinary text averages, so a piece of this many characters for each token fills a sample.
CHARACTERS_PER_TOKEN = 8


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count`, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def take_samples(tokenizer: Any, documents: Sequence[str], count: int, length: int) -> list[list[int]]:
    """At most `count` samples of at most `length` tokens, from all over the text. None spans two documents."""
    opening = opening_tokens(tokenizer)  # the first token's key is unlike all others
    room, size = max(length - len(opening), 1), CHARACTERS_PER_TOKEN * length
    pieces = [(document, start) for document in documents for start in range(0, len(document), size)]
    if len(pieces) > count:  # only what is used is tokenised
        windows = [encode_text(tokenizer, text[start : start + size])[:room] for text, start in spread(pieces, count)]
    else:
        encoded = (encode_text(tokenizer, document) for document in documents)
        windows = [ids[start : start + room] for ids in encoded for start in range(0, len(ids), room)]
    samples = [opening + window for window in spread(windows, count) if window]
    if not samples:
        raise InvalidInput("The tokenizer finds no tokens in the text. Give a file with some text in it.")
    return samples


def batches(
    samples: Sequence[list[int]], batch_size: int, rope_switch: int | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Ids and masks, each [rows, tokens]. Padding is on the right, where it moves no position.

    Long RoPE picks its frequencies by a batch's longest row, so no batch spans `rope_switch`.
    """
    longest_first = sorted(samples, key=len, reverse=True)
    for _, group in groupby(longest_first, lambda sample: len(sample) > (rope_switch or 0)):
        rows = list(group)
        for start in range(0, len(rows), batch_size):
            yield right_padded(rows[start : start + batch_size])


def right_padded(rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Ids and their mask."""
    lengths = torch.tensor([len(row) for row in rows])
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return ids, torch.arange(ids.shape[1]) < lengths[:, None]
