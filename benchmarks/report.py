"""The figures as files, a table and a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure as Canvas

from benchmarks.figures import Figure, with_spread

HEADER = "| Name | Unit | Ours | Baseline | Against | Ratio | Target |\n" + "| --- " * 7 + "|"
COMPARISONS = {
    "cycles": "Cycles a second\n(more is better)",
    "fenced_cycles": "Fenced cycles a second\n(more is better)",
    "wake": "Wake under load, p95 ms\n(less is better)",
    "failover": "Failover, seconds\n(less is better)",
}
COLOURS = ("#1f6feb", "#8c959f", "#c8ced4")


def row(figure: Figure) -> str:
    target = ""
    if figure.target is not None:
        target = f"{figure.target[0]} {figure.target[1]:g}: {'met' if figure.met else '**missed**'}"
    sides = with_spread(figure.ours), with_spread(figure.baseline)
    cells = f"`{figure.name}`", figure.unit, *sides, figure.against, f"{figure.ratio:.2f}", target
    return f"| {' | '.join(cells)} |"


def write(figures: Sequence[Figure], folder: Path, stem: str = "bench") -> None:
    for name, rows in (
        (f"{stem}.json", [figure.summary() for figure in figures]),
        (f"{stem}-runs.json", [asdict(figure) for figure in figures]),
    ):
        (folder / name).write_text(json.dumps(rows, indent=1) + "\n")
    by_name = {figure.name: figure for figure in figures}
    if compared := [name for name in COMPARISONS if name in by_name]:
        _plot(compared, by_name).savefig(folder / f"{stem}.png", dpi=110)


def _plot(compared: list[str], figures: dict[str, Figure]) -> Canvas:
    """Plot the medians as bars, and each run as a dot."""
    canvas = Canvas(figsize=(2.6 * len(compared), 3), layout="constrained")
    for number, name in enumerate(compared, 1):
        axes, figure = canvas.add_subplot(1, len(compared), number), figures[name]
        sides = figure.ours, figure.baseline, figures[f"{name}_batched"].baseline
        axes.bar(["ours", "etcd", "etcd,\nbatched"], [*map(median, sides)], color=COLOURS)
        for place, runs in enumerate(sides):
            axes.scatter([place] * len(runs), runs, s=8, color="black")
        axes.set_title(COMPARISONS[name], fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    return canvas
