"""Tries a program against transformers' own layers, on a few tokens.

The layers run in a twin of the model, which shares its weights. In the twin, and for the program, a fixed function
stands in for each module that the program calls, so that no hook of the user's sees the trial.
"""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvfold.cache.pools import Pools
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.cache.settings import Architecture, Settings
from kvfold.hf.attaching.overrides import Override
from kvfold.models.builder import Target
from kvfold.models.program import Program, Tables
from kvfold.runtime.feed import Feed
from kvfold.runtime.step import Step

_POSITIONS = 0, 1, 3, 7, 12, 18, 25, 31
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}
_QUANTISED_TOLERANCE = 0.04  # a last bit of difference can round an activation the other way
_INPUT_SIZE = 0.01  # small, so that the sum with its input does not drown what a layer adds


class Verdict(NamedTuple):
    wrong_layers: list[int]
    has_right_ends: bool  # the embedding, and the norm after the layers
    decoder_output: type
    output: type | None  # of the whole model, if its logits were tried and are right


class _Tokens(NamedTuple):
    ids: Tensor
    positions: Tensor
    dtype: torch.dtype

    def packed(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def call(self, target: Target, inputs: list[Tensor], tables: Tables) -> Tensor:
        return _stand_in(inputs[0] if inputs else self.ids, target.width, self.dtype)


@torch.no_grad()
def try_program(
    program: Program, top: Any, decoder: Any, copied: Collection[nn.Module], model: Architecture
) -> Verdict:
    """`top` is the decoder, or a model around it. The twin has copies of the `copied` modules, and shares the rest."""
    generator, count = torch.Generator().manual_seed(0), len(program.marks) - 1
    shape = count, 1, len(_POSITIONS), program.hidden.width
    inputs = (_INPUT_SIZE * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")).to(
        program.dtype
    )
    positions = torch.tensor([_POSITIONS], device="cpu")
    tokens = _Tokens(
        1 + torch.arange(len(_POSITIONS), device="cpu") % (decoder.config.vocab_size - 1), positions, program.dtype
    )

    twins: dict[nn.Module, Any] = {}
    twin = _twin(top, copied, {x.module: x for x in program.targets}, program.dtype, twins)
    theirs, outputs = list[Tensor](), list[Any]()

    def exchange(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        theirs.append(given[0][0])
        return inputs[len(theirs) - 1].clone(), *given[1:]

    layers = twins[decoder].layers[:count]
    for layer in layers:
        layer.register_forward_pre_hook(exchange)
    layers[-1].register_forward_hook(lambda *call: theirs.append(call[2][0]))
    twins[decoder].register_forward_hook(lambda *call: outputs.append(call[2]))
    mask = torch.ones_like(positions)
    output = twin(input_ids=tokens.ids[None], position_ids=positions, attention_mask=mask, use_cache=False)

    tolerance = max(_TOLERANCES[program.dtype], _QUANTISED_TOLERANCE * program.is_quantised)

    def agrees(ours: Tensor, expected: Tensor) -> bool:
        """One later token is enough: rounding may send any of them to another expert, and a wrong table fails all."""
        if ours.shape != expected.shape:
            return False
        errors, sizes = (ours.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
        return bool((errors <= tolerance * sizes)[1:].any())

    found = list[bool]()

    def at_mark(ours: Tensor) -> Tensor:
        found.append(agrees(ours, theirs[len(found)]))
        return (inputs[len(found) - 1, 0] if len(found) <= count else theirs[-1].to(program.dtype)).contiguous()

    def run(has_head: bool) -> Tensor:
        found.clear()
        settings = Settings.of(model, Pools("cpu"), "exact", snapshot_bytes=0)
        step = Step([Feed(Sequence(settings), encode_ids(tokens.ids.numpy()))], program.geometries)
        return program.run(step, tokens, None, has_head, at_mark=at_mark)

    has_logits = top is not decoder and agrees(run(True), output.logits[0])
    has_right_ends = (has_logits or agrees(run(False), outputs[0].last_hidden_state[0])) and found[0]
    wrong = [layer for layer, is_right in enumerate(found[1:]) if not is_right]
    return Verdict(wrong, has_right_ends, type(outputs[0]), type(output) if has_logits else None)


def _twin(
    module: Any,
    copied: Collection[nn.Module],
    called: dict[nn.Module, Target],
    dtype: torch.dtype,
    twins: dict[Any, Any],
) -> Any:
    target = called.get(module)
    if target is None and module not in copied and not isinstance(module, nn.ModuleList):
        return module
    twins[module] = twin = object.__new__(type(module))
    vars(twin).update({name: x for name, x in vars(module).items() if not isinstance(x, Override)})
    vars(twin).update({name: OrderedDict() for name in vars(module) if name.startswith("_forward_")})
    vars(twin).update(training=False, _compiled_call_impl=None)
    if target is None:
        vars(twin)["_modules"] = {
            name: x and _twin(x, copied, called, dtype, twins) for name, x in module._modules.items()
        }
        return twin

    def forward(*args: Any, **options: Any) -> Any:
        x = args[0] if args else options["hidden_states"]
        result = _stand_in(x.flatten(-2) if target.head_width else x, target.width, dtype)
        result = result.view_as(x) if target.head_width else result
        return (result, None) if target.returns_pair else result

    vars(twin)["forward"] = forward
    return twin


def _stand_in(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    channels = torch.arange(width, device="cpu")
    y = x[..., channels % x.shape[-1]].float() if x.is_floating_point() else (x[..., None] * (1.0 + channels)).sin()
    return (y * (y.square().mean(-1, True) + 1e-12).rsqrt()).to(dtype)
