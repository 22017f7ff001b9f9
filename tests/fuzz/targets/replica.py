"""What a replica is told: notices, and the leases and certificates in them."""

from functools import cache

from coordinator.protocol.claims import Certificate, Lease
from coordinator.protocol.frames import Purpose
from coordinator.sdk.replica.replica import Replica
from tests.fuzz import corpus
from tests.fuzz.connection import connect
from tests.fuzz.harness import target
from tests.fuzz.mutate import pack
from tests.fuzz.signing import body_of, sign_frame
from tests.story import KEYS

SHORTEST_HEARTBEAT_S = 0.05


@cache
def _notices():
    """The notices that the history's first replica got, up to its end."""
    mine = corpus.recorded_history().replica_key.public.id
    return [data for data in corpus.frames("notice") if body_of(data)["replica"] == mine]


def _replica():
    seed = corpus.recorded_history().replica_key.native.private_bytes_raw()
    connection, _ = connect(entropy=lambda size: seed[:size])
    replica = Replica(connection, KEYS.enrolment, "default", name="a", capacity=100)
    replica._table.send_heartbeat(0)
    return replica


def _trusts(replica, data):
    replica._last_error = None
    replica._seen.clear()
    replica._on_record(replica.id.encode(), data)
    assert replica._table.heartbeat_s >= SHORTEST_HEARTBEAT_S, "it would beat without a pause"
    return replica._last_error is None


def _first_lease_with(**fields):
    body = next(body for body in map(body_of, _notices()) if "lease" in body)
    return pack(sign_frame(KEYS.cell, Purpose.NOTICE, pack(body | fields)))


@target(Purpose.NOTICE, rounds=40)
def notices(fuzz):
    replica = _replica()
    table, held = replica._table, replica._handlers._sessions
    for sample in _notices()[: fuzz.random.randint(4, len(_notices()))]:
        if fuzz.random.random() < 0.7:
            given = fuzz.frame(sample, KEYS.cell)
            before = table.applied, table.lease.until, table.ended, list(held)
            trusted = _trusts(replica, given.data)
            assert trusted or before == (table.applied, table.lease.until, table.ended, [*held])
            fuzz.record(given, trusted)
        assert _trusts(replica, sample)
        sandboxes = [handler_run.assignment.take.key for handler_run in held]
        assert len(sandboxes) == len(set(sandboxes)), "two handlers hold one sandbox"
    replica._table.tick(float("inf"))
    replica._apply_changes()
    assert not held, "a session outlived the lease"


@target(Lease, rounds=8)
def leases(fuzz):
    for _ in range(16):
        replica, given = (
            _replica(),
            fuzz.token(corpus.recorded_history().tokens["lease"], KEYS.cell),
        )
        _trusts(replica, _first_lease_with(lease=given.data))
        fuzz.record(given, replica.ready)
        assert _trusts(replica, _first_lease_with()), "a key raised the floor above itself"
        assert replica.ready


@target(Certificate, rounds=10)
def cell_certificates(fuzz):
    for _ in range(16):
        replica, given = (
            _replica(),
            fuzz.token(corpus.recorded_history().tokens["certificate"], KEYS.root),
        )
        fuzz.record(given, _trusts(replica, _first_lease_with(certificate=given.data)))
        assert _trusts(replica, _first_lease_with())
