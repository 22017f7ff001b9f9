"""Decide an envelope from the commands or revocations lane, applying each command at most once.

A command's outcome is remembered until the command expires, and an expired one is refused, so a
retry can never apply twice. Removals and reads need no outcome, because repeating them changes
nothing; `rules.removals` has the exception. A command over its workspace's rate is only counted, so
that a flood uses neither log nor memory.
"""

from typing import cast

from msgspec import Struct

from coordinator.engine.leader.budget import BatchBudget
from coordinator.engine.leader.rate_limits import RateLimits
from coordinator.engine.leader.results import ReplyAddress, Results, TracedCommand
from coordinator.engine.leader.senders import Senders
from coordinator.engine.rules import placement, removals, upgrades
from coordinator.engine.rules.context import RuleContext, refuse
from coordinator.engine.rules.decide import Answer, decide
from coordinator.engine.rules.rows import Key, Outcome
from coordinator.engine.rules.sandboxes import in_scope
from coordinator.engine.rules.status import cell_status, replica_status, status_fields
from coordinator.errors import InvalidInput
from coordinator.protocol import commands as c
from coordinator.protocol.codec import decode
from coordinator.protocol.enums import Lane, Reason, Role
from coordinator.protocol.frames import Frame
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.pushes import PUSHED_COMMANDS
from coordinator.protocol.records import Decision, RequestInfo
from coordinator.protocol.replies import Refusal, Reply, SandboxStatus
from coordinator.protocol.values import MAX_COMMAND_LIFE_MS, MAX_ENVELOPE_BYTES, AboutSandbox

MAX_OUTCOMES = 2_000_000
"""With this many remembered, the commands lane waits for some to expire."""
OUTCOMES_PER_FREE_PLACE = 4
"""A sender may have this many for each place that is free, so no one sender can fill them all."""
MAX_OUTCOMES_FOR_FAST_CLOCKS = 100_000
FASTEST_CLOCK_MS = 25 * 60 * 60 * 1000

_SENDERS = (Role.AUTHORITY, Role.OPERATOR, Role.API)
_COMMANDS, _AUTHORITY, _API = Lane.COMMANDS, Role.AUTHORITY, Role.API


class _Incoming(Struct, gc=False):
    sender: str
    via: str | None
    lane: Lane
    request: c.Request
    digest: bytes
    command: c.Command | Refusal


def decide_envelope(
    context: RuleContext,
    budget: BatchBudget,
    senders: Senders,
    frame: Frame,
    size: int,
    pushed: bool = False,
) -> Results:
    signer, lane, results = frame.signer.id, Lane(frame.purpose), Results(context.state)
    refusal = _not_a_sender(context, signer)
    if refusal is not None:
        results.set_aside.append(Reason(refusal.reason))
        if not budget.may_answer_unknown_sender():
            return results
    whole_envelope = RequestInfo(key=signer, kind="envelope")
    try:
        newer = frame.v > LATEST_LEVEL
        envelope = (
            decode(c.AnyRequests, frame.body).known_part() if newer else frame.read(c.Requests)
        )
    except InvalidInput as error:
        if refusal is None:
            budget.charge(lane, 1, size)
            results.log_refusal(whole_envelope, refuse(Reason.MALFORMED, str(error)))
        return results
    address = ReplyAddress(frame.signer, envelope.client, envelope.reply_partition, pushed)
    replies = results.replies[address] = []
    if refusal is None:
        budget.charge(lane, len(envelope.requests), size)
        # Even an answer that changes nothing waits for a batch, to prove that this worker leads.
        results.urgent = True
        if size > MAX_ENVELOPE_BYTES:
            refusal = refuse(Reason.OVERSIZED, f"an envelope is at most {MAX_ENVELOPE_BYTES} bytes")
        elif newer:
            refusal = upgrades.worker_too_old(frame.v)
        if refusal is not None:
            results.log_refusal(whole_envelope, refusal)
    for request in envelope.requests:
        sender = refusal or sender_of(context, signer, request)
        if isinstance(sender, Refusal):
            replies.append(_refused(request, sender))
            continue
        via, command = None if sender == signer else signer, _decode(request, lane, pushed)
        incoming = _Incoming(sender, via, lane, request, request.digest(), command)
        replies.append(reply := _decide_once(context, budget, senders, results, incoming))
        if request.trace is not None and not isinstance(command, Refusal):
            about = command.key if isinstance(command, AboutSandbox) else None
            reason = reply.refusal.reason if reply.refusal else None
            traced = TracedCommand(request.trace, command.kind, about, reason, context.now.wall_ms)
            results.traced.append(traced)
    return results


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
    """Return the id of the key that a request comes from, or why that key may not send it.

    It is checked for each request, because an earlier one may have revoked the key.
    """
    state, principal = context.state, request.on_behalf_of
    if refusal := _not_a_sender(context, signer) or (
        principal and _not_a_sender(context, principal)
    ):
        return refusal
    if (state.keys[signer].role is _API) != (principal is not None):
        return refuse(Reason.OUT_OF_SCOPE, "an API key, and no other, speaks on another's behalf")
    if principal is None:
        return signer
    key = state.keys[principal]
    if key.role is not Role.AUTHORITY or not state.authorities[key.holder].http:
        return refuse(Reason.OUT_OF_SCOPE, "the HTTP API speaks only for authorities that allow it")
    return principal


