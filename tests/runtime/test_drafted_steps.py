"""A step that checks drafts, against steps of one token each."""

import models
import pytest
import torch

import kvfold
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.hf.attaching.runner import Runner
from kvfold.runtime.feed import Drafting, Feed


@pytest.mark.parametrize(
    ("family", "dtype", "weights", "format", "start"),
    [
        ("llama", torch.float32, None, "exact", 9),
        ("llama", torch.bfloat16, None, "int8", 9),
        ("llama", torch.bfloat16, "int8", "int4", 740),  # from 768 tokens on, attention is split between tasks
        ("llama", torch.float32, "int4", "int2", 40),
        ("llama", torch.float16, None, "fp8_e4m3", 40),
        ("gemma3_text", torch.float32, None, "int8", 9),
        ("gemma3_text", torch.float32, "int8", "int4", 40),
        ("gemma4_text", torch.float32, None, "int8", 9),
        ("gpt_oss", torch.float32, None, "int4", 9),
        ("qwen3_next", torch.float32, "int4", "int8", 40),
        ("kimi_linear", torch.float32, None, "int8", 40),
        ("lfm2", torch.bfloat16, None, "int8", 40),
    ],
)
def test_it_gives_the_logits_of_single_steps_bit_for_bit(family, dtype, weights, format, start):
    model, ids = models.build(family).to(dtype), models.prompt(start + 70)[0].tolist()
    runner = Runner(kvfold.quantize_weights(model, weights) if weights else model, format, None)
    _, [single] = _, [drafted] = runner.run([Feed(Sequence(runner.settings), encode_ids(ids[:start]))], [start - 1])
    expected = {}
    for place in range(start, len(ids)):
        [expected[place]], [single] = runner.run([Feed(single, encode_ids([ids[place]]))], [0])
    for right, wrong in [(8, 0), (1, 1), (3, 4), (2, 0), (1, 7)] * 4:
        places, count = range(drafted.length, drafted.length + right), right + wrong
        feed = Feed(
            drafted, encode_ids(ids[places.start : places.stop] + [5] * wrong), None, Drafting(True, count - 1, True)
        )
        logits, [drafted, _] = runner.run([feed, feed], list(range(2 * count)))  # up to a whole step of drafts
        assert torch.equal(logits[:right], torch.stack([expected[place] for place in places]))
        drafted = drafted.crop(places.stop)
