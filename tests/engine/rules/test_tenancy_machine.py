"""Random tenants, pools and planned work against the real leader, from a fixed seed."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from coordinator import SigningKey
from coordinator.protocol import commands as c
from coordinator.protocol.enums import Phase
from coordinator.protocol.timing import Timing
from tests.engine.log.test_snapshot import through_a_snapshot
from tests.engine.rules.test_pools import workspace
from tests.engine.rules.test_tenants import BROKER
from tests.story import KEYS, Cell

POOLS = {
    "broker": {**BROKER, "rebalance_per_minute": 600},
    "near": {"placement": "node", "accept_cross_workspace": True},
    "far": {"placement": "node", "accept_cross_workspace": True, "remote_fallback": True},
    "own": {"placement": "dedicated", "standby": True},
}
ENROL = {name: SigningKey.from_seed(name.encode().ljust(32)) for name in POOLS}

pools = st.sampled_from(["broker", *POOLS])
tenants = st.sampled_from("xy")
sandboxes = st.sampled_from("abc")
nodes = st.sampled_from(["n1", "n2"])
protocols = st.sampled_from([1, 1, 2])
quotas = st.none() | st.integers(0, 2)


class Tenancy(RuleBasedStateMachine):
    @initialize(first=pools, second=pools)
    def start(self, first, second):
        self.cell = Cell(timing=Timing(lease_ms=2800))
        declared = {
            name: {**terms, "receipts": "waived", "enrolment_keys": [str(ENROL[name].public)]}
            for name, terms in POOLS.items()
        }
        bound = {"x": workspace(first), "y": workspace(second)}
        assert self.cell.apply(pools=declared, workspaces=bound).refusal is None
        for tenant, pool in (("x", first), ("y", second)):
            self.join(pool, "n1", 1, tenant, "a")
            for sandbox in "ab":
                self.admit(tenant, sandbox, "n1", 1)

    @rule(pool=pools, node=nodes, protocol=protocols, tenant=tenants, sandbox=sandboxes)
    def join(self, pool, node, protocol, tenant, sandbox):
        about = {"node": node, "domain": node, "protocols": (1, protocol)}
        if pool == "own":
            about["serves"] = {"workspace": tenant, "sandbox": sandbox}
        self.cell.join(f"r{len(self.cell.replicas)}", 2, pool=pool, enrolment=ENROL[pool], **about)

    @rule(tenant=tenants, sandbox=sandboxes, node=nodes, protocol=protocols)
    def admit(self, tenant, sandbox, node, protocol):
        self.cell.admit(sandbox, workspace=tenant, node=node, protocol=protocol)

    @rule(tenant=tenants, sandbox=sandboxes, kind=st.sampled_from([c.Suspend, c.Resume]))
    def suspend_or_resume(self, tenant, sandbox, kind):
        self.cell.do(kind, sandbox, tenant)

    @rule(tenant=tenants, sandbox=sandboxes, kind=st.sampled_from([c.Restart, c.Migrate]))
    def new_generation(self, tenant, sandbox, kind):
        self.cell.do(kind, sandbox, tenant, generation=f"g{len(self.cell.log)}")

    @rule(tenant=tenants, pool=pools, sessions=quotas)
    def redeclare(self, tenant, pool, sessions):
        self.cell.apply(workspaces={tenant: workspace(pool, quota={"sessions": sessions})})

    @rule(tenant=tenants, pool=st.none() | pools)
    def canary(self, tenant, pool):
        self.cell.send(c.SetCanary(workspace=tenant, pool=pool, percent=60), KEYS.operator)

    @rule(data=st.data(), kind=st.sampled_from([c.Drain, c.Drain, c.Cordon, c.Uncordon, c.Evict]))
    def operate(self, data, kind):
        self.cell.operate(kind, data.draw(st.sampled_from(list(self.cell.replicas))))

    @rule(really=st.integers(0, 5))
    def delete_a_workspace(self, really):
        if really == 5:
            self.cell.send(c.DeleteWorkspace(workspace="y"), KEYS.operator)

    @rule(ms=st.sampled_from([300, 3000]), new_worker=st.booleans())
    def wait(self, ms, new_worker):
        (self.cell.take_over() if new_worker else self.cell).advance(ms)

    @invariant()
    def every_session_is_in_scope_and_nothing_waits_beside_room(self):
        state = self.cell.state
        for row in state.sandboxes.values():
            suitable = [replica for replica in state.replicas.values() if may_serve(replica, row)]
            if row.phase is Phase.ACTIVE:
                assert state.replicas[row.session.replica] in suitable
            if row.key.workspace in state.ended_workspaces:
                assert row.goal is Phase.DELETED
            elif row.phase is Phase.PENDING and row.reason != "session_quota":
                with_room = [
                    replica
                    for replica in suitable
                    if replica.available and self.sessions_on(replica) < replica.capacity
                ]
                assert with_room == []
        assert all(self.sessions_on(r) <= r.capacity for r in state.replicas.values())

    def sessions_on(self, replica):
        rows = self.cell.state.sandboxes.values()
        return sum(bool(row.session) and row.session.replica == replica.id for row in rows)

    def teardown(self):
        if cell := getattr(self, "cell", None):
            assert (
                through_a_snapshot(cell).copy() == cell.replay().state.copy() == cell.state.copy()
            )


def may_serve(replica, row):
    admission = row.admission
    return (
        replica.pool == admission.pool
        and admission.protocol in replica.protocols
        and replica.serves in (None, row.key)
        and (replica.pool != "near" or replica.node == admission.node)
    )


TestTenancy = Tenancy.TestCase
TestTenancy.settings = settings(
    max_examples=50, stateful_step_count=30, derandomize=True, database=None, deadline=None
)
