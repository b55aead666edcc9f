from typing import Any

class Pool:
    def __init__(
        self, keys: int, key_width: int, values: int, value_width: int, page_tokens: int, slab_pages: int, /
    ) -> None: ...
    def set_slab(self, index: int, memory: Any) -> None: ...
    @property
    def page_bytes(self) -> int: ...

def supported_builds() -> list[str]: ...
def select_build(name: str, /) -> None: ...
def current_build() -> str: ...
def use_torch_threads(library: str, /) -> bool: ...
def append(
    pool: Pool,
    table: Any,
    stored: Any,
    keys: Any,
    values: Any,
    firsts: Any,
    counts: Any,
    scales: Any,
    centres: Any,
) -> int: ...
def weigh(job: Any, value_width: int, by_maximum: bool, *softmax: Any) -> None: ...
def attend(
    jobs: list[Any], heads: int, latent: bool, scale: float, softcap: float, window: int, sinks: Any
) -> None: ...
def delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    initial_state: Any,
    output: Any,
    final_state: Any,
    scale: float,
    modulo: bool,
    normalize: bool,
) -> None: ...
def linear(input: Any, weight: Any, bias: Any, output: Any) -> None: ...