def _decode(request: c.Request, lane: Lane, pushed: bool) -> c.Command | Refusal:
    try:
        command = c.COMMANDS.decode(request.command)
    except InvalidInput as error:
        return refuse(Reason.MALFORMED, str(error))
    if c.lane_of(command) is not lane or (pushed and not isinstance(command, PUSHED_COMMANDS)):
        return refuse(Reason.MISDIRECTED, f"{command.kind} goes on the {c.lane_of(command)} lane")
    if lane is _COMMANDS and request.expires_ms is None:
        return refuse(Reason.MALFORMED, "expires_ms: a command needs an expiry")
    return command


def _decide_once(
    context: RuleContext,
    budget: BatchBudget,
    senders: Senders,
    results: Results,
    incoming: _Incoming,
) -> Reply:
    """Decide a command, or give its first outcome again if it is a retry."""
    lane = incoming.lane
    request, command, key = incoming.request, incoming.command, context.state.keys[incoming.sender]
    if isinstance(command, Refusal):
        results.log_refusal(_request_info(context, incoming), command)
        return _refused(request, command)
    once = lane is _COMMANDS and not c.only_reads(command)
    until_ms = _keep_until_ms(context, request) if once else None
    if once and (first := context.state.outcomes.get((key.role, key.holder, request.id))):
        if first.digest != incoming.digest:
            reused = refuse(Reason.COMMAND_ID_REUSED, "this id was used for another command")
            results.log_refusal(_request_info(context, incoming), reused)
            return _refused(request, reused)
        if until_ms is not None and until_ms > first.until_ms:
            results.record(
                Decision(asked=_request_info(context, incoming, until_ms, kind="repeat"))
            )
        return _reply(context, senders, incoming, first)
    mistimed = _check_expiry(context, request.expires_ms) if lane is _COMMANDS else None
    limited = _too_many_outcomes(context, key) if until_ms else None
    if lane is _COMMANDS and not mistimed:
        limited = limited or _over_rate(context, senders.rate_limits, incoming)
    if limited:
        results.set_aside.append(Reason.RATE_LIMITED)
        return _refused(request, limited)

    if isinstance(command, c.Configure) and not budget.may_configure():
        return _refused(request, refuse(Reason.RATE_LIMITED, "send one declaration at a time"))
    if _reads_policy(command) and not budget.may_read_policy():
        return _refused(request, refuse(Reason.RATE_LIMITED, "read fewer policies at a time"))

    (result, changes), spent = (
        (Answer(mistimed), False) if mistimed else _answer(context, incoming, command)
    )
    if isinstance(result, Refusal):
        asked = _request_info(context, incoming, until_ms, spent=spent)
        if until_ms or spent:
            results.record(Decision(asked=asked, refusal=result))
        else:
            results.log_refusal(asked, result)
        return _refused(request, result)
    results.apply(result)
    sandbox = None
    if isinstance(command, AboutSandbox):
        about = command.key
        if result and (placed := placement.at_once(context, about)):
            results.apply(placed)
            result += placed
        sandbox = context.state.find(about)
    if result or until_ms or spent:
        made = changes and tuple(change for change in changes if change.action != "keep")
        asked = _request_info(context, incoming, until_ms, spent=spent)
        results.record(Decision(asked=asked, events=tuple(result), changes=made))
    return _reply(context, senders, incoming, Outcome(incoming.digest, 0, None, sandbox, changes))


def _reads_policy(command: c.Command | Refusal) -> bool:
    return isinstance(command, c.Inspect) and bool(command.with_policy)


