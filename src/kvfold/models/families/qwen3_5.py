"""Qwen3.5 and Qwen3-Next: three layers in four run the gated delta rule, and attention has a gate on its output."""

from torch import Tensor

from kvfold.backends import operations as op
from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, stack


def tables(p: Builder, m: Module) -> list[int | None]:
    """With images, positions have three axes. A fourth, before them, is for masks."""

    def table(like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = rotary(like, positions[-3:] if positions.ndim == 3 else positions)
        return cos, sin

    rotary = m.rotary_emb
    return [p.add_table(table)] * len(m.layers)


@part("attention")
def attention(p: Builder, m: Module, x: Value) -> Value:
    joined, k, v = layers.projections(p, m, x)
    heads = joined.chunks(joined.width // m.head_dim)
    q, k = p.head_norm(m.q_norm, p.join(*heads[::2]), m.head_dim), p.head_norm(m.k_norm, k, m.head_dim)
    gates = p.join(*heads[1::2])
    return p.linear(m.o_proj, p.gate(op.SIGMOID, gates, layers.turn_and_attend(p, m, q, k, v)))


def interleaved_inputs(p: Builder, m: Module, x: Value) -> list[Value]:
    """Qwen3-Next's two matrices hold everything of one key head together."""
    wide, narrow, group = p.linear(m.in_proj_qkvz, x), p.linear(m.in_proj_ba, x), m.value_dim // m.num_k_heads
    heads = [each.split(m.head_k_dim, m.head_k_dim, group, group) for each in wide.chunks(m.num_k_heads)]
    (q, k, v, z), rates = zip(*heads, strict=True), narrow.chunks(2 * m.num_k_heads)
    return [p.join(*q, *k, *v), p.join(*z), p.join(*rates[::2]), p.join(*rates[1::2])]


@part("recurrence")
def delta_net(p: Builder, m: Module, x: Value) -> Value:
    if hasattr(m, "in_proj_qkvz"):
        mixed, gates, betas, decays = interleaved_inputs(p, m, x)
    else:
        mixed, gates, betas, decays = (p.linear(y, x) for y in (m.in_proj_qkv, m.in_proj_z, m.in_proj_b, m.in_proj_a))
    betas, decays = p.gate(op.SIGMOID, betas), layers.decay(p, m, decays)
    q, k, v = p.convolve(m, m.conv1d, mixed, layers.ACTIVATIONS[m.activation]).split(m.key_dim, m.key_dim, m.value_dim)
    recalled = p.delta(q, k, v, decays, betas, m.num_k_heads)
    return p.linear(m.out_proj, layers.gated_norm(p, m.norm, recalled, gates, m.head_v_dim))


def mixer(p: Builder, m: Module, x: Value) -> Value:
    return (delta_net if hasattr(m, "conv1d") else attention)(p, m, x)


FAMILY = Family(stack(layers.pre_norm_layer(mixer, layers.mlp_or(layers.softmax_experts)), tables), 1.0)
