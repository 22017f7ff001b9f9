"""Send the same traffic through each proxy, and directly. The sides take turns."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from statistics import median, quantiles

import psutil

from benchmarks.proxy.generator import Way
from benchmarks.proxy.rows import Row
from benchmarks.proxy.testbed import TENANT, Testbed

KEPT_CONNECTIONS = 64
REQUESTS_PER_S = 50
CONNECTIONS_PER_S = 20


def p99(values: list[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[98]


def _ahead(times: float, of: Mapping[str, float]) -> bool:
    return of["ours"] >= times * of["mitmproxy"] and of["ours"] >= of["squid"] / 2


def _below_mitmproxy(of: Mapping[str, float]) -> bool:
    return of["ours"] < of["mitmproxy"]


def _adds_half(of: Mapping[str, float]) -> bool:
    return of["ours"] - of["direct"] <= (of["mitmproxy"] - of["direct"]) / 2


async def measure(bed: Testbed, ways: Mapping[str, Way]) -> AsyncIterator[Row]:
    ours = {"supervisor": bed.supervisor, "runtime": bed.deployment.processes[TENANT]}

    def cpu_s() -> dict[str, float]:
        return {name: sum(psutil.Process(each.pid).cpu_times()[:2]) for name, each in ours.items()}

    async def row(name: str, mode: str, count: int, figure: Callable[[list[float]], float]) -> Row:
        runs, before = defaultdict[str, list[float]](list), cpu_s()
        for _ in range(bed.sizes.runs):
            for side, way in ways.items():
                runs[side].append(figure(await way.measure(mode, bed.sizes.run_s, count)))
        seconds = bed.sizes.runs * bed.sizes.run_s
        shares = {part: round((used - before[part]) / seconds, 2) for part, used in cpu_s().items()}
        return Row(name, runs, profile={"our share of a core": shares})

    times = "{} times mitmproxy, and half of Squid".format
    for arguments, target, meets in (
        (("requests_per_second", "rate", KEPT_CONNECTIONS, sum), times(4), partial(_ahead, 4)),
        (
            ("request_p50_ms", "requests", REQUESTS_PER_S, median),
            "Adds half of what mitmproxy adds",
            _adds_half,
        ),
        (
            ("connect_p50_ms", "connections", CONNECTIONS_PER_S, median),
            "Below mitmproxy",
            _below_mitmproxy,
        ),
        (("download_mib_per_second", "download", 1, sum), times(2), partial(_ahead, 2)),
        (("event_p99_ms", "events", bed.sizes.streams, p99), "Below mitmproxy", _below_mitmproxy),
    ):
        found = await row(*arguments)
        found.target, found.meets = target, meets
        yield found
