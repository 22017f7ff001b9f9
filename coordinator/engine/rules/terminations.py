"""Have a replica tell a runtime that its generation has stopped, so that it can end its agent.

A runtime dials nothing. Its owner tells it too, but a suspended sandbox has no owner, and an owner
may be paused or cut off. No guarantee depends on this, so it is sent once, and only if the sandbox
has an address and its pool has a replica that could serve it.
"""

from itertools import islice

from coordinator.engine.rules import capacity, sessions
from coordinator.engine.rules.context import RuleContext
from coordinator.engine.rules.rows import Sandbox, bucket_of
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase

REPLICAS_TRIED = 16


def end_generation(context: RuleContext, sandbox: Sandbox, cause: Cause) -> list[e.Event]:
    """Return the events that go before the one that stops the sandbox's current generation."""
    return [*_sent(context, sandbox, cause), *sessions.end(context, sandbox, cause)]


def _sent(context: RuleContext, sandbox: Sandbox, cause: Cause) -> list[e.Event]:
    can_be_dialled = sandbox.runtime_address and sandbox.runtime_key
    if not can_be_dialled or sandbox.goal is Phase.STOPPED or context.recovering:
        return []
    state, owner = context.state, sandbox.owned.replica if sandbox.phase is Phase.ACTIVE else None
    for each in capacity.acceptable_classes(state, state.index.class_of(sandbox)):
        members = islice(state.index.members.get(each, ()), REPLICAS_TRIED)
        if able := [one for one in members if one != owner and state.replicas[one].responsive]:
            sent = e.TerminationSent(
                workspace=sandbox.key.workspace,
                sandbox=sandbox.key.id,
                generation=sandbox.generation or "",
                cause=cause,
                messenger=able[bucket_of(sandbox.key.id) % len(able)],
            )
            return [sent]
    return []
