"""How a replica joins, keeps its lease and ends.

One lease covers all of a replica's sessions. Its deadline counts from after the heartbeat was read
and allows for drift, while the replica counts from when it sent it, so the replica's ends first.
An ended replica never returns: its id comes from its key, and the id is kept for ever.
"""

from coordinator.core import sessions
from coordinator.core.context import Context, Verdict, refuse
from coordinator.core.queues import ANY_PROTOCOL, Line
from coordinator.core.rows import Drain, Replica
from coordinator.crypto.frames import Frame, Purpose
from coordinator.crypto.keys import PublicKey
from coordinator.errors import InvalidInput
from coordinator.model import commands as c
from coordinator.model import events as e
from coordinator.model import reports as r
from coordinator.model.codec import decode
from coordinator.model.declaration import Placement
from coordinator.model.replies import Refusal
from coordinator.model.words import Reason, Role, Standing

MAX_LIVE_REPLICAS = 20_000
MAX_UNAPPLIED_DIRECTIVES = 100_000


def join(cx: Context, key: PublicKey, report: r.Join, ownership_partition: int) -> Verdict:
    try:
        frame = decode(Frame, report.enrolment)
        frame.require(Purpose.ENROLMENT, cx.state.cell)
        enrolment = frame.read(r.Enrolment)
    except InvalidInput as error:
        return refuse(Reason.BAD_SIGNATURE, f"the enrolment is not valid: {error}")
    if enrolment.replica_key != key.raw:
        return refuse(Reason.BAD_SIGNATURE, "the enrolment is for another replica's key")
    if key.id in cx.state.revoked_keys:
        return refuse(Reason.KEY_REVOKED, "this replica's key was revoked")
    enroller = cx.state.keys.get(frame.signer.id)
    if enroller is None or enroller.role is not Role.ENROLMENT:
        return refuse(Reason.UNKNOWN_KEY, f"{frame.signer.id} is not an enrolment key of this cell")
    if enroller.holder != enrolment.pool:
        detail = f"this enrolment key is for pool {enroller.holder}, not {enrolment.pool}"
        return refuse(Reason.OUT_OF_SCOPE, detail)
    if len(cx.state.orders) >= MAX_LIVE_REPLICAS:
        return refuse(Reason.LIMIT_REACHED, f"a cell has at most {MAX_LIVE_REPLICAS} replicas")
    placement = cx.state.pools[enrolment.pool].terms.placement
    if refusal := _misplaced(cx, enrolment.pool, report):
        return refusal
    joined = e.ReplicaJoined(
        replica=key.id,
        key=key.raw,
        enrolled_by=frame.signer.id,
        name=report.name,
        pool=enrolment.pool,
        capacity=1 if placement is Placement.DEDICATED else report.capacity,
        ownership_partition=ownership_partition,
        deadline_ms=_deadline(cx),
        joined_at_ms=cx.now.heard_ms,
        protocols=report.protocols,
        domain=report.domain,
        node=report.node,
        serves=report.serves,
    )
    return [joined]


def _misplaced(cx: Context, name: str, report: r.Join) -> Refusal | None:
    state, pool = cx.state, cx.state.pools[name].terms
    if pool.placement is Placement.NODE and report.node is None:
        return refuse(Reason.WRONG_PLACEMENT, f"pool {name} is per node, so name this node")
    if (pool.placement is Placement.DEDICATED) != (report.serves is not None):
        detail = "a replica names its sandbox in a dedicated pool, and only there"
        return refuse(Reason.WRONG_PLACEMENT, f"pool {name} is {pool.placement}; {detail}")
    if report.serves is None:
        return None
    others = state.index.members.get(Line(name, report.serves.key, ANY_PROTOCOL), ())
    serving = [
        row for row in map(state.replicas.__getitem__, others) if not (row.silent or row.cordoned)
    ]
    if len(serving) > pool.standby:
        return refuse(Reason.LIMIT_REACHED, "the sandbox has all the replicas that its pool allows")
    return None


