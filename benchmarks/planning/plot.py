"""Draws what became of the jobs under each method."""

import matplotlib
from matplotlib.figure import Figure

# From best to worst. They differ in lightness too, for readers who do not see the hues.
OUTCOMES = {
    "best possible": ("#1b6b5a", "white"),
    "valid, on more domains": ("#9fd3c3", "black"),
    "placed, with split groups": ("#f2b05e", "black"),
    "not placed": ("#b5402f", "white"),
}


def draw(counts, path):
    """`counts` maps each method to its number of jobs for each outcome."""
    jobs = sum(next(iter(counts.values())).values())
    figure = Figure(figsize=(8, 2.9), layout="constrained", facecolor="white")
    axes = figure.subplots()
    left = [0] * len(counts)
    for outcome, (fill, ink) in OUTCOMES.items():
        widths = [each[outcome] for each in counts.values()]
        bars = axes.barh(list(counts), widths, 0.72, left=left, color=fill, edgecolor="white", label=outcome)
        axes.bar_label(bars, [width or "" for width in widths], label_type="center", color=ink)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set(xlim=(0, jobs), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle(f"{jobs} RL jobs that can all fit a partly used cluster", fontweight="bold")
    figure.legend(loc="outside lower center", ncols=len(OUTCOMES), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "rlplacement"}):
        figure.savefig(path, metadata={"Date": None} if str(path).endswith(".svg") else None)
