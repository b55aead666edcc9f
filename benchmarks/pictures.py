"""Draws the README's two pictures from the tables in docs/benchmarks.md, so that each figure is written once."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
OURS, THEIRS = "#1f6fb2", "#a7adb4"
LLAMA_CPP_BITS = {"f16": 16, "q8_0": 8.5, "q4_0": 4.5}


def read_table(header: str) -> dict[str, list[str]]:
    """The rows of the table whose header begins so, by their first cell."""
    lines = (
        ("| " + header + (DOCS / "benchmarks.md").read_text().split("| " + header, 1)[1]).split("\n\n")[0].splitlines()
    )
    rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines[2:])
    return {name: cells for name, *cells in rows}


def bars(axes: plt.Axes, values: dict[str, float], labels: list[str], title: str) -> None:
    colours = [OURS if name.startswith("kvfold") else THEIRS for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), labels, padding=3)
    axes.set(xlim=(0, 1.3 * max(values.values())), xticks=[], ylim=(len(values) - 0.5, -0.5))
    axes.set_title(title, loc="left", fontsize=10)
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def speed() -> None:
    rows = read_table("SmolLM3-3B | Reading")
    titles = {"Reading 512 tokens": "s", "A new token after 512": "ms", "A new token after 8,000": "ms"}
    figure, panels = plt.subplots(1, 3, figsize=(9, 1.6), sharey=True, layout="constrained")
    for column, (axes, (title, unit)) in enumerate(zip(panels, titles.items(), strict=True)):
        times = {engine: float(rows[engine][column]) for engine in ("llama.cpp", "kvfold")}
        bars(axes, times, [f"{x:.1f} {unit}" for x in times.values()], title)
    figure.suptitle("SmolLM3-3B as Q4_K_M, on 2 cores of an AMD EPYC with AVX-512. Shorter is faster.", size=10)
    figure.savefig(DOCS / "speed.png", dpi=110)


def size() -> None:
    ours = {name: cells[:2] for name, cells in read_table("Cache | Times").items() if name != "exact"}
    values = {f"llama.cpp {name}": 16 / bits for name, bits in LLAMA_CPP_BITS.items()}
    labels = [f"{x:.1f}" for x in values.values()] + [f"{float(x):.1f}  (KL {kl})" for x, kl in ours.values()]
    values |= {f"kvfold {name}": float(smaller) for name, (smaller, _) in ours.items()}
    figure, axes = plt.subplots(figsize=(9, 2.3), layout="constrained")
    bars(axes, values, labels, "Times smaller than a 16-bit cache, for 4,096 tokens of SmolLM3-3B. KL is the loss.")
    figure.savefig(DOCS / "size.png", dpi=110)


if __name__ == "__main__":
    speed()
    size()
