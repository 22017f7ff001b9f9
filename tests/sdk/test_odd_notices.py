"""Notices that a cell's key has signed, but that no correct worker would send."""

from msgspec.structs import replace

from coordinator.protocol import tokens
from coordinator.protocol.claims import Lease
from coordinator.protocol.directives import Notice
from tests.story import KEYS, Cell


def test_a_second_take_ends_the_first_session():
    cell = Cell()
    owner = cell.join("a")
    cell.admit("box")
    first, table = owner.handler_runs["box"], owner.table
    again = replace(first.assignment.take, number=table.applied + 1, epoch=2)
    table.receive(Notice(certificate="", replica=owner.id, directives=(again,)), owner.now)
    assert not first.usable
    assert [t.assignment.take.epoch for t in table.changed if not t.ended] == [2]


def lease_notice(cell, owner, **changes):
    certificate = cell.state.keys[KEYS.cell.public.id].certificate
    terms = {"heartbeat": 1, "length_ms": 1000, "directive": 0, "heartbeat_ms": 100, "head": b""}
    lease = Lease.model_construct(cell="default", replica=owner.id, **terms | changes)
    token = tokens.issue(KEYS.cell, lease, crt=certificate)
    return Notice(certificate=certificate, replica=owner.id, lease=token)


def test_a_lease_whose_head_would_not_fit_in_a_heartbeat_is_ignored():
    cell = Cell()
    owner = cell.join("a")
    for head in (bytes(1024), bytes(1025)):
        owner.table.receive(lease_notice(cell, owner, head=head), owner.now)
        owner.table.send_heartbeat(owner.now)
        assert owner.table.outbox["heartbeat"].head == bytes(1024)


def test_a_lease_cannot_make_a_replica_beat_without_a_pause():
    cell = Cell()
    owner = cell.join("a")
    owner.table.receive(lease_notice(cell, owner, heartbeat_ms=0), owner.now)
    assert owner.table.heartbeat_s == 0.05
