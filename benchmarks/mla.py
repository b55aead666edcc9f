"""One attention layer's decode step at DeepSeek-V2-Lite's geometry, with random weights, against transformers.

The time is a whole forward pass of a one-layer model with almost no MLP, so it includes the projections.
"""

import copy
from typing import Any

import torch
import transformers
from common import in_turns, start, table

import kvfold

GEOMETRY = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
# As little as possible around the attention, so that a whole forward pass can stand for it.
SHELL = {"num_hidden_layers": 1, "first_k_dense_replace": 1, "intermediate_size": 8, "vocab_size": 8}


def configure(parser: Any) -> None:
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])


def measure(dtype: torch.dtype, tokens: int) -> list[list[str]]:
    config = transformers.AutoConfig.for_model("deepseek_v2", max_position_embeddings=2 * tokens, **GEOMETRY, **SHELL)
    stock = transformers.AutoModel.from_config(config, dtype=dtype).eval()
    model, ids = kvfold.attach(copy.deepcopy(stock)), torch.randint(8, (1, tokens))
    dense = transformers.DynamicCache(config=config)
    dense.update(torch.randn(1, 1, tokens, 512, dtype=dtype), torch.randn(1, 1, tokens, 64, dtype=dtype), 0)
    stock_bytes, rows = dense.layers[0].keys.nbytes + dense.layers[0].values.nbytes, []
    caches = {format: kvfold.Cache(model, format) for format in ("exact", "int8", "int4")}
    steps = {"transformers": lambda: stock(ids[:, :1], cache=dense)}
    for format, cache in caches.items():
        model(ids, cache=cache)
        steps[format] = lambda cache=cache: model(ids[:, :1], cache=cache)
    sizes = {"transformers": stock_bytes} | {format: cache.nbytes for format, cache in caches.items()}
    seconds = in_turns(steps, rounds=3, repeats=3)
    for name, taken in seconds.items():
        ratios = seconds["transformers"] / taken, stock_bytes / sizes[name]
        rows.append([str(dtype), name, f"{1e3 * taken:.2f}", *(f"{ratio:.2f}" for ratio in ratios)])
    return rows


def main() -> None:
    options = start(__doc__, configure)
    rows = [row for dtype in options.dtypes for row in measure(getattr(torch, dtype), options.tokens)]
    table(["Model", "Cache", "ms a step", "Times as fast", "Times smaller"], rows)


if __name__ == "__main__":
    main()
