"""Undoes what llama.cpp's converter did to a model's weights: their names, their order, and what it folded in."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvfold.models.files.blocks import Blocks
from kvfold.models.files.stored import Stored, gate_and_up

Shape = tuple[int, ...]

# For each name in the file, those that transformers' models have for it.
_ALIASES = {
    "token_embd": "model.embed_tokens",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "output_norm": "model.norm",
    "token_embd_norm": "model.embedding_norm",
    "output": "lm_head",
    # Norms
    "attn_norm": "input_layernorm operator_norm",
    "post_attention_norm": "post_attention_layernorm post_self_attn_layernorm",
    "ffn_norm": "pre_feedforward_layernorm ffn_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm": "post_feedforward_layernorm post_mlp_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    # Attention
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj linear_attn.in_proj_qkv",
    "attn_output": "self_attn.o_proj self_attn.out_proj",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    # The delta rule and short convolutions
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b self_attn.b_proj",
    "ssm_a": "linear_attn.A_log self_attn.forget_gate.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias self_attn.forget_gate.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d self_attn.conv1d",
    "ssm_norm": "linear_attn.norm self_attn.o_norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_f_a": "self_attn.forget_gate.f_a_proj",
    "ssm_f_b": "self_attn.forget_gate.f_b_proj",
    "ssm_g_a": "self_attn.g_a_proj",
    "ssm_g_b": "self_attn.g_b_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    # MLPs and experts
    "ffn_gate": "mlp.gate_proj feed_forward.w1",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj feed_forward.w3",
    "ffn_down": "mlp.down_proj feed_forward.w2",
    "ffn_gate_inp": "mlp.gate mlp.router router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj experts.gate_up_proj",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj mlp.shared_experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    # Gemma 4's input for each layer
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_NAMES = {ours: theirs for theirs, aliases in _ALIASES.items() for ours in aliases.split()}
# Some files hold these one after another, in one tensor.
_MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_INTERLEAVED = {
    "attn_qkv": ("ssm_in", (0, 1, 2)),
    "attn_gate": ("ssm_in", (3,)),
    "ssm_beta": ("ssm_ba", (0,)),
    "ssm_alpha": ("ssm_ba", (1,)),
}
_PAIRED_ROPE = ("llama", "mistral3", "granite", "smollm3")
_ONE_IN_NORMS = ("gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")
_TILED_VALUE_HEADS = ("qwen35", "qwen35moe")
# The config has RoPE's, a layer that shares another's keys may keep its own weights, and scales are for an FP8 cache.
_SPARE = re.compile(r"rope_\w+\.weight|blk\.\d+\.(attn_(k|v|k_norm)\.weight|.*[kv]_scale)")


def original_weights(
    tensors: Mapping[str, Blocks], architecture: str, config: Any, shapes: Mapping[str, Shape]
) -> dict[str, Stored]:
    """The weights of a transformers model with those `shapes`. Raises ValueError if the file has others."""
    names = {key: _name_in_file(key, tensors, architecture) for key in shapes}
    file = _Converted(tensors, architecture, config, {names[key]: shape for key, shape in shapes.items()})
    weights = {key: file.restored(name) for key, name in names.items() if name != "output.weight" or name in tensors}
    for name in sorted(tensors.keys() - file.used):
        layer = re.match(r"blk\.(\d+)\.", name)
        if not (_SPARE.fullmatch(name) or (layer and int(layer[1]) >= config.num_hidden_layers)):
            raise ValueError(f"it has a tensor {name!r:.80} that a {config.model_type} model has no use for")
    return weights


def _name_in_file(key: str, tensors: Mapping[str, Blocks], architecture: str) -> str:
    found = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", key)
    assert found
    layer, name = f"blk.{found[1]}." if found[1] else "", _NAMES.get(found[2], found[2])
    if found[2] == "post_attention_layernorm" and (architecture == "glm4" or f"{layer}{name}.weight" not in tensors):
        name = "ffn_norm"  # it comes before the MLP
    return layer + name + (found[3] or "")


class _Converted:
    """Its `shapes` are those that the model wants, by the names in the file."""

    def __init__(self, tensors: Mapping[str, Blocks], architecture: str, config: Any, shapes: dict[str, Shape]) -> None:
        self.tensors, self.architecture, self.config, self.shapes = tensors, architecture, config, shapes
        self.used = set[str]()

    def restored(self, name: str) -> Stored:
        shape, kind = self.shapes[name], re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
        if kind in ("ffn_gate_up_exps", "ffn_down_exps") and self.architecture == "gpt-oss":
            return self._gpt_oss_experts(name, kind, shape)
        if kind == "ffn_gate_up_exps":
            return gate_and_up(*self._halves(name, (shape[0], shape[1] // 2, shape[2])))
        if kind == "attn_kv_b" and name not in self.tensors:
            return self._keys_and_values(name, shape)
        if kind == "ssm_conv1d" and self.architecture == "kimi-linear":
            third = (shape[0] // 3, shape[-1])
            parts = [self._take(name.replace(kind, f"{kind}_{x}"), third).stored() for x in "qkv"]
            return replace(parts[0], shape=shape, values=lambda: torch.cat([x.values() for x in parts], 1).view(shape))

        blocks = self._take(name, shape)
        if kind in ("attn_q", "attn_k") and self.architecture in _PAIRED_ROPE:
            blocks = blocks.pick(torch.arange(shape[0]).view(-1, self.config.head_dim // 2, 2).mT.flatten())
        if self.architecture in _TILED_VALUE_HEADS:
            blocks = self._grouped_value_heads(kind, blocks)
        weight = blocks.stored()
        if weight.shape != shape:
            weight = weight.changed(lambda x: x.reshape(shape), shape)
        if kind == "ssm_a":
            return weight.changed(lambda x: x.neg().log())
        if kind.endswith("norm") and kind != "ssm_norm" and self.architecture in _ONE_IN_NORMS:
            return weight.changed(lambda x: x.float() - 1)
        return weight

    def _take(self, name: str, shape: Shape) -> Blocks:
        """The converter adds and drops axes of size 1."""
        if name not in self.tensors:
            return self._from_merged(name)
        found = self.tensors[name]
        if [x for x in found.shape if x != 1] != [x for x in shape if x != 1]:
            raise ValueError(f"its tensor {name} has the shape {found.shape}, where its settings need {shape}")
        self.used.add(name)
        return found

    def _from_merged(self, name: str) -> Blocks:
        stem, _, suffix = name.rpartition(".")
        layer, _, kind = stem.rpartition(".")
        if self.architecture == "qwen3next" and kind in _INTERLEAVED:
            return self._from_interleaved(name, kind)
        for merged, kinds in _MERGED.items():
            if kind in kinds and (whole := f"{layer}.{merged}.{suffix}") in self.tensors:
                sizes = [self.shapes.get(f"{layer}.{x}.{suffix}", (0,))[0] for x in kinds]
                found = self._take(whole, (sum(sizes), *self.shapes[name][1:]))
                return found.pick(torch.arange(sum(sizes)).split(sizes)[kinds.index(kind)])
        raise ValueError(f"it lacks the tensor {name}")

    def _halves(self, name: str, half: Shape) -> list[Stored]:
        if name not in self.tensors:
            return [self._take(name.replace("gate_up", x), half).stored() for x in ("gate", "up")]
        whole = self._take(name, (half[0], 2 * half[1], *half[2:]))
        return [whole.pick(rows).stored() for rows in torch.arange(2 * half[1]).chunk(2)]

    def _gpt_oss_experts(self, name: str, kind: str, shape: Shape) -> Stored:
        """transformers has them with the outputs last, and with those of the gate and the other half taking turns."""
        is_bias, inputs = len(shape) == 2, shape[1:-1]
        if kind == "ffn_down_exps":
            down = self._take(name, (shape[0], shape[-1], *inputs)).stored()
            return down if is_bias else replace(down, shape=shape, values=lambda: down.values().mT.contiguous())
        halves = self._halves(name, (shape[0], shape[-1] // 2, *inputs))

        def values() -> Tensor:
            return torch.stack([x.values() if is_bias else x.values().mT for x in halves], -1).flatten(-2)

        return replace(halves[0] if is_bias else gate_and_up(*halves), shape=shape, values=values)

    def _keys_and_values(self, name: str, shape: Shape) -> Stored:
        """The converter cuts MLA's expansion in two, and transposes the half for keys."""
        heads, rank = self.config.num_attention_heads, shape[1]
        keys = self._take(name.replace("kv_b", "k_b"), (heads, rank, self.config.qk_nope_head_dim)).stored()
        values = self._take(name.replace("kv_b", "v_b"), (heads, self.config.v_head_dim, rank)).stored()
        return keys.changed(lambda x: torch.cat([x.mT, values.values()], 1).view(shape), shape)

    def _from_interleaved(self, name: str, kind: str) -> Blocks:
        """Qwen3-Next has all of a key head's rows together, where Qwen3.5 has each kind together."""
        config, (merged, chosen) = self.config, _INTERLEAVED[kind]
        heads, key = config.linear_num_key_heads, config.linear_key_head_dim
        values = (group := config.linear_num_value_heads // heads) * config.linear_value_head_dim
        sizes = [group, group] if merged == "ssm_ba" else [key, key, values, values]
        whole = self._take(name.replace(kind, merged), (heads * sum(sizes), config.hidden_size))
        kinds = torch.arange(whole.shape[0]).view(heads, -1).split(sizes, 1)
        return whole.pick(torch.cat([kinds[x].flatten() for x in chosen]))

    def _grouped_value_heads(self, kind: str, blocks: Blocks) -> Blocks:
        """The file has every key head's first value head, then every second one. Qwen3.5 has each one's together."""
        keys, values = self.config.linear_num_key_heads, self.config.linear_num_value_heads
        widths = dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"), self.config.linear_value_head_dim)
        width = 1 if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else widths.get(kind)
        if keys == values or not width:
            return blocks
        order = torch.arange(values * width).view(-1, keys, width).transpose(0, 1).flatten()
        if kind == "ssm_out":
            return replace(blocks, columns=order)
        before = blocks.shape[0] - len(order)  # queries and keys
        return blocks.pick(torch.cat([torch.arange(before), before + order]))
