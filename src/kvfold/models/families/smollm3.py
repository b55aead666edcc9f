"""SmolLM3: Llama, in which every fourth layer has no RoPE."""

from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, stack


@part("attention")
def attention(p: Builder, m: Module, x: Value) -> Value:
    q, k, v = layers.projections(p, m, x)
    mixed = layers.turn_and_attend(p, m, q, k, v) if m.use_rope else p.attend(m, q, k, v, m.head_dim)
    return p.linear(m.o_proj, mixed)


FAMILY = Family(stack(layers.pre_norm_layer(attention, layers.mlp)))
