"""Draws quality against size."""

import io
from importlib import import_module
from itertools import cycle
from typing import TYPE_CHECKING, Any

from kvfold.errors import InvalidInput

if TYPE_CHECKING:
    from kvfold.evaluation.run import Evaluation

_LEAST_KL = 1e-6  # a logarithmic axis has no zero


def require_matplotlib() -> Any:
    try:
        return import_module("matplotlib.figure")
    except ImportError as error:
        raise InvalidInput('A plot needs matplotlib: pip install ".[plot]" in a clone.') from error


def plot(evaluation: "Evaluation") -> bytes:
    """A PNG: KL in one panel and retrieval in the other, because neither predicts the other."""
    figure = require_matplotlib().Figure(figsize=(11, 4.4), dpi=130, layout="constrained")
    divergence, retrieval = figure.subplots(1, 2, sharex=True)
    reference, trials = evaluation.results[0], len(evaluation.depths)
    for index, (result, marker) in enumerate(zip(evaluation.results, cycle("osD^vPX<>ph"))):
        size, style = 100 * result.nbytes / reference.nbytes, {"color": f"C{index}", "marker": marker}
        if result is not reference:
            divergence.plot(size, max(result.kl, _LEAST_KL), markersize=8, alpha=0.85, **style)
        in_prompt, after = sum(result.found_in_prompt), sum(result.found_after)
        retrieval.plot([size, size], [in_prompt, after], color=style["color"], linestyle=":")
        retrieval.plot(size, in_prompt, markersize=13, fillstyle="none", **style)
        retrieval.plot(size, after, markersize=7, linestyle="", alpha=0.85, label=_literal(result.setting), **style)
    divergence.set(yscale="log", ylabel="KL (nats)", title="Divergence from uncompressed (lower is better)")
    retrieval.set(ylim=(-0.07 * trials, 1.07 * trials), ylabel=f"Pass keys found, of {trials}")
    retrieval.set_title("Asked in the prompt (hollow) and after it (solid)")
    retrieval.locator_params(axis="y", integer=True)
    for axes in (divergence, retrieval):
        axes.set_xlabel("Cache size (% of uncompressed)")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
    figure.suptitle(_literal(f"{evaluation.model}, {evaluation.dtype}, prompts of {evaluation.prompt_tokens:,} tokens"))
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
