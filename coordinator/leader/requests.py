"""Answering the commands and revocations lanes, each command at most once.

A command's outcome is remembered until the command expires, and an expired one is refused, so a
repeat can never apply twice. A revocation needs no memory: repeating a removal changes nothing.
"""

from coordinator.core import placement, replicas, sandboxes
from coordinator.core.context import Context, Verdict, refuse
from coordinator.core.evolve import remember
from coordinator.core.rows import Key, Sandbox
from coordinator.core.status import replica_status, sandbox_status
from coordinator.crypto.frames import Frame
from coordinator.errors import InvalidInput
from coordinator.leader.draft import Caller, Draft
from coordinator.model.commands import COMMANDS, AboutReplica, Command, Request, Requests, lane_of
from coordinator.model.events import Event
from coordinator.model.records import Asked
from coordinator.model.replies import Refusal, Reply
from coordinator.model.values import (
    MAX_COMMAND_LIFE_MS,
    MAX_ENVELOPE_BYTES,
    AboutSandbox,
)
from coordinator.model.words import Lane, Reason, Role

MAX_OUTCOMES = 2_000_000
"""With this many remembered, the commands lane waits for some to expire."""
MAX_OUTCOMES_FOR_FAST_CLOCKS = 100_000


def receive(cx: Context, draft: Draft, lane: Lane, frame: Frame, size: int) -> None:
    key_id = frame.signer.id
    sender = cx.state.keys.get(key_id)
    try:
        envelope = frame.read(Requests)
    except InvalidInput as error:
        if sender is None:
            draft.set_aside[Reason.UNKNOWN_KEY] += 1
        else:
            draft.charge(lane, 1, 0)
            refusal = refuse(Reason.MALFORMED, str(error))
            draft.record(Asked(key=key_id, kind="envelope"), refusal, [])
        return
    caller = Caller(key_id, envelope.client, envelope.reply_partition)
    if sender is None:
        draft.set_aside[Reason.UNKNOWN_KEY] += 1
        if draft.may_answer_a_stranger():
            detail = f"key {key_id} is not a key of cell {cx.state.cell}"
            _refuse_all(draft, caller, envelope, refuse(Reason.UNKNOWN_KEY, detail))
        return
    draft.charge(lane, len(envelope.requests), size)
    if size > MAX_ENVELOPE_BYTES:
        refusal = refuse(Reason.OVERSIZED, f"an envelope is at most {MAX_ENVELOPE_BYTES} bytes")
        draft.record(Asked(key=key_id, kind="envelope"), refusal, [])
        _refuse_all(draft, caller, envelope, refusal)
        return
    # Even an answer that changes nothing waits for a batch, which proves that this worker leads.
    draft.urgent = True
    for request in envelope.requests:
        draft.replies[caller].append(_answer(cx, draft, lane, key_id, request))


def _refuse_all(draft: Draft, caller: Caller, envelope: Requests, refusal: Refusal) -> None:
    draft.replies[caller] += [Reply(digest=r.digest(), refusal=refusal) for r in envelope.requests]


def _answer(cx: Context, draft: Draft, lane: Lane, key_id: str, request: Request) -> Reply:
    state, sender, digest = cx.state, cx.state.keys[key_id], request.digest()
    command = _decode(request, lane)
    until_ms = request.expires_ms if lane is Lane.COMMANDS else None
    first = None
    if until_ms is not None:
        first = state.outcomes.get((sender.role, sender.holder, request.id))
    if first is not None and until_ms is not None and first.digest == digest:
        if first.until_ms < until_ms and _may_remember(cx, until_ms):
            again = _asked(key_id, request.id, digest, None, until_ms, kind="repeat")
            draft.record(again, None, [])
            remember(state, again, None)
        return _reply(cx, digest, command, first.refusal, first.sandbox)

    verdict: Verdict
    if first is not None:
        verdict = refuse(Reason.COMMAND_ID_REUSED, "this id was used for another command")
    elif isinstance(command, Refusal):
        verdict = command
    else:
        verdict = _untimely(cx, until_ms) or _decide(cx, sender, command)
    if first is not None or until_ms is None or not _may_remember(cx, until_ms):
        until_ms = None

    refusal, sandbox = None, None
    events: list[Event] = []
    if isinstance(verdict, Refusal):
        refusal = verdict
    else:
        events = verdict
        draft.apply(events)
        if isinstance(command, AboutSandbox):
            placed = placement.at_once(cx, command.key) if events else []
            draft.apply(placed)
            events += placed
            sandbox = state.sandboxes[command.key]
    if events or refusal or until_ms:
        asked = _asked(key_id, request.id, digest, command, until_ms)
        draft.record(asked, refusal, events)
        remember(state, asked, refusal)
    return _reply(cx, digest, command, refusal, sandbox)


