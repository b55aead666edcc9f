"""Every model family in every generation mode gives the logits of eager attention."""

import pytest
import torch
from models import FAMILIES, assert_close, assert_same, build, generate, logits, pair, prompt
from oracle import FORMATS, relative_error

import kvfold

pytestmark = pytest.mark.parametrize("family", FAMILIES)


def left_padded(*lengths):
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return prompt(max(lengths), len(lengths)) * mask, mask


def case(mode):
    """The prompt, its mask, and the options of generate()."""
    if "padded" in mode:
        ids, mask = left_padded(70, 3, 31)
    else:
        ids, mask = prompt(10).repeat(1, 7), torch.ones(1, 70, dtype=torch.long)
    options = {
        "beams": {"num_beams": 3},
        "sampled": {"do_sample": True, "num_return_sequences": 2},
        "chunked": {"prefill_chunk_size": 23},
        "lookup": {"prompt_lookup_num_tokens": 4},
        "assistant": {"assistant_model": pair("llama")[0]},
    }
    return ids, mask, {name: value for word in mode.split() for name, value in options.get(word, {}).items()}


MODES = [
    "greedy",
    "sampled",
    "padded",
    "beams",
    "padded beams",
    "chunked",
    "padded chunked",
    "lookup",
    "assistant",
    "warm",
    "warm beams",
    "warm sampled",
    "warm padded",
    "warm lookup",
    "warm chunked",
]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.thinned(3)
def test_exact_matches_eager(family, mode, backend):
    stock, model = pair(family)
    ids, mask, options = case(mode)
    cache = kvfold.Cache(model, "exact", backend=backend)
    if "warm" in mode:
        kvfold.prefill(model, ids[:, :50], cache, attention_mask=mask[:, :50], chunk_size=16)
    plain = {
        name: value for name, value in options.items() if name in ("num_beams", "do_sample", "num_return_sequences")
    }
    assert_same(generate(model, ids, cache, mask, **options), generate(stock, ids, None, mask, **plain))
    assert cache.get_seq_length() == 75


@pytest.mark.parametrize("format", FORMATS[1:])
def test_compressed_first_prefill_is_exact_and_later_steps_are_close(family, format):
    stock, model = pair(family)
    ids, cache = prompt(150), kvfold.Cache(model, format)
    expected = logits(stock, ids)
    assert_close(logits(model, ids[:, :140], cache), expected[:, :140], 2e-4)
    steps = torch.cat([logits(model, token, cache) for token in ids[:, 140:].split(1, 1)], 1)
    assert 0 < relative_error(steps, expected[:, 140:]) < (0.06 if format == "int8" else 0.6)


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("mode", ["padded beams", "padded chunked", "lookup"])
@pytest.mark.thinned(3)
def test_backends_agree_when_compressed(family, format, mode):
    model, (ids, mask, options) = pair(family)[1], case(mode)
    caches = [kvfold.Cache(model, format, backend=backend) for backend in ("cpu", "torch")]
    native, reference = (generate(model, ids, cache, mask, new=3, **options)[1] for cache in caches)
    assert relative_error(native, reference) < 0.03
    assert caches[0].nbytes == caches[1].nbytes


def test_a_later_turn_with_padding_equals_each_row_alone(family):
    stock, model = pair(family)
    cache, (ids, mask), (turn, turn_mask) = kvfold.Cache(model, "exact"), left_padded(20, 9), left_padded(2, 7)
    first, _ = generate(model, ids, cache, mask)
    ids, mask = torch.cat([first, turn], 1), torch.cat([mask, torch.ones(2, 6, dtype=torch.long), turn_mask], 1)
    _, actual = generate(model, ids, cache, mask)
    for row in range(2):
        assert_close(actual[:, row], generate(stock, ids[row][mask[row] == 1][None])[1][:, 0])


def test_right_padding(family):
    stock, model = pair(family)
    ids, mask = (x.flip(1) for x in left_padded(20, 9))
    actual = logits(model, ids, kvfold.Cache(model), attention_mask=mask)
    assert_close(actual[mask == 1], logits(stock, ids, attention_mask=mask)[mask == 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_accurate_as_stock(family, dtype):
    ids, model = prompt(90), build(family).to(dtype)
    expected, stock = logits(pair(family)[0], ids), logits(model, ids)
    cache = kvfold.Cache(kvfold.attach(model), "exact")
    actual = torch.cat([logits(model, part, cache) for part in ids.split([70, 19, 1], 1)], 1)
    assert actual.dtype == dtype
    assert relative_error(actual, expected) < 2 * relative_error(stock, expected)


@pytest.mark.parametrize("mode", ["greedy", "padded", "lookup", "chunked"])
@pytest.mark.thinned(2)
def test_an_attached_model_still_takes_stock_caches_and_none(family, mode):
    stock, (ids, mask, options) = pair(family)[0], case(mode)
    model = kvfold.attach(build(family, "eager" if family in ("gpt_oss", "gemma2") else "sdpa"))
    assert_same(generate(model, ids, None, mask, **options), generate(stock, ids, None, mask))
    uncached = {"attention_mask": mask, "use_cache": False, "logits_to_keep": 3}
    assert_close(logits(model, ids, **uncached), logits(stock, ids, **uncached))
