"""OLMo 2 and 3: a norm after each half and none before it, and one norm over all the heads of queries and keys."""

from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, stack, table_for_each_kind


@part("attention")
def attention(p: Builder, m: Module, x: Value) -> Value:
    q, k, v = layers.projections(p, m, x)
    return p.linear(m.o_proj, layers.turn_and_attend(p, m, p.norm(m.q_norm, q), p.norm(m.k_norm, k), v))


@part("layer")
def layer(p: Builder, m: Module, x: Value) -> Value:
    x = p.add(x, p.norm(m.post_attention_layernorm, attention(p, m.self_attn, x)))
    return p.add(x, p.norm(m.post_feedforward_layernorm, layers.mlp(p, m.mlp, x)))


FAMILY = Family(stack(layer, table_for_each_kind))
SECOND_VERSION = Family(stack(layer))
