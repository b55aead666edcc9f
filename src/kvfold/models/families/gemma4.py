"""Gemma 4: late layers that share earlier ones' keys, an embedding for each layer, and experts beside the MLP."""

from kvfold.backends import operations as op
from kvfold.backends.operations import Value
from kvfold.models import layers
from kvfold.models.builder import Builder, Module, part
from kvfold.models.family import Family, capped, each_layer, embed, table_for_each_kind

Shared = dict[str, tuple[int, Value, Value]]  # for each kind of layer: the one that stored keys and values, and those


@part("attention")
def attention(p: Builder, m: Module, x: Value, shared: Shared) -> Value:
    q, width = p.linear(m.q_proj, x), m.head_dim
    if m.is_kv_shared_layer:
        layer, k, v = shared[m.layer_type]
    else:
        layer, k = m.layer_idx, p.linear(m.k_proj, x)
        v = p.head_norm(m.v_norm, k if m.v_proj is None else p.linear(m.v_proj, x), width)
        k = p.turn(p.head_norm(m.k_norm, k, width), width)
    q = p.turn(p.head_norm(m.q_norm, q, width), width)
    y = p.linear(m.o_proj, p.attend(m, q, k, v, width, layer=layer, appends=not m.is_kv_shared_layer))
    if m.store_full_length_kv:
        shared[m.layer_type] = layer, k, v
    return y


def mixture(p: Builder, m: Module, x: Value) -> Value:
    router = m.router
    for module in (router, router.norm):
        p.weights.check(module)
    with p.flattened():
        scale = p.weights.tensor(router, "scale")
        normed = p.emit(op.Normalise, x.width, x, x.width, scale, float(router.norm.variance_epsilon), 0.0)
        logits = p.linear(router.proj, p.scale(normed, router.scalar_root_size))
        scales = p.weights.tensor(router, "per_expert_scale")
        routes = p.emit(op.Route, 2 * m.config.top_k_experts, logits, expert_scales=scales)
        return layers.experts(p, m.experts, p.norm(m.pre_feedforward_layernorm_2, x), routes)


@part("layer")
def layer(p: Builder, m: Module, x: Value, own_input: Value | None, shared: Shared) -> Value:
    x = p.add(x, p.norm(m.post_attention_layernorm, attention(p, m.self_attn, p.norm(m.input_layernorm, x), shared)))
    y = layers.mlp(p, m.mlp, p.norm(m.pre_feedforward_layernorm, x))
    if m.enable_moe_block:
        y = p.add(p.norm(m.post_feedforward_layernorm_1, y), p.norm(m.post_feedforward_layernorm_2, mixture(p, m, x)))
    x = p.add(x, p.norm(m.post_feedforward_layernorm, y))
    if own_input is not None:
        y = p.gate(p.weights.activation(m.act_fn), p.linear(m.per_layer_input_gate, x), own_input)
        x = p.add(x, p.norm(m.post_per_layer_input_norm, p.linear(m.per_layer_projection, y)))
    return p.scale(x, weight=p.weights.tensor(m, "layer_scalar"))


def inputs_of_layers(p: Builder, m: Module, x: Value) -> list[Value]:
    count, width = m.config.num_hidden_layers, m.hidden_size_per_layer_input
    own = p.embed(m.embed_tokens_per_layer, "per_layer_inputs", count * width)
    projected = p.scale(p.linear(m.per_layer_model_projection, x), m.per_layer_model_projection_scale)
    both = p.add(p.norm(m.per_layer_projection_norm, projected, width), own)
    return p.scale(both, m.per_layer_input_scale).chunks(count)


def decoder(p: Builder, m: Module) -> Value:
    x, shared = embed(p, m), Shared()
    own = iter(inputs_of_layers(p, m, x) if m.hidden_size_per_layer_input else [])
    p.mark(x)
    for each in each_layer(p, m, table_for_each_kind):
        p.mark(x := layer(p, each, x, next(own, None), shared))
        if each.self_attn.is_kv_shared_layer or each.self_attn.store_full_length_kv:
            p.entangled.append(each.self_attn)
    return p.norm(m.norm, x)


FAMILY = Family(decoder, finish=capped, shared=("shared_kv_states",))
