"""A model's forward pass with a `Cache`: checks that it continues what the cache holds, and makes it one step."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvfold.cache.ragged import Mask
from kvfold.cache.sequence import UNKNOWN, Sequence
from kvfold.cache.spec import RECENT_TOKENS
from kvfold.checks import has_data, refuse_tracing
from kvfold.errors import InvalidInput, forget_locals
from kvfold.hf import internals
from kvfold.hf.attaching.overrides import Method
from kvfold.hf.attaching.passes import Tokens, admit, last_of_rows, run_decoder, unusual_input
from kvfold.hf.attaching.running import ForwardPass, PassCache, running
from kvfold.hf.attaching.steps import attachment_of, run_decoding, runnable
from kvfold.hf.attaching.traced import TracedCache, Tracer, can_trace, resuming
from kvfold.hf.caching.cache import Cache
from kvfold.hf.caching.padding import mask_of, padding_of, repeated
from kvfold.hf.caching.tokens import image_positions, media_of, new_shifts, token_ids
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import check_context
from kvfold.models.program import Program
from kvfold.runtime.feed import Feed
from kvfold.runtime.step import Step
from kvfold.storage.cache_file import Rows

_HOW_TO_CONTINUE = (
    "Pass the cached tokens followed by at least one new one, or crop() or reset() the cache to a shared prefix."
)


def find_cache(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Cache | None:
    for value in (*kwargs.values(), *args):
        if isinstance(value, Cache):
            return value
    return None


def forward(model: PreTrainedModel, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """The outermost model that gets a kvfold cache makes the whole call one step."""
    if torch.compiler.is_compiling():
        found = [x for x in (*kwargs.values(), *args) if isinstance(x, PassCache) and not isinstance(x, TracedCache)]
        return _leave_graph(model, stock, args, kwargs) if found else stock(*args, **kwargs)
    inner = running.forward
    if inner is not None and inner.trusted and model is inner.trusted.decoder():
        inputs = _by_keyword(stock, args, kwargs)
        if inputs.get("cache") is inner.cache:
            return run_decoder(inner, stock, inputs)
    cache = find_cache(args, kwargs)
    if cache is None or (inner is not None and inner.cache is cache):
        return stock(*args, **kwargs)
    return _all_or_nothing(model, cache, stock, args, kwargs, getattr(model._compiled_call_impl, "tracer", None))


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _leave_graph(model: PreTrainedModel, stock: Method, args: Any, kwargs: Any) -> Any:
    return _plan_outside(torch._C._dynamo.eval_frame.get_eval_frame_callback(), model, stock, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _plan_outside(callback: Any, model: PreTrainedModel, stock: Method, args: Any, kwargs: Any) -> Any:
    cache = find_cache(args, kwargs)
    if cache is None or cache.is_running:
        return forward(model, stock, *args, **kwargs)
    return _all_or_nothing(model, cache, stock, args, kwargs, resuming(callback))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _all_or_nothing(
    model: PreTrainedModel, cache: Cache, stock: Method, args: Any, kwargs: Any, tracer: Tracer | None
) -> Any:
    undo = [cache.state.undo or cache.state.rows] if cache.state.chunks is None else []
    try:
        return _run(model, cache, stock, args, kwargs, undo, tracer)
    except BaseException as error:
        if undo:
            cache.state.rows = undo[0]
        forget_locals(error)
        raise


def _by_keyword(stock: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(stock).parameters, args, strict=False)) | kwargs if args else kwargs


class _PaddedPass(NamedTuple):
    """A step, as a call of a model's `forward` has asked for it."""

    forward: ForwardPass
    inputs: Mapping[str, Any]
    model: PreTrainedModel
    call: Callable[[], Any]

    def whole(self) -> tuple[Program, Tokens, list[int] | None] | None:
        forward, inputs, trusted = self.forward, self.inputs, self.forward.trusted
        if not (trusted and trusted.output) or trusted.is_wrapped or self.model is trusted.decoder():
            return None
        is_usual, count = (
            not (unusual_input(inputs) or internals.is_capturing_outputs()),
            inputs.get("logits_to_keep", 0),
        )
        if not is_usual or forward.packing or inputs.get("labels") is not None or type(count) is not int:
            return None
        tokens = Tokens(forward, inputs["input_ids"], inputs.get("position_ids"))
        return trusted.program, tokens, last_of_rows(*forward.shape, count)

    def result(self, logits: Tensor) -> Any:
        forward = self.forward
        forward.ran, logits = forward.trusted.ran, logits.view(forward.shape[0], -1, logits.shape[1])
        return internals.model_output(forward.trusted.output, logits=logits, cache=forward.cache)

    def run_own_code(self) -> Any:
        return self.call()


