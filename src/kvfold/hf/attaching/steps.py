"""Runs steps on an attached model."""

import os
from collections import abc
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
from kvfold.hf.attaching.native import NativeModel
from kvfold.hf.attaching.passes import Tokens, admit
from kvfold.hf.attaching.running import NOT_ATTACHED, ForwardPass
from kvfold.hf.attaching.traced import Tracer, call_stock, run_traced
from kvfold.hf.images.media import add_media
from kvfold.hf.model import architecture, input_device, last_logits_only
from kvfold.models.model import Model
from kvfold.models.program import Program
from kvfold.runtime.feed import Feed
from kvfold.runtime.replay import score_by_replay
from kvfold.runtime.step import Listener, Probe, Step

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


class _Origin:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def geometries(self, is_new: bool) -> dict[int, Geometry]:
        attachment = attachment_of(self._model)
        return self.probe() if is_new and attachment.probed_as != _conditions(self._model) else attachment.geometries

    def probe(self) -> dict[int, Geometry]:
        return probe(self._model)

    def packed(self, step: Step, logits_at: abc.Sequence[int]) -> "PackedPass":
        return PackedPass(self._model, step, logits_at)


def runnable(model: PreTrainedModel) -> Model:
    """A feed of a prompt with images comes from `MediaPrompt.complete`."""
    return Model(_Origin(model))


def replayed(model: PreTrainedModel, sequence: Sequence, before_pass: Callable[[], object] = tuple) -> Sequence:
    """With the scores of its policy's replay, if one is pending."""

    def run(feed: Feed, see: Listener) -> None:
        before_pass()
        runnable(model).run([feed], [], see)

    return score_by_replay(sequence, run)


class PackedPass:
    """The rows of a step one after another, as one entry of a batch."""

    def __init__(self, model: PreTrainedModel, step: Step, wanted: abc.Sequence[int]) -> None:
        self._model, self._attachment, self._wanted, total = model, attachment_of(model), wanted, step.firsts[-1]
        self._ids = np.frombuffer(b"".join([feed.ids for feed in step.feeds]), np.int32).astype(np.int64)
        starts = [feed.sequence.length + feed.sequence.position_shift for feed in step.feeds]
        positions = np.arange(total) + np.repeat(np.subtract(starts, step.firsts[:-1]), step.counts)
        self._inputs = {
            "input_ids": torch.from_numpy(self._ids[None]),
            "position_ids": torch.from_numpy(positions[None]),
        }
        self._forward = ForwardPass(self._attachment.native.pass_cache(step.settings.model), step, 1, total, 0, None)
        admit(self._forward, model, self._attachment.native, has_gradients=False)

    def whole(self) -> tuple[Program, Tokens, abc.Sequence[int]] | None:
        forward, placeholders = self._forward, self._attachment.placeholders
        if not (forward.trusted and forward.trusted.output) or any(feed.media for feed in forward.step.feeds):
            return None
        if placeholders and np.isin(self._ids, placeholders).any():
            return None
        return forward.trusted.program, Tokens(forward, *self._inputs.values()), self._wanted

    def result(self, logits: Tensor) -> Tensor:
        self._attachment.ran = self._forward.trusted.ran
        return logits

    @torch.no_grad()
    def run_own_code(self) -> Tensor:
        model, forward, wanted, device = self._model, self._forward, list(self._wanted), input_device(self._model)
        inputs = {name: x.to(device) for name, x in self._inputs.items()} | last_logits_only(model)
        if any(feed.media for feed in forward.step.feeds):
            add_media(inputs, forward.step.feeds, forward.step.firsts)
        # Given a count, Gemma 4 drops the earlier queries of its last layers, which takes the pass for one row.
        if (is_sliced := "logits_to_keep" in inputs) and (
            wanted != [len(self._ids) - 1] or len(forward.step.feeds) > 1
        ):
            inputs["logits_to_keep"] = torch.tensor(wanted, dtype=torch.long, device=device)
        output: Tensor = forward.run(lambda: model(**inputs, cache=forward.cache, use_cache=True, return_dict=True))[0][
            0
        ]
        self._attachment.ran = forward.ran
        return output if is_sliced else output[wanted]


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
    """Lets go of the tensors that the program and graphs read, which the model may be about to replace."""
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
        PackedPass(model, step, [1]).run_own_code()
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
        PackedPass(model, FirstLayer([_bare_feed(model, encode_ids(ids))]), [len(ids) - 1]).run_own_code()
    except Found as found:
        return found.args[0], found.args[1]
    raise AssertionError


def _bare_feed(model: PreTrainedModel, ids: bytes) -> Feed:
    return Feed(Sequence(Settings.of(architecture(model), Pools(), "exact", snapshot_bytes=0)), ids)


def _conditions(model: PreTrainedModel) -> object:
    device = input_device(model)
    return device, model.dtype, torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
