"""The rules by which a replica joins, renews its lease and ends.

One lease covers all of a replica's sessions. The cell counts it from after the heartbeat was read
and adds the allowed clock drift. The replica counts from when it sent the heartbeat, so its count
ends first. An ended replica never returns: its id comes from its key, and the id is kept for ever.
"""

from typing import assert_never

from coordinator.engine.rules import idleness, planned_releases, sessions, upgrades
from coordinator.engine.rules.context import RuleContext, RuleResult, refuse
from coordinator.engine.rules.queues import ANY_PROTOCOL, PlacementClass
from coordinator.engine.rules.rows import Drain, Replica
from coordinator.errors import InvalidInput
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol import reports as r
from coordinator.protocol.codec import decode
from coordinator.protocol.declaration import Placement
from coordinator.protocol.enums import Phase, Reason, ReplicaState, Role
from coordinator.protocol.frames import Frame, Purpose
from coordinator.protocol.keys import PublicKey
from coordinator.protocol.replies import Refusal

MAX_LIVE_REPLICAS = 20_000
MAX_UNAPPLIED_DIRECTIVES = 100_000
DEFAULT_DRAIN_MS = 5 * 60 * 1000
"""How long an operator's drain waits for a busy session, unless it is given a deadline."""
SMALLEST_BATCH = 16
OWN_DRAIN_ROUNDS = 8


def join(
    context: RuleContext, key: PublicKey, report: r.Join, ownership_partition: int
) -> RuleResult:
    try:
        frame = decode(Frame, report.enrolment)
        frame.require(Purpose.ENROLMENT, context.state.cell)
        enrolment = frame.read(r.Enrolment)
    except InvalidInput as error:
        return refuse(Reason.BAD_SIGNATURE, f"the enrolment is not valid: {error}")
    if enrolment.replica_key != key.raw:
        return refuse(Reason.BAD_SIGNATURE, "the enrolment is for another replica's key")
    if key.id in context.state.revoked_keys:
        return refuse(Reason.KEY_REVOKED, "this replica's key was revoked")
    enroller = context.state.keys.get(frame.signer.id)
    if enroller is None or enroller.role is not Role.ENROLMENT:
        return refuse(Reason.UNKNOWN_KEY, f"{frame.signer.id} is not an enrolment key of this cell")
    if enroller.holder != enrolment.pool:
        detail = f"this enrolment key is for pool {enroller.holder}, not {enrolment.pool}"
        return refuse(Reason.OUT_OF_SCOPE, detail)
    if len(context.state.directives) >= MAX_LIVE_REPLICAS:
        return refuse(Reason.LIMIT_REACHED, f"a cell has at most {MAX_LIVE_REPLICAS} replicas")
    placement = context.state.pools[enrolment.pool].terms.placement
    refusal = upgrades.above_the_level(context.state, report)
    if refusal := refusal or _misplaced(context, enrolment.pool, report):
        return refusal
    joined = e.ReplicaJoined(
        replica=key.id,
        key=key.raw,
        enrolled_by=frame.signer.id,
        name=report.name,
        pool=enrolment.pool,
        capacity=1 if placement is Placement.DEDICATED else report.capacity,
        ownership_partition=ownership_partition,
        deadline_ms=_deadline(context),
        joined_at_ms=context.now.connected_ms,
        protocols=report.protocols,
        domain=report.domain,
        node=report.node,
        serves=report.serves,
        address=report.address,
    )
    return [joined]


def _misplaced(context: RuleContext, name: str, report: r.Join) -> Refusal | None:
    state, pool = context.state, context.state.pools[name].terms
    if pool.placement is Placement.NODE and report.node is None:
        return refuse(Reason.WRONG_PLACEMENT, f"pool {name} is per node, so name this node")
    if (pool.placement is Placement.DEDICATED) != (report.serves is not None):
        detail = "a replica names its sandbox in a dedicated pool, and only there"
        return refuse(Reason.WRONG_PLACEMENT, f"pool {name} is {pool.placement}; {detail}")
    if report.serves is None:
        return None
    others = state.index.members.get(PlacementClass(name, report.serves.key, ANY_PROTOCOL), ())
    serving = [
        row for row in map(state.replicas.__getitem__, others) if not (row.silent or row.cordoned)
    ]
    if len(serving) > pool.standby:
        return refuse(Reason.LIMIT_REACHED, "the sandbox has all the replicas that its pool allows")
    return None


def decide_report(context: RuleContext, replica: Replica, report: r.Report) -> RuleResult:
    """Answer a report from a live replica."""
    match report:
        case r.Join():
            return []
        case r.Heartbeat():
            return [
                *_applied(context, replica, report.applied),
                *_renewed(context, replica, report),
            ]
        case r.Applied():
            return _applied(context, replica, report.number)
        case r.Leave():
            return upgrades.above_the_level(context.state, report) or [_left(replica, report)]
        case r.Prepared() | r.FetchPolicy():
            offered = context.state.sandboxes.get(report.key)
            if offered and planned_releases.is_successor(offered, replica, report.epoch):
                is_ready = isinstance(report, r.Prepared)
                return planned_releases.prepared(context, offered) if is_ready else []
    sandbox = sessions.held(context, replica, report)
    if isinstance(sandbox, Refusal):
        return sandbox
    if refusal := upgrades.above_the_level(context.state, report):
        return refusal
    match report:
        case r.Explain():
            return sessions.explain(sandbox, report)
        case r.Activate():
            return sessions.activate(context, sandbox, report)
        case r.Acknowledge():
            return sessions.acknowledge(context, sandbox, report)
        case r.Release(quiet=int(last_activity)) if sandbox.phase is Phase.ACTIVE:
            return planned_releases.released(context, sandbox, last_activity)
        case r.Release():
            return sessions.release(context, sandbox, report)
        case r.Activity():
            return idleness.reported(context, sandbox, report)
        case r.PinProgram():
            return sessions.pin_program(sandbox, report)
        case r.FetchPolicy() | r.Prepared():
            return []
        case _:
            assert_never(report)


