"""The page, the audit and the chaos report, on the log of a simulated run."""

from functools import partial

import pytest

from coordinator import PublicKey
from coordinator.api.log_index import LogIndex
from coordinator.chaos.report import Report
from coordinator.chaos.simulation.run import simulate
from coordinator.engine.log.chain import Chain
from coordinator.ops.audit.entries import Filter
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.audit.timeline import TimelineListener
from coordinator.ops.timeline.shapes import bar_of
from coordinator.protocol.records import Batch
from coordinator.transport.ports import Record


@pytest.fixture(scope="module")
def history():
    return simulate(0)[0]


def test_the_page_and_the_audit_draw_the_same_bars(history):
    new_chain = partial(Chain, "default", 0, PublicKey(history.root))
    scan, chain, index = LogScan(new_chain), new_chain(), LogIndex()
    scan.listener = listener = TimelineListener(Filter())
    for offset, data, _ in history.log:
        scan.read_all([Record(offset, None, data)])
        if isinstance(batch := chain.read(offset, data), Batch):
            index.add(chain, batch)
    later_ms, standings = chain.state.time.wall_ms + 600_000, index.standings(chain.state)
    periods = [*index.periods(chain.state)[1], *standings.open_periods(standings.keys(), later_ms)]
    bars = listener.timeline(later_ms).bars
    assert sorted(bars, key=repr) == sorted((bar_of(each, 0) for each in periods), key=repr)
    assert {bar.kind for bar in bars} >= {"active", "frozen", "suspended"}
    frozen = [bar for bar in bars if bar.until == later_ms / 1000 and bar.kind == "frozen"]
    assert standings.frozen_at(later_ms) == len(frozen)


def test_a_chaos_report_names_an_operation_or_a_fault_for_each_freeze(history):
    page = Report.of(history, "again").page("A seed", history)
    causes = [bar.cause for bar in page.bars if bar.kind == "frozen"]
    assert causes
    assert [each for each in causes if "ended as" not in each and "during" not in each] == []
