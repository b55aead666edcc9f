"""LFM2: most layers mix tokens with a short convolution between two gates."""

from torch.nn.functional import silu

from kvfold.backends import operations as op
from kvfold.backends.operations import Gating, Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, Unknown, part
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


@part()
def mixture(p: Builder, m: Module, x: Value) -> Value:
    if m.experts.act_fn is not silu:
        raise Unknown(m.experts, "has another activation than SiLU")
    options = {"normalises": bool(m.gate.norm_topk_prob), "scale": float(m.gate.routed_scaling_factor)}
    bias = p.weights.tensor(m, "expert_bias") if m.gate.use_expert_bias else None
    routes = layers.route(p, m.gate, x, is_sigmoid=True, bias=bias, **options)
    return layers.experts(p, m.experts, x, routes, Gating(op.SILU))


@part("layer")
def layer(p: Builder, m: Module, x: Value) -> Value:
    y = p.norm(m.operator_norm, x)
    x = p.add(x, attention(p, m.self_attn, y) if m.is_attention_layer else short_convolution(p, m.conv, y))
    feed_forward = mixture if hasattr(m.feed_forward, "experts") else mlp
    return p.add(x, feed_forward(p, m.feed_forward, p.norm(m.ffn_norm, x)))


FAMILY = Family(stack(layer, norm="embedding_norm"))
