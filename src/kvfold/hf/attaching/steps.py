"""Runs steps on an attached model."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvfold.cache.pools import Pools
from kvfold.cache.sequence import Sequence, encode_ids
from kvfold.cache.settings import Settings
from kvfold.cache.spec import Geometry
from kvfold.errors import InvalidInput
from kvfold.hf import internals
from kvfold.hf.attaching.graphs import SWITCH, Graphs
from kvfold.hf.attaching.native import NativeModel, NativePass, current
from kvfold.hf.attaching.overrides import STOCK_LINEAR
from kvfold.hf.attaching.running import NOT_ATTACHED, ForwardPass, PassCache
from kvfold.hf.attaching.traced import Tracer, call_stock, run_traced
from kvfold.hf.images.media import add_media
from kvfold.hf.model import architecture, input_device, last_logits_only
from kvfold.runtime.feed import Feed
from kvfold.runtime.replay import score_by_replay
from kvfold.runtime.step import GeometryChanged, Listener, Probe, Step

Result = TypeVar("Result")

IMPLEMENTATIONS = ("kvfold_sdpa", "kvfold_eager")
ATTACHMENT = "_kvfold"


@dataclass
class Attachment:
    """What `attach` knows about a model. The models inside it share it."""

    original_attention: str | None
    config: Any
    image_positions: bool  # see `internals.has_image_positions`
    placeholders: list[int]  # the ids that stand for images, video or audio
    geometries: dict[int, Geometry] = field(default_factory=dict)
    probed_as: object = None  # what those depend on
    native: NativeModel = field(default_factory=NativeModel)
    graphs: Graphs = field(default_factory=Graphs)
    ran: tuple[str | None, str | None] = None, None  # as `ForwardPass.ran`, of the last step with no `Cache`
    automatic: Any = None  # an `AutomaticCache`, if there is a setting


def attachment_of(model: nn.Module) -> Attachment:
    attachment: Attachment | None = vars(model).get(ATTACHMENT)
    if attachment is None or internals.attention_name(attachment.config) not in IMPLEMENTATIONS:
        raise InvalidInput(NOT_ATTACHED)
    return attachment


def run_feeds(
    model: PreTrainedModel, feeds: list[Feed], logits_at: list[int] | None = None
) -> tuple[Tensor, list[Sequence]]:
    """One step for any sequences of the model, with no padding. What the policies have to do is left pending.

    Returns the logits after each feed, or else at `logits_at` among all their tokens, and the new sequences.
    A feed of a prompt with images comes from `MediaPrompt.complete`.
    """
    return with_step(model, feeds, lambda step: (_run_packed(model, step, logits_at), step.commit()))


def replayed(model: PreTrainedModel, sequence: Sequence, before_pass: Callable[[], object] = tuple) -> Sequence:
    """With the scores of its policy's replay, if one is pending."""

    def run(feed: Feed, see: Listener) -> None:
        before_pass()
        with_step(model, [feed], lambda step: _run_packed(model, step), see)

    return score_by_replay(sequence, run)


def with_step(
    model: PreTrainedModel, feeds: list[Feed], use: Callable[[Step], Result], listener: Listener | None = None
) -> Result:
    """A step is planned for the keys that the layers gave when last tried. If those change, it starts again."""
    attachment = attachment_of(model)
    if not feeds[0].sequence.ids and attachment.probed_as != _conditions(model):
        probe(model)
    while True:
        geometries, step = attachment.geometries, Step.__new__(Step)
        try:
            Step.__init__(step, feeds, geometries, listener)
            return use(step)
        except GeometryChanged:
            if probe(model) == geometries:
                raise
        finally:
            step.close()


def run_pass(model: PreTrainedModel, forward: ForwardPass, call: Callable[[], Result]) -> Result:
    """Lends the pass whatever its backend has for the model's layers, and runs it."""
    step, attachment = forward.step, attachment_of(model)
    backends = {step.settings.pools.backend(device) for device in {x.device for x in step.geometries.values()}}
    backend, reason = next(iter(backends), None), None
    if os.environ.get("KVFOLD_NO_LINEAR") == "1":
        reason = "KVFOLD_NO_LINEAR is set."
    elif backend is None or backend.decoder is None or len(backends) > 1:
        reason = "Only the cpu backend runs a model's layers."
    else:
        forward.linear = backend.linear_kernel(math.prod(forward.shape)) if nn.Linear.forward is STOCK_LINEAR else None
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            reason = "Gradients or autocast are on. Run the model under torch.no_grad(), without autocast."
        elif nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            reason = "A hook is registered for all modules."
        else:
            attachment.native = current(attachment.native, model, backend.decoder)
            forward.runner = NativePass(attachment.native, backend.decoder)
    result = forward.run(call)
    forward.ran = forward.runner.outcome() if forward.runner else ("transformers", reason)
    return result


