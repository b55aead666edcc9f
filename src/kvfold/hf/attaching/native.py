"""Runs a model's decoder layers as a backend's blocks, once each has been checked against its own code."""

import weakref
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvfold.backends.base import Softmax
from kvfold.backends.blocks import Attention, Decoder
from kvfold.cache.settings import Architecture
from kvfold.errors import UnsupportedModel
from kvfold.hf import internals
from kvfold.hf.attaching.attention import is_plain_call, paged_mask
from kvfold.hf.attaching.guard import Guard
from kvfold.hf.attaching.overrides import own_forward
from kvfold.hf.attaching.running import ForwardPass, PassCache
from kvfold.hf.attaching.structure import Unrecognised, blocks_of, is_plain_decoder, kind_of, passes_layers_on

# A pass this short runs consecutive layers in one call. A longer one returns in between, so that Ctrl-C is quick.
_CHAINED_TOKENS = 128
_TENSORS, _SWITCHES = {"input_ids", "position_ids", "attention_mask", "cache"}, {"use_cache", "return_dict"}
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}
_QUANTISED_TOLERANCE = 0.04  # a last bit of difference can round an activation the other way


class Unit(NamedTuple):
    """A layer, or a part of one, that has passed its check."""

    kind: str
    blocks: tuple[Any, ...]
    attention: Attention | None
    dtype: torch.dtype
    turned: int  # the channels of a head that RoPE turns
    width: int
    is_quantised: bool


class Chain(NamedTuple):
    """Consecutive layers that take the same RoPE tables and mask."""

    blocks: tuple[Any, ...]
    layers: list[int]
    followers: list[nn.Module]


class NativeModel:
    """What has been found out about a model's modules. It is forgotten when they change, and never copied."""

    def __init__(self) -> None:
        self.units: dict[nn.Module, Unit | str] = {}  # or why not
        self.chains: dict[nn.Module, Chain] = {}
        self.guard: Guard | None = None
        self.layers: list[nn.Module] = []
        self.decoder: Callable[[], Any] = lambda: None  # weak, since the model holds this
        self.code: object = None  # the decoder's
        self.may_chain = False
        self.may_skip_code: bool | None = None  # of the decoder; None until that has been checked

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def decoder_layers(model: Any) -> tuple[nn.Module, list[nn.Module]]:
    decoder = model.get_decoder()
    layers = decoder._modules.get("layers")
    return decoder, list(layers) if isinstance(layers, nn.ModuleList) else []


def current(known: NativeModel, model: Any, backend: Decoder) -> NativeModel:
    """`known`, if the model is still as it was."""
    if known.guard is not None and (decoder := known.decoder()) is not None:
        is_same = known.code == _code_of(decoder) and known.layers == list(decoder._modules.get("layers") or ())
        if is_same and known.guard.holds():
            return known
    fresh, (decoder, layers) = NativeModel(), decoder_layers(model)
    fresh.decoder, fresh.code, fresh.layers = weakref.ref(decoder), _code_of(decoder), layers
    fresh.may_chain = passes_layers_on(decoder)
    fresh.may_skip_code = None if fresh.may_chain and is_plain_decoder(decoder) else False
    fresh.guard = Guard([*layers, *filter(None, [decoder._modules.get("norm")])], decoder.config, backend.stamp)
    return fresh


def _code_of(decoder: nn.Module) -> object:
    return type(decoder).forward, own_forward(decoder)


