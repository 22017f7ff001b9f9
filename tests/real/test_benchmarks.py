"""Both sides of the benchmarks do the work that they count. No speed is asserted."""

import json

import pytest

from benchmarks import comparisons, loads, report
from benchmarks.figures import Figure
from benchmarks.proxy.__main__ import measure
from benchmarks.proxy.testbed import ProxySizes
from benchmarks.servers import BenchServers
from benchmarks.system import REPLICAS, run_and_wait


@pytest.mark.parametrize("side", comparisons.SIDES)
@pytest.mark.long
async def test_every_counted_cycle_took_a_fence_to_a_new_epoch(stack, tmp_path, side):
    (tmp_path / "logs").mkdir()
    servers = BenchServers(tmp_path, stack.address("kafka"), f"redis://{stack.address('redis')}")
    async with comparisons.deployed(servers, side, receipts=True) as system:
        await system.add_replicas(REPLICAS)
        names = await loads.admit(system, "box", 8)
        done, _ = await loads.top_rate(system, names, 0.3)
        fences = system.sandboxes.fences.values()
        assert sum(fence.epoch for fence in fences) == len(names) + done > len(names)
        assert not any(fence.frozen for fence in fences)
        await run_and_wait(system, system.revoke, names[0])
        assert system.sandboxes.active == set(names[1:])


@pytest.mark.clients
@pytest.mark.long
async def test_the_proxys_traffic_reaches_an_upstream_that_requires_the_real_secret():
    rows = [row.summary() async for row in measure(ProxySizes(0, 2, 1, 0.3), ["traffic"])]
    assert [(row["ours"] > 0, row["direct"] > 0, row["met"]) for row in rows] == [
        (True, True, None)
    ] * 5


def test_the_report_has_medians_and_shows_a_miss(tmp_path):
    race = Figure("cycles", "cycles/s", [10, 20, 90], [8, 9, 10], "etcd", ("at least", 3))
    batched = Figure("cycles_batched", "cycles/s", race.ours, [50], "etcd, batched")
    report.write([race, batched], tmp_path)
    first, _ = json.loads((tmp_path / "bench.json").read_text())
    assert first == {"name": "cycles", "ours": 20, "baseline": 9, "unit": "cycles/s"}
    assert "20 (10 to 90) | 9 (8 to 10) | etcd | 2.22 | at least 3: **missed**" in report.row(race)
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
