"""Kimi-Linear: the delta rule with a decay for each key channel, and latent attention with no RoPE."""

from kvfold.backends import operations as op
from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, stack


@part("recurrence")
def delta_attention(p: Builder, m: Module, x: Value) -> Value:
    forget = m.forget_gate
    p.weights.check(forget)
    inward = layers.projections(p, m, x)
    decays, betas, gates = (p.linear(each, x) for each in (forget.f_a_proj, m.b_proj, m.g_a_proj))
    mixed, betas = p.join(*inward), p.gate(op.SIGMOID, betas)
    decays = layers.decay(p, forget, p.linear(forget.f_b_proj, decays))
    q, k, v = p.convolve(m, m.conv1d, mixed, layers.ACTIVATIONS[m.activation]).chunks(3)
    recalled = p.delta(q, k, v, decays, betas, m.num_heads)
    return p.linear(m.o_proj, layers.gated_norm(p, m.o_norm, recalled, p.linear(m.g_b_proj, gates), m.head_dim))


def mixer(p: Builder, m: Module, x: Value) -> Value:
    return delta_attention(p, m, x) if hasattr(m, "conv1d") else layers.latent_attention(p, m, x, None)


layer = layers.pre_norm_layer(mixer, layers.mlp_or(layers.grouped_experts))
FAMILY = Family(stack(layer, tables=lambda p, m: [None] * len(m.layers)))
