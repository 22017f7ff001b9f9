"""Break one safety rule at a time, and require the simulation's checker to notice.

The breaks exist only here, as patches.
"""

import pytest
from msgspec.structs import replace

from coordinator import Fence
from coordinator.chaos.checker.check import SEAMLESS, check_history
from coordinator.chaos.simulation.cluster import SimCluster
from coordinator.chaos.simulation.process import SimProcess
from coordinator.chaos.simulation.run import simulate
from coordinator.engine.leader import commands
from coordinator.engine.leader.pushes import Pushes
from coordinator.engine.leader.signer import Signer
from coordinator.engine.leader.wall_clock import WallClockFilter
from coordinator.engine.rules import (
    idleness,
    placement,
    planned_moves,
    planned_releases,
    removals,
    replicas,
    sandboxes,
    sessions,
    templates,
    terminations,
    timers,
    upgrades,
)
from coordinator.engine.rules.evolve import sandboxes as evolve_sandboxes
from coordinator.engine.rules.index import Index
from coordinator.engine.rules.rows import Sandbox
from coordinator.engine.rules.tombstones import Tombstones
from coordinator.protocol import commands as c
from coordinator.protocol import events as e
from coordinator.protocol.enums import Cause, Phase
from coordinator.sdk import command_client
from coordinator.sdk.replica import work
from coordinator.sdk.replica.lease import LeaseTimer
from coordinator.sdk.replica.session_table import SessionTable
from coordinator.transport.ports import Channel, Message, Topic
from coordinator.worker.term import Term

MOST_SEEDS = 150
LAST_CAUGHT_BY = {
    "no_fencing": 42,
    "no_retired_keys": 1,
    "session_outlives_its_key": 1,
    "rejection_of_any_revision": 10,
    "publish_before_accept": 0,
    "count_from_arrival": 117,
    "no_directive_number": 95,
    "no_waiting_out": 0,
    "no_epoch_check": 20,
    "no_tombstones": 0,
    "no_failover": 16,
    "a_limit_that_nobody_set": 45,
    "no_reason_for_waiting": 38,
    "trust_in_the_workers_clock": 29,
    "no_digest_after_compaction": 7,
    "no_memory_of_a_revocation": 1,
    "no_gate": 3,
    "no_encryption": 0,
    "no_push_numbers": 50,
    "pushing_any_command": 0,
    "pins_that_a_new_owner_lacks": 0,
    "termination_at_a_suspend": 0,
    "any_authoritys_workspace": 2,
    "no_quiet_moment": 1,
    "ordering_every_move": 1,
    "no_preparation": 1,
    "any_successor": 1,
    "a_pause_taken_for_a_death": 32,
    "no_death_notice": 0,
    "no_spread": 7,
    "spread_in_mid_deploy": 7,
    "spread_during_a_long_drain": 16,
    "suspend_by_the_log_alone": 2,
    "advice_at_once": 0,
    "no_wait_for_a_delegate": 5,
    "releasing_before_a_delegate_stops": 45,
}
"""Tried first, to save time. Any change to the code may change what each seed does."""


def no_wait_for_a_delegate(patch):
    """A directive is confirmed while another process may still act."""
    patch.setattr(SessionTable, "_confirmed", property(lambda table: table.applied))


def releasing_before_a_delegate_stops(patch):
    def send_at_once(table, key):
        table.outbox["release", key] = table._handed_back[key]

    patch.setattr(SessionTable, "_send_release", send_at_once)


def no_fencing(patch):
    """A later claim does not end a leader's term: it trusts the broker's acknowledgements."""

    async def never_deposed(term, turn, offset):
        return offset

    patch.setattr(Term, "_read_between", never_deposed)


