"""DeepSeek V3: latent attention, and experts that are chosen in groups."""

from kvfold.backends import operations as op
from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module
from kvfold.models.family import Family, stack


def attention(p: Builder, m: Module, x: Value) -> Value:
    return layers.latent_attention(p, m, x, op.NEIGHBOURS_INTO_HALVES if m.config.rope_interleave else op.HALVES)


FAMILY = Family(stack(layers.pre_norm_layer(attention, layers.mlp_or(layers.grouped_experts))))
