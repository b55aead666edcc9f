"""PyramidKV (Cai et al., arXiv 2406.02069)."""

from dataclasses import dataclass

from kvfold.policies.snapkv import SnapKV


@dataclass(frozen=True)
class PyramidKV(SnapKV):
    """SnapKV with a budget that falls linearly from the first layer to the last."""

    def layer_tokens(self, mean: int, depth: float, tokens: int) -> int:
        # The slope flattens where an end would hold fewer than the protected tokens, or more than there are.
        least = min(mean, max(mean / 20, self.protected_tokens, 2 * mean - tokens))
        return int(2 * mean - least - depth * 2 * (mean - least))