def _run(
    model: PreTrainedModel, cache: Cache, stock: Method, args: Any, kwargs: Any, undo: list[Rows], tracer: Tracer | None
) -> Any:
    inputs = _by_keyword(stock, args, kwargs)
    refuse_tracing()
    cache.state.check_model(model)
    cache.state.publish([cache.state.rows], undo)
    rows, tokens, real = _read_inputs(cache, inputs)
    if (most := cache.state.drafting.most) is not None and rows.drafted > max(most, 1):
        cache.state.drafting = cache.state.drafting._replace(most=None)  # no crop has come, so these are no drafts
    is_draft = cache.state.drafting.most is not None
    _check_length(model, rows, tokens, real, tokens > 1 and not (is_draft and rows.columns))
    count, columns = len(rows.sequences), rows.columns
    media = (
        cache.state.media
        if cache.state.media is not None and cache.state.media.start <= columns < cache.state.media.stop
        else None
    )
    if media is not None:
        inputs, args = inputs | media.pass_inputs(columns, tokens, count, inputs), ()
    elif inputs.get("inputs_embeds") is None and media_of(inputs):
        media = MediaPrompt(cache.state.outer_model() or model, inputs["input_ids"], inputs, start=columns)
    if attachment_of(model).image_positions and inputs.get("position_ids") is None:
        everything = np.ones((count, tokens), np.bool_) if real is None else real
        starts = [x.length + x.position_shift for x in rows.sequences]
        inputs, args = inputs | {"position_ids": image_positions(model, starts, inputs, everything)}, ()
    padding = rows.padding if real is None else padding_of(np.concatenate([mask_of(rows), real], 1))
    new = [Rows([], columns + tokens, padding, rows.drafted + tokens if is_draft else 0, rows.reused)]

    passes: list[ForwardPass] = []

    def dress(step: Step) -> _PaddedPass:
        passes[:] = [own := ForwardPass(cache, step, count, tokens, columns, real)]
        is_traced = (tracer or cache.state.backend.runs_ahead) and can_trace(own, inputs, padding is not None)
        if not (is_traced and tracer):
            admit(own, cache.state.outer_model() or model, attachment_of(model).native, torch.is_grad_enabled())

        def call() -> Any:
            if is_traced and (output := run_decoding(model, own, stock, inputs, tracer)) is not None:
                return output
            if own.trusted and model is own.trusted.decoder():
                return own.run(lambda: run_decoder(own, stock, inputs))
            return own.run(lambda: stock(*args, **kwargs) if args else stock(**inputs))

        return _PaddedPass(own, inputs, model, call)

    feeds = _feeds(model, cache, rows.sequences, inputs, real, media, columns)
    output, new[0].sequences[:] = runnable(model).run(feeds, dress=dress)
    cache.state.ran = passes[0].ran
    del feeds
    del rows
    cache.state.publish(new, undo, compress=not is_draft)
    cache.state.undo = None
    return output


def _read_inputs(cache: Cache, inputs: Mapping[str, Any]) -> tuple[Rows, int, Mask | None]:
    """What the pass continues, its width, and its real tokens if it has padding."""
    given = next((x for name in ("input_ids", "inputs_embeds") if (x := inputs.get(name)) is not None), None)
    if not isinstance(given, Tensor) or not has_data(given) or given.ndim < 2:
        raise InvalidInput("A kvfold cache needs input_ids [batch, tokens], or inputs_embeds.")
    rows, (count, tokens) = cache.state.rows, given.shape[:2]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if count == 0 or tokens == 0 or (positions is not None and positions.shape[-1] != tokens):
        raise InvalidInput(f"The input has no new tokens, or positions that do not match them. {_HOW_TO_CONTINUE}")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == count):
        raise InvalidInput(
            "A kvfold cache takes only a padding mask, [batch, tokens]. For any other mask, use a stock cache."
        )
    is_generated = tokens == 1 and 0 < cache.state.prompt_columns <= rows.columns and len(rows.sequences) == count
    if is_generated and (mask is None or mask.shape[1] == rows.columns + 1):
        return rows, tokens, None  # generate() has extended what was checked, and reading it would wait for the device
    if not rows.columns or _starts_over(rows, tokens, mask, positions):
        rows = Rows([Sequence(cache.state.settings)])
    rows = repeated(rows, count)
    return rows, tokens, None if mask is None else _real_tokens(rows, tokens, mask)


