"""KL from the float32 model when its weights are quantised, over 512 tokens of each of four kinds of text.

The peer is the gguf package's rounding of the same layers, multiplied in float32.
"""

import statistics
from typing import Any

import gguf
import torch
from common import MODEL, load, start, table, texts, token_ids

import kvfold

TOKENS = 512
PEERS = {"int8": gguf.GGMLQuantizationType.Q8_0, "int4": gguf.GGMLQuantizationType.Q4_0}


def rounded_by_gguf(model: Any, kind: gguf.GGMLQuantizationType) -> Any:
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            own = kind if ".layers." in name else PEERS["int8"]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), own), own)))
    return model


def main() -> None:
    name = start(__doc__, lambda parser: parser.add_argument("--model", default=MODEL)).model
    samples = [token_ids(text, TOKENS) for text in texts().values()]

    def predictions(model: Any) -> list[torch.Tensor]:
        return [model(ids, cache=kvfold.Cache(model, "exact")).logits[0].log_softmax(-1) for ids in samples]

    def kl(model: Any) -> str:
        pairs = zip(exact, predictions(model), strict=True)
        return f"{statistics.mean(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs):.4f}"

    exact, rows = predictions(load(torch.float32, name=name)), []
    for format, kind in PEERS.items():
        ours = kvfold.quantize_weights(load(torch.float32, name=name), format)
        megabytes = sum({x.data_ptr(): x.nbytes for x in ours.state_dict().values()}.values()) / 1e6
        rows.append([format, f"{megabytes:.0f}", kl(ours), kl(rounded_by_gguf(load(torch.float32, name=name), kind))])
    table(["Weights", "MB", "KL", "KL of gguf's rounding"], rows)


if __name__ == "__main__":
    main()
