"""What a benchmark reports."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Figure:
    """One measurement and its baseline, each with one value for each run."""

    name: str
    unit: str
    ours: Sequence[float]
    baseline: Sequence[float]
    against: str
    """What the baseline is."""
    target: tuple[Literal["at least", "at most"], float] | None = None
    """For the ratio of the medians, ours to the baseline's."""
    profile: dict[str, Any] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        ours, baseline = statistics.median(self.ours), statistics.median(self.baseline)
        return ours / baseline if baseline else math.inf if ours else 1

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        side, bound = self.target
        return self.ratio >= bound if side == "at least" else self.ratio <= bound

    def summary(self) -> dict[str, Any]:
        ours, baseline = (rounded(statistics.median(runs)) for runs in (self.ours, self.baseline))
        return {"name": self.name, "ours": ours, "baseline": baseline, "unit": self.unit}


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def with_spread(runs: Sequence[float]) -> str:
    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    median = short(statistics.median(runs))
    return median if len(set(runs)) == 1 else f"{median} ({short(min(runs))} to {short(max(runs))})"


def percentile_ms(seconds: Sequence[float], percent: float) -> float:
    """Compute a percentile by nearest rank, so that it is a time that was measured."""
    return 1000 * sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1]
