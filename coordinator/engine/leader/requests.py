"""Answering the commands and revocations lanes, each command at most once.

A command's outcome is remembered until the command expires, and an expired one is refused, so a
repeat can never apply twice. A revocation needs no memory, because repeating a removal changes
nothing, and nor does a read. A command over its workspace's rate is turned away with no trace but a
count, so that a flood costs its neighbours neither log nor memory.
"""

from typing import NamedTuple

from coordinator.engine.leader.batch import OpenBatch, ReplyAddress, Traced
from coordinator.engine.leader.rate_limits import RateLimits
from coordinator.engine.rules import placement
from coordinator.engine.rules.context import RuleContext, refuse
from coordinator.engine.rules.decide import Answer, decide
from coordinator.engine.rules.rows import Key, Outcome
from coordinator.engine.rules.sandboxes import in_scope
from coordinator.engine.rules.status import cell_status, replica_status, status_to_send
from coordinator.errors import InvalidInput
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Lane, Reason, Role
from coordinator.protocol.frames import Frame
from coordinator.protocol.lookalikes import lookalike
from coordinator.protocol.records import Decision, RequestInfo
from coordinator.protocol.replies import Refusal, Reply
from coordinator.protocol.values import MAX_COMMAND_LIFE_MS, MAX_ENVELOPE_BYTES, AboutSandbox

MAX_OUTCOMES = 2_000_000
"""With this many remembered, the commands lane waits for some to expire."""
OUTCOMES_PER_FREE_PLACE = 4
"""A sender may have this many for each place that is free, so no one sender can fill them all."""
MAX_OUTCOMES_FOR_FAST_CLOCKS = 100_000
FASTEST_CLOCK_MS = 25 * 60 * 60 * 1000

_SENDERS = (Role.AUTHORITY, Role.OPERATOR, Role.API)
_Asked = lookalike(RequestInfo)
_Decision = lookalike(Decision)
_Reply = lookalike(Reply)


class _Ask(NamedTuple):
    sender: str
    via: str | None
    request: c.Request
    digest: bytes
    command: c.Command | Refusal


def receive(
    context: RuleContext, draft: OpenBatch, rates: RateLimits, lane: Lane, frame: Frame, size: int
) -> None:
    signer = frame.signer.id
    refusal = _not_a_sender(context, signer)
    if refusal is not None:
        draft.set_aside[Reason(refusal.reason)] += 1
        if not draft.may_answer_a_stranger():
            return
    try:
        envelope = frame.read(c.Requests)
    except InvalidInput as error:
        if refusal is None:
            draft.begin_envelope(lane, 1, size)
            draft.audit(_Asked(key=signer, kind="envelope"), refuse(Reason.MALFORMED, str(error)))
        return
    replies = draft.replies[ReplyAddress(signer, envelope.client, envelope.reply_partition)]
    if refusal is None:
        draft.begin_envelope(lane, len(envelope.requests), size)
        # Even an answer that changes nothing waits for a batch, to prove that this worker leads.
        draft.urgent = True
        if size > MAX_ENVELOPE_BYTES:
            refusal = refuse(Reason.OVERSIZED, f"an envelope is at most {MAX_ENVELOPE_BYTES} bytes")
            draft.audit(_Asked(key=signer, kind="envelope"), refusal)
    for request in envelope.requests:
        sender = refusal or sender_of(context, signer, request)
        if isinstance(sender, Refusal):
            replies.append(_refused(request, sender))
            continue
        via = None if sender == signer else signer
        ask = _Ask(sender, via, request, request.digest(), _decode(request, lane))
        replies.append(reply := _answer(context, draft, rates, lane, ask))
        if request.trace is not None and not isinstance(ask.command, Refusal):
            about = ask.command.key if isinstance(ask.command, AboutSandbox) else None
            reason = reply.refusal.reason if reply.refusal else None
            draft.traced.append(
                Traced(request.trace, ask.command.kind, about, reason, context.now.wall_ms)
            )


def _not_a_sender(context: RuleContext, key_id: str) -> Refusal | None:
    key = context.state.keys.get(key_id)
    if key_id in context.state.revoked_keys:
        return refuse(Reason.KEY_REVOKED, f"key {key_id} was revoked")
    if key is None:
        return refuse(Reason.UNKNOWN_KEY, f"key {key_id} is not a key of cell {context.state.cell}")
    if key.role not in _SENDERS:
        return refuse(Reason.OUT_OF_SCOPE, f"{key.role} keys send no commands")
    return None


def sender_of(context: RuleContext, signer: str, request: c.Request) -> str | Refusal:
    """Whose command it is. Checked for each, since an earlier one may have revoked the key."""
    state, principal = context.state, request.on_behalf_of
    if refusal := _not_a_sender(context, signer) or (
        principal and _not_a_sender(context, principal)
    ):
        return refusal
    if (state.keys[signer].role is Role.API) != (principal is not None):
        return refuse(Reason.OUT_OF_SCOPE, "an API key, and no other, speaks on another's behalf")
    if principal is None:
        return signer
    key = state.keys[principal]
    if key.role is not Role.AUTHORITY or not state.authorities[key.holder].http:
        return refuse(Reason.OUT_OF_SCOPE, "the HTTP API speaks only for authorities that allow it")
    return principal


def _decode(request: c.Request, lane: Lane) -> c.Command | Refusal:
    try:
        command = c.COMMANDS.decode(request.command)
    except InvalidInput as error:
        return refuse(Reason.MALFORMED, str(error))
    if c.lane_of(command) is not lane:
        return refuse(Reason.MISDIRECTED, f"{command.kind} goes on the {c.lane_of(command)} lane")
    if lane is Lane.COMMANDS and request.expires_ms is None:
        return refuse(Reason.MALFORMED, "expires_ms: a command needs an expiry")
    return command


