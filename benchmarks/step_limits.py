"""Two limits of a decoding step at 64 tokens: the time to read the weights, and a core that another process takes."""

import multiprocessing
import statistics

import numpy as np
import torch
from common import StepClock, in_turns, load, start, table
from transformers import AutoModelForCausalLM, Qwen2Config

import kvfold

WEIGHTS = ("bfloat16", "int8", "int4")
# The shape of Qwen2.5-1.5B.
LARGE = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "tie_word_embeddings": True}
LARGE |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936}


def large_model() -> torch.nn.Module:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen2Config(**LARGE), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    noise = 0.02 * torch.randn(1 << 20)  # repeated, since drawing all the weights takes a minute
    for weight in model.parameters():
        for part in weight.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.ndim == 1))
    return kvfold.attach(model.eval())


def with_weights(model: torch.nn.Module, weights: str) -> torch.nn.Module:
    return model if weights == "bfloat16" else kvfold.quantize_weights(model, weights)


def step_times(model: torch.nn.Module, cache: kvfold.Cache, steps: int) -> list[float]:
    ids, clock = torch.arange(100, 164)[None], StepClock()
    options = {"do_sample": False, "eos_token_id": None, "stopping_criteria": [clock]}
    model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, max_new_tokens=steps + 1, **options)
    assert cache.stats().runner == "native"
    return np.diff(clock.times).tolist()


def against_a_read(weights: str) -> list[str]:
    model = with_weights(large_model(), weights)
    size = sum({x.data_ptr(): x.nbytes for x in model.state_dict().values()}.values())
    cache, plain, steps, reads = kvfold.Cache(model, "int8"), torch.ones(size // 4), [], []
    for _ in range(5):
        steps += step_times(model, cache, 6)
        reads.append(in_turns({"read": plain.sum}, 3)["read"])
    step, read = statistics.median(steps), statistics.median(reads)
    return [weights, f"{size / 1e6:,.0f}", f"{step * 1e3:.1f}", f"{read * 1e3:.1f}", f"{read / step:.0%}"]


def spin() -> None:
    while True:
        pass


def beside_a_busy_process(weights: str) -> list[str]:
    model = with_weights(load(torch.bfloat16), weights)
    cache, alone, beside = kvfold.Cache(model, "int8"), [], []
    for _ in range(4):
        alone += step_times(model, cache, 32)
        other = multiprocessing.get_context("fork").Process(target=spin, daemon=True)
        other.start()
        beside += step_times(model, cache, 32)
        other.kill()
        other.join()
    quiet, busy = statistics.mean(alone), statistics.mean(beside)  # a median would hide the stalls
    return [weights, f"{quiet * 1e3:.1f}", f"{busy * 1e3:.1f}", f"{busy / quiet:.1f}"]


if __name__ == "__main__":
    start(__doc__)
    header = ["Weights", "Alone, ms", "Beside a busy process, ms", "Times as long"]
    table(header, list(map(beside_a_busy_process, WEIGHTS)))
    header = ["Weights", "MB", "A step, ms", "A plain read, ms", "Speed of a plain read"]
    table(header, list(map(against_a_read, WEIGHTS)))
