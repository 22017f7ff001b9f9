"""Which replica gets a pending sandbox, and when a draining replica lets go of one.

The least loaded replica with room gets it. Recoveries go before new sandboxes, and each of the two
is served in order of arrival.
"""

from collections.abc import Iterator
from itertools import islice

from coordinator.core import sessions
from coordinator.core.context import Context
from coordinator.core.rows import Sandbox
from coordinator.model.events import Event, SessionReserved
from coordinator.model.values import EPOCH_COUNT_BITS, SandboxKey
from coordinator.model.words import Cause, Phase

MAX_RESERVED = 256
"""For each replica. More at once would miss their activation deadlines, and start again."""
MAX_DRAINING = 64
"""Sessions that one draining replica hands over at once."""


def due(cx: Context) -> Iterator[list[Event]]:
    """Each list must be applied before the next is asked for."""
    for pool in dict.fromkeys(pool for pool, _ in cx.state.index.queues):
        while (sandbox := _next_in(cx, pool)) and (events := _reserve(cx, sandbox)):
            yield events
    for replica in list(cx.state.index.draining):
        for key in _to_drain(cx, replica):
            yield sessions.end(cx, cx.state.sandboxes[key], Cause.DRAINED)


def at_once(cx: Context, key: SandboxKey) -> list[Event]:
    """Place this sandbox if it is next, so that the reply to its command names its owner."""
    sandbox = cx.state.sandboxes[key]
    if sandbox.phase is Phase.PENDING and _next_in(cx, sandbox.admitted.pool) is sandbox:
        return _reserve(cx, sandbox)
    return []


def _next_in(cx: Context, pool: str) -> Sandbox | None:
    for recovering in (True, False):
        queue = cx.state.index.queues.get((pool, recovering))
        if queue is not None and (first := queue.first()):
            (retry_at_ms, _), key = first
            if retry_at_ms <= cx.now.heard_ms:
                return cx.state.sandboxes[key]
    return None


def _reserve(cx: Context, sandbox: Sandbox) -> list[Event]:
    replica = _choose(cx, sandbox)
    if replica is None:
        return []
    reserved = SessionReserved(
        workspace=sandbox.key.workspace,
        sandbox=sandbox.key.id,
        epoch=max(sandbox.epoch, cx.state.incarnation << EPOCH_COUNT_BITS) + 1,
        replica=replica,
        activate_by_ms=cx.now.heard_ms + cx.timing.activation_ms,
    )
    return [reserved]


def _choose(cx: Context, sandbox: Sandbox) -> str | None:
    last_resort = None
    for _, replica in cx.state.index.room[sandbox.admitted.pool]:
        load = cx.state.index.loads[replica]
        if load.phases[Phase.RESERVED] >= MAX_RESERVED:
            if load.stalled:
                continue
            return None  # waiting for it keeps the spread even
        if replica != sandbox.search.avoid:
            return replica
        last_resort = replica
    return last_resort


def _to_drain(cx: Context, replica: str) -> list[SandboxKey]:
    """As many sessions as have somewhere to go. The rest keep their owner."""
    state, index = cx.state, cx.state.index
    load, pool = index.loads[replica], state.replicas[replica].pool
    wanted = min(len(load.sessions), MAX_DRAINING) - load.phases[Phase.RELEASING]
    if wanted <= 0:
        return []
    free = sum(
        state.replicas[other].capacity - len(index.loads[other].sessions)
        for _, other in index.room[pool]
    )
    free -= sum(len(index.queues.get((pool, recovering), ())) for recovering in (True, False))
    free -= sum(
        index.loads[other].phases[Phase.RELEASING]
        for other in index.draining
        if state.replicas[other].pool == pool
    )
    staying = (key for key in load.sessions if state.sandboxes[key].phase is not Phase.RELEASING)
    return list(islice(staying, max(0, min(wanted, free))))
