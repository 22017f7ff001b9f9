"""Usage, on the logs of simulated runs, against a replay that shares no code with the meter."""

from collections import Counter
from datetime import UTC, datetime
from functools import partial

import msgspec
import pytest

from coordinator import InvalidInput, PublicKey
from coordinator.chaos.simulation.run import simulate
from coordinator.engine.log.chain import Chain
from coordinator.ops.audit.archive import Archive
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.usage import rows
from coordinator.ops.usage.meter import Meter
from coordinator.ops.usage.rows import COUNTS, DURATIONS, Progress, UsageRow
from coordinator.protocol.records import Batch
from coordinator.transport.ports import Record
from tests.contract.test_golden import GOLDEN
from tests.story import KEYS

WINDOW_MS = 5000
LOST, MOVED = (
    ("replica_expired", "replica_dead", "replica_evicted"),
    ("drained", "rebalanced", "replica_left"),
)


def plain_replay(chain, log):
    """Look at every sandbox after every batch, and return milliseconds and counts by workspace."""
    totals, lease_ends, active, before, last_ms = Counter(), {}, set(), [], None
    for record in log:
        if not isinstance(batch := chain.read(record.offset, record.value), Batch):
            continue
        state, now_ms = chain.state, batch.time.wall_ms
        for workspace, kind, ends_ms in before:
            held_ms = max(min(ends_ms, now_ms) - last_ms, 0)
            totals[workspace, f"{kind}_seconds"] += held_ms
            totals[workspace, "frozen_seconds"] += now_ms - last_ms - held_ms
        for event in (event for decision in batch.decisions for event in decision.events):
            name = {"sandbox_resumed": "wakes", "sandbox_admitted": "admissions"}.get(event.kind)
            if event.kind == "session_activated":
                active.add((event.key, event.epoch))
            elif event.kind == "session_released" and (event.key, event.epoch) in active:
                name = "takeovers" if event.cause in LOST else event.cause in MOVED and "moves"
            if name:
                totals[event.workspace, name] += 1
        for each in state.replicas.values():
            lease_ends.setdefault(
                (each.id, each.deadline_ms), now_ms + each.deadline_ms - state.time.cell_ms
            )
        before, last_ms = [], now_ms
        for row in state.sandboxes.values():
            kind, ends_ms = None, float("inf")
            if row.phase == "releasing" or (
                row.phase in ("pending", "reserved") and row.recovering
            ):
                kind = "frozen"
            elif row.phase in ("reserved", "suspended"):
                kind = str(row.phase)
            elif row.phase == "active":
                owner = state.replicas[row.session.replica]
                is_doubted = owner.ended or owner.silent or not owner.responsive
                kind, ends_ms = (
                    "frozen" if is_doubted else "active",
                    lease_ends[owner.id, owner.deadline_ms],
                )
            before += [(row.key.workspace, kind, ends_ms)] if kind else []
    return +totals


def totals_of(found):
    totals = Counter()
    for row in (each if isinstance(each, dict) else each.document() for each in found):
        totals.update({(row["workspace"], name): round(row[name] * 1000) for name in DURATIONS})
        totals.update({(row["workspace"], name): row[name] for name in COUNTS})
    return +totals


def metered(new_chain, log, restart_every=None):
    """Return the rows. At each restart, only the log and the stored progress are kept."""
    found, scan = [], LogScan(new_chain)
    scan.listener = meter = Meter(found.append, WINDOW_MS)
    for number, record in enumerate(log):
        scan.read_all([record])
        if restart_every and number % restart_every == 0 and scan.chain.tip:
            stored = rows.read(Progress, msgspec.json.encode(meter.progress(scan.chain)))
            scan.listener = meter = Meter(found.append, WINDOW_MS)
            meter.restore(scan.state, stored)
    return found + meter.progress(scan.chain).open_rows


@pytest.fixture(scope="module", params=[0, 3])
def run(request):
    history = simulate(request.param)[0]
    log = [Record(offset, None, data) for offset, data, _ in history.log]
    return partial(Chain, "default", 0, PublicKey(history.root)), log


def test_the_totals_equal_a_plain_replay(run):
    new_chain, log = run
    found, expected = metered(new_chain, log), plain_replay(new_chain(), log)
    assert totals_of(found) == expected
    assert {name for _, name in expected} >= {*DURATIONS, "wakes", "admissions"}
    assert len({row.key for row in found}) == len(found) > 5
    assert all(getattr(row, name) >= 0 for row in found for name in DURATIONS)


@pytest.mark.parametrize("every", [1, 17])
def test_a_restart_at_any_batch_changes_no_row(run, every):
    assert metered(*run, restart_every=every) == metered(*run)


@pytest.mark.parametrize("level", [1, 2])
def test_a_recovered_log_of_each_level_is_counted(level):
    archive = Archive(GOLDEN / f"v{level}" / "recovered.archive")
    log = [record for page in archive.pages() for record in page]
    new_chain = partial(Chain, "default", 0, KEYS.root.public)
    found = metered(new_chain, log)
    assert found == metered(new_chain, log, restart_every=1)
    assert totals_of(found)["default", "wakes"] > 0


def hour(number, workspace="a", **amounts):
    start, end = (rows.moment(n * rows.HOUR_MS) for n in (number, number + 1))
    return UsageRow(cell="default", workspace=workspace, start=start, end=end, **amounts)


def test_days_are_sums_of_hours_and_are_complete_once_the_log_has_passed_them():
    hours = [
        hour(25, wakes=5),
        hour(0, active_seconds=0.1),
        hour(23, active_seconds=0.2),
        hour(1, "b", wakes=1),
    ]
    days = rows.by_window(hours, "day", 30 * rows.HOUR_MS)
    assert [(d.start.day, d.workspace, d.active_seconds, d.wakes, d.complete) for d in days] == [
        (1, "a", 0.3, 0, True),
        (1, "b", 0, 1, True),
        (2, "a", 0, 5, False),
    ]
    assert days[2].end == datetime(1970, 1, 3, tzinfo=UTC)


def test_a_period_is_widened_to_whole_windows_and_leaves_out_its_end():
    assert rows.whole_windows(1, 2 * rows.HOUR_MS, "hour") == (0, 2 * rows.HOUR_MS)
    with pytest.raises(InvalidInput, match="must end after it starts"):
        rows.whole_windows(5, 5, "day")


def test_the_stored_forms_open():
    row, progress = (GOLDEN / "v2" / "usage.jsonl").read_bytes().splitlines()
    assert rows.read(UsageRow, row).key == b"default/acme/2027-01-15T08:00:00Z"
    assert rows.read(Progress, progress).open_rows[0].wakes == 2
    with pytest.raises(InvalidInput, match="newer release"):
        rows.read(UsageRow, row.replace(b'"v":1', b'"v":2'))
