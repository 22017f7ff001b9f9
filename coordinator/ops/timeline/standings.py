"""Work out from the log whether each sandbox is active, reserved, frozen or suspended.

`audit who`, `audit timeline`, `usage` and the operator's page all use this, so they agree. What it
says of a moment depends only on the batches up to that moment.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from coordinator.engine.rules import rows
from coordinator.engine.rules.state import State
from coordinator.ops.timeline.page import BarKind
from coordinator.protocol.enums import Phase
from coordinator.protocol.values import SandboxKey


class Standing(NamedTuple):
    kind: BarKind
    replica: str | None = None
    replica_name: str | None = None
    epoch: int | None = None
    why: str | None = None
    """Why a sandbox that should be running may not be."""
    recovering: bool = False
    """It is reserved in place of an owner that it lost, so its agent is still frozen."""

    def lapsed(self) -> "Standing":
        why = f"{self.replica_name}'s lease had run out, and nobody had taken over"
        return self if self.kind == "reserved" else self._replace(kind="frozen", why=why)


class Period(NamedTuple):
    key: SandboxKey
    standing: Standing
    since_ms: int
    until_ms: int


class _Lease(NamedTuple):
    deadline_ms: int
    ends_ms: int
    """In Unix time. Cell time does not show how long an outage lasted."""
    doubt: str | None
    has_lapsed: bool


_SUSPENDED = Standing("suspended")
_OWNERLESS = Standing("frozen", why="it had lost its owner, and no successor was chosen yet")


class Standings:
    def __init__(
        self,
        on_end: Callable[[Period], object] = lambda _: None,
        wanted: Callable[[rows.Sandbox], bool] = lambda _: True,
        on_begin: Callable[[SandboxKey, Standing, int], object] = lambda *_: None,
    ) -> None:
        self._on_end, self._wanted, self._on_begin = on_end, wanted, on_begin
        self._open: dict[SandboxKey, tuple[Standing, int]] = {}
        self._held = defaultdict[str, set[SandboxKey]](set)
        self._leases: dict[str, _Lease] = {}
        self._now_ms, self._next_lapse_ms = 0, math.inf
        self._counts = Counter[BarKind]()

    def reset(self, state: State) -> None:
        """Start from a snapshot or a recovery, whose rows have changed with no events."""
        self.update(state, [*self._open, *state.sandboxes], [*self._leases, *state.replicas])

    def restore(self, state: State, now_ms: int, lease_ends_ms: Mapping[str, int]) -> None:
        """Go on exactly as another instance would, which knew these of the same state."""
        self.advance(now_ms)
        for replica, ends_ms in lease_ends_ms.items():
            self._leases[replica] = _Lease(
                state.replicas[replica].deadline_ms, ends_ms, None, False
            )
        self.reset(state)

    def advance(self, to_ms: int) -> None:
        """End the leases that run out by then, given that no batch comes before it."""
        self._now_ms = max(self._now_ms, to_ms)
        if self._next_lapse_ms <= self._now_ms:
            self._end_leases()

    def update(self, state: State, keys: Iterable[SandboxKey], replicas: Iterable[str]) -> None:
        """Take the state after a batch, with the rows that the batch wrote."""
        self.advance(state.time.wall_ms)
        changed = dict.fromkeys(keys)
        for replica in replicas:
            if self._note_lease(state, replica):
                changed |= state.held[replica]
        for key in changed:
            row = state.sandboxes.get(key)
            self._set(key, self._of(row) if row and self._wanted(row) else None, self._now_ms)

    def lease_ends_ms(self, replica: str) -> int:
        return self._leases[replica].ends_ms

    def at(self, key: SandboxKey, at_ms: int) -> Standing | None:
        """Return its standing at a time since the last batch, if it should be running or asleep."""
        periods = list(self.open_periods([key], at_ms))
        return periods[-1].standing if periods else None

    def frozen_at(self, at_ms: int) -> int:
        lapsed = (self._held.get(replica, ()) for replica in self._lapsing_by(at_ms))
        more = sum(self._open[key][0].kind == "active" for keys in lapsed for key in keys)
        return self._counts["frozen"] + more

    def keys(self) -> Iterable[SandboxKey]:
        return self._open.keys()

    def open_periods(self, keys: Iterable[SandboxKey], at_ms: int) -> Iterator[Period]:
        """Return the periods that no batch has ended, as they stand at `at_ms`."""
        for key in filter(self._open.__contains__, keys):
            standing, since_ms = self._open[key]
            lease = self._leases.get(standing.replica or "")
            if lease and lease.ends_ms <= at_ms and standing != standing.lapsed():
                yield Period(key, standing, since_ms, lease.ends_ms)
                standing, since_ms = standing.lapsed(), lease.ends_ms
            yield Period(key, standing, since_ms, max(at_ms, since_ms))

    def _lapsing_by(self, at_ms: int) -> list[str]:
        leases = self._leases.items()
        return [name for name, each in leases if each.ends_ms <= at_ms and not each.has_lapsed]

    def _end_leases(self) -> None:
        for replica in self._lapsing_by(self._now_ms):
            lease = self._leases[replica] = self._leases[replica]._replace(has_lapsed=True)
            for key in list(self._held.get(replica, ())):
                self._set(key, self._open[key][0].lapsed(), lease.ends_ms)
        running = (each.ends_ms for each in self._leases.values() if not each.has_lapsed)
        self._next_lapse_ms = min(running, default=math.inf)

    def _note_lease(self, state: State, replica: str) -> bool:
        """Return whether that changes the standing of its sessions."""
        old = self._leases.pop(replica, None)
        if (row := state.replicas.get(replica)) is None:
            return False
        ends_ms = state.time.wall_ms + row.deadline_ms - state.time.cell_ms
        if old and old.deadline_ms == row.deadline_ms:
            ends_ms = old.ends_ms
        new = _Lease(row.deadline_ms, ends_ms, _doubt(row), ends_ms <= self._now_ms)
        self._leases[replica] = new
        if not new.has_lapsed:
            self._next_lapse_ms = min(self._next_lapse_ms, ends_ms)
        return old is None or (old.doubt, old.has_lapsed) != (new.doubt, new.has_lapsed)

    def _of(self, row: rows.Sandbox) -> Standing | None:
        if (session := row.session) is None:
            if row.goal is Phase.PENDING:
                return _OWNERLESS if row.recovering else None
            return _SUSPENDED if row.goal is Phase.SUSPENDED else None
        name, lease = session.replica_name, self._leases[session.replica]
        owner, why = (session.replica, name, row.epoch), lease.doubt
        if session.phase is Phase.RESERVED:
            why = f"{name} had been offered it, and could not act yet"
            return Standing("reserved", *owner, why, row.recovering)
        if session.phase is Phase.RELEASING:
            why = f"{name} had been told to stop ({row.cause}), but may have acted"
        standing = Standing("frozen" if why else "active", *owner, why)
        return standing.lapsed() if lease.has_lapsed else standing

    def _set(self, key: SandboxKey, new: Standing | None, at_ms: int) -> None:
        if old := self._open.get(key):
            if old[0] == new:
                return
            del self._open[key]
            self._counts[old[0].kind] -= 1
            if replica := old[0].replica:
                self._held[replica].remove(key)
                if not self._held[replica]:
                    del self._held[replica]
            self._on_end(Period(key, *old, at_ms))
        if new is not None:
            self._open[key] = new, at_ms
            self._counts[new.kind] += 1
            if new.replica:
                self._held[new.replica].add(key)
            self._on_begin(key, new, at_ms)


def _doubt(replica: rows.Replica) -> str | None:
    if replica.ended:
        return f"{replica.name} had ended ({replica.ended}), and its lease was running out"
    if replica.silent:
        return f"{replica.name} had stopped renewing, and its lease was running out"
    return None if replica.responsive else f"{replica.name} had reported that it had no lease"
