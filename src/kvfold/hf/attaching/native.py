"""Finds a live model's program, tries it, and keeps it for as long as the model stays as it was."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from kvfold.backends.operations import Interpreter
from kvfold.cache.settings import Architecture
from kvfold.errors import first_line
from kvfold.hf.attaching.guard import Guard
from kvfold.hf.attaching.overrides import own_forward
from kvfold.hf.attaching.parts import LiveWeights, has_hooks
from kvfold.hf.attaching.running import PassCache
from kvfold.hf.attaching.trial import try_program
from kvfold.hf.model import architecture
from kvfold.models.builder import Unknown
from kvfold.models.families import FAMILIES
from kvfold.models.program import Program

_RECORDINGS = "output_hidden_states", "output_attentions", "output_router_logits"
_DTYPES = torch.float32, torch.bfloat16, torch.float16


class Trusted(NamedTuple):
    """A program that has passed its trial."""

    program: Program
    decoder: "weakref.ref[nn.Module]"
    decoder_output: type
    output: type | None  # of the whole model, if the program may stand for all of it
    is_wrapped: bool  # as by a model that also takes images
    shared: tuple[str, ...]  # see `Family`
    windows: list[int | None]  # of each layer's mask; None for a recurrent layer
    ran: tuple[str, str | None]  # for `CacheStats`


class _Found(NamedTuple):
    result: Trusted | str  # or why there is none
    # The modules from the model down to its decoder hold this, so it must not hold them.
    spine: "list[weakref.ref[nn.Module]]"
    facts: list[Any]
    guard: Guard | None

    def holds(self, model: nn.Module) -> bool:
        spine = [x() for x in self.spine]
        is_same = spine[0] is model and None not in spine and list(map(_facts, spine)) == self.facts
        return is_same and (self.guard is None or self.guard.holds())


class NativeModel:
    """It is forgotten when the model changes, and never copied."""

    def __init__(self) -> None:
        self._found: _Found | None = None
        self._cache: tuple[Architecture, PassCache] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def current(self, model: Any, interpreter: Interpreter) -> Trusted | str:
        found = self._found
        if found is not None and found.holds(model):
            return found.result
        self._found = found = None  # so that weights which were replaced go first
        self._found = found = _find(model, interpreter)
        return found.result

    def pass_cache(self, model: Architecture) -> PassCache:
        """For steps that have no `Cache`. It holds nothing, so they all share one."""
        known = self._cache
        if known is None or known[0] != model:
            self._cache = known = model, PassCache(model)
        return known[1]


def _facts(module: Any) -> Any:
    hooks = len(module._forward_hooks), len(module._forward_pre_hooks)
    numbers = [x for x in vars(module).values() if type(x) in (int, float)]
    return type(module).forward, id(own_forward(module)), hooks, [*map(id, module._modules.values())], numbers


def _find(model: Any, interpreter: Interpreter) -> _Found:
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    path = names[decoder].split(".") if names.get(decoder) else []
    spine = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    references, facts = [weakref.ref(x) for x in spine], list(map(_facts, spine))
    if decoder not in names or decoder.config.model_type not in FAMILIES:
        return _Found(f"kvfold has no table for a model of type {model.config.model_type}.", references, facts, None)
    weights = LiveWeights(decoder)
    try:
        result: Trusted | str = _trusted(spine, head, weights, names, interpreter)
    except Unknown as unknown:
        result = f"{names.get(unknown.module) or 'The model'} {unknown.cause}."
    roots = [*decoder.children(), *([] if head is None else [head])]
    code = [place for places in weights.code.values() for place in places]
    return _Found(result, references, facts, Guard(roots, decoder.config, interpreter.stamp, weights.read, code))


def _trusted(
    spine: list[Any], head: Any, weights: LiveWeights, names: dict[nn.Module, str], interpreter: Interpreter
) -> Trusted:
    decoder, shape = spine[-1], architecture(spine[0])
    config, family = decoder.config, FAMILIES[decoder.config.model_type]
    if objection := weights.objection(decoder):
        raise Unknown(decoder, objection)
    if asked := next((name for name in _RECORDINGS if getattr(config, name, False)), None):
        raise Unknown(decoder, f"has {asked} in its config")
    if not config.return_dict or getattr(config, "is_causal", True) is False or decoder.dtype not in _DTYPES:
        raise Unknown(decoder, "is not a causal model of 16 or 32 bits that returns named outputs")
    if any(has_hooks(x) or weights.objection(x) for x in spine):
        head = None

    def build(refused: dict[nn.Module, Unknown]) -> Program:
        return Program(family, decoder, head, weights, shape.windows, refused, interpreter, decoder.dtype)

    try:
        program = build({})
        top = spine[0] if program.vocabulary else decoder
        verdict = try_program(program, top, decoder, {*spine, *weights.read}, shape)
        if wrong := [decoder.layers[index] for index in verdict.wrong_layers]:
            program = build({x: Unknown(x, "computes something else than its family's table") for x in wrong})
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Unknown(decoder, f"could not be tried as a program ({first_line(error)})") from error
    if not verdict.has_right_ends:
        raise Unknown(decoder, "computes something else around its layers than its family's table")
    # A layer that reads another's keys is unknown to the cache, and has the window of its kind.
    kinds = getattr(config, "layer_types", None) or range(config.num_hidden_layers)
    by_kind = {kinds[layer]: window for layer, window in shape.windows.items()}
    windows = [shape.windows.get(layer, by_kind.get(kind)) for layer, kind in enumerate(kinds)]
    return Trusted(
        program,
        weakref.ref(decoder),
        verdict.decoder_output,
        verdict.output,
        len(spine) > 2,
        family.shared,
        windows,
        _ran(program, names),
    )


def _ran(program: Program, names: dict[nn.Module, str]) -> tuple[str, str | None]:
    called = [x for x in program.targets if x.layer is not None]
    if not called:
        return "native", None
    name, (blamed, cause) = names[called[0].module], called[0].unknown
    part = "it" if blamed is called[0].module else names.get(blamed, "a part").replace(f"{name}.", "its ")
    is_none = sum(x.role == "layer" for x in called) == len(program.marks) - 1
    return "transformers" if is_none else "mixed", f"{name} ran on its own code: {part} {cause}."
