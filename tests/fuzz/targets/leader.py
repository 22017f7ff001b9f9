"""The three input lanes, and everything that travels inside their envelopes."""

import zlib

import msgpack

from coordinator import SigningKey
from coordinator.engine.leader.leader import Deposed
from coordinator.protocol import commands as c
from coordinator.protocol.claims import Certificate, Receipt
from coordinator.protocol.declaration import MAX_DECLARATION_BYTES
from coordinator.protocol.enums import Lane, Phase, Reason
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.records import Head
from coordinator.protocol.reports import Enrolment
from tests.contract.history import RUNTIME
from tests.fuzz import corpus
from tests.fuzz.cell import fresh_cell
from tests.fuzz.harness import MAX_PROBLEMS, target
from tests.fuzz.mutate import pack
from tests.fuzz.signing import Input, body_of, sign_frame
from tests.story import KEYS, WALL_MS

INPUTS = 16


def _command(fuzz, cell):
    """Pick a recorded command, aim it at this cell, and return it with its lane and key."""
    command = dict(fuzz.random.choice(corpus.commands()))
    if "replica" in command:
        command["replica"] = cell.replicas[fuzz.random.choice("ab")].id
    if "sandbox" in command and fuzz.random.random() < 0.7:
        places = ("default", "live"), ("small", "s0"), ("small", "s2"), ("small", "new")
        command["workspace"], command["sandbox"] = fuzz.random.choice(places)
    decoded = c.COMMANDS.decode(pack(command))
    key = KEYS.authority if isinstance(decoded, c.SandboxCommand) else KEYS.operator
    return command, c.lane_of(decoded), key


def _request(fuzz, cell, command):
    expires_ms = WALL_MS + cell.now_ms + 60_000
    return c.Request(id=fuzz.random.randbytes(8).hex(), command=command, expires_ms=expires_ms)


def _send_command(fuzz, cell, command, lane=Lane.COMMANDS, key=KEYS.operator, size=None):
    """Return whether the command was accepted. A current key always gets an answer."""
    request, current = _request(fuzz, cell, command), key.public.id in cell.state.keys
    decisions = cell.give(lane, cell.envelope([request], lane, key), size=size)
    if not current:
        return False
    refusal = cell.replies[request.digest()].refusal
    if refusal is not None:
        assert Reason(refusal.reason)
        assert not any(decision.events for decision in decisions)
    return refusal is None


def _reports(key, *reports):
    body = pack({"ownership_partition": 0, "reports": reports})
    return pack(sign_frame(key, Purpose.REPORTS, body))


@target(Purpose.COMMANDS, Purpose.REVOCATIONS, rounds=8)
def envelopes(fuzz):
    cell = fresh_cell()
    for _ in range(INPUTS):
        command, lane, key = _command(fuzz, cell)
        given = fuzz.frame(cell.envelope([_request(fuzz, cell, pack(command))], lane, key), key)
        lane = lane if fuzz.random.random() < 0.9 else fuzz.random.choice(list(Lane))
        cell.give(lane, given.data, given.forged)
        assert fuzz.problems <= MAX_PROBLEMS
        fuzz.record(given, any(reply.refusal is None for reply in cell.replies.values()))
    cell.assert_healthy(fuzz.random)


@target(Purpose.PUSH, rounds=6)
def pushes(fuzz):
    cell = fresh_cell()
    for number in range(1, INPUTS):
        command, _, key = _command(fuzz, cell)
        sample = cell.push_commands([_request(fuzz, cell, pack(command))], number << 20, key)
        given = fuzz.frame(sample, key)
        queued = cell.leader.pushes.receive(given.data) == "queued"
        assert not (queued and given.forged)
        cell.run()
        assert fuzz.problems <= MAX_PROBLEMS
        fuzz.record(given, queued)
    cell.assert_healthy(fuzz.random)


@target(rounds=12)
def commands(fuzz):
    cell = fresh_cell()
    for _ in range(INPUTS):
        command, lane, key = _command(fuzz, cell)
        given = Input(fuzz.mutate.encoded(command))
        accepted = _send_command(fuzz, cell, given.data, lane, key)
        assert fuzz.problems <= MAX_PROBLEMS
        fuzz.record(given, accepted)
        if not accepted and fuzz.random.random() < 0.3:  # so that later ones meet other states
            _send_command(fuzz, cell, pack(command), lane, key)
    cell.assert_healthy(fuzz.random)


@target(rounds=5)
def declarations(fuzz):
    cell, random, declared = fresh_cell(), fuzz.random, 0
    for _ in range(INPUTS):
        plain = fuzz.mutate.encoded(corpus.DECLARATION)
        if random.random() < 0.02:
            plain += bytes(MAX_DECLARATION_BYTES)
        packed = zlib.compress(plain, 1)
        given = Input(fuzz.mutate.mutate_bytes(packed) if random.random() < 0.1 else packed)
        options = {"prune": random.random() < 0.3, "dry_run": random.random() < 0.1}
        command = c.COMMANDS.encode(c.Configure(declaration=given.data, **options))
        declared += len(plain)  # pruning writes an event for each thing that was declared before
        size = declared if options["prune"] else len(plain)
        accepted = _send_command(fuzz, cell, command, size=size)
        assert fuzz.problems <= MAX_PROBLEMS
        fuzz.record(given, accepted)
    cell.assert_healthy(random)


