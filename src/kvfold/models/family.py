"""A family says what a model does around its layers. Most only name a layer, and take the rest as Llama has it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kvfold.backends import operations as op
from kvfold.backends.operations import Gating, Value
from kvfold.models.builder import Builder, Module
from kvfold.models.layers import Part

# The RoPE table of each layer.
Tables = Callable[[Builder, Module], list[int | None]]


def one_table(p: Builder, m: Module) -> list[int | None]:
    rotary = m.rotary_emb
    return [p.add_table(lambda like, positions: rotary(like, position_ids=positions))] * len(m.layers)


def table_for_each_kind(p: Builder, m: Module) -> list[int | None]:
    """Layers with a sliding window turn at other rates than those without."""

    def add(kind: str) -> int:
        return p.add_table(lambda like, positions: rotary(like, positions, kind))

    rotary, kinds = m.rotary_emb, m.config.layer_types
    tables = {kind: add(kind) for kind in dict.fromkeys(kinds)}
    return [tables[kind] for kind in kinds]


def embed(p: Builder, m: Module) -> Value:
    return p.embed(m.embed_tokens, "inputs_embeds", m.config.hidden_size)


def each_layer(p: Builder, m: Module, tables: Tables) -> Iterator[Module]:
    """The decoder's layers, with the builder set up for each."""
    for index, (layer, table) in enumerate(zip(m.layers[: m.config.num_hidden_layers], tables(p, m), strict=False)):
        p.layer, p.table = index, table
        yield layer
    p.layer = p.table = None


def stack(
    layer: Part, tables: Tables = one_table, start: Callable[[Builder, Module], Value] = embed, norm: str = "norm"
) -> Callable[[Builder, Module], Value]:
    """A decoder that is an embedding, layers that each take the last one's output, and a norm."""

    def decoder(p: Builder, m: Module) -> Value:
        p.mark(x := start(p, m))
        for each in each_layer(p, m, tables):
            p.mark(x := layer(p, each, x))
        return p.norm(getattr(m, norm), x)

    return decoder


def capped(p: Builder, config: Any, logits: Value) -> Value:
    limit = config.final_logit_softcapping
    return logits if limit is None else p.gate(Gating(op.CAPPED, limit=float(limit)), logits)


class Family(NamedTuple):
    # From token ids to the last hidden state. It marks the input of each layer, and the output of the last.
    decoder: Callable[[Builder, Module], Value]
    norm_offset: float = 0.0  # what its norms add to their weights
    finish: Callable[[Builder, Any, Value], Value] = lambda p, config, logits: logits
    shared: tuple[str, ...] = ()  # keywords under which its layers pass each other a dictionary
