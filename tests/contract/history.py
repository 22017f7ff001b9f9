"""A fixed history in which every command, report, directive and event occurs."""

import zlib
from types import SimpleNamespace
from uuid import UUID

from coordinator import SigningKey
from coordinator.engine.leader.leader import Gap
from coordinator.engine.log.incarnation import seal_record
from coordinator.protocol import commands as c
from coordinator.protocol import tokens
from coordinator.protocol.claims import Bearer, Certificate, Proof, Receipt
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.program_pins import pin_of
from coordinator.protocol.request_records import RequestBatch
from coordinator.protocol.timing import Timing
from coordinator.protocol.values import digest_of
from tests.engine.log.test_snapshot import records_of
from tests.story import KEYS, Cell

RUNTIME = SigningKey.from_seed(bytes([6]) * 32)


def _use_what_level_2_adds(cell, owner):
    start = {"runtime_key": bytes(range(1, 33)), "runtime_address": "pod-1:7443"}
    cell.admit("moves", **start, labels={"team": "a"}, actor="gateway", reason="a new task")
    cell.do(c.Resume, "moves", runtime_key=bytes(range(2, 34)), runtime_address="pod-2:7443")
    cell.do(c.Revise, "moves", labels={"team": None, "tier": "gold"}, selector="team=a")
    owner.table.explain(owner.handler_runs["moves"], "cannot reach its runtime")
    cell.run()
    owner.table.hand_back(owner.handler_runs["moves"], owner.now, message="not YAML", rejected=2)
    cell.run().do(c.Suspend, "moves")
    cell.do(c.Revoke, "moves", generation="1")


def _sleep_and_die(cell, owner):
    owner.table.reports_activity = True
    owner.table.pin_program(owner.handler_runs["s1"], pin_of("/usr/bin/curl", bytes(32)))
    cell.apply(
        authorities={"default": {"templates": {"small": {"pool": "spare"}}}}, pools={"spare": {}}
    )
    cell.send(c.CreateWorkspace(workspace=str(UUID(int=1)), template="small"))
    cell.do(c.Revise, "s1", suspend_after_idle=1)
    since_ms = cell.advance(4000).status("s1").idle_since_ms
    owner.handler_runs["s1"].postponed = 1
    cell.do(c.Suspend, "s1", if_idle_since=since_ms)
    cell.do(c.Resume, "s1")
    cell.do(c.Suspend, "s1", if_idle_since=since_ms)
    cell.put(Lane.REPORTS, cell.join("f").table.death_notice())
    cell.run()


DENIAL = zlib.compress(
    b'{"time":1800000000000,"action":"Denied","metadata":{"uid":"1","correlation_uid":"1"},'
    b'"dst_endpoint":{"domain":"example.com","port":443},"unmapped":{}}\n',
    level=0,  # so that every build of zlib gives the same bytes
)