class NativePass:
    def __init__(self, model: NativeModel, decoder: Decoder) -> None:
        self._model, self._decoder = model, decoder
        self._whole, self._has_parts, self._reason = 0, False, ""
        self._followers: list[nn.Module] = []  # of a chain that has run, last first
        self._chained: tuple[Any, Any] = None, None  # its output and its RoPE tables
        self._entered: Any = None  # the input of a chain of all layers

    def outcome(self) -> tuple[str, str | None]:
        """What ran, and why not all of it was native."""
        if self._followers:
            raise UnsupportedModel(f"{len(self._followers)} layers did not go through the cache. Use a stock cache.")
        if self._whole and self._whole == len(self._model.layers):
            return "native", None
        reason = self._reason or "The layers have parts that only transformers can run, or were replaced after attach."
        return "mixed" if self._whole or self._has_parts else "transformers", reason

    def run(self, forward: ForwardPass, module: nn.Module, args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """The module's output, or None if it has to run on its own code."""
        x: Any = args[0] if args else options.get("hidden_states")
        rope = options.get("position_embeddings")
        if self._followers:
            if module is not self._followers.pop() or x is not self._chained[0] or rope is not self._chained[1]:
                raise UnsupportedModel("The model changes what passes between its layers. Set KVFOLD_NO_LINEAR=1.")
            return x
        unit = self._model.units.get(module) or self._unit(forward, module, x, rope)
        if isinstance(unit, str) or not self._suits(forward, unit, x, rope, args, options):
            if not self._reason:
                place = (
                    f"Layer {self._model.layers.index(module)}"
                    if module in self._model.layers
                    else type(module).__name__
                )
                why = unit if isinstance(unit, str) else "this input is of another kind, or quicker in PyTorch"
                self._reason = f"{place} ran on its own code: {why}."
            return None
        if unit.attention is None:
            self._has_parts |= unit.kind != "norm"
            return self._decoder.run(unit.blocks, x.contiguous())
        self._whole, self._has_parts = self._whole + (unit.kind == "layer"), True
        output = self._attend(forward, module, unit, x, rope)
        return output if unit.kind == "layer" else (output, None)

    def run_decoder(self, forward: ForwardPass, decoder: Any, stock: Callable[..., Any], options: Any) -> Any:
        """A small model's own code around its layers takes a fifth of a step, mostly for a mask that nothing reads."""
        known, ids, positions = self._model, options.get("input_ids"), options.get("position_ids")
        is_usual = all(
            x is None or name in _TENSORS or (name in _SWITCHES and x is True) for name, x in options.items()
        )
        is_whole = forward.step.is_plain and forward.step.firsts[-1] <= _CHAINED_TOKENS and forward.packing is None
        if not (is_usual and is_whole and decoder is known.decoder()) or ids is None or positions is None:
            return stock(**options)
        parts = embed, tables, norm = [decoder._modules.get(name) for name in ("embed_tokens", "rotary_emb", "norm")]
        if not known.may_skip_code:
            output = stock(**options)
            if known.may_skip_code is None and self._entered is not None:
                known.may_skip_code = (
                    list(output) == ["last_hidden_state", "cache"]
                    and not any(x._forward_hooks or x._forward_pre_hooks for x in parts)
                    and torch.equal(x := embed(ids), self._entered)
                    and all(map(torch.equal, tables(x, position_ids=positions), self._chained[1]))
                    and torch.equal(norm(self._chained[0]), output[0])
                )
            return output
        x = embed(ids)
        options = {"position_embeddings": tables(x, position_ids=positions), "cache": forward.cache}
        for layer in known.layers:
            window = getattr(getattr(known.units[layer], "attention", None), "window", 0)
            x = layer(x, attention_mask=paged_mask(*forward.shape, window), position_ids=positions, **options)
            if len(self._followers) == len(known.layers) - 1:
                break
        self._followers = []
        return internals.decoder_output(norm(x), forward.cache)

    def _suits(self, forward: ForwardPass, unit: Unit, x: Any, rope: Any, args: Any, options: Any) -> bool:
        if type(x) is not Tensor or x.dtype != unit.dtype or not x.is_cpu or x.shape[-1] != unit.width or len(args) > 1:
            return False
        if torch.is_autocast_enabled("cpu") or torch.is_grad_enabled() or not x.numel():
            return False
        if not self._decoder.is_faster(forward.step.firsts[-1], unit.is_quantised):
            return False
        if (attention := unit.attention) is None:
            return True
        cos, step = rope[0] if isinstance(rope, tuple) else None, forward.step
        geometry = attention.kv_heads, attention.head_width, attention.head_width, x.dtype, x.dtype, x.device
        fits = isinstance(cos, Tensor) and cos.shape[1:] == (x.shape[1], unit.turned) and len(cos) in (1, len(x))
        fits = fits and x.shape[:-1] == forward.shape and step.geometries.get(attention.layer) == geometry
        is_next = options.get("cache") is forward.cache and attention.layer not in forward.updated and step.firsts[-1]
        return bool(fits and is_next and is_plain_call(options, attention.window))

    def _attend(self, forward: ForwardPass, module: nn.Module, unit: Unit, x: Tensor, tables: Any) -> Tensor:
        step, packing, heads, decoder = forward.step, forward.packing, unit.attention, self._decoder
        assert heads is not None
        cos, sin = tables
        if packing is not None:
            x, cos, sin = (packing.pack(part.expand(len(x), -1, -1)) for part in (x, cos, sin))
        x, rope, chain = x.contiguous(), (cos.contiguous(), sin.contiguous()), Chain(unit.blocks, [heads.layer], [])
        if step.is_plain:
            if unit.kind == "layer" and step.firsts[-1] <= _CHAINED_TOKENS and not internals.is_capturing_outputs():
                chain = self._model.chains.get(module) or self._chain(forward, module, unit, x, tables)
            output = decoder.run(chain.blocks, x, step.prepared[heads.layer], rope, step.settings.key_gains)
            step.written.update(chain.layers)
        else:
            queries, keys, values = (part.transpose(1, 2) for part in decoder.project(unit.blocks[0], heads, x, rope))
            softmax = Softmax(heads.kv_heads, False, heads.scale, heads.softcap, heads.window)
            output = decoder.finish(unit.blocks[0], step.attend(heads.layer, queries, keys, values, softmax), x)
            output = decoder.run(unit.blocks[1:], output) if unit.blocks[1:] else output
        forward.updated.update(chain.layers)
        output = output if packing is None else packing.unpack(output)
        self._followers, self._chained = chain.followers[::-1], (output, tables)
        self._whole += len(chain.followers)
        self._entered = x if len(chain.layers) == len(self._model.layers) else None
        return output

    def _chain(self, forward: ForwardPass, first: nn.Module, unit: Unit, x: Tensor, rope: Any) -> Chain:
        assert unit.attention is not None
        chain, layers = Chain(unit.blocks, [unit.attention.layer], []), self._model.layers
        for module in layers[layers.index(first) + 1 :] if self._model.may_chain and first in layers else ():
            other = self._model.units.get(module) or self._unit(forward, module, x, rope)
            if not isinstance(other, Unit) or other.kind != "layer" or other.attention is None:
                break
            if other.attention.window != unit.attention.window or other.attention.layer != chain.layers[-1] + 1:
                break
            if (other.dtype, other.turned, other.is_quantised) != (unit.dtype, unit.turned, unit.is_quantised):
                break
            chain = Chain(
                chain.blocks + other.blocks, [*chain.layers, other.attention.layer], [*chain.followers, module]
            )
        self._model.chains[first] = chain
        return chain

    def _unit(self, forward: ForwardPass, module: nn.Module, x: Any, rope: Any) -> Unit | str:
        if type(x) is not Tensor or x.dtype not in _TOLERANCES or torch.is_autocast_enabled("cpu"):
            return "its input is not a plain tensor of 16 or 32 bits"
        if self._model.guard is None or not self._model.guard.covers(module):
            return "it is not one of the decoder's layers"
        turned = rope[0].shape[-1] if isinstance(rope, tuple) else 0
        try:
            unit: Unit | str = _checked(self._decoder, forward.step.settings.model, module, x.dtype, turned)
        except Unrecognised as error:
            unit = str(error)
        self._model.units[module] = unit
        return unit


@torch.no_grad()
def _checked(decoder: Decoder, model: Architecture, module: nn.Module, dtype: torch.dtype, turned: int) -> Unit:
    """Runs three tokens through the module's own code and through its blocks. Both get one result for attention."""
    generator, kind = torch.Generator().manual_seed(0), kind_of(module)
    if kind is None:
        raise Unrecognised("its code, or that of a part, is not of a known form")

    def random(*shape: int) -> Tensor:
        return torch.randn(1, 3, *shape, generator=generator, dtype=torch.float32, device="cpu")

    def attend(*call: Any) -> Tensor:
        asked.extend(call)
        return attended

    try:
        blocks = blocks_of(module)
        # Small, so that the sum with the input does not drown what a layer adds.
        x, heads = (random(blocks[0].width) * (0.01 if kind == "layer" else 1)).to(dtype), blocks[0].attention
        options: dict[str, Any] = {}
        cache, asked = PassCache(model), list[Any]()
        if heads is not None:
            angles = 3 * random(turned // 2).repeat(1, 1, 2)
            rope, attended = (
                (angles.cos().to(dtype), angles.sin().to(dtype)),
                random(heads.heads, heads.head_width).to(dtype),
            )
            options = {
                "position_embeddings": rope,
                "cache": cache,
                "attention_mask": paged_mask(1, 3, model.windows[heads.layer]),
            }
        step: Any = SimpleNamespace(settings=SimpleNamespace(model=model), attend=attend)
        output = ForwardPass(cache, step, 1, 3, 0, None).run(lambda: type(module).forward(module, x, **options))
        expected, actual = [output[0] if kind == "attention" else output], []
        if heads is not None:
            layer, *tensors, softmax, _ = asked
            if layer != heads.layer or softmax.sinks is not None:
                raise Unrecognised("its attention has parts of its own")
            heads = heads._replace(scale=softmax.scale, softcap=softmax.softcap, window=softmax.window)
            blocks[0] = blocks[0]._replace(attention=heads)
            expected += [part.transpose(1, 2) for part in tensors]
        bound = tuple(map(decoder.bind, blocks))
        if heads is None:
            actual = [decoder.run(bound, x)]
        else:
            half = decoder.finish(bound[0], attended, x)
            actual = [decoder.run(bound[1:], half) if bound[1:] else half, *decoder.project(bound[0], heads, x, rope)]
    except (
        AttributeError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
        ZeroDivisionError,
        UnsupportedModel,
    ) as error:
        raise Unrecognised(f"it could not be tried ({str(error).rstrip('.')})") from error
    is_quantised = any(matrix.bits for block in blocks for matrix in block.inward)
    tolerance = max(_TOLERANCES[dtype], _QUANTISED_TOLERANCE * is_quantised)
    for ours, theirs in zip(actual, expected, strict=True):
        is_alike = ours.shape == theirs.shape and ours.dtype == theirs.dtype
        if not (is_alike and (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()):
            raise Unrecognised("it computes something else than its parts suggest")
    return Unit(kind, bound, heads, dtype, turned, blocks[0].width, is_quantised)