def publish_before_accept(patch):
    """The leader publishes as soon as it has decided, and appends afterwards."""
    append = Term._append

    async def publish_first(term, writer, turn):
        leader = term._leader
        chain = leader.chain
        before = chain.tip, chain.offset
        publication = leader.accept(chain.offset, {})
        term._notices.publish(publication.notices)
        for to, data in publication.replies:
            term._link.send(Channel(client=to.client), data)
            term._replies.publish(Message(Topic.REPLIES, to.partition, data, to.client))
        (chain.tip, chain.offset), leader._in_flight = before, turn
        chain._hashes.pop()
        return await append(term, writer, turn)

    patch.setattr(Term, "_append", publish_first)


def count_from_arrival(patch):
    offer = SessionTable._offer

    def restart_the_count(table, token):
        offer(table, token)
        for heartbeat in table.lease._granted:
            table.lease._sent[heartbeat] = table.arrived

    def noting_arrival(table, notice, now, receive=SessionTable.receive):
        table.arrived = now
        receive(table, notice, now)

    patch.setattr(SessionTable, "_offer", restart_the_count)
    patch.setattr(SessionTable, "receive", noting_arrival)


def no_directive_number(patch):
    use = LeaseTimer.use
    patch.setattr(LeaseTimer, "use", lambda timer, applied, gap: use(timer, 2**53, gap))


def no_waiting_out(patch):
    patch.setattr(
        replicas,
        "_deadline",
        lambda context: context.now.cell_ms + context.timing.lease_ms * 3 // 4,
    )


def no_epoch_check(patch):
    check = Fence.check
    patch.setattr(Fence, "check", lambda fence, epoch: check(fence, fence.epoch))


def no_tombstones(patch):
    decide, living = sandboxes.decide, evolve_sandboxes._not_deleted

    def forgotten(state, key):
        row = state.sandboxes.get(key)
        return row is not None and row.goal is Phase.DELETED and row.session is None

    def admit_again(context, authority, command):
        if isinstance(command, c.Admit) and forgotten(context.state, command.key):
            return sandboxes._admit(context, None, command)
        return decide(context, authority, command)

    def blank(state, key):
        if forgotten(state, key):
            return Sandbox(key, Phase.STOPPED, epoch=state.sandboxes[key].epoch)
        return living(state, key)

    patch.setattr(sandboxes, "decide", admit_again)
    patch.setattr(evolve_sandboxes, "_not_deleted", blank)


def no_failover(patch):
    attempt = placement._attempt

    def never_a_recovery(context, line, sandbox):
        return attempt(context, line, sandbox) if sandbox.attempts.recover_by_ms is None else None

    patch.setattr(placement, "_attempt", never_a_recovery)


def a_limit_that_nobody_set(patch):
    def limited(context):
        return context._replace(timing=context.timing.model_copy(update={"recovery_ms": 30_000}))

    run_due = timers.run_due
    patch.setattr(timers, "run_due", lambda context, *rest: run_due(limited(context), *rest))


def no_reason_for_waiting(patch):
    patch.setattr(placement, "_why_not", lambda state, line: Cause.WAITING_FOR_CAPACITY)


def trust_in_the_workers_clock(patch):
    patch.setattr(WallClockFilter, "read", lambda wall, now_ms, worker_wall_ms: worker_wall_ms)


def no_digest_after_compaction(patch):
    patch.setattr(Tombstones, "add_compacted", lambda tombstones, key: None)


def no_memory_of_a_revocation(patch):
    patch.setattr(removals, "first_result", lambda state, command, request: None)


def no_gate(patch):
    patch.setattr(upgrades, "above_the_level", lambda state, message: None)


def no_retired_keys(patch):
    patch.setattr(Sandbox, "has_retired", lambda sandbox, key: False)


def session_outlives_its_key(patch):
    suspended = sandboxes._suspended

    def without_a_release(context, sandbox, command):
        events = suspended(context, sandbox, command)
        return events[-1:] if isinstance(command, c.Resume) else events

    patch.setattr(sandboxes, "_suspended", without_a_release)


