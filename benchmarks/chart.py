"""The README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt


def draw(jobs: dict[str, tuple[bool, float]], path: Path) -> None:
    """For each job, whether it compiles whole, and its time over the undecorated one's."""
    names = sorted(jobs, key=lambda name: -jobs[name][1])
    figure, axes = plt.subplots(figsize=(7, 1 + 0.17 * len(names)), layout="constrained")
    for is_whole, label, colour in ((True, "whole", "#1f6feb"), (False, "in part", "#9aa5b1")):
        places = [place for place, name in enumerate(names) if jobs[name][0] == is_whole]
        speedups = [1 / jobs[names[place]][1] for place in places]
        bars = axes.barh(places, speedups, 0.7, label=f"compiles {label}", color=colour)
        axes.bar_label(bars, fmt="{:.3g}×", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(names)), [name.replace("_", " ") for name in names], fontsize=8)
    axes.set(xscale="log", xlabel="times faster than undecorated (log scale)")
    axes.margins(x=0.15, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
