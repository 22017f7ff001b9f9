"""One measurement on each side, with its target, as a table's row and as JSON."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from benchmarks.figures import with_spread

SIDES = ("ours", "mitmproxy", "squid", "direct")
HEADER = f"| Name | {' | '.join(SIDES)} | Target |\n" + "| --- " * 6 + "|"


@dataclass
class Row:
    name: str
    runs: Mapping[str, Sequence[float]]
    """By side. A side that was not measured is left out."""
    target: str = ""
    meets: Callable[[Mapping[str, float]], bool] | None = None
    """Is given each side's median."""
    profile: dict[str, object] = field(default_factory=dict)

    @property
    def medians(self) -> dict[str, float]:
        return {side: median(runs) for side, runs in self.runs.items()}

    @property
    def met(self) -> bool | None:
        try:
            return self.meets(self.medians) if self.meets else None
        except KeyError:  # a side that it compares with was not run
            return None

    def summary(self) -> dict[str, object]:
        sides = {side: self.medians.get(side) for side in SIDES}
        return {"name": self.name, **sides, "target": self.target or None, "met": self.met}

    def __str__(self) -> str:
        verdict = {True: ": met", False: ": **missed**", None: ""}[self.met]
        cells = (with_spread(self.runs[side]) if side in self.runs else "" for side in SIDES)
        return f"| `{self.name}` | {' | '.join(cells)} | {self.target}{verdict} |"


def at_most(most: float, medians: Mapping[str, float]) -> bool:
    return medians["ours"] <= most