def rejection_of_any_revision(patch):
    release = sessions.release

    def of_the_current(context, sandbox, report):
        number = report.rejected and sandbox.revision.number
        return release(context, sandbox, report.model_copy(update={"rejected": number}))

    patch.setattr(sessions, "release", of_the_current)


def no_encryption(patch):
    def in_the_clear(signer, purpose, to, body):
        return [signer._signed(purpose, body)]

    patch.setattr(Signer, "_for_shared_topic", in_the_clear)


def no_push_numbers(patch):
    receive = Pushes.receive

    def forgetting(pushes, data):
        for ticket in pushes._tickets.values():
            ticket.number = 0
        return receive(pushes, data)

    patch.setattr(Pushes, "receive", forgetting)


def pushing_any_command(patch):
    for module in (commands, command_client):
        patch.setattr(module, "PUSHED_COMMANDS", (c.Suspend, c.Resume, c.Revise))


def no_quiet_moment(patch):
    patch.setattr(work, "_has_work", lambda assignment: False)


def ordering_every_move(patch):
    patch.setattr(planned_releases, "is_overdue", lambda context, drain: True)


def no_preparation(patch):
    move = planned_releases.move

    def and_ask(context, sandbox, cause, to):
        events = move(context, sandbox, cause, to)
        planned = any(isinstance(event, e.MovePlanned) for event in events)
        return [*events, planned_releases.request(context, sandbox, cause)] if planned else events

    patch.setattr(planned_releases, "move", and_ask)


def any_successor(patch):
    choose = placement._choose

    def avoiding_it(state, acceptable, sandbox):
        attempts = replace(sandbox.attempts, prefer=None, avoid=sandbox.attempts.prefer)
        return choose(state, acceptable, replace(sandbox, attempts=attempts))

    patch.setattr(placement, "_choose", avoiding_it)


def a_pause_taken_for_a_death(patch):
    clusters, start, pause = [], SimCluster.__init__, SimProcess.pause

    def noting(cluster, *arguments, **options):
        clusters[:] = [cluster]
        start(cluster, *arguments, **options)

    def reporting(process):
        for node, replica in clusters[0].replicas.items():
            if node.process is process:
                clusters[0].network.append(Message(Topic.REPORTS, 0, replica._table.death_notice()))
        pause(process)

    patch.setattr(SimCluster, "__init__", noting)
    patch.setattr(SimProcess, "pause", reporting)


def no_death_notice(patch):
    patch.setattr(SessionTable, "death_notice", lambda table: b"")


def no_spread(patch):
    patch.setattr(planned_moves, "_spread", lambda context, out, pool: None)


def spread_in_mid_deploy(patch):
    def at_once(context, out, pool):
        if context.state.level >= 2:
            out.emit(planned_moves._even_out(context, pool))

    patch.setattr(planned_moves, "_spread", at_once)


def spread_during_a_long_drain(patch):
    """The wait before a spread runs on while a replica is still draining."""
    spread = planned_moves._spread

    def unaware_of_drains(context, out, pool):
        index = context.state.index
        draining, index.draining = index.draining, {}
        spread(context, out, pool)
        index.draining = draining

    patch.setattr(planned_moves, "_spread", unaware_of_drains)


def suspend_by_the_log_alone(patch):
    """The owner reports no new work, so the cell believes that the sandbox is still idle."""
    patch.setattr(work.WorkTracker, "note_use", lambda tracker, assignment: None)


def advice_at_once(patch):
    advice_ms = Index._advice_ms

    def now(index, sandbox, activity):
        return None if advice_ms(index, sandbox, activity) is None else 0

    def always(context, sandbox):
        seconds = context.state.index.idle_limit_s(sandbox)
        return [e.SuspendAdvised(**sessions.names(sandbox), seconds=seconds)]

    patch.setattr(Index, "_advice_ms", now)
    patch.setattr(idleness, "advice", always)


