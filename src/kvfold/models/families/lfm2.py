"""LFM2: most layers mix tokens with a short convolution between two gates."""

from kvfold.backends import operations as op
from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, stack


@part("attention")
def attention(p: Builder, m: Module, x: Value) -> Value:
    q, k, v = layers.projections(p, m, x)
    q, k = p.head_norm(m.q_layernorm, q, m.head_dim), p.head_norm(m.k_layernorm, k, m.head_dim)
    return p.linear(m.out_proj, layers.turn_and_attend(p, m, q, k, v))


@part("recurrence")
def short_convolution(p: Builder, m: Module, x: Value) -> Value:
    before, after, x = p.linear(m.in_proj, x).chunks(3)
    return p.linear(m.out_proj, p.gate(op.IDENTITY, after, p.convolve(m, m.conv, p.gate(op.IDENTITY, before, x))))


@part()
def mlp(p: Builder, m: Module, x: Value) -> Value:
    return p.linear(m.w2, p.gate(op.SILU, p.linear(m.w1, x), p.linear(m.w3, x)))


@part("layer")
def layer(p: Builder, m: Module, x: Value) -> Value:
    y = p.norm(m.operator_norm, x)
    x = p.add(x, attention(p, m.self_attn, y) if m.is_attention_layer else short_convolution(p, m.conv, y))
    return p.add(x, mlp(p, m.feed_forward, p.norm(m.ffn_norm, x)))


FAMILY = Family(stack(layer, norm="embedding_norm"))
