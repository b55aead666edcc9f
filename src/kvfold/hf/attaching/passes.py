"""Hands a pass to the model's program: all of it, or else the part that the model's own code asks of its decoder."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kvfold.hf import internals
from kvfold.hf.attaching.attention import IRRELEVANT_TENSORS, paged_mask
from kvfold.hf.attaching.native import NativeModel, Trusted
from kvfold.hf.attaching.overrides import STOCK_LINEAR, Method
from kvfold.hf.attaching.running import ForwardPass
from kvfold.models.builder import Target
from kvfold.models.program import Tables

_UNDERSTOOD = {"input_ids", "position_ids", "cache", "use_cache", "logits_to_keep"}


def admit(forward: ForwardPass, model: Any, known: NativeModel, has_gradients: bool) -> None:
    """Lends the pass whatever its backend has for the model's layers, or else notes why there is nothing."""
    found = _program_for(forward, model, known, has_gradients)
    forward.trusted = None if isinstance(found, str) else found
    forward.ran = "transformers", found if isinstance(found, str) else "The model's own code does not call its decoder."


def _program_for(forward: ForwardPass, model: Any, known: NativeModel, has_gradients: bool) -> Trusted | str:
    step = forward.step
    backends = {step.settings.pools.backend(device) for device in {x.device for x in step.geometries.values()}}
    if os.environ.get("KVFOLD_NO_LINEAR") == "1":
        return "KVFOLD_NO_LINEAR is set."
    if len(backends) != 1 or (interpreter := (backend := backends.pop()).interpreter) is None:
        return "Only the cpu backend runs a model's layers."
    forward.linear = backend.linear_kernel(math.prod(forward.shape)) if nn.Linear.forward is STOCK_LINEAR else None
    if has_gradients or torch.is_autocast_enabled("cpu"):
        return "Gradients or autocast are on. Run the model under torch.no_grad(), without autocast."
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "A hook is registered for all modules."
    if isinstance(found := known.current(model, interpreter), str):
        return found
    program, windows = found.program, step.settings.model.windows
    if not step.firsts[-1]:
        return "The pass is all padding."
    if not interpreter.is_faster(step.firsts[-1], program.is_quantised):
        return "PyTorch is quicker for this many tokens on this processor."
    if not (program.geometries.items() <= step.geometries.items() and program.windows.items() <= windows.items()):
        return "The model's layers give other keys than its weights and its config suggest."
    return found


def unusual_input(inputs: Mapping[str, Any], understood: Any = ()) -> str | None:
    """The first of a call's keywords that asks for more than causal attention and the usual output."""
    for name, x in inputs.items():
        if name == "attention_mask":
            masks = x.values() if isinstance(x, dict) else [x]
            # Padding has been taken into the step, and a mask with no elements has been checked by `paged_mask`.
            if not all(y is None or (isinstance(y, Tensor) and (y.ndim == 2 or not y.numel())) for y in masks):
                return name
        elif name in ("return_dict", "is_causal"):
            if x is False:
                return name
        elif not (x is None or x is False or name in _UNDERSTOOD or name in understood or name in IRRELEVANT_TENSORS):
            return name
    return None


class Tokens:
    """A pass's tokens, as a program takes them. Modules that it calls see the batch that their parent would pass."""

    def __init__(self, forward: ForwardPass, ids: Tensor | None, positions: Tensor | None) -> None:
        self.forward, self._batch_ids, self._shared = forward, ids, defaultdict[str, Any](dict)
        self.ids = None if ids is None else self.packed(ids.long())
        if positions is None:
            positions = torch.arange(forward.columns, forward.columns + forward.shape[1], device="cpu")[None]
        self.positions = positions

    def packed(self, x: Tensor) -> Tensor:
        packing = self.forward.packing
        return (x if packing is None else packing.pack(x.expand(*self.forward.shape, *x.shape[2:]))).contiguous()

    def padded(self, x: Tensor) -> Tensor:
        packing = self.forward.packing
        return x.view(self.forward.shape[0], -1, x.shape[-1]) if packing is None else packing.unpack(x[None])

    def call(self, target: Target, inputs: list[Tensor], tables: Tables) -> Tensor:
        forward, options = self.forward, dict[str, Any]()
        given = [self.padded(x) for x in inputs]
        args: list[Any] = [x.flatten(0, 1) if target.is_flat else x for x in given] or [self._batch_ids]
        if target.head_width:
            args = [args[0].unflatten(-1, (-1, target.head_width))]
        if target.role in ("attention", "recurrence", "layer"):
            window = forward.trusted.windows[target.layer]
            options = {
                "cache": forward.cache,
                "attention_mask": None if window is None else paged_mask(*forward.shape, window),
            }
            if target.role != "recurrence":
                options |= {name: self._shared[name] for name in forward.trusted.shared}
                options["position_ids"] = self.positions
                if target.table is not None:
                    options["position_embeddings"] = tables[target.table]
            if target.role != "layer":
                options["hidden_states"] = args.pop()
        with torch.no_grad():
            result = forward.run(lambda: target.module(*args, **options))
        for x, seen in zip(inputs, given, strict=True) if forward.packing else ():
            x.copy_(self.packed(seen)[0])
        result = result[0] if isinstance(result, tuple) else result
        return self.packed(result.reshape(*forward.shape, -1))


def run_decoder(forward: ForwardPass, stock: Method, inputs: Mapping[str, Any]) -> Any:
    """The decoder's output, for a model whose own code runs around it."""
    trusted: Trusted = forward.trusted
    program, ids, (rows, tokens) = trusted.program, inputs.get("input_ids"), forward.shape
    embeddings = {name: x for name in program.embeddings if (x := inputs.get(name)) is not None}
    unusual = unusual_input(inputs, embeddings) or ("a model's recording" if internals.is_capturing_outputs() else None)
    for name, x in embeddings.items():
        if ids is not None or x.shape[:2] != forward.shape or x.dtype != program.dtype or not x.is_cpu:
            unusual = name
    if len(embeddings) < len(program.embeddings) if ids is None else ids.shape != forward.shape:
        unusual = unusual or "its input"
    if unusual:
        forward.ran = "transformers", f"Only transformers' code can serve {unusual} in this pass."
        return stock(**inputs)
    batch = Tokens(forward, ids, inputs.get("position_ids"))
    given = {program.embeddings[name]: batch.packed(x.flatten(2)) for name, x in embeddings.items()}
    wanted = None if forward.packing else last_of_rows(rows, tokens, inputs.get("logits_to_keep"))
    hidden = batch.padded(program.run(forward.step, batch, wanted, False, given))
    forward.updated.update(program.windows)
    forward.ran = trusted.ran
    return internals.model_output(trusted.decoder_output, last_hidden_state=hidden, cache=forward.cache)


def last_of_rows(rows: int, tokens: int, count: Any) -> list[int] | None:
    """The tokens that `logits_to_keep` stands for. None is all of them."""
    if type(count) is not int or not 0 < count < tokens:
        return None
    return [end - back for end in range(tokens, rows * tokens + 1, tokens) for back in range(count, 0, -1)]