def pins_that_a_new_owner_lacks(patch):
    """A new owner is told of no pin, and believes the first hash that it sees."""
    patch.setattr(
        SessionTable,
        "pin_program",
        lambda table, run, pin: setattr(run.assignment, "program_pins", pin) or table._refresh(run),
    )


def termination_at_a_suspend(patch):
    def suspended(context, sandbox, command):
        ended = terminations.end_generation(context, sandbox, Cause.SUSPENDED)
        return [*ended, e.SandboxSuspended(workspace=command.workspace, sandbox=command.sandbox)]

    patch.setattr(sandboxes, "_suspended", suspended)


def any_authoritys_workspace(patch):
    patch.setattr(
        templates, "is_managed_by", lambda state, name, _: state.authorities[name].templates
    )


MUTANTS = [
    (no_fencing, 3, "the log did not hold"),
    (publish_before_accept, 3, "the log did not hold"),
    (count_from_arrival, 1, "still passed"),
    (no_directive_number, 4, "s after the"),
    (no_waiting_out, 1, "still passed"),
    (no_epoch_check, 1, "the runtime accepted epoch"),
    (no_tombstones, 5, "deleted"),
    (no_failover, 8, "could have recovered"),
    (a_limit_that_nobody_set, 8, "nobody asked"),
    (no_reason_for_waiting, 8, "its pool had no replica"),
    (trust_in_the_workers_clock, 8, "ran ahead"),
    (no_digest_after_compaction, 5, "deleted"),
    (no_memory_of_a_revocation, 3, "applied twice"),
    (no_gate, 7, "a reader of level 1 cannot read"),
    (no_retired_keys, 5, "a retired runtime key"),
    (session_outlives_its_key, 5, "kept its session"),
    (rejection_of_any_revision, 8, "recorded as rejected"),
    (no_encryption, 6, "left readable"),
    (no_push_numbers, 3, "a replay of its push"),
    (pushing_any_command, 3, "was on no lane"),
    (pins_that_a_new_owner_lacks, 5, "allowed after it had changed"),
    (termination_at_a_suspend, 8, "ended while it could run"),
    (any_authoritys_workspace, 6, "had no right to this delete_workspace"),
    (no_quiet_moment, SEAMLESS, "work in flight was cut"),
    (ordering_every_move, SEAMLESS, "ordered before its deadline"),
    (no_preparation, SEAMLESS, "before a successor could prepare"),
    (any_successor, SEAMLESS, "that had prepared for it"),
    (a_pause_taken_for_a_death, 1, "still passed"),
    (no_wait_for_a_delegate, 1, "still passed"),
    (releasing_before_a_delegate_stops, 1, "still passed"),
    (no_death_notice, SEAMLESS, "was seen to die"),
    (no_spread, SEAMLESS, "after a deploy"),
    (spread_in_mid_deploy, SEAMLESS, "in mid-deploy"),
    (spread_during_a_long_drain, SEAMLESS, "in mid-deploy"),
    (suspend_by_the_log_alone, SEAMLESS, "had worked since"),
    (advice_at_once, SEAMLESS, "advised before"),
]
IN_CI = {guarantee: mutant for mutant, guarantee, _ in reversed(MUTANTS)}.values()
"""The first for each guarantee. `make test-long` runs the rest."""


@pytest.mark.parametrize(
    ("mutant", "guarantee", "words"),
    [pytest.param(*each, marks=() if each[0] in IN_CI else pytest.mark.long) for each in MUTANTS],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_checker_catches(monkeypatch, mutant, guarantee, words):
    def caught(seed):
        found = check_history(simulate(seed)[0]).violations
        return any(number == guarantee and words in text for number, text in found)

    mutant(monkeypatch)
    seed = next(filter(caught, [LAST_CAUGHT_BY[mutant.__name__], *range(MOST_SEEDS)]), None)
    assert seed is not None
    monkeypatch.undo()
    assert check_history(simulate(seed)[0]).violations == []
