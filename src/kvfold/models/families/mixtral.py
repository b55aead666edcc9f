"""Mixtral and Qwen2 with experts: Llama with a mixture of experts."""

from kvfold.models import layers
from kvfold.models.family import Family, stack

FAMILY = Family(stack(layers.pre_norm_layer(layers.attention, layers.mlp_or(layers.softmax_experts))))
