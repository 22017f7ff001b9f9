"""Count each workspace's usage from a scan of the log. No I/O, and no clock.

A row depends on the log alone, so whoever computes it again gets the same one. Durations come from
`Standings`, which also draws the timeline.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from coordinator.engine.log.chain import Chain
from coordinator.engine.rules.state import State
from coordinator.ops.audit.standings import StandingsListener
from coordinator.ops.timeline.standings import Period, Standing, Standings
from coordinator.ops.usage.rows import COUNTS, DURATIONS, HOUR_MS, Progress, UsageRow, moment
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause
from coordinator.protocol.records import Batch, Claim, Genesis
from coordinator.protocol.values import SandboxKey

_ENDINGS = {
    **dict.fromkeys(
        (Cause.REPLICA_EXPIRED, Cause.REPLICA_DEAD, Cause.REPLICA_EVICTED), "takeovers"
    ),
    **dict.fromkeys((Cause.DRAINED, Cause.REBALANCED, Cause.REPLICA_LEFT), "moves"),
}


class _Tally:
    """A workspace's open window.

    A period subtracts its start from the total as it begins, and adds its end as it ends. So the
    total at any time takes one multiplication, however many sandboxes there are.
    """

    def __init__(self) -> None:
        self.open, self.totals = Counter[str](), Counter[str]()

    def value(self, name: str, at_ms: int) -> int:
        return self.totals[name] + self.open[name] * at_ms

    def start_again(self, at_ms: int) -> None:
        self.totals = Counter({name: -count * at_ms for name, count in self.open.items()})


class Meter(StandingsListener):
    def __init__(self, on_row: Callable[[UsageRow], object], window_ms: int = HOUR_MS) -> None:
        """`on_row` gets each window's rows once the log has reached that window's end."""
        super().__init__(Standings(self._end, on_begin=self._begin))
        self._on_row, self._window_ms = on_row, window_ms
        self._tallies = defaultdict[str, _Tally](_Tally)
        self.through_ms = 0

    def restore(self, state: State, progress: Progress) -> None:
        """Go on from where `progress` was taken, which is where the log gives this state."""
        self.state, self.through_ms = state, progress.through_ms
        self._standings.restore(state, progress.through_ms, progress.lease_ends_ms)
        for row in progress.open_rows:
            totals = self._tallies[row.workspace].totals
            totals.update({name: round(getattr(row, name) * 1000) for name in DURATIONS})
            totals.update({name: getattr(row, name) for name in COUNTS})

    def progress(self, chain: Chain) -> Progress:
        standings, state, tip = self.settle(), self.state, chain.end
        needed = [row.id for row in state.replicas.values() if not row.ended or state.held[row.id]]
        return Progress(
            seq=tip.seq,
            hash=tip.hash,
            offset=tip.offset,
            through_ms=self.through_ms,
            open_rows=list(self._rows(self.through_ms, complete=False)),
            lease_ends_ms={replica: standings.lease_ends_ms(replica) for replica in needed},
        )

    def on_record(self, offset: int, body: Genesis | Claim | Batch, state: State) -> None:
        self.settle()
        self._advance((body if isinstance(body, Batch) else state).time.wall_ms)
        super().on_record(offset, body, state)
        if isinstance(body, Batch):
            for workspace, name in _counted(body, state):
                self._tallies[workspace].totals[name] += 1

    def _advance(self, to_ms: int) -> None:
        while self._tallies and (end_ms := self._start_ms + self._window_ms) <= to_ms:
            self._standings.advance(end_ms)
            for row in self._rows(end_ms, complete=True):
                self._on_row(row)
            for workspace, tally in list(self._tallies.items()):
                tally.start_again(end_ms)
                if not tally.open.total():
                    del self._tallies[workspace]
            self.through_ms = end_ms
        self.through_ms = max(self.through_ms, to_ms)
        self._standings.advance(self.through_ms)

    @property
    def _start_ms(self) -> int:
        return self.through_ms // self._window_ms * self._window_ms

    def _rows(self, at_ms: int, complete: bool) -> Iterator[UsageRow]:
        start, end = moment(self._start_ms), moment(self._start_ms + self._window_ms)
        for workspace, tally in sorted(self._tallies.items()):
            values: dict[str, Any] = {name: tally.value(name, at_ms) / 1000 for name in DURATIONS}
            values |= {name: tally.totals[name] for name in COUNTS}
            if any(values.values()):
                yield UsageRow(
                    cell=self.state.cell,
                    workspace=workspace,
                    start=start,
                    end=end,
                    complete=complete,
                    **values,
                )

    def _begin(self, key: SandboxKey, standing: Standing, at_ms: int) -> None:
        tally, name = self._tallies[key.workspace], _duration_of(standing)
        tally.open[name] += 1
        tally.totals[name] -= at_ms

    def _end(self, period: Period) -> None:
        tally, name = self._tallies[period.key.workspace], _duration_of(period.standing)
        tally.open[name] -= 1
        tally.totals[name] += period.until_ms


def _duration_of(standing: Standing) -> str:
    return "frozen_seconds" if standing.recovering else f"{standing.kind}_seconds"


def _counted(batch: Batch, before: State) -> Iterator[tuple[str, str]]:
    activated: set[tuple[SandboxKey, int]] = set()

    def was_active(event: e.SessionReleased) -> bool:
        row = before.sandboxes.get(event.key)
        session = row.session if row is not None and row.epoch == event.epoch else None
        earlier = session is not None and session.activated_at_ms is not None
        return earlier or (event.key, event.epoch) in activated

    for event in (event for decision in batch.decisions for event in decision.events):
        match event:
            case e.SandboxAdmitted():
                yield event.workspace, "admissions"
            case e.SandboxResumed():
                yield event.workspace, "wakes"
            case e.SessionActivated():
                activated.add((event.key, event.epoch))
            case e.SessionReleased() if event.cause in _ENDINGS and was_active(event):
                yield event.workspace, _ENDINGS[event.cause]
