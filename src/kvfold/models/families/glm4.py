"""GLM-4: RoPE on neighbouring channels, a joined MLP, and from its second version a norm after each half."""

from functools import partial

from kvfold.backends import operations as op
from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, stack

attention = partial(layers.attention, pairing=op.NEIGHBOURS)


@part("layer")
def layer(p: Builder, m: Module, x: Value) -> Value:
    x = p.add(x, p.norm(m.post_self_attn_layernorm, attention(p, m.self_attn, p.norm(m.input_layernorm, x))))
    return p.add(x, p.norm(m.post_mlp_layernorm, layers.joined_mlp(p, m.mlp, p.norm(m.post_attention_layernorm, x))))


FAMILY = Family(stack(layer))
FIRST_VERSION = Family(stack(layers.pre_norm_layer(attention, layers.joined_mlp)))