def run_decoding(
    model: PreTrainedModel, forward: ForwardPass, stock: Any, inputs: Mapping[str, Any], tracer: Tracer | None
) -> Any:
    """A pass that can be traced, as a CUDA graph if that is asked for, or else compiled. None if it is neither."""
    output, reason = None, "The step ran as a CUDA graph."
    if os.environ.get(SWITCH) == "1":
        output = attachment_of(model).graphs.run(model, forward, stock, inputs, tracer or call_stock)
    if output is None and tracer is not None:
        columns, reason = torch.full((), forward.columns, device=inputs["input_ids"].device), "The model is compiled."
        output = run_traced(forward, stock, inputs, columns, tracer)
    if output is not None:
        forward.ran = "transformers", reason
    return output


def forget_weights(model: nn.Module) -> None:
    """Lets go of the tensors that native blocks and graphs read, which the model may be about to replace."""
    if (attachment := vars(model).get(ATTACHMENT)) is not None:
        attachment.native, attachment.graphs = NativeModel(), Graphs()


def convert(model: PreTrainedModel, stock: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Stands in for the method behind `to`, `half` and the like."""
    forget_weights(model)
    return stock(*args, **kwargs)


def probe(model: PreTrainedModel) -> dict[int, Geometry]:
    """Runs two tokens, to learn the geometry of each layer's keys and values."""
    attachment, training = attachment_of(model), [module for module in model.modules() if module.training]
    step = Probe([_bare_feed(model, encode_ids([1, 1]))])
    try:
        for module in training:
            module.training = False
        _run_packed(model, step)
    finally:
        for module in training:
            module.training = True
    step.commit()
    attachment.geometries, attachment.probed_as = dict(sorted(step.found.items())), _conditions(model)
    return attachment.geometries


def first_values(model: PreTrainedModel, ids: NDArray[np.int32]) -> tuple[int, Tensor]:
    """The first attention layer, and its values [heads, tokens, width] for these tokens. No later layer runs."""

    class Found(Exception):
        pass

    class FirstLayer(Probe):
        def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
            raise Found(layer, values[0])

        def append(self, layer: int, keys: Tensor, values: Tensor, seen: Any) -> None:
            raise Found(layer, values[0])

    try:
        _run_packed(model, FirstLayer([_bare_feed(model, encode_ids(ids))]))
    except Found as found:
        return found.args[0], found.args[1]
    raise AssertionError


def _bare_feed(model: PreTrainedModel, ids: bytes) -> Feed:
    return Feed(Sequence(Settings.of(architecture(model), Pools(), "exact", snapshot_bytes=0)), ids)


def _conditions(model: PreTrainedModel) -> object:
    device = input_device(model)
    return device, model.dtype, torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)


@torch.no_grad()
def _run_packed(model: PreTrainedModel, step: Step, logits_at: list[int] | None = None) -> Tensor:
    device, total = input_device(model), step.firsts[-1]
    ids = np.frombuffer(b"".join(feed.ids for feed in step.feeds), np.int32).astype(np.int64)
    starts = [feed.sequence.length + feed.sequence.position_shift for feed in step.feeds]
    positions = np.arange(total) + np.repeat(np.subtract(starts, step.firsts[:-1]), step.counts)
    inputs: dict[str, Any] = {"input_ids": ids, "position_ids": positions}
    inputs = {name: torch.from_numpy(x)[None].to(device) for name, x in inputs.items()} | last_logits_only(model)
    if any(feed.media for feed in step.feeds):
        add_media(inputs, step.feeds, step.firsts)
    wanted = [first - 1 for first in step.firsts[1:]] if logits_at is None else logits_at
    # Given a count, Gemma 4 drops the earlier queries of its last layers, which takes the pass for one row.
    if (is_sliced := "logits_to_keep" in inputs) and (wanted != [total - 1] or len(step.feeds) > 1):
        inputs["logits_to_keep"] = torch.tensor(wanted, dtype=torch.long, device=device)
    cache = PassCache(step.settings.model)
    forward = ForwardPass(cache, step, 1, total, 0, None)
    output: Tensor = run_pass(model, forward, lambda: model(**inputs, cache=cache, use_cache=True, return_dict=True))[
        0
    ][0]
    attachment_of(model).ran = forward.ran
    return output if is_sliced else output[wanted]
