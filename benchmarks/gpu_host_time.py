"""The host's time for a decoding step on the triton backend, with the kernels stubbed out, against DynamicCache.

It needs no GPU. The model has an 8B model's layers and heads but few channels, so nearly all of the time is Python's.
"""

import copy
import os
from functools import partial

os.environ["TRITON_INTERPRET"] = "1"

import torch
import transformers as hf
from common import in_turns, start, table

import kvfold
from kvfold.backends.triton import launch


def configure(parser):
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--formats", nargs="+", default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=64)
    parser.set_defaults(threads=1)


def main() -> None:
    options = start(__doc__, configure)
    torch.set_flush_denormal(True)  # attention's output is left as it was allocated
    launch.start = lambda *_: None
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 2}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    stock = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=options.layers, **sizes, **heads)).eval()
    attached, rows = kvfold.attach(copy.deepcopy(stock)), []
    for batch in options.batches:
        caches = {name: kvfold.Cache(attached, name, backend="triton") for name in options.formats}
        models = {"DynamicCache": partial(stock, cache=(dynamic := hf.DynamicCache()))}
        models |= {name: partial(attached, cache=cache) for name, cache in caches.items()}
        for model in models.values():
            model(torch.ones(batch, 20, dtype=torch.long))
        steps = {name: partial(model, torch.ones(batch, 1, dtype=torch.long)) for name, model in models.items()}

        def dynamic_step(step=steps["DynamicCache"], cache=dynamic):
            step()
            if cache.get_seq_length() > 27:  # on a GPU, its copies and its attention would not be the host's work
                cache.crop(-8)

        times = in_turns(steps | {"DynamicCache": dynamic_step}, options.rounds)
        rows += [[str(batch), name, f"{1e3 * x:.1f}", f"{x / times['DynamicCache']:.2f}"] for name, x in times.items()]
    table(["Batch", "Cache", "Host ms", "This / DynamicCache"], rows)


if __name__ == "__main__":
    main()
