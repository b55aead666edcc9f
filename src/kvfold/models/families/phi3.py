"""Phi-3 and Phi-4: Llama with its inward matrices joined."""

from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, stack


@part("attention")
def attention(p: Builder, m: Module, x: Value) -> Value:
    joined, narrow = p.linear(m.qkv_proj, x), m.num_key_value_heads * m.head_dim
    q, k, v = joined.split(joined.width - 2 * narrow, narrow, narrow)
    return p.linear(m.o_proj, layers.turn_and_attend(p, m, q, k, v))


@part("layer")
def layer(p: Builder, m: Module, x: Value) -> Value:
    for dropout in (m.resid_attn_dropout, m.resid_mlp_dropout):
        p.weights.check(dropout)
    x = p.add(x, attention(p, m.self_attn, p.norm(m.input_layernorm, x)))
    return p.add(x, layers.joined_mlp(p, m.mlp, p.norm(m.post_attention_layernorm, x)))


FAMILY = Family(stack(layer))
