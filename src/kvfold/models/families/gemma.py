"""Gemma 1 to 3: norms that add 1 to their weights, and from the second version a norm after each half."""

from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, capped, stack, table_for_each_kind


def capped_attention(p: Builder, m: Module, x: Value) -> Value:
    return layers.attention(p, m, x, softcap=float(getattr(m, "attn_logit_softcapping", None) or 0))


def sandwich(attention: layers.Part) -> layers.Part:
    @part("layer")
    def layer(p: Builder, m: Module, x: Value) -> Value:
        x = p.add(x, p.norm(m.post_attention_layernorm, attention(p, m.self_attn, p.norm(m.input_layernorm, x))))
        y = layers.mlp(p, m.mlp, p.norm(m.pre_feedforward_layernorm, x))
        return p.add(x, p.norm(m.post_feedforward_layernorm, y))

    return layer


FIRST_VERSION = Family(stack(layers.pre_norm_layer(layers.attention, layers.mlp)), 1.0)
SECOND_VERSION = Family(stack(sandwich(capped_attention)), 1.0, capped)
FAMILY = Family(stack(sandwich(layers.normed_attention), table_for_each_kind), 1.0, capped)
