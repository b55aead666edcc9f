"""Every kind of cache."""

import torch
from models import pair, prompt

import kvfold
from kvfold.cache.projection import LayerProjection
from kvfold.policies import POLICIES
from kvfold.storage.projections import serialise_projections

CASES = {
    **{name: ("llama", {"format": name}) for name in ("exact", "int8", "int4", "fp8_e4m3", "fp8_e5m2")},
    **{name: ("llama", {"evict": policy(0.5)}) for name, policy in POLICIES.items()},
    "pair": ("llama", {"format": ("int8", "int2")}),
    "scales": ("llama", {"format": "fp8_e4m3", "scales": {0: (0.002, 0.1), 1: (torch.tensor([0.1, 0.2]), 0.3)}}),
    "budget": ("llama", {"format": "int4", "evict": kvfold.H2O(budget=50, adaptive=True)}),
    "think": ("llama", {"prune": kvfold.ThinK(0.4), "evict": kvfold.SnapKV(0.3)}),
    "latent": ("llama", {"latent": True}),
    "window": ("gemma3_text", {"format": "int4"}),
    "shared_layers": ("gemma4_text", {}),
    "mla": ("deepseek_v3", {"format": "int4"}),
    "hybrid": ("qwen3_5_text", {}),
    "kimi": ("kimi_linear", {"evict": kvfold.KeyDiff(0.5)}),
}


def case(name, folder):
    """The model and the cache's options."""
    family, options = CASES[name]
    if "latent" in options:
        basis = torch.eye(16).flip(0).repeat(2, 1, 1)
        projection = LayerProjection(basis, basis, 10, basis[..., :12], basis[:, :12])
        (folder / "latent.safetensors").write_bytes(serialise_projections({0: projection, 1: projection}))
        options = {"latent": folder / "latent.safetensors"}
    return pair(family)[1], options


def filled(model, tokens=150, **options):
    return kvfold.prefill(model, prompt(tokens), kvfold.Cache(model, **options), chunk_size=100)


@torch.no_grad()
def continuation(model, cache):
    """The logits of two single steps, a question and another step, on a fork."""
    cache, rows = cache.fork(), max(cache.batch_size, 1)
    pieces = prompt(8, rows, seed=9).split([1, 1, 5, 1], 1)
    return torch.cat([model(piece, cache=cache).logits for piece in pieces], 1)
