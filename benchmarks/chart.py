"""The README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    names = list(results)[::-1]
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    series = {"by_hand": ("hand-written lax", "#9aa5b1", -0.2), "dy2st": ("dy2st", "#1f6feb", 0.2)}
    for key, (label, colour, offset) in series.items():
        speedups = [results[name]["eager"] / results[name][key] for name in names]
        places = [index + offset for index in range(len(names))]
        bars = axes.barh(places, speedups, 0.38, label=label, color=colour)
        axes.bar_label(bars, fmt="{:,.0f}×", fontsize=7, padding=2)
    axes.set_yticks(range(len(names)), names)
    axes.set(xscale="log", xlabel="times faster than eager JAX (log scale)", xlim=(1, None))
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right", reverse=True)
    figure.savefig(path, dpi=130)
