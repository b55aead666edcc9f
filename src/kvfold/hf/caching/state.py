"""What a `Cache` holds, as the rest of kvfold reads and changes it. Users do not."""

import copy
import warnings
import weakref

from torch import nn
from transformers import PreTrainedModel

from kvfold.cache.sequence import total_bytes, unpaged_bytes
from kvfold.cache.settings import Settings
from kvfold.errors import InvalidInput, OutOfPages
from kvfold.hf.attaching.steps import attachment_of, replayed
from kvfold.hf.images.media import MediaPrompt
from kvfold.hf.model import input_device, pretrained_modules, refuse_prefix_tuning
from kvfold.runtime.compression import apply_changes, plan_changes
from kvfold.runtime.feed import Chunk, Drafting
from kvfold.storage.cache_file import Rows


class CacheState:
    rows = Rows([])  # replacing this is the only way to change a cache
    undo: Rows | None = None  # what a failure goes back to, while generate() has rewound the cache and run no pass
    chunks: list[Chunk] | None = None  # for each row, during a prefill
    prompt_columns = 0  # during generate(): the columns after these are its own
    media: MediaPrompt | None = None  # the prompt that is being read, if it has images
    drafting = Drafting()
    shared_prefix: object = None  # a store offers it to later prompts for as long as this cache or a fork lives
    ran: tuple[str | None, str | None] = None, None  # what ran the last pass, and why not all of it was native

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        refuse_prefix_tuning(model)
        modules = pretrained_modules(model)
        self.settings, self.backend = settings, settings.pools.backend(input_device(modules[0]))
        self._models, self.outer_model = weakref.WeakSet(modules), weakref.ref(modules[0])

    def fork(self) -> "CacheState":
        fork = copy.copy(self)
        fork.undo, fork.prompt_columns, fork.chunks, fork.media = None, 0, None, None
        return fork

    @property
    def nbytes(self) -> int:
        self.settings.pools.release()
        return _bytes_of(self.rows)

    def model(self) -> PreTrainedModel:
        if (model := self.outer_model()) is None:
            raise InvalidInput("The cache's model is gone, and this needs it. Keep the model for as long as the cache.")
        return model

    def check_model(self, model: PreTrainedModel) -> None:
        if self.outer_model() is None and any(child in self._models for child in model.children()):
            self.outer_model = weakref.ref(model)  # a bound method has brought the model back
            self._models.add(model)
        if model not in self._models:
            raise InvalidInput("This cache was made for another model. Make one with kvfold.Cache(model).")
        attachment_of(model)

    def publish(self, new: list[Rows], undo: list[Rows] | None = None, compress: bool = True) -> None:
        """Lets the policies act on the one entry of `new`, and makes it the cache's.

        It is taken out of the list so that no caller keeps its old pages alive. `undo` is emptied if the caller's
        way back has to be given up for want of room.
        """
        rows, due = new.pop(), {}
        if compress and any(sequence.pending for sequence in rows.sequences):
            rows = rows._replace(sequences=[*rows.sequences])
            for row in range(len(rows.sequences)):
                if (pending := rows.sequences[row].pending) and pending.replayed:
                    rows.sequences[row] = replayed(self.model(), rows.sequences[row])
                rows.sequences[row], due[row] = plan_changes(rows.sequences[row])
        is_longer = rows.columns > self.rows.columns
        if self.chunks is not None:
            self.rows = rows  # prefill can undo this, so each layer's old pages go before the next takes any
        has_room = True
        try:
            for row, changes in due.items():
                apply_changes(rows.sequences, row, changes)
        except OutOfPages:
            if self.chunks is not None or not self.rows.columns:
                raise
            has_room = False  # the traceback holds the old pages until this block ends
        if has_room:
            if is_longer:
                self.check_limit(rows)
            self.rows = rows
        else:
            self.rows, self.undo, (undo or [])[:] = rows, None, []
            try:
                for row, changes in due.items():
                    apply_changes(rows.sequences, row, changes)
            except OutOfPages as error:
                warnings.warn(
                    f"There was no room to compress the cache, so it is above its target. {error}", stacklevel=2
                )

    def check_limit(self, rows: Rows) -> None:
        """The pools count pages as they are taken. This adds recurrent state and the policies' records."""
        limit = self.settings.pools.budget.limit
        if limit is not None and unpaged_bytes(rows.sequences) and (size := _bytes_of(rows)) > limit:
            raise OutOfPages(
                f"The cache needs {size:,} bytes, and max_bytes is {limit:,}. Raise it, or use a smaller format."
            )


def _bytes_of(rows: Rows) -> int:
    return total_bytes(rows.sequences) + (0 if rows.padding is None else rows.padding.nbytes)
