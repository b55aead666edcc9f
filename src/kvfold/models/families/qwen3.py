"""Qwen3, dense or with experts: Llama with a norm on each query and key."""

from kvfold.models import layers
from kvfold.models.family import Family, stack

FAMILY = Family(stack(layers.pre_norm_layer(layers.normed_attention, layers.mlp_or(layers.softmax_experts))))
