"""A leader's traces and metrics, taken from the batches that the log has accepted.

No label holds a sandbox or workspace id: there are too many, and they are tenants' data.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from cachetools import FIFOCache
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.trace import StatusCode

from coordinator.engine.leader.batch import OpenBatch
from coordinator.engine.rules.state import State
from coordinator.engine.rules.status import pool_status
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Lane, Reason
from coordinator.protocol.records import BatchTime
from coordinator.protocol.values import SandboxKey
from coordinator.telemetry.instrumentation import (
    fenced_attempts,
    meter,
    parent,
    traceparent,
    tracer,
)

MAX_REMEMBERED = 200_000
_SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 20, 30, 60]
_REMOVALS = {Cause.REVOKED, Cause.DELETED, Cause.WORKSPACE_DELETED, Cause.AUTHORITY_REVOKED}
_LOSSES = {Cause.REPLICA_EXPIRED, Cause.REPLICA_DEAD, Cause.REPLICA_EVICTED}
_CALLED_OFF = (e.SandboxSuspended, e.SandboxRestarted, e.SandboxDeleted)
_TIMED = {
    e.ReleaseOrdered,
    e.SessionReleased,
    e.SessionActivated,
    e.GenerationStopped,
    *_CALLED_OFF,
}

refusals = meter.create_counter("coordinator.refusals", description="Messages refused, by reason")
pushes = meter.create_counter("coordinator.pushes", description="Pushes received, by outcome")
recoveries = meter.create_counter("coordinator.recoveries", description="Recoveries, by outcome")
revocation_lag = meter.create_histogram(
    "coordinator.revocation_lag",
    "s",
    "From a removal until its session is known to have ended",
    explicit_bucket_boundaries_advisory=_SECONDS,
)
freeze_time = meter.create_histogram(
    "coordinator.freeze_time",
    "s",
    "From a running sandbox's loss of its owner until the next is active",
    explicit_bucket_boundaries_advisory=_SECONDS,
)

GAUGES = {
    "leading": "1 for each cell that this worker leads",
    "lane_lag": "Records of a lane that are not yet decided",
    "projection_lag": "Accepted batches that Redis does not hold yet",
    "pool_saturation": "Sandboxes that should run, as a share of available capacity",
    "pool_degraded": "1 if the pool cannot serve its sandboxes, or cover its failure budget",
    "pool_replicas": "Replicas that have not ended",
    "pool_sandboxes": "Sandboxes, by phase",
}
# Exporters read from their own threads, so each cell's readings are replaced all at once.
_readings: dict[str, dict[str, list[Observation]]] = {}


def _reader(name: str) -> Callable[[CallbackOptions], Iterable[Observation]]:
    return lambda _: [value for cell in list(_readings.values()) for value in cell[name]]


for _name, _description in GAUGES.items():
    meter.create_observable_gauge(f"coordinator.{_name}", [_reader(_name)], "", _description)


class LeaderMetrics:
    def __init__(self, state: State) -> None:
        self._state, self._labels = state, {"cell": state.cell}
        self.traces: FIFOCache[SandboxKey, str] = FIFOCache(MAX_REMEMBERED)
        """For each sandbox, the worker's span of the last command that may give it an owner."""
        self.pushes = Counter(queued=0)  # so that the metric exists before any push
        """The outcomes since the last `measure`."""
        self._ordered_ms: dict[SandboxKey, int] = {}
        self._frozen_ms: FIFOCache[SandboxKey, int] = FIFOCache(MAX_REMEMBERED)

    def trace(self, contents: OpenBatch) -> None:
        """Record a span for each traced command. Call it before the batch's directives are
        signed."""
        for command in contents.traced:
            name, start_ns = f"decide {command.kind}", command.wall_ms * 1_000_000
            span = tracer.start_span(name, parent(command.parent), start_time=start_ns)
            span.set_attribute("coordinator.cell", self._state.cell)
            if command.refusal is not None:
                span.set_status(StatusCode.ERROR, command.refusal)
            elif command.sandbox and command.kind in ("admit", "resume", "restart", "migrate"):
                self.traces[command.sandbox] = traceparent(span) or command.parent
            span.end()

    def count(self, contents: OpenBatch, time: BatchTime) -> None:
        reasons = [
            r.refusal.reason for sent in contents.replies.values() for r in sent if r.refusal
        ]
        for decision in contents.decisions():
            if decision.refusal and decision.asked and decision.asked.epoch is not None:
                reasons.append(decision.refusal.reason)
                if decision.refusal.reason in (Reason.STALE_EPOCH, Reason.REPLICA_ENDED):
                    fenced_attempts.add(1, {**self._labels, "by": "cell"})
            for event in decision.events:
                if type(event) in _TIMED:
                    self._time(event, time.connected_ms, time.cell_ms)
        # Some messages are both set aside and answered, and must not count twice.
        for reason, number in (
            Counter(reasons) | Counter(map(str, contents.set_aside.elements()))
        ).items():
            refusals.add(number, {**self._labels, "reason": reason})

    def measure(self, lane_lags: dict[Lane, int], projection_lag: int) -> None:
        readings: dict[str, list[Observation]] = {name: [] for name in GAUGES}

        def put(name: str, value: float, **labels: str) -> None:
            readings[name].append(Observation(value, {**self._labels, **labels}))

        put("leading", 1)
        put("projection_lag", projection_lag)
        for lane, lag in lane_lags.items():
            put("lane_lag", lag, lane=lane.value)
        for name in self._state.pools:
            pool, tally = pool_status(self._state, name), self._state.index.pools[name]
            put("pool_saturation", tally.running / max(pool.capacity, 1), pool=name)
            put("pool_degraded", int(pool.health != "ok"), pool=name)
            put("pool_replicas", pool.replicas, pool=name)
            for phase, number in tally.phases.items():
                put("pool_sandboxes", number, pool=name, phase=phase.value)
        _readings[self._state.cell] = readings
        for outcome, number in self.pushes.items():
            pushes.add(number, {**self._labels, "outcome": outcome})
        self.pushes.clear()

    def close(self) -> None:
        _readings.pop(self._state.cell, None)

    def _time(self, event: e.Event, connected_ms: int, cell_ms: int) -> None:
        if isinstance(event, e.ReleaseOrdered):
            self._ordered_ms[event.key] = cell_ms
        elif isinstance(event, e.SessionReleased):
            began_ms = self._ordered_ms.pop(event.key, cell_ms)
            if event.cause in _REMOVALS:
                revocation_lag.record((cell_ms - began_ms) / 1000, self._labels)
            elif event.recover_by_ms is not None and event.key not in self._frozen_ms:
                if event.cause in _LOSSES and (owner := self._state.replicas.get(event.replica)):
                    # The owner may have been dead since its last renewal.
                    began_ms = cell_ms - (connected_ms - owner.renewed_at_ms)
                self._frozen_ms[event.key] = began_ms
        elif isinstance(event, e.SessionActivated):
            if not (self.traces or self._frozen_ms):
                return
            self.traces.pop(event.key, None)
            if (frozen_ms := self._frozen_ms.pop(event.key, None)) is not None:
                freeze_time.record((cell_ms - frozen_ms) / 1000, self._labels)
                recoveries.add(1, {**self._labels, "outcome": "recovered"})
        elif isinstance(event, e.GenerationStopped) and event.cause is Cause.RECOVERY_FAILED:
            self._frozen_ms.pop(event.key, None)
            recoveries.add(1, {**self._labels, "outcome": "failed"})
        elif self._frozen_ms and isinstance(event, _CALLED_OFF):
            self._frozen_ms.pop(event.key, None)
