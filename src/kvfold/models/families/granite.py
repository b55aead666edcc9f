"""Granite: Llama with multipliers on its embedding, on what each half of a layer adds, and on its logits."""

from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, embed, stack


@part("layer")
def layer(p: Builder, m: Module, x: Value) -> Value:
    x = p.add(x, layers.attention(p, m.self_attn, p.norm(m.input_layernorm, x)), m.residual_multiplier)
    return p.add(x, layers.mlp(p, m.mlp, p.norm(m.post_attention_layernorm, x)), m.residual_multiplier)


FAMILY = Family(
    stack(layer, start=lambda p, m: p.scale(embed(p, m), m.embedding_multiplier)),
    finish=lambda p, config, logits: p.scale(logits, 1 / config.logits_scaling),
)
