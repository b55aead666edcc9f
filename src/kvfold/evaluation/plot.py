"""Draws quality against size."""

import io
from importlib import import_module
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

from kvfold.errors import InvalidInput

if TYPE_CHECKING:
    from kvfold.evaluation.measure import Measurement
    from kvfold.evaluation.run import Evaluation

_LEAST_KL = 1e-6  # a logarithmic axis has no zero
_DIRECTIONS = (-1, 1), (1, -1), (-1, 0), (1, 0), (1, 1), (-1, -1)  # error bars lie straight above and below
_DISTANCES = 7, 16, 26  # in points
_MARKER_PIXELS = 7


def require_matplotlib() -> Any:
    try:
        return import_module("matplotlib.figure")
    except ImportError as error:
        raise InvalidInput('A plot needs matplotlib: pip install ".[plot]" in a clone.') from error


def plot(evaluation: "Evaluation") -> bytes:
    """A PNG."""
    draw(evaluation).savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def draw(evaluation: "Evaluation") -> Any:
    """KL, pass keys and tasks each have a panel, because none predicts the others."""
    reference, trials = evaluation.results[0], len(evaluation.depths)
    figure = require_matplotlib().Figure(figsize=(12, 5), dpi=120, layout="constrained")
    panels = figure.subplots(1, 3 if reference.tasks else 2, sharex=True)
    labels = []
    for index, ((name, points), marker) in enumerate(zip(_lines(evaluation).items(), cycle("osD^vPX<>ph"))):
        results = [result for _, result in points]
        sizes = [reference.nbytes / result.nbytes for result in results]
        style = {"color": f"C{index}", "marker": marker, "markersize": 6, "capsize": 2, "alpha": 0.85}
        if results[0] is not reference:
            heights = [max(x.kl, _LEAST_KL) for x in results]
            errors = [min(x.kl_error or 0, 0.9 * height) for x, height in zip(results, heights, strict=True)]
            panels[0].errorbar(sizes, heights, errors, **style)
            labels += [(x[0], at, f"C{index}") for x, *at in zip(points, sizes, heights, strict=True) if x[0]]
        panels[1].errorbar(sizes, [sum(x.found_after) for x in results], label=_literal(name), **style)
        if reference.tasks:
            scores = [x.tasks["all"].agreement for x in results]
            panels[2].errorbar(sizes, [100 * x.mean for x in scores], [100 * (x.error or 0) for x in scores], **style)
    panels[0].set(yscale="log", ylabel="KL (nats)", title="Divergence (lower is better)")
    panels[0].margins(0.12)
    panels[1].set(
        ylim=(-0.07 * trials, 1.07 * trials), ylabel=f"Found, of {trials}", title="Pass keys, asked afterwards"
    )
    panels[1].locator_params(axis="y", integer=True)
    for axes in panels[2:]:
        axes.set(ylim=(-7, 107), ylabel="% of the uncompressed reply", title="Agreement on the tasks")
    for axes in panels:
        axes.set_xlabel("Times smaller than uncompressed")
        axes.grid(alpha=0.25)
    figure.suptitle(_literal(f"{evaluation.model}, {evaluation.dtype}, prompts of {evaluation.prompt_tokens:,} tokens"))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    _place(panels[0], labels)
    return figure


def _lines(evaluation: "Evaluation") -> dict[str, list[tuple[str, "Measurement"]]]:
    """Settings that differ only in their ratio, or only in their budget, with that amount, from largest to smallest."""
    from kvfold.setting import Setting

    lines: dict[str, list[tuple[str, Measurement]]] = {}
    for result in evaluation.results:
        setting, name = Setting.parse(result.setting), result.setting
        amount = "" if setting.evict is None else str(setting.budget or setting.compression_ratio)
        if amount:
            name = name.replace(f":{amount}", ":BUDGET" if setting.budget else ":RATIO", 1)
        name += f", {result.weights} weights" if result.weights else ""
        lines.setdefault(name, []).append((amount, result))
    return {name: sorted(points, key=lambda point: -point[1].nbytes) for name, points in lines.items()}


def _place(axes: Any, labels: list[tuple[str, Any, str]]) -> None:
    """Each label takes the nearest place that covers no marker and no other label. With none, it is left out."""
    box, frame = import_module("matplotlib.transforms").Bbox, axes.get_window_extent()
    points = [point for bars in axes.containers for point in axes.transData.transform(bars.lines[0].get_xydata())]
    taken = [box([point - _MARKER_PIXELS, point + _MARKER_PIXELS]) for point in points]
    for text, at, colour in labels:
        for distance, (right, up) in product(_DISTANCES, _DIRECTIONS):
            sides = {"ha": ("center", "left", "right")[right], "va": ("center", "bottom", "top")[up]}
            offset = distance * right, distance * up
            label = axes.annotate(text, at, offset, textcoords="offset points", color=colour, fontsize=9, **sides)
            extent = label.get_window_extent().padded(1)
            if not extent.count_overlaps(taken) and frame.count_contains(extent.corners()) == len(extent.corners()):
                taken.append(extent)
                break
            label.remove()


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