def _decode(request: Request, lane: Lane) -> Command | Refusal:
    try:
        command = COMMANDS.decode(request.command)
    except InvalidInput as error:
        return refuse(Reason.MALFORMED, str(error))
    if lane_of(command) is not lane:
        return refuse(Reason.MISDIRECTED, f"{command.kind} goes on the {lane_of(command)} lane")
    if lane is Lane.COMMANDS and request.expires_ms is None:
        return refuse(Reason.MALFORMED, "expires_ms: a command needs an expiry")
    return command


def _untimely(cx: Context, expires_ms: int | None) -> Refusal | None:
    if expires_ms is None:
        return None
    left_ms = expires_ms - cx.now.wall_ms
    if left_ms < 0:
        return refuse(
            Reason.EXPIRED,
            f"it expired {-left_ms} ms ago by the cell's wall clock; "
            "if it was sent just now, the sender's clock is behind or the worker's is ahead",
        )
    if left_ms > MAX_COMMAND_LIFE_MS:
        return refuse(
            Reason.CLOCK_AHEAD,
            f"it expires in {left_ms} ms by the cell's wall clock, and the limit is "
            f"{MAX_COMMAND_LIFE_MS}; the sender's clock may be ahead or the worker's behind",
        )
    return None


def _may_remember(cx: Context, until_ms: int) -> bool:
    left_ms = until_ms - cx.now.wall_ms
    if left_ms > MAX_COMMAND_LIFE_MS:
        # Remembered while there is room, so that a replay cannot apply it once its time comes.
        return len(cx.state.outcomes) < MAX_OUTCOMES_FOR_FAST_CLOCKS
    return left_ms >= 0


def _decide(cx: Context, sender: Key, command: Command) -> Verdict:
    needed = Role.OPERATOR if isinstance(command, AboutReplica) else Role.AUTHORITY
    if sender.role is not needed:
        return refuse(Reason.OUT_OF_SCOPE, f"{command.kind} needs an {needed} key")
    if isinstance(command, AboutReplica):
        return replicas.decide(cx, command)
    return sandboxes.decide(cx, sender.holder, command)


def _asked(
    key_id: str,
    command_id: str,
    digest: bytes,
    command: Command | Refusal | None,
    until_ms: int | None,
    kind: str = "malformed",
) -> Asked:
    about = command if isinstance(command, AboutSandbox) else None
    return Asked(
        key=key_id,
        kind=command.kind if isinstance(command, Command) else kind,
        workspace=about.workspace if about else None,
        sandbox=about.sandbox if about else None,
        replica=command.replica if isinstance(command, AboutReplica) else None,
        command_id=command_id,
        digest=digest,
        remember_until_ms=until_ms,
    )


def _reply(
    cx: Context,
    digest: bytes,
    command: Command | Refusal,
    refusal: Refusal | None,
    sandbox: Sandbox | None,
) -> Reply:
    if refusal is not None:
        return Reply(digest=digest, refusal=refusal)
    if isinstance(command, AboutReplica) and (replica := cx.state.replicas.get(command.replica)):
        sessions = len(cx.state.index.loads[replica.id].sessions)
        return Reply(digest=digest, replica=replica_status(replica, sessions))
    return Reply(digest=digest, sandbox=sandbox_status(sandbox) if sandbox else None)
