"""Format levels: what level 1 may write, the gate, raising the level, and being too old."""

import json

import jsonschema
import msgpack
import pytest

from coordinator import TooOld
from coordinator.engine.log import snapshot
from coordinator.protocol import commands as c
from coordinator.protocol.codec import as_json, decode, encode
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Frame, Purpose, sign, signed_bytes
from coordinator.protocol.levels import Software
from coordinator.protocol.records import Batch
from coordinator.protocol.reports import Heartbeat
from coordinator.protocol.values import digest_of
from tests.contract.generate import SCHEMAS
from tests.contract.history import history
from tests.engine.log.test_snapshot import records_of, through_a_snapshot
from tests.story import KEYS, NAME, Cell, FakeReplica

WORKSPACE = {"authority": "default", "namespace_uid": "default", "pool": "default"}


@pytest.fixture
def old():
    cell = Cell(level=1)
    cell.join("a")
    cell.admit("box")
    yield cell
    assert cell.replay().state.copy() == cell.state.copy() == through_a_snapshot(cell).copy()


def finalize(cell):
    return cell.send(c.RaiseLevel(level=2), KEYS.operator)


def running(cell):
    status = cell.deliver(cell.request(c.DescribeUpgrade()), key=KEYS.operator).upgrade
    return {(each.role, each.release, each.problem): each.names for each in status.running}


def test_a_cell_at_level_1_writes_only_what_the_first_release_reads():
    told = history(level=1)
    schema = json.loads((SCHEMAS / "v1" / "batch.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    frames = [decode(Frame, data) for data in (*told.cell.log, *told.frames)]
    assert {frame.v for frame in frames} == {1}
    for frame in frames:
        if frame.purpose == Purpose.BATCH:
            validator.validate(as_json(frame.read(Batch)))

    *chunks, last = told.snapshot
    manifest = snapshot.open_manifest(last, NAME, [KEYS.cell.public])
    pages = snapshot.read_pages(manifest.chunks, {digest_of(chunk): chunk for chunk in chunks})
    tables, *rest = (msgpack.unpackb(page, strict_map_key=False) for page in pages)
    for name, written in (("tables", [tables]), ("page", rest)):
        known = json.loads((SCHEMAS / "v1" / f"snapshot-{name}.schema.json").read_text())
        assert {field for page in written for field in page} <= set(known["properties"])


@pytest.mark.parametrize(
    "command",
    [
        c.Revoke(workspace=NAME, sandbox="box", current=True),
        c.Delete(workspace=NAME, sandbox="box", if_admitted=True),
    ],
)
def test_a_feature_below_its_level_is_refused_with_the_command_to_run(old, command):
    refusal = old.deliver(old.request(command), Lane.REVOCATIONS).refusal
    assert refusal.reason == "unknown_format"
    assert "`coordinator upgrade finalize`" in refusal.detail
    assert old.where("box") == ("active", "a", 1)
    finalize(old)
    assert old.send(command) is None


def test_a_declaration_meets_the_same_gate(old):
    workspaces = {"default": {**WORKSPACE, "quota": {"policy_bytes": 10}}}
    assert "`coordinator upgrade finalize`" in old.apply(workspaces=workspaces).refusal.detail
    finalize(old)
    assert old.apply(workspaces=workspaces).refusal is None


def test_raising_the_level_moves_the_notices_and_keeps_the_session(old):
    before = len(old.publications)
    assert (finalize(old), finalize(old)) == (None, None)
    old.advance(leases=2)
    assert (old.state.level, len(old.events("level_raised"))) == (2, 1)
    assert (old.where("box"), old.actors("box")) == (("active", "a", 1), ["a"])
    pools = [
        [n.pool for said in some for n in said.notices]
        for some in (old.publications[:before], old.publications[before:])
    ]
    assert list(map(set, pools)) == [{None}, {"default"}]
    assert old.take_over().advance(leases=1).state.level == 2


def test_only_an_operator_raises_the_level_and_it_never_falls(old):
    assert old.send(c.RaiseLevel(level=2)) == "out_of_scope"
    assert old.send(c.RaiseLevel(level=3), KEYS.operator) == "unknown_format"
    finalize(old)
    assert (old.send(c.RaiseLevel(level=1), KEYS.operator), old.state.level) == (None, 2)


def test_the_leader_lists_the_releases_that_it_has_heard_from(old):
    old.join("b").software = Software().encode()
    old.join("c").software = Software(reads_pool_topic=True).encode()
    found = running(old.advance(3000))
    assert found["replica", "0.1.0", "reads only level 1"] == ("a",)
    assert found["replica", Software().release, None] == ("c",)
    assert any("pool's topic" in (problem or "") for *_, problem in found)
    assert found["authority", "0.1.0", "reads only level 1"] == ("default",)
    assert running(old.take_over())["replica", None, "has not reported to this leader yet"] == (
        *"abc",
    )


def test_a_reader_that_is_too_old_says_so_and_reports_no_damage(cell):
    cell.log.append(signed_bytes(KEYS.cell, Purpose.BATCH, NAME, {"new": "layout"}, 3))
    with pytest.raises(TooOld, match="is too old: cell default is at format level 3") as error:
        cell.replay()
    assert "recover" not in str(error.value)
    cell.log.pop()
    manifest = signed_bytes(KEYS.cell, Purpose.SNAPSHOT, NAME, {}, 3)
    with pytest.raises(TooOld):
        snapshot.open_manifest(manifest, NAME, [KEYS.cell.public])


def test_nobody_else_can_make_a_reader_think_that_it_is_too_old(cell):
    cell.log.append(signed_bytes(KEYS.authority, Purpose.BATCH, NAME, {}, 3))
    assert cell.replay().tip == cell.leader.chain.tip
    forged = signed_bytes(KEYS.authority, Purpose.SNAPSHOT, NAME, {}, 3)
    assert snapshot.open_manifest(forged, NAME, [KEYS.cell.public]) is None
    assert decode(Frame, records_of(cell)[-1]).v == 2


def test_a_worker_that_is_too_old_tells_a_newer_client(cell):
    request = cell.request(c.Inspect(workspace=NAME, sandbox="box"))
    body = msgpack.unpackb(decode(Frame, cell.envelope([request])).body)
    body["requests"][0]["later"] = body["later"] = 1
    cell.put(Lane.COMMANDS, encode(sign(KEYS.authority, Purpose.COMMANDS, NAME, body, 3)))
    refusal = cell.run().replies[request.digest()].refusal
    assert refusal.reason == "unknown_format"
    assert refusal.detail.startswith("the leading worker is too old")


@pytest.mark.parametrize(("level", "words"), [(3, "worker is too old"), (1, "later")])
def test_a_join_that_the_worker_cannot_read_is_answered(cell, level, words):
    fake = cell.replicas["new"] = FakeReplica(cell, "new", 1)
    fake.sends = False
    join = {**fake.table._join.model_dump(exclude_none=True), "later": 1}
    body = {
        "ownership_partition": 0,
        "reports": [join, Heartbeat(number=1, applied=0, leased=False)],
    }
    cell.put(Lane.REPORTS, signed_bytes(fake.table.key, Purpose.REPORTS, NAME, body, level))
    cell.advance(3000)
    assert words in fake.table.refusal.detail