def history(level=LATEST_LEVEL):
    """It begins at level 1, and is raised to `level`."""
    cell = Cell(receipts=True, level=1, timing=Timing(deleted_ms=4000))
    cell.do(c.Delete, "before")
    for command in (c.DescribeUpgrade(), c.RaiseLevel(level=level)):
        cell.send(command, KEYS.operator)
    owner = cell.join("a", address="a.example:443" if level >= 2 else None)
    owner.activates = False
    terms = {"policy": b"version: 1\n", "policy_hash": "ab" * 32, "provider_revision": 2**64 - 1}
    cell.admit("box", runtime_key=RUNTIME.public.raw, pins={"svid": "pin"}, **terms)

    handler_run = owner.handler_runs["box"]
    grant = handler_run.assignment.grant
    session = {"workspace": "default", "sandbox": "box", "generation": "1", "epoch": 1}
    receipt = Receipt(cell="default", **session, replica=owner.id, nonce=bytes(range(16)))
    proof = Proof(
        cell="default",
        workspace="default",
        sandbox="box",
        epoch=1,
        challenge="challenge",
        grant_digest=digest_of(grant.encode()),
    )
    receipt, proof = tokens.issue(RUNTIME, receipt), tokens.issue(owner.table.key, proof)
    owner.table.ask_for_policy(handler_run.assignment.take)
    owner.table.request_activation(handler_run, receipt)
    cell.run()
    owner.table.attach(handler_run)
    cell.do(c.Revise, "box", auth_epoch=1)
    statuses = {"sandbox-status": cell.status("box"), "replica-status": cell.replica("a")}

    for kind in (c.Inspect, c.Suspend, c.Resume):
        cell.do(kind, "box")
    owner.table.hand_back(owner.handler_runs["box"], owner.now)
    if level >= 2:
        _use_what_level_2_adds(cell.run(), owner)
    cell.run().do(c.Restart, "box", generation="2", runtime_key=RUNTIME.public.raw)
    cell.do(c.Revoke, "box", generation="2")
    cell.do(c.Resume, "box")
    cell.do(c.Revoke, "box", current=True)
    cell.do(c.Delete, "gone")
    owner.table.leave(owner.now)
    cell.run().take_over().join("b")
    for kind in (c.Drain, c.Evict, c.AttestDeath):
        cell.operate(kind, "b")
    spare, second = (SigningKey.from_seed(bytes([n]) * 32) for n in (8, 9))
    cell.apply(
        authorities={"other": {"keys": [str(spare.public)]}},
        pools={
            "canary": {
                "receipts": "waived",
                "rebalance_per_minute": 60,
                "enrolment_keys": [str(second.public)],
            }
        },
    )
    cell.send(c.SetCanary(workspace="default", pool="canary", percent=100), KEYS.operator)
    cell.join("d", pool="canary", enrolment=second, domain="zone-a")
    cell.admit_many(2).join("e", pool="canary", enrolment=second)
    cell.admit("new", protocol=2)
    cell.advance(6000).do(c.Migrate, "s0", generation="2")
    for kind in (c.Cordon, c.Uncordon):
        cell.operate(kind, "d")
    if level >= 2:
        _sleep_and_die(cell, cell.replicas[cell.status("s1").owner])
    cell.do(c.Delete, "new")
    cell.send(c.SetCanary(workspace="default", pool="canary", percent=0), KEYS.operator)
    certified = Certificate(cell="default", incarnation=0, key=bytes(range(32)), serial=1)
    for command in (
        c.Describe(),
        c.AddCertifiedKey(certificate=tokens.issue(KEYS.root, certified)),
        c.RevokeKey(key=second.public.id),
        c.RevokeAuthority(authority="other"),
    ):
        cell.send(command, KEYS.operator)
    cell.join("c").activates = False
    cell.silence("c").admit("waits", runtime_key=RUNTIME.public.raw, policy=b"other")
    cell.queues[Lane.COMMANDS].append(Gap(99, len(cell.topics[Lane.COMMANDS])))
    cell.advance(9000).send(c.DeleteWorkspace(workspace="default"), KEYS.operator)

    signed = [notice.data for said in cell.publications for notice in said.notices]
    notices = [owner.open(data) for data in signed]
    snapshot = records_of(cell)
    frames = [
        *(record.value for records in cell.topics.values() for record in records),
        *(data for said in cell.publications for _, data in said.replies),
        *signed,
        *cell.log[:2],
        seal_record(KEYS.root, "default", 1, 2**42),
        next(data for data in cell.log if b"sandbox_admitted" in data),
        *(owner.table._join.enrolment, cell.publications[-1].head, snapshot[-1]),
    ]
    if level >= 2:
        wake = c.Resume(workspace="default", sandbox="box")
        frames.append(cell.push_commands([cell.request(wake, "pushed")], 1))
        batch = RequestBatch(grant=grant, run=0, number=0, last=True, records=DENIAL)
        frames.append(signed_bytes(owner.table.key, Purpose.REQUESTS, "default", batch, 2))
    jwts = {
        "certificate": cell.state.keys[KEYS.cell.public.id].certificate,
        "lease": next(notice.lease for notice in notices if notice.lease),
        "grant": grant,
        "bearer": tokens.issue(KEYS.authority, Bearer(cell="default", exp=1_800_003_600)),
        "proof": proof,
        "receipt": receipt,
        "activation": handler_run.assignment.begin.activation,
    }
    for directive in (each for notice in notices for each in notice.directives):
        if directive.kind == "terminate":
            jwts["termination"] = directive.termination
    return SimpleNamespace(
        cell=cell,
        snapshot=snapshot,
        frames=frames,
        tokens=jwts,
        statuses=statuses,
        replica_key=owner.table.key,
    )
