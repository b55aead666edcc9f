"""Which requests may share prefixes: those with one salt, on the same model."""

import warnings

from torch import nn

from kvfold.errors import UnsupportedModel
from kvfold.hf.attaching.runner import Runner
from kvfold.hf.identity import digest_json, store_keys
from kvfold.runtime.prefixes import Key
from kvfold.serving.requests import Request


class Keys:
    """The weights are hashed once. A hook that is added or removed later makes another model, with no store."""

    def __init__(self, runner: Runner, has_store: bool) -> None:
        model, switch, everywhere = runner.model, runner.settings.model.rope_switch, nn.modules.module
        self._tables = [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]
        self._tables += [x for module in model.modules() for x in (module._forward_pre_hooks, module._forward_hooks)]
        self._first_hooks, self._stored = self.hooks(), list[list[str]]()
        try:
            if has_store:
                self._stored = [store_keys(model, runner.settings, x) for x in ([0, switch + 1] if switch else [0])]
        except UnsupportedModel as error:
            warnings.warn(f"The store is not used. {error}", stacklevel=3)

    def hooks(self) -> frozenset[int]:
        """The numbers of those that are not kvfold's or transformers' own."""
        found = (item for table in filter(None, self._tables) for item in table.copy().items())
        homes = ((number, str(getattr(getattr(x, "func", x), "__module__", ""))) for number, x in found)
        return frozenset(number for number, home in homes if not home.startswith(("kvfold.", "transformers.")))

    def of(self, request: Request, hooks: frozenset[int], is_long: bool) -> Key:
        """`is_long` is past the switch of long RoPE."""
        salt, may_store = request.cache_salt, self._stored and request.store and hooks == self._first_hooks
        names = self._stored[is_long] if may_store else []
        return Key((salt, hooks, is_long), tuple(x if salt is None else digest_json([x, salt]) for x in names))