def hear(cx: Context, replica: Replica, report: r.Report) -> Verdict:
    """Answer a report from a live replica."""
    match report:
        case r.Join():
            return []
        case r.Heartbeat():
            return [*_applied(cx, replica, report.applied), *_renewed(cx, replica, report)]
        case r.Applied():
            return _applied(cx, replica, report.number)
        case r.Leave():
            return [e.ReplicaEnded(replica=replica.id, standing=Standing.LEFT, deadline_ms=0)]
    sandbox = sessions.held(cx, replica, report)
    if isinstance(sandbox, Refusal):
        return sandbox
    match report:
        case r.Activate():
            return sessions.activate(cx, sandbox, report)
        case r.Acknowledge():
            return sessions.acknowledge(cx, sandbox, report)
        case r.Release():
            return sessions.release(cx, sandbox, report)
        case r.FetchPolicy():
            return []


def _deadline(cx: Context) -> int:
    return cx.now.cell_ms + cx.timing.lease_ms + cx.timing.drift_ms


def _applied(cx: Context, replica: Replica, number: int) -> list[e.Event]:
    if replica.applied < number <= cx.state.latest_directive(replica):
        return [e.DirectivesApplied(replica=replica.id, number=number)]
    return []


def _renewed(cx: Context, replica: Replica, heartbeat: r.Heartbeat) -> list[e.Event]:
    if heartbeat.number <= replica.heartbeat:
        return []
    # A replica that speaks but cannot hear has stopped its sessions. Renewing it would keep them
    # from moving for ever, so it is left to expire.
    since_ms = replica.unleased_since_ms
    deaf = since_ms is not None and cx.now.heard_ms - since_ms > cx.timing.silence_ms
    if deaf and not heartbeat.leased:
        return []
    if not 0 <= cx.state.latest_directive(replica) - heartbeat.applied <= MAX_UNAPPLIED_DIRECTIVES:
        return []
    renewed = e.LeaseRenewed(
        replica=replica.id,
        heartbeat=heartbeat.number,
        deadline_ms=max(replica.deadline_ms, _deadline(cx)),
        renewed_at_ms=cx.now.heard_ms,
        leased=heartbeat.leased,
        load=heartbeat.load,
    )
    if heartbeat.draining and replica.drain is None:
        return [renewed, e.DrainStarted(replica=replica.id, batch=c.DRAIN_BATCH)]
    return [renewed]


def decide(cx: Context, command: c.ReplicaCommand) -> Verdict:
    """Answer an operator."""
    replica = cx.state.replicas.get(command.replica)
    ended = cx.state.ended.get(command.replica)
    if replica is None and ended is None:
        return refuse(Reason.UNKNOWN_REPLICA, "no replica with this id has joined")
    if isinstance(command, c.Cordon | c.Uncordon | c.Drain):
        if replica is None or ended:
            return refuse(Reason.REPLICA_ENDED, f"the replica has ended: {ended}")
        return _plan_work(cx, replica, command)
    if replica is None:
        return []
    if isinstance(command, c.AttestDeath) and ended in (None, Standing.EVICTED):
        return [e.ReplicaEnded(replica=replica.id, standing=Standing.DEAD, deadline_ms=0)]
    if ended:
        return []
    # An evicted replica is no longer believed, so its sessions wait for its lease to run out.
    deadline_ms = replica.deadline_ms
    return [e.ReplicaEnded(replica=replica.id, standing=Standing.EVICTED, deadline_ms=deadline_ms)]


def _plan_work(cx: Context, replica: Replica, command: c.Cordon | c.Uncordon | c.Drain) -> Verdict:
    if isinstance(command, c.Cordon):
        return [] if replica.cordoned else [e.ReplicaCordoned(replica=replica.id)]
    if isinstance(command, c.Uncordon):
        return [e.ReplicaUncordoned(replica=replica.id)] if replica.cordoned else []
    after_ms = command.force_after_ms
    drain = Drain(command.batch, None if after_ms is None else cx.now.heard_ms + after_ms)
    if drain == replica.drain:
        return []
    return [e.DrainStarted(replica=replica.id, batch=drain.batch, force_at_ms=drain.force_at_ms)]