def _left(replica: Replica, report: r.Leave) -> e.ReplicaEnded:
    standing = ReplicaState.DEAD if report.died else ReplicaState.LEFT
    return e.ReplicaEnded(
        replica=replica.id, standing=standing, deadline_ms=0, by_parent=report.died
    )


def _deadline(context: RuleContext) -> int:
    return context.now.cell_ms + context.timing.lease_ms + context.timing.drift_ms


def _applied(context: RuleContext, replica: Replica, number: int) -> list[e.Event]:
    if replica.applied < number <= context.state.latest_directive(replica):
        return [e.DirectivesApplied(replica=replica.id, number=number)]
    return []


def _renewed(context: RuleContext, replica: Replica, heartbeat: r.Heartbeat) -> list[e.Event]:
    if heartbeat.number <= replica.heartbeat:
        return []
    # A replica that can send but not receive has stopped its sessions. Renewing its lease would
    # keep them from ever moving, so it is left to expire.
    since_ms = replica.unleased_since_ms
    cannot_receive = (
        since_ms is not None and context.now.connected_ms - since_ms > context.timing.silence_ms
    )
    if cannot_receive and not heartbeat.leased:
        return []
    if (
        not 0
        <= context.state.latest_directive(replica) - heartbeat.applied
        <= MAX_UNAPPLIED_DIRECTIVES
    ):
        return []
    renewed = e.LeaseRenewed(
        replica=replica.id,
        heartbeat=heartbeat.number,
        deadline_ms=max(replica.deadline_ms, _deadline(context)),
        renewed_at_ms=context.now.connected_ms,
        leased=heartbeat.leased,
        load=heartbeat.load,
    )
    if heartbeat.draining and replica.drain is None:
        return [renewed, e.DrainStarted(replica=replica.id, batch=_own_batch(context, replica))]
    return [renewed]


def _own_batch(context: RuleContext, replica: Replica) -> int:
    """A small batch keeps each pause short, and a replica with many sessions needs a larger one."""
    batch = len(context.state.held[replica.id]) // OWN_DRAIN_ROUNDS
    return min(max(batch, SMALLEST_BATCH), c.DRAIN_BATCH)


def _drain(context: RuleContext, replica: Replica, command: c.Drain) -> list[e.Event]:
    now_ms, old = context.now.connected_ms, replica.drain
    force_at_ms = None if command.force_after_ms is None else now_ms + command.force_after_ms
    if command.deadline_ms is not None:
        busy_by_ms: int | None = now_ms + command.deadline_ms
    elif context.state.level < 2 or force_at_ms is not None:
        busy_by_ms = None
    else:
        busy_by_ms = (old and old.busy_by_ms) or now_ms + DEFAULT_DRAIN_MS
    drain = Drain(command.batch, force_at_ms, busy_by_ms)
    return [] if drain == old else [e.DrainStarted(replica=replica.id, **drain._asdict())]


def decide(context: RuleContext, command: c.ReplicaCommand) -> RuleResult:
    """Answer an operator's command about a replica."""
    replica = context.state.replicas.get(command.replica)
    ended = context.state.ended.get(command.replica)
    if replica is None and ended is None:
        return refuse(Reason.UNKNOWN_REPLICA, "no replica with this id has joined")
    if replica is None or ended:
        return _decide_for_ended(replica, ended, command)
    match command:
        case c.Cordon():
            return [] if replica.cordoned else [e.ReplicaCordoned(replica=replica.id)]
        case c.Uncordon():
            return [e.ReplicaUncordoned(replica=replica.id)] if replica.cordoned else []
        case c.Drain():
            return _drain(context, replica, command)
        case c.Evict():
            return [evicted(replica)]
        case c.AttestDeath():
            return [_dead(replica)]
        case _:
            assert_never(command)


def _decide_for_ended(
    replica: Replica | None, ended: ReplicaState | None, command: c.ReplicaCommand
) -> RuleResult:
    match command:
        case c.Cordon() | c.Uncordon() | c.Drain():
            return refuse(Reason.REPLICA_ENDED, f"the replica has ended: {ended}")
        case c.AttestDeath():  # it ends the wait for an evicted replica's lease
            return [_dead(replica)] if replica and ended is ReplicaState.EVICTED else []
        case c.Evict():
            return []
        case _:
            assert_never(command)


def evicted(replica: Replica) -> e.ReplicaEnded:
    """End a replica whose reports can no longer be trusted, so its sessions wait for its lease."""
    deadline_ms = replica.deadline_ms
    return e.ReplicaEnded(
        replica=replica.id, standing=ReplicaState.EVICTED, deadline_ms=deadline_ms
    )


def _dead(replica: Replica) -> e.ReplicaEnded:
    return e.ReplicaEnded(replica=replica.id, standing=ReplicaState.DEAD, deadline_ms=0)
