"""A cache's options by name, as the command line gives them."""

from dataclasses import dataclass
from typing import Any

from kvfold.cache.options import SPARSE_KEEPS_ALL, SPARSE_THRESHOLD, sparse_threshold
from kvfold.errors import InvalidInput
from kvfold.formats import Format, parse_format
from kvfold.policies import POLICIES, Policy, ReplayPolicy, ThinK

_EXAMPLE = "int4+snapkv:0.75+adaptive+think:0.4"


@dataclass(frozen=True)
class Setting:
    format: str = "int8"  # or "KEYS,VALUES"
    evict: str | None = None
    compression_ratio: float | None = None
    budget: int | None = None
    adaptive: bool = False
    prune: float | None = None
    latent: str | None = None
    sparse: float | None = None  # the threshold

    def __post_init__(self) -> None:
        if self.evict is None and (self.compression_ratio is not None or self.budget is not None or self.adaptive):
            raise InvalidInput("--compression-ratio, --budget and --adaptive need a policy. Name one with --evict.")
        if self.sparse is not None and (self.evict or self.prune):
            raise InvalidInput(SPARSE_KEEPS_ALL)
        self.cache_options(None)

    @staticmethod
    def parse(text: str) -> "Setting":
        """The inverse of `str`. After a policy, a number below 1 is a ratio and any other a budget."""
        fields: dict[str, Any] = {}
        text, has_latent, latent = text.partition("latent:")
        for part in filter(None, map(str.strip, text.split("+"))):
            name, colon, amount = part.lower().partition(":")
            try:
                if name == "sparse":
                    new: dict[str, Any] = {"sparse": float(amount) if colon else SPARSE_THRESHOLD}
                elif not colon:
                    new = {"adaptive": True} if name == "adaptive" else {"format": name}
                elif name == "think":
                    new = {"prune": float(amount)}
                else:
                    new = {"compression_ratio": float(amount)} if float(amount) < 1 else {"budget": int(amount)}
                    new["evict"] = name
            except ValueError as error:
                raise InvalidInput(f"Cannot read {part!r}. A setting looks like {_EXAMPLE}.") from error
            if new.keys() & fields.keys():
                if "format" in new:
                    Setting(name)  # it may be no format at all
                raise InvalidInput(f"{part!r} conflicts with an earlier part. A setting looks like {_EXAMPLE}.")
            fields |= new
        return Setting(**fields, latent=latent if has_latent else None)

    def __str__(self) -> str:
        parts = [
            self.format,
            self.evict and f"{self.evict.lower()}:{self.budget or self.compression_ratio}",
            self.adaptive and "adaptive",
            self.prune and f"think:{self.prune}",
            self.sparse is not None and ("sparse" if self.sparse == SPARSE_THRESHOLD else f"sparse:{self.sparse}"),
            self.latent and f"latent:{self.latent}",
        ]
        return "+".join(str(part) for part in parts if part)

    def cache_options(self, tokenizer: Any) -> dict[str, Any]:
        """The keyword arguments of `kvfold.Cache`."""
        keys, comma, values = self.format.partition(",")
        format: Format = (keys.strip(), values.strip()) if comma else keys
        parse_format(format)
        prune = None if self.prune is None else ThinK(self.prune)
        evict, sparse = self._policy(tokenizer), sparse_threshold(self.sparse)
        return {"format": format, "evict": evict, "prune": prune, "latent": self.latent, "sparse": sparse}

    def _policy(self, tokenizer: Any) -> Policy | None:
        if self.evict is None:
            return None
        kind = POLICIES.get(self.evict.lower())
        if kind is None:
            raise InvalidInput(f"Unknown policy {self.evict!r}. Use one of {', '.join(POLICIES)}.")
        if (self.compression_ratio is None) == (self.budget is None):
            raise InvalidInput("--evict needs exactly one of --compression-ratio and --budget.")
        extra = {"tokenizer": tokenizer} if issubclass(kind, ReplayPolicy) else {}
        return kind(self.compression_ratio, self.budget, adaptive=self.adaptive, **extra)
