"""The cache that transformers sees: a list of sequences, dressed as a padded batch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from kvfold.cache.options import FP8Scales
from kvfold.cache.pools import Pools
from kvfold.cache.settings import Settings
from kvfold.checks import whole_number
from kvfold.errors import CacheFileError, InvalidInput
from kvfold.formats import Format, parse_format
from kvfold.hf.attaching.running import PassCache
from kvfold.hf.caching.padding import crop_rows, select_rows
from kvfold.hf.caching.state import CacheState
from kvfold.hf.caching.stats import CacheStats, describe
from kvfold.hf.identity import describe_model, model_difference
from kvfold.hf.model import architecture, layer_devices
from kvfold.hf.weights.checkpoint import checkpoint_scales
from kvfold.hf.weights.gains import key_gains
from kvfold.policies import Policy, ThinK
from kvfold.runtime.feed import Drafting
from kvfold.setting import Setting
from kvfold.storage import cache_file
from kvfold.storage.cache_file import Rows
from kvfold.storage.container import Contents, validating
from kvfold.storage.policies import read_policy
from kvfold.storage.projections import load_projections


class Cache(PassCache):
    """A paged, compressed cache for an attached model: `model.generate(**inputs, cache=cache)`.

    A forward pass or a method that raises leaves the cache as it was. One thread uses a cache at a
    time; its forks can be used by other threads meanwhile.
    """

    def __init__(
        self,
        model: nn.Module,
        format: Format = "int8",
        evict: Policy | None = None,
        prune: ThinK | None = None,
        max_bytes: int | str | None = None,
        backend: str = "auto",
        *,
        scales: FP8Scales | Literal["dynamic"] | None = None,
        latent: Path | str | None = None,
        sparse: bool | float | None = None,
        snapshot_interval: int = 64,
        snapshot_bytes: int | str | None = None,
    ) -> None:
        if isinstance(format, str) and any(sign in format for sign in "+:"):
            raise InvalidInput(f"{format!r:.80} is a setting, not a format. Pass it to Cache.from_setting.")
        pools, shape, source = Pools(backend, max_bytes), architecture(model), "given"
        if scales is None and latent is None and "fp8_e4m3" in parse_format(format):  # checkpoints' follow its range
            scales, source = checkpoint_scales(model), "checkpoint"
        fixed: Any = None if isinstance(scales, str) and scales == "dynamic" else scales
        projections = None if latent is None else load_projections(latent)
        options = fixed, source, projections, snapshot_interval, snapshot_bytes, sparse
        settings = Settings.of(shape, pools, format, evict, prune, *options)
        self._bind(model, settings.with_gains(key_gains(model, shape.windows)) if settings.takes_gains else settings)

    @classmethod
    def from_setting(cls, model: nn.Module, setting: str | Setting, tokenizer: Any = None, **options: Any) -> "Cache":
        """A cache for a setting as the commands spell it, such as "int4+kvzip:0.75".

        `tokenizer` goes to a policy that replays the prompt. `options` are the constructor's other arguments.
        """
        return cls(model, **setting_options(setting, tokenizer, options))

    def _bind(self, model: nn.Module, settings: Settings) -> None:
        self.state = CacheState(model, settings)
        super().__init__(settings.model)

    @property
    def nbytes(self) -> int:
        """Every byte that the cache holds, but for the token ids. Pages that it shares with a fork count in both."""
        return self.state.nbytes

    def stats(self) -> CacheStats:
        return describe(self.state.settings, self.state.rows, self.nbytes, self.state.backend, self.state.ran)

    def held_positions(self, layer: int, row: int = 0) -> list[Tensor]:
        """For each KV head of a layer, the places among the row's real tokens of those that it holds."""
        layer, sequences = (
            whole_number("layer", layer, 0, self.state.settings.model.layers - 1),
            self.state.rows.sequences,
        )
        history = sequences[whole_number("row", row, 0, len(sequences) - 1)].history(layer) if sequences else None
        return [head[head >= 0] for head in torch.from_numpy(history.dense_positions()).long()] if history else []

    def fork(self) -> "Cache":
        """An independent cache that shares this one's pages until either is written to, and its byte limit."""
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), state=self.state.fork())
        PassCache.__init__(fork, self.state.settings.model)
        return fork

    def save(self, path: Path | str) -> None:
        """Writes the cache, as it is, to one safetensors file. The file appears whole or not at all."""
        contents, settled = Contents({"model": describe_model(self.state.model())}), self.fork()
        settled.state.publish([self.state.rows])
        contents.manifest["drafting"] = {
            "may_crop": self.state.drafting.may_crop,
            "most_tokens": self.state.drafting.most,
        }
        cache_file.add_settings(contents, self.state.settings)
        cache_file.add_rows(contents, self.state.settings, settled.state.rows)
        cache_file.add_tokens(contents, settled.state.rows.sequences)
        cache_file.write_cache_file(path, contents)

    @classmethod
    def load(
        cls,
        path: Path | str,
        model: nn.Module,
        *,
        evict: Policy | None = None,
        tokenizer: Any = None,
        max_bytes: int | str | None = None,
        backend: str = "auto",
    ) -> "Cache":
        """Reads what `save` wrote. A policy of your own, or KVzip's tokenizer, has to be passed again."""
        cache, pools, shape = object.__new__(cls), Pools(backend, max_bytes), architecture(model)
        Settings.of(shape, pools, "int8", evict)  # or the file would be blamed for a wrong policy
        contents = cache_file.read_cache_file(path)
        with validating(str(path)):
            manifest = contents.manifest
            if difference := model_difference(manifest["model"], model, contents.version):
                raise CacheFileError(f"{path} was saved with another model: {difference}. Load it with that model.")
            policy = read_policy(str(path), manifest["settings"]["evict"], evict, tokenizer)
            cache._bind(model, cache_file.read_settings(contents, shape, pools, policy))
            cache.state.rows = cache_file.read_rows(contents, cache.state.settings, layer_devices(model))
            most = manifest["drafting"]["most_tokens"]
            most = None if most is None else whole_number("most_tokens", most, 0)
            cache.state.drafting = Drafting(bool(manifest["drafting"]["may_crop"]), most)
        cache.state.check_limit(cache.state.rows)
        return cache

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("A kvfold cache cannot be pickled. Use save() for a file, or fork() for a copy.")

    def __repr__(self) -> str:
        return f"kvfold.Cache({self.stats()})"

    def reset(self) -> None:
        self.state.rows, self.state.drafting = Rows([]), Drafting()

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last tokens. As in transformers, the count is zero or negative."""
        columns = self.state.rows.columns
        self.state.publish(
            [crop_rows(self.state.rows, columns + whole_number("The count for crop", tokens_to_remove, -columns, 0))]
        )

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        repeats = whole_number("repeats", repeats, 1)
        self.batch_select_indices(torch.arange(len(self.state.rows.sequences)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if not (count := len(self.state.rows.sequences)):
            return
        try:
            chosen = np.arange(count)[torch.as_tensor(indices).cpu().numpy()]
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise InvalidInput(f"Cannot select those of the cache's {count} rows: {error}") from error
        if chosen.ndim != 1 or not len(chosen):
            raise InvalidInput("Select rows with a vector of at least one index. To remove all of them, use reset().")
        self.state.publish([select_rows(self.state.rows, chosen.tolist())])

    def activate_past_recording(self, recurrent_states_to_keep: int = 16, **kwargs: Any) -> None:
        """Announces drafts: the policies then wait for the `crop` that accepts them."""
        most = whole_number("recurrent_states_to_keep", recurrent_states_to_keep, 0)
        self.state.rows, self.state.drafting = self.state.rows._replace(drafted=0), Drafting(True, most)

    @property
    def records_past(self) -> bool:
        return self.state.drafting.may_crop

    @records_past.setter
    def records_past(self, value: bool) -> None:
        if value:
            self.activate_past_recording()
        else:
            self.state.drafting = Drafting()

    @property
    def batch_size(self) -> int:
        return len(self.state.rows.sequences) or -1

    @property
    def is_initialized(self) -> bool:
        return self.state.rows.columns > 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx) if self.is_running else self.state.rows.columns

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return super().get_recurrent_states_to_keep() if self.is_running else self.state.drafting.most or 0


def setting_options(setting: str | Setting, tokenizer: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Cache` that a setting stands for, together with the other `options`."""
    if not isinstance(setting, str | Setting):
        raise InvalidInput(f'A setting is a string such as "int4+kvzip:0.75", not {setting!r:.80}.')
    parsed = Setting.parse(setting) if isinstance(setting, str) else setting
    chosen = {name: value for name, value in parsed.cache_options(tokenizer).items() if value is not None}
    if twice := sorted(chosen.keys() & options.keys()):
        raise InvalidInput(f"The setting {parsed} decides {twice[0]} already. Leave out {twice[0]}=.")
    return chosen | dict(options)
