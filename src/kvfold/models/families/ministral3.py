"""Ministral 3: Llama, whose queries grow with the logarithm of their position."""

from torch import Tensor

from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, one_table, stack


def tables(p: Builder, m: Module) -> list[int | None]:
    """RoPE turns whole heads, so a second table can scale the queries as it turns them."""

    def for_queries(like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        rope = config.rope_parameters
        spans = (positions / rope["original_max_position_embeddings"]).floor()
        scales = (1 + rope["llama_4_scaling_beta"] * spans.log1p())[..., None]
        cos, sin = rotary(like, position_ids=positions)
        return cos * scales, sin * scales

    config, rotary, found = m.config, m.rotary_emb, one_table(p, m)
    p.add_table(for_queries)
    return found


@part("attention")
def attention(p: Builder, m: Module, x: Value) -> Value:
    q, k, v = layers.projections(p, m, x)
    return p.linear(m.o_proj, p.attend(m, p.turn(q, m.head_dim, table=1), p.turn(k, m.head_dim), v, m.head_dim))


FAMILY = Family(stack(layers.pre_norm_layer(attention, layers.mlp), tables))
