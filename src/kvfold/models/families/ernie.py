"""ERNIE 4.5 and Helium: Llama with RoPE on neighbouring channels."""

from functools import partial

from kvfold.backends import operations as op
from kvfold.models import layers
from kvfold.models.family import Family, stack

FAMILY = Family(stack(layers.pre_norm_layer(partial(layers.attention, pairing=op.NEIGHBOURS), layers.mlp)))
