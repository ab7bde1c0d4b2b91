"""Draws the GPU-seconds that each fault cost under each set-up."""

import matplotlib
from matplotlib.figure import Figure

# They differ in lightness too, for readers who do not see the hues.
FILLS = ("#b5651d", "#f2b05e", "#9fd3c3", "#1b6b5a")
BAR = 0.21


def draw(losses, path):
    """`losses` maps each set-up's title to the GPU-seconds and steps lost, by the kind of fault."""
    figure = Figure(figsize=(8, 3.8), layout="constrained", facecolor="white")
    axes = figure.subplots()
    kinds = list(next(iter(losses.values())))
    for at, ((title, by_kind), fill) in enumerate(zip(losses.items(), FILLS, strict=True)):
        seconds, steps = zip(*by_kind.values(), strict=True)
        rows = [row + (at - 1.5) * BAR for row in range(len(kinds))]
        bars = axes.barh(rows, seconds, BAR, color=fill, edgecolor="white", label=title)
        labels = [f"{each:.0f} ({count:g})" for each, count in zip(seconds, steps, strict=True)]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set(xticks=[], yticks=range(len(kinds)), yticklabels=kinds, xmargin=0.12)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle("GPU-seconds (and finished steps) that one fault costs an 8-GPU job", fontweight="bold")
    figure.legend(loc="outside lower center", ncols=len(losses), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "rlplacement"}):
        figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
