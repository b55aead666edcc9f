"""GLM-4.5 and its like: Llama's attention, perhaps with Qwen3's norms, and DeepSeek V3's experts."""

from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module
from kvfold.models.family import Family, stack


def attention(p: Builder, m: Module, x: Value) -> Value:
    return (layers.normed_attention if getattr(m, "use_qk_norm", hasattr(m, "q_norm")) else layers.attention)(p, m, x)


FAMILY = Family(stack(layers.pre_norm_layer(attention, layers.mlp_or(layers.grouped_experts))))
