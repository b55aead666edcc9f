"""gpt-oss: a sink for each head, and experts with biases and a clamped activation."""

import torch
from torch import Tensor

from kvfold.backends import operations as op
from kvfold.backends.operations import Gating, Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, one_table, stack


def tables(p: Builder, m: Module) -> list[int | None]:
    """Its own hold each angle once. Its attention takes them so, and `Turn` takes them twice."""

    def doubled(like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = rotary(like, positions)
        return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)

    rotary, found = m.rotary_emb, one_table(p, m)
    p.add_table(doubled)
    return found


@part("attention")
def attention(p: Builder, m: Module, x: Value) -> Value:
    q, k, v = layers.projections(p, m, x)
    q, k = p.turn(q, m.head_dim, table=1), p.turn(k, m.head_dim, table=1)
    return p.linear(m.o_proj, p.attend(m, q, k, v, m.head_dim, sinks=p.weights.tensor(m, "sinks")))


@part(returns_pair=True)
def mixture(p: Builder, m: Module, x: Value) -> Value:
    gating = Gating(op.CLAMPED, float(m.experts.alpha), float(m.experts.limit))
    return layers.experts(p, m.experts, x, layers.route(p, m.router, x), gating)


FAMILY = Family(stack(layers.pre_norm_layer(attention, mixture), tables))
