"""Random commands and faults against the real leader and session tables, from a fixed seed."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from coordinator.protocol import commands as c
from coordinator.protocol.enums import Phase
from coordinator.protocol.timing import Timing
from tests.engine.log.test_snapshot import through_a_snapshot
from tests.story import Cell

SANDBOXES = ["x", "y", "z"]
LEASE_MS = 2800

sandboxes = st.sampled_from(SANDBOXES)
generations = st.sampled_from(["1", "2", "3"])
slots = st.integers(0, 2)


class Ownership(RuleBasedStateMachine):
    @initialize()
    def start(self):
        self.cell = Cell(timing=Timing(lease_ms=LEASE_MS))
        self.slots = [self.join() for _ in range(3)]
        self.epochs = dict.fromkeys(SANDBOXES, 0)
        self.revisions = dict.fromkeys(SANDBOXES, 0)
        self.ended_at, self.revised_at = {}, {}
        self.cell.watch = self.safety
        self.cell.admit("x")
        self.cell.admit("y")

    def join(self):
        return self.cell.join(f"r{len(self.cell.replicas)}", capacity=2)

    def known(self):
        return {key.id: row for key, row in self.cell.state.sandboxes.items()}

    @rule(sandbox=sandboxes, kind=st.sampled_from([c.Admit, c.Restart]), generation=generations)
    def begin(self, sandbox, kind, generation):
        if self.cell.do(kind, sandbox, generation=generation) is None:
            assert not {(sandbox, generation), (sandbox, None)} & self.ended_at.keys()

    @rule(sandbox=sandboxes, kind=st.sampled_from([c.Suspend, c.Resume, c.Resume]))
    def suspend_or_resume(self, sandbox, kind):
        self.cell.do(kind, sandbox)

    @rule(sandbox=sandboxes, policy=st.sampled_from([None, b"a", b"b"]))
    def revise(self, sandbox, policy):
        if self.cell.do(c.Revise, sandbox, policy=policy) is None:
            self.revised_at[sandbox, self.cell.row(sandbox).revision.number] = self.cell.now_ms

    @rule(sandbox=sandboxes, generation=st.none() | generations)
    def remove(self, sandbox, generation):
        if generation is None:
            assert self.cell.do(c.Delete, sandbox) is None
        else:
            assert self.cell.do(c.Revoke, sandbox, generation=generation) is None
        self.ended_at.setdefault((sandbox, generation), self.cell.now_ms)

    @rule(slot=slots, what=st.sampled_from(["sends", "receives", "activates", "acknowledges"]))
    def toggle(self, slot, what):
        setattr(self.slots[slot], what, not getattr(self.slots[slot], what))

    @rule(slot=slots)
    def cut_off(self, slot):
        self.cell.silence(self.slots[slot].name)

    @rule(slot=slots, data=st.data())
    def deliver_some_mail_in_any_order(self, slot, data):
        fake = self.slots[slot]
        if fake.inbox:
            for number in data.draw(st.lists(st.integers(0, len(fake.inbox) - 1), max_size=6)):
                fake.read(fake.inbox[number].data)
            fake.inbox.clear()

    @rule(slot=slots, sandbox=sandboxes)
    def hand_back(self, slot, sandbox):
        fake = self.slots[slot]
        if sandbox in fake.handler_runs:
            fake.table.hand_back(fake.handler_runs[sandbox], fake.now)

    @rule(slot=slots, how=st.sampled_from(["drain", "evict", "die", "leave"]))
    def replace(self, slot, how):
        fake = self.slots[slot]
        if how == "leave":
            fake.table.leave(fake.now)
        elif how == "die":
            fake.handler_runs.clear()
            fake.table.changed.clear()
            self.cell.silence(fake.name).operate(c.AttestDeath, fake.name)
        else:
            self.cell.operate(c.Drain if how == "drain" else c.Evict, fake.name)
        self.slots[slot] = self.join()

    @rule(lose_messages=st.booleans())
    def change_worker(self, lose_messages):
        self.cell.turn(publish=not lose_messages)
        self.cell.take_over()

    @rule()
    def toggle_the_cells_hearing(self):
        self.cell.disconnected = not self.cell.disconnected

    @rule(ms=st.sampled_from([1, 300, 1100, LEASE_MS, 2 * LEASE_MS]))
    def wait(self, ms):
        self.cell.advance(ms)

    def safety(self):
        long_ago = self.cell.now_ms - LEASE_MS
        for sandbox in SANDBOXES:
            actors = self.cell.actors(sandbox)
            assert len(actors) <= 1
            for name in actors:
                handler_run = self.cell.replicas[name].handler_runs[sandbox]
                for removed in (handler_run.assignment.take.generation, None):
                    assert self.ended_at.get((sandbox, removed), long_ago + 1) > long_ago
                assert (
                    self.revised_at.get((sandbox, handler_run.loaded + 1), long_ago + 1) > long_ago
                )

    @invariant()
    def nothing_falls_and_nothing_overflows(self):
        self.safety()
        for sandbox, row in self.known().items():
            assert row.epoch >= self.epochs[sandbox]
            assert (row.applied_policy_revision or 0) >= self.revisions[sandbox]
            self.epochs[sandbox] = row.epoch
            self.revisions[sandbox] = row.applied_policy_revision or 0
        for replica in self.cell.state.replicas:
            held = [r for r in self.known().values() if r.session and r.session.replica == replica]
            assert len(held) == len(self.cell.state.index.loads[replica].sessions) <= 2

    def teardown(self):
        if not hasattr(self, "revised_at"):
            return
        cell = self.cell.run()
        assert through_a_snapshot(cell).copy() == cell.replay().state.copy() == cell.state.copy()
        cell.disconnected = False
        for fake in cell.replicas.values():
            fake.sends = fake.receives = fake.activates = fake.acknowledges = True
        self.join()
        self.join()
        cell.advance(leases=4)
        for sandbox, row in self.known().items():
            if row.goal is Phase.PENDING and row.attempts.retry_at_ms is None:
                assert cell.actors(sandbox) == [cell.status(sandbox).owner]
            else:
                assert (row.session, cell.actors(sandbox)) == (None, [])
                assert cell.status(sandbox).reason is not None


TestOwnership = Ownership.TestCase
TestOwnership.settings = settings(
    max_examples=35, stateful_step_count=40, derandomize=True, database=None, deadline=None
)
