"""The parts that many families share. In each, `p` is the builder and `m` is the module."""

from collections.abc import Callable
from typing import Any

from kvfold.backends import operations as op
from kvfold.backends.matrices import Matrix
from kvfold.backends.operations import Gating, Value
from kvfold.models.builder import Builder, Module, part

Part = Callable[..., Value]

ACTIVATIONS = {"silu": op.SILU, "swish": op.SILU, "sigmoid": op.SIGMOID}


def projections(p: Builder, m: Module, x: Value) -> list[Value]:
    """Queries, keys and values."""
    return [p.linear(each, x) for each in (m.q_proj, m.k_proj, m.v_proj)]


def turn_and_attend(
    p: Builder, m: Module, q: Value, k: Value, v: Value, pairing: int = op.HALVES, **options: Any
) -> Value:
    return p.attend(m, p.turn(q, m.head_dim, pairing), p.turn(k, m.head_dim, pairing), v, m.head_dim, **options)


@part("attention")
def attention(p: Builder, m: Module, x: Value, **options: Any) -> Value:
    q, k, v = projections(p, m, x)
    return p.linear(m.o_proj, turn_and_attend(p, m, q, k, v, **options))


@part("attention")
def normed_attention(p: Builder, m: Module, x: Value) -> Value:
    """With a norm on each head's query and key."""
    q, k, v = projections(p, m, x)
    q, k = p.head_norm(m.q_norm, q, m.head_dim), p.head_norm(m.k_norm, k, m.head_dim)
    return p.linear(m.o_proj, turn_and_attend(p, m, q, k, v))


@part("attention")
def latent_attention(p: Builder, m: Module, x: Value, pairing: int | None) -> Value:
    """Multi-head latent attention, with the up-projection absorbed into the queries and the output."""
    q, compressed = p.linear(m.q_proj or m.q_a_proj, x), p.linear(m.kv_a_proj_with_mqa, x)
    if m.q_proj is None:
        q = p.linear(m.q_b_proj, p.norm(m.q_a_layernorm, q))
    plain, turned, rank, heads = m.qk_nope_head_dim, m.qk_rope_head_dim, m.kv_lora_rank, m.num_heads
    latent, key = compressed.split(rank, turned)
    latent = p.norm(m.kv_a_layernorm, latent)
    if pairing is not None:
        q, key = p.turn(q, plain + turned, pairing, plain), p.turn(key, turned, pairing)
    up = p.float_weight(m.kv_b_proj), heads, plain + m.v_head_dim, rank
    q = p.emit(op.Absorb, heads * (rank + turned), q, *up, 0, plain, True)
    mixed = p.attend(m, q, key, latent, rank + turned, is_latent=True)
    return p.linear(m.o_proj, p.emit(op.Absorb, heads * m.v_head_dim, mixed, *up, plain, m.v_head_dim, False))


@part()
def mlp(p: Builder, m: Module, x: Value) -> Value:
    gates, values = p.linear(m.gate_proj, x), p.linear(m.up_proj, x)
    return p.linear(m.down_proj, p.gate(p.weights.activation(m.act_fn), gates, values))


@part()
def joined_mlp(p: Builder, m: Module, x: Value) -> Value:
    gates, values = p.linear(m.gate_up_proj, x).chunks(2)
    return p.linear(m.down_proj, p.gate(p.weights.activation(m.activation_fn), gates, values))


def route(p: Builder, m: Module, x: Value, **options: Any) -> Value:
    """For a router that holds its own weight. The `options` are fields of `Route`."""
    p.weights.check(m)
    weight, bias = p.weights.tensor(m, "weight"), p.weights.tensor(m, "bias") if hasattr(m, "bias") else None
    logits = p.product(Matrix(weight, bias, 0, weight.shape[0], weight.shape[1]), x)
    return p.emit(op.Route, 2 * m.top_k, logits, **options)


def experts(p: Builder, m: Module, x: Value, routes: Value, gating: Gating | None = None) -> Value:
    matrices, gating = p.weights.experts(m), gating or Gating(p.weights.activation(m.act_fn))
    if matrices is not None:
        return p.emit(op.Experts, x.width, x, routes, matrices[0][0].outputs, gating, tuple(matrices))
    names = "gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"
    tensors = [p.weights.tensor(m, name) for name in names]
    return p.emit(op.ColumnExperts, x.width, x, routes, tensors[2].shape[1], gating, m.num_experts, *tensors)


@part()
def softmax_experts(p: Builder, m: Module, x: Value) -> Value:
    """Perhaps beside a shared expert with a gate of its own."""
    y = experts(p, m.experts, x, route(p, m.gate, x, normalises=bool(getattr(m.gate, "norm_topk_prob", True))))
    if not hasattr(m, "shared_expert"):
        return y
    with p.flattened():
        shared = mlp(p, m.shared_expert, x)
        return p.add(y, p.gate(op.SIGMOID, p.linear(m.shared_expert_gate, x), shared))


@part()
def grouped_experts(p: Builder, m: Module, x: Value) -> Value:
    """DeepSeek V3's: sigmoid scores, a choice within the best groups, and shared experts."""
    gate = m.gate
    options = {"normalises": bool(gate.norm_topk_prob), "scale": float(gate.routed_scaling_factor)}
    groups = {"groups": gate.num_group, "chosen_groups": gate.topk_group}
    routes = route(
        p, gate, x, is_sigmoid=True, bias=p.weights.tensor(gate, "e_score_correction_bias"), **options, **groups
    )
    return p.add(experts(p, m.experts, x, routes), mlp(p, m.shared_experts, x))


def mlp_or(mixture: Part) -> Part:
    """For a family in which only some layers have experts."""
    return lambda p, m, x: (mixture if hasattr(m, "experts") else mlp)(p, m, x)


def gated_norm(p: Builder, m: Module, x: Value, gates: Value, width: int) -> Value:
    return p.gate(ACTIVATIONS[m.activation], gates, p.head_norm(m, x, width, offset=0.0))


def decay(p: Builder, m: Module, x: Value) -> Value:
    log_rates = p.weights.tensor(m, "A_log")
    return p.emit(op.Decay, x.width, x, log_rates.numel(), log_rates, p.weights.tensor(m, "dt_bias"))


def pre_norm_layer(mixer: Part, feed_forward: Part) -> Part:
    """The usual layer: each half reads a norm of its input, and adds to it."""

    @part("layer")
    def layer(p: Builder, m: Module, x: Value) -> Value:
        mixing = m.self_attn if hasattr(m, "self_attn") else m.linear_attn
        x = p.add(x, mixer(p, mixing, p.norm(m.input_layernorm, x)))
        return p.add(x, feed_forward(p, m.mlp, p.norm(m.post_attention_layernorm, x)))

    return layer
