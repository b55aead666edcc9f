"""All that is needed to start a service, in a form that can be sent to another machine."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

from kvfold.errors import InvalidInput
from kvfold.hf.caching.prefix_store import PrefixStore
from kvfold.hf.loading import load_config, load_model, load_processor, load_tokenizer, quieten_transformers
from kvfold.server.service import Service
from kvfold.serving.engine import Engine
from kvfold.serving.requests import Request
from kvfold.setting import Setting
from kvfold.storage.prefixes.choice import StoreChoice
from kvfold.text.tokens import encode_text


@dataclass(frozen=True)
class ServiceRecipe:
    model: str
    name: str  # as clients see it
    setting: Setting
    dtype: str
    device: str
    weights: str | None
    store: StoreChoice | None
    max_bytes: int | None
    max_running: int
    max_waiting: int
    thinking: bool
    stores_always: bool = False
    draft: bool = True

    def from_anywhere(self) -> "ServiceRecipe":
        """A replica runs in another folder. A name on the Hub and a store's URL stay as they are."""
        model, latent, store = _absolute(self.model), self.setting.latent, self.store
        if store and "://" not in store.location:
            store = store._replace(location=_absolute(store.location))
        setting = replace(self.setting, latent=latent and _absolute(latent))
        return replace(self, model=model if os.path.exists(model) else self.model, setting=setting, store=store)

    def start(self) -> Service:
        quieten_transformers()
        tokenizer = load_tokenizer(self.model)
        processor = self._processor()
        model = load_model(self.model, self.dtype, self.device, self.weights, images=processor is not None)
        store = PrefixStore(*self.store) if self.store else None
        engine = Engine(
            model,
            tokenizer,
            setting=self.setting,
            store=store,
            max_bytes=self.max_bytes,
            max_running=self.max_running,
            max_waiting=self.max_waiting,
            draft=self.draft,
        )
        try:  # a model's first pass also checks its layers, which the first client should not wait for
            engine.generate(Request(encode_text(tokenizer, "a b"), 2, ignore_eos=True, share_all=False, store=False))
        except BaseException:
            engine.close(0)
            raise
        memory = self.store.memos() if self.store else None
        return Service(
            engine,
            model,
            tokenizer,
            self.name,
            thinking=self.thinking,
            memory=memory,
            processor=processor,
            stores_always=self.stores_always,
        )

    def _processor(self) -> Any:
        if getattr(load_config(self.model), "vision_config", None) is None:
            return None
        try:
            return load_processor(self.model)
        except InvalidInput as error:
            warnings.warn(f"Requests with images will be refused. {error}", stacklevel=1)
            return None


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
