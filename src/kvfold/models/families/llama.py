"""Llama, and the families that differ from it only in their sizes, biases and windows."""

from kvfold.models import layers
from kvfold.models.family import Family, stack

FAMILY = Family(stack(layers.pre_norm_layer(layers.attention, layers.mlp)))
