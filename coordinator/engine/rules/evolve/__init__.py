"""Apply events to the state. A replay runs this package alone.

Nothing here makes a choice or reads the time. An event that would break a guarantee raises
`BrokenInvariant`, so a faulty writer halts its cell and its readers in place of misleading them.
Every change to a session becomes a numbered directive to its owner here, so none can be left out.
"""

from msgspec.structs import replace

from coordinator.engine.rules.evolve import cell, renewals, replicas, sandboxes, sessions
from coordinator.engine.rules.evolve.invariants import require
from coordinator.engine.rules.rows import Outcome
from coordinator.engine.rules.state import State
from coordinator.protocol import events as e
from coordinator.protocol.enums import Lane
from coordinator.protocol.records import BatchTime, Decision, Position
from coordinator.protocol.values import key_of


def evolve(state: State, event: e.Event) -> None:
    match event:
        case e.SessionEvent():
            sessions.apply(state, event)
        case e.ReplicaEvent():
            replicas.apply(state, event)
        case e.SandboxEvent():
            sandboxes.apply(state, event)
        case e.LeasesRenewed():
            for renewal in renewals.expand(state, event):
                replicas.apply(state, renewal)
        case _:
            cell.apply(state, event)


def remember(state: State, decision: Decision) -> None:
    """Store a command's outcome, once its events are applied. A retry only extends its life."""
    asked, refusal = decision.asked, decision.refusal
    if asked and asked.spent and asked.workspace and asked.digest:
        reason = refusal.reason if refusal else None
        state.tombstones.add_spent(asked.workspace, asked.digest, reason)
        if not decision.events:
            state.tombstones.count_unseen(asked.workspace)
    if not (asked and asked.remember_until_ms and asked.command_id and asked.digest):
        return
    sender = state.keys[asked.key]
    command = (sender.role, sender.holder, asked.command_id)
    if first := state.outcomes.get(command):
        state.remember(command, replace(first, until_ms=asked.remember_until_ms))
        return
    sandbox = None
    if refusal is None and asked.workspace is not None and asked.sandbox is not None:
        sandbox = state.sandboxes[key_of((asked.workspace, asked.sandbox))]
    outcome = Outcome(asked.digest, asked.remember_until_ms, refusal, sandbox, decision.changes)
    state.remember(command, outcome)


def finish_batch(state: State, time: BatchTime, inputs: dict[Lane, Position]) -> None:
    then = state.time
    require(
        time.cell_ms >= then.cell_ms
        and time.connected_ms >= then.connected_ms
        and time.wall_ms >= max(then.wall_ms, time.read_ms),
        "time fell",
    )
    state.time = time
    state.inputs.update(inputs)
    state.drop_expired()