def _answer(context: RuleContext, incoming: _Incoming, command: c.Command) -> tuple[Answer, bool]:
    """Return a command's answer, and whether it is a removal that must now be marked as spent."""
    answer, state = decide(context, incoming.sender, command), context.state
    if not (isinstance(command, c.Removal) and removals.is_conditional(command)):
        return answer, False
    if isinstance(answer.result, Refusal) and answer.result.reason == Reason.OUT_OF_SCOPE:
        return answer, False
    if (first := removals.first_result(state, command, incoming.digest)) is not None:
        return Answer(first), False
    return answer, removals.must_be_spent(context, command, answer.result)


def _check_expiry(context: RuleContext, expires_ms: int | None) -> Refusal | None:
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
    # A refusal for a fast clock is remembered if there is room, so that a replay cannot apply it
    # later.
    has_room = len(context.state.outcomes) < MAX_OUTCOMES_FOR_FAST_CLOCKS
    if 0 <= left_ms <= (FASTEST_CLOCK_MS if has_room else MAX_COMMAND_LIFE_MS):
        return context.now.wall_ms + left_ms + (request.keep_ms or 0)
    return None


def _too_many_outcomes(context: RuleContext, sender: Key) -> Refusal | None:
    held = context.state.outcomes_by_sender.get((sender.role, sender.holder), 0)
    if held < OUTCOMES_PER_FREE_PLACE * (MAX_OUTCOMES - len(context.state.outcomes)):
        return None
    detail = f"the cell remembers {held} commands of this sender's; wait for some to expire"
    return refuse(Reason.RATE_LIMITED, detail)


def _over_rate(context: RuleContext, limits: RateLimits, incoming: _Incoming) -> Refusal | None:
    command, key = incoming.command, context.state.keys[incoming.sender]
    if key.role is not _AUTHORITY or not isinstance(command, AboutSandbox):
        return None
    # an authority must not use up another's rate
    if not in_scope(context.state, key.holder, command.workspace):
        return None
    limit = context.state.workspaces[command.workspace].terms.quota.commands_per_second
    if limit is None or limits.allow(command.workspace, limit, context.now.cell_ms):
        return None
    return refuse(Reason.RATE_LIMITED, f"the workspace may send {limit} commands a second")


def _request_info(
    context: RuleContext,
    incoming: _Incoming,
    until_ms: int | None = None,
    kind: str | None = None,
    spent: bool = False,
) -> RequestInfo:
    command = incoming.command
    fields = {} if isinstance(command, Refusal) else vars(command)
    # Even a refusal is logged, and level 1 has no place for these.
    said = fields if context.state.level >= 2 else {}
    return RequestInfo(
        key=incoming.sender,
        via=incoming.via,
        kind=kind or fields.get("kind", "malformed"),
        workspace=fields.get("workspace"),
        sandbox=fields.get("sandbox"),
        replica=fields.get("replica"),
        command_id=incoming.request.id,
        digest=incoming.digest,
        remember_until_ms=until_ms,
        spent=spent or None,
        actor=said.get("actor"),
        reason=said.get("reason"),
    )


def _refused(request: c.Request, refusal: Refusal) -> Reply:
    to = request.on_behalf_of
    return Reply(
        digest=request.digest(), on_behalf_of=to, refusal=refusal, expires_ms=request.expires_ms
    )


def _reply(context: RuleContext, senders: Senders, incoming: _Incoming, outcome: Outcome) -> Reply:
    state, command = context.state, incoming.command
    if outcome.refusal is not None:
        return _refused(incoming.request, outcome.refusal)
    if outcome.sandbox is not None:
        return Reply(
            digest=incoming.digest,
            on_behalf_of=incoming.request.on_behalf_of,
            sandbox=cast(SandboxStatus, status_fields(outcome.sandbox)),  # it is only encoded
            policy=state.policy_of(outcome.sandbox) if _reads_policy(command) else None,
        )
    if isinstance(command, c.AboutReplica) and (replica := state.replicas.get(command.replica)):
        sessions = len(state.held[replica.id])
        return Reply(digest=incoming.digest, replica=replica_status(replica, sessions))
    if isinstance(command, c.Describe):
        cell, following = cell_status(state, command.after)
        return Reply(digest=incoming.digest, cell=cell, next=following)
    if isinstance(command, c.DescribeUpgrade | c.RaiseLevel):
        upgrade = senders.upgrade_status(state, context.now.cell_ms)
        return Reply(digest=incoming.digest, upgrade=upgrade)
    return Reply(digest=incoming.digest, changes=outcome.changes)