def _starts_over(rows: Rows, tokens: int, mask: Tensor | None, positions: Tensor | None) -> bool:
    """generate() feeds the whole prompt again when it is assisted, and where long RoPE begins."""
    if positions is None:
        return False
    first_positions = positions.reshape(-1, tokens)[:, 0]
    if mask is not None:
        return mask.shape[1] == tokens and not first_positions.any()
    first = int(first_positions.max())
    # Three axes are multimodal positions, which may lag behind the count of tokens.
    if positions.ndim == 2 and 0 < first < rows.columns and first < max(x.length for x in rows.sequences):
        raise InvalidInput(
            f"The input starts at position {first:,}, but the cache holds {rows.columns:,} tokens. {_HOW_TO_CONTINUE}"
        )
    return first == 0


def _real_tokens(rows: Rows, tokens: int, attention_mask: Tensor) -> Mask | None:
    if attention_mask.shape[1] != rows.columns + tokens:
        raise InvalidInput(
            f"The attention mask has {attention_mask.shape[1]:,} columns, but there are {rows.columns:,} cached "
            f"tokens and {tokens:,} new ones. {_HOW_TO_CONTINUE}"
        )
    mask: Mask = attention_mask.detach().bool().cpu().numpy()
    if not np.array_equal(mask[:, : rows.columns], mask_of(rows)):
        raise InvalidInput(
            "The attention mask differs from the one that the cached tokens were read with. "
            "Keep its earlier columns as they were, or reset() the cache."
        )
    real = mask[:, rows.columns :]
    return None if real.all() else real


def _check_length(model: PreTrainedModel, rows: Rows, tokens: int, real: Mask | None, is_prompt: bool) -> None:
    """A decoding step past the context is left to transformers, which warns."""
    if is_prompt:
        lengths = np.array([sequence.length for sequence in rows.sequences]) + (tokens if real is None else real.sum(1))
        check_context(attachment_of(model).config, int(lengths.max()))
    switch = rows.sequences[0].settings.model.rope_switch
    if switch is not None and 0 < rows.columns <= switch < rows.columns + tokens:
        raise InvalidInput(
            f"This model changes its RoPE frequencies after {switch:,} tokens, which outdates the cached keys. "
            f"Reset the cache and feed more than {switch:,} tokens in the first pass."
        )


def _feeds(
    model: PreTrainedModel,
    cache: Cache,
    sequences: list[Sequence],
    inputs: Mapping[str, Any],
    real: Mask | None,
    media: MediaPrompt | None,
    column: int,
) -> list[Feed]:
    attachment, settings, peers = attachment_of(model), cache.state.settings, len(sequences)
    given: Any = inputs.get("input_ids")
    unread = None
    is_decoding = given is not None and given.shape[1] == 1 and real is None and media is None
    if is_decoding and (cache.state.backend.runs_ahead or not given.is_cpu) and column and cache.state.chunks is None:
        ids, unread = np.full((peers, 1), UNKNOWN, np.int32), given.clone().unbind()
    else:
        ids = token_ids(inputs)
    if media is not None:
        media.label(ids, column)
    own = list(ids) if real is None else list(map(np.compress, real, ids))
    chunks: list[Any] = cache.state.chunks or [None] * peers
    may_prune = None
    if settings.prune:
        # All rows choose their channels at once, so they wait for one whose prompt has hardly begun.
        lengths = np.array([sequence.length + len(new) for sequence, new in zip(sequences, own, strict=True)])
        has_ended = [not (chunk and chunk.upcoming) for chunk in chunks]
        may_prune = bool(lengths.all() and (is_long := lengths > RECENT_TOKENS).any() and (is_long | has_ended).all())
    ticks = list(real) if real is not None and settings.model.recurrent else [None] * peers
    feeds = [
        Feed(sequence, new.tobytes(), chunk, cache.state.drafting, (), marks, peers, may_prune)
        for sequence, new, chunk, marks in zip(sequences, own, chunks, ticks, strict=True)
    ]
    if unread is not None:
        feeds = [x._replace(unread=((x.sequence.length, token),)) for x, token in zip(feeds, unread, strict=True)]
    if attachment.image_positions and ids.shape[1] > 1 and inputs["position_ids"].ndim == 3:
        positions = inputs["position_ids"].expand(-1, peers, -1).cpu().numpy()
        for row, feed in enumerate(feeds):
            if feed.ids:
                new = positions[:, row] if real is None else positions[:, row, real[row]]
                feeds[row] = feed._replace(shifts=new_shifts(feed.sequence.length, feed.sequence.position_shift, new))
    return feeds