@target(Certificate, rounds=8)
def certificates(fuzz):
    cell = fresh_cell()
    [sample] = [x["certificate"] for x in corpus.commands() if x["kind"] == "add_certified_key"]
    for _ in range(INPUTS):
        given = fuzz.token(sample, KEYS.root)
        command = pack({"kind": "add_certified_key", "certificate": given.data})
        fuzz.record(given, _send_command(fuzz, cell, command))
    cell.assert_healthy(fuzz.random)


@target(Purpose.REPORTS, rounds=14)
def reports(fuzz):
    cell, random = fresh_cell(), fuzz.random
    said = [report for data in corpus.frames("reports") for report in body_of(data)["reports"]]
    by_kind = {report["kind"]: report for report in said}
    for number in range(100, 100 + INPUTS):
        name, workspace, sandbox = random.choice(
            (("a", "default", "box"), ("a", "default", "live"), ("b", "small", "s0"))
        )
        table = cell.replicas[name].table
        fitted = {"workspace": workspace, "sandbox": sandbox, "number": number, "head": None}
        fitted["applied"] = table.applied
        # A replica that has left is no longer trusted, so few do.
        kinds = [kind for kind in by_kind if kind != "leave" or random.random() < 0.2]
        some = [by_kind[kind] for kind in random.sample(kinds, random.randint(1, 3))]
        some = [{field: fitted.get(field, old) for field, old in r.items()} for r in some]
        given = fuzz.frame(_reports(table.key, *some), table.key)
        try:
            decisions = cell.give(Lane.REPORTS, given.data, given.forged)
        except Deposed:
            # It has borrowed a head that the cell's key signed for another log. That counts whoever
            # carries it, since a log that was cut short has forgotten its latest replicas too.
            return fuzz.record(given, False)
        assert fuzz.problems <= MAX_PROBLEMS
        fuzz.record(given, any(decision.events for decision in decisions))
    return cell.assert_healthy(random)


@target(Purpose.ENROLMENT, rounds=6)
def enrolments(fuzz):
    cell = fresh_cell()
    for _ in range(INPUTS):
        key = SigningKey.from_seed(fuzz.random.randbytes(32))
        body = Enrolment(replica_key=key.public.raw, pool="default")
        sample = signed_bytes(KEYS.enrolment, Purpose.ENROLMENT, "default", body)
        join = {"kind": "join", "name": "c", "capacity": 2, "enrolment": sample}
        if fuzz.random.random() < 0.3:
            given = Input(fuzz.mutate.structure(join))
            join = given.data
        else:
            given = fuzz.frame(sample, KEYS.enrolment)
            join["enrolment"] = given.data
        cell.give(Lane.REPORTS, _reports(key, join), given.forged)
        joined = cell.state.replicas.get(key.public.id)
        assert joined is None or joined.pool == "default"
        fuzz.record(given, joined)
    cell.assert_healthy(fuzz.random)


@target(Receipt, rounds=4)
def receipts(fuzz):
    cell = fresh_cell()
    key = cell.replicas["a"].table.key
    for number in range(INPUTS):
        sandbox = f"fresh{number}"
        cell.admit(sandbox, runtime_key=RUNTIME.public.raw)
        given = fuzz.token(cell.receipt(sandbox), RUNTIME)
        session = {"workspace": "default", "sandbox": sandbox, "epoch": 1}
        cell.give(
            Lane.REPORTS, _reports(key, {"kind": "activate", **session, "receipt": given.data})
        )
        fuzz.record(given, cell.row(sandbox).phase is Phase.ACTIVE)
    cell.assert_healthy(fuzz.random)


@target(Purpose.HEAD, rounds=4)
def heads(fuzz):
    """Check that only a head that is signed by a cell key can depose the leader."""
    cell = fresh_cell()
    table = cell.replicas["a"].table
    for number in range(100, 100 + INPUTS):
        tip = cell.leader.chain.end
        head = Head(incarnation=0, seq=tip.seq + fuzz.random.randrange(2), hash=tip.hash)
        given = fuzz.frame(signed_bytes(KEYS.cell, Purpose.HEAD, "default", head), KEYS.cell)
        send_heartbeat = {
            "kind": "heartbeat",
            "number": number,
            "applied": table.applied,
            "leased": True,
        }
        try:
            cell.give(Lane.REPORTS, _reports(table.key, {**send_heartbeat, "head": given.data}))
            witness = None
        except Deposed as deposed:
            witness = deposed.witness
        if witness is not None:
            assert witness.model_dump() == msgpack.unpackb(msgpack.unpackb(given.data)["body"])
            assert witness != Head(incarnation=0, seq=tip.seq, hash=tip.hash)
        fuzz.record(given, witness)
    cell.assert_healthy(fuzz.random)
