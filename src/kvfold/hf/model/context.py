"""How long a model's prompts may be."""

from typing import Any

from kvfold.errors import InvalidInput


def check_context(config: Any, tokens: int) -> None:
    limit = context_length(config)
    if limit is not None and tokens > limit:
        raise InvalidInput(
            f"The prompt has {tokens:,} tokens, and the model's context is {limit:,} (max_position_embeddings). "
            "Shorten it, or use a model with a longer context."
        )


def context_length(config: Any) -> int | None:
    """The longest prompt that the model was made for, with any RoPE scaling that its config declares."""
    length: int | None = getattr(config, "max_position_embeddings", None)
    if length is None:
        return None
    for rope in _rope_settings(config):
        if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            base = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            length = max(length, int(base * (rope.get("factor") or 1)))
    return length


def rope_switch(config: Any) -> int | None:
    """The length past which long RoPE changes its frequencies, and so outdates every cached key."""
    for rope in _rope_settings(config):
        if rope.get("rope_type") == "longrope":
            switch: int | None = rope.get("original_max_position_embeddings")
            return switch
    return None


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]