def _answer(
    context: RuleContext, draft: OpenBatch, rates: RateLimits, lane: Lane, ask: _Ask
) -> Reply:
    request, command, key = ask.request, ask.command, context.state.keys[ask.sender]
    if isinstance(command, Refusal):
        draft.audit(_asked(ask), command)
        return _refused(request, command)
    once = lane is Lane.COMMANDS and not c.only_reads(command)
    until_ms = _keep_until_ms(context, request) if once else None
    if once and (first := context.state.outcomes.get((key.role, key.holder, request.id))):
        if first.digest != ask.digest:
            reused = refuse(Reason.COMMAND_ID_REUSED, "this id was used for another command")
            draft.audit(_asked(ask), reused)
            return _refused(request, reused)
        if until_ms is not None and until_ms > first.until_ms:
            draft.record(_Decision(asked=_asked(ask, until_ms, kind="repeat")))
        return _reply(context, ask, first)
    untimely = _untimely(context, request.expires_ms) if lane is Lane.COMMANDS else None
    hasty = _too_many_outcomes(context, key) if until_ms else None
    if lane is Lane.COMMANDS and not untimely:
        hasty = hasty or _too_fast(context, rates, ask)
    if hasty:
        draft.set_aside[Reason.RATE_LIMITED] += 1
        return _refused(request, hasty)

    if isinstance(command, c.Configure) and not draft.may_configure():
        return _refused(request, refuse(Reason.RATE_LIMITED, "send one declaration at a time"))

    verdict, changes = Answer(untimely) if untimely else decide(context, ask.sender, command)
    if isinstance(verdict, Refusal):
        if until_ms is None:
            draft.audit(_asked(ask), verdict)
        else:
            draft.record(_Decision(asked=_asked(ask, until_ms), refusal=verdict))
        return _refused(request, verdict)
    draft.apply(verdict)
    sandbox = None
    if isinstance(command, AboutSandbox):
        placed = placement.at_once(context, command.key) if verdict else []
        draft.apply(placed)
        verdict += placed
        sandbox = context.state.sandboxes[command.key]
    if verdict or until_ms:
        made = changes and tuple(change for change in changes if change.action != "keep")
        draft.record(_Decision(asked=_asked(ask, until_ms), events=tuple(verdict), changes=made))
    return _reply(context, ask, Outcome(ask.digest, 0, None, sandbox, changes))


def _untimely(context: RuleContext, expires_ms: int | None) -> Refusal | None:
    left_ms = (expires_ms or 0) - context.now.wall_ms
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


def _keep_until_ms(context: RuleContext, request: c.Request) -> int | None:
    left_ms = (request.expires_ms or 0) - context.now.wall_ms
    # One from a fast clock is kept if there is room, so that a replay cannot apply it later.
    roomy = len(context.state.outcomes) < MAX_OUTCOMES_FOR_FAST_CLOCKS
    if 0 <= left_ms <= (FASTEST_CLOCK_MS if roomy else MAX_COMMAND_LIFE_MS):
        return context.now.wall_ms + left_ms + (request.keep_ms or 0)
    return None


def _too_many_outcomes(context: RuleContext, sender: Key) -> Refusal | None:
    held = context.state.outcomes_by_sender.get((sender.role, sender.holder), 0)
    if held < OUTCOMES_PER_FREE_PLACE * (MAX_OUTCOMES - len(context.state.outcomes)):
        return None
    detail = f"the cell remembers {held} commands of this sender's; wait for some to expire"
    return refuse(Reason.RATE_LIMITED, detail)


def _too_fast(context: RuleContext, rates: RateLimits, ask: _Ask) -> Refusal | None:
    command, key = ask.command, context.state.keys[ask.sender]
    if key.role is not Role.AUTHORITY or not isinstance(command, AboutSandbox):
        return None
    if not in_scope(context.state, key.holder, command.workspace):  # nobody spends another's quota
        return None
    limit = context.state.workspaces[command.workspace].terms.quota.commands_per_second
    if limit is None or rates.allow(command.workspace, limit, context.now.cell_ms):
        return None
    return refuse(Reason.RATE_LIMITED, f"the workspace may send {limit} commands a second")


def _asked(ask: _Ask, until_ms: int | None = None, kind: str | None = None) -> RequestInfo:
    named = vars(ask.command)
    return _Asked(
        key=ask.sender,
        via=ask.via,
        kind=kind or named.get("kind", "malformed"),
        workspace=named.get("workspace"),
        sandbox=named.get("sandbox"),
        replica=named.get("replica"),
        command_id=ask.request.id,
        digest=ask.digest,
        remember_until_ms=until_ms,
    )


def _refused(request: c.Request, refusal: Refusal) -> Reply:
    to = request.on_behalf_of
    return _Reply(
        digest=request.digest(), on_behalf_of=to, refusal=refusal, expires_ms=request.expires_ms
    )


def _reply(context: RuleContext, ask: _Ask, outcome: Outcome) -> Reply:
    state, command = context.state, ask.command
    if outcome.refusal is not None:
        return _refused(ask.request, outcome.refusal)
    if outcome.sandbox is not None:
        status = status_to_send(outcome.sandbox)
        return _Reply(digest=ask.digest, on_behalf_of=ask.request.on_behalf_of, sandbox=status)
    if isinstance(command, c.AboutReplica) and (replica := state.replicas.get(command.replica)):
        sessions = len(state.held[replica.id])
        return _Reply(digest=ask.digest, replica=replica_status(replica, sessions))
    cell = cell_status(state) if isinstance(command, c.Describe) else None
    return _Reply(digest=ask.digest, cell=cell, changes=outcome.changes)
