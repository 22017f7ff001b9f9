"""Every way to tamper with a log or to damage an archive, and the offset that is named."""

import msgpack
import pytest
from msgspec.structs import replace

from coordinator import SigningKey
from coordinator.chaos.simulation.run import simulate
from coordinator.engine.log import incarnation
from coordinator.engine.log.chain import Chain
from coordinator.errors import Damaged, InvalidInput
from coordinator.ops.audit import archive as archive_format
from coordinator.ops.audit.archive import HEADER_BYTES, Archive
from coordinator.ops.audit.scan import LogScan
from coordinator.ops.signed_heads import HeadFile
from coordinator.protocol import events as e
from coordinator.protocol.codec import decode, encode
from coordinator.protocol.frames import Frame, Purpose, signed_bytes
from coordinator.protocol.records import Batch, Decision, Head, RequestInfo
from coordinator.transport.ports import Record
from tests.contract.history import history
from tests.ops.audit.conftest import BLUE, write_archive
from tests.story import KEYS, WALL_MS


@pytest.fixture
def verify(audit, tmp_path):
    def run(log, *options, code=1, first=0):
        path = write_archive(tmp_path / "other.archive", log, first)
        return audit("verify", *options, archives=[path], code=code)

    return run


def test_an_intact_log_passes_and_counts_its_events(audit, story):
    found = audit("verify")
    assert (found["ok"], found["skipped"], found["records"]) == (True, 0, len(story.log))
    events = [event for decision in story.cell.decisions() for event in decision.events]
    assert found["events"] == sum(len(getattr(e, "renewals", [e])) for e in events) + 10
    assert "A cut tail would not show" in audit("verify", text=True)


@pytest.mark.parametrize("how", ["altered", "removed", "swapped", "junk", "forged", "a head"])
def test_the_first_bad_offset_is_named_wherever_it_is(verify, story, how):
    last = len(story.log) - 1
    for at in (0, 1, 2, last // 2, last - 1, last):
        log = list(story.log)
        if how == "altered":
            log[at] = log[at][:-90] + bytes([log[at][-90] ^ 1]) + log[at][-89:]
        elif at == last and how in ("removed", "swapped"):
            continue  # that is a cut tail
        elif how == "removed":
            del log[at]
        elif how == "swapped":
            log[at], log[at + 1] = log[at + 1], log[at]
        else:
            batch = decode(Frame, log[last]).read(Batch)
            forged = signed_bytes(SigningKey.generate(), Purpose.BATCH, "default", batch)
            head = story.cell.publications[0].head
            log.insert(at, {"junk": b"junk", "forged": forged, "a head": head}[how])
        assert verify(log)["first_bad_offset"] == at


def test_repeats_are_reported_and_junk_can_be_tolerated(verify, story):
    log = [*story.log[:5], story.log[4], story.log[1], *story.log[5:]]
    assert [note["offset"] for note in verify(log, code=0)["skipped_records"]] == [5, 6]
    assert verify([*log, b"junk"], "--tolerate", "foreign", code=0)["skipped"] == 3
    log[9] = b"junk"
    assert verify(log, "--tolerate", "foreign")["first_bad_offset"] == 9


def test_a_cut_tail_shows_against_a_signed_head(audit, verify, story, tmp_path):
    def saved(head):
        (tmp_path / "head").write_text(HeadFile.of(head, "default").model_dump_json())
        return "--head", tmp_path / "head"

    latest, cut = story.cell.publications[-1].head, story.log[:-3]
    assert audit("verify", *saved(story.cell.publications[3].head))["head_checked"]
    assert verify(cut, code=0)["ok"]
    assert verify(cut, *saved(latest))["first_bad_offset"] == len(cut)
    claimed = decode(Frame, latest).read(Head)
    assert not audit(
        "verify", *saved(signed_bytes(BLUE, Purpose.HEAD, "default", claimed)), code=1
    )["ok"]
    (tmp_path / "head").write_text("{}")
    assert "audit head" in audit("verify", "--head", tmp_path / "head", code=2)["message"]


def signed_after(cell, *decisions):
    last = decode(Frame, cell.log[-1])
    changes = {"seq": last.read(Batch).seq + 1, "previous": last.digest, "decisions": decisions}
    return signed_bytes(KEYS.cell, Purpose.BATCH, "default", replace(last.read(Batch), **changes))


def test_a_signed_batch_that_breaks_a_guarantee_is_detected(verify, story):
    cell, about = story.cell, {"workspace": "blue", "sandbox": "blue-box"}
    session = {**about, "epoch": 1, "replica": cell.replicas["blue-replica"].id}
    suspended = e.SandboxSuspended(**about)
    [revision] = [d for d in cell.decisions() if d.asked and d.asked.kind == "revise"]
    joined = replace(cell.events("replica_joined")[0], replica="0" * 32, pool="blue-pool")
    ended = {"replica": session["replica"], "deadline_ms": 0}
    for words, asked, event in (
        ("could still act", None, e.SessionReleased(**session, cause="replica_expired")),
        ("cut short", None, e.ReplicaEnded(**ended, standing="expired")),
        ("cut short", None, e.ReplicaEnded(**ended, standing="dead")),
        ("not pending", None, e.SessionReserved(**session | {"epoch": 2}, activate_by_ms=0)),
        (
            "its own workspaces",
            RequestInfo(key=KEYS.authority.public.id, kind="x", **about),
            suspended,
        ),
        (
            "not an operator's",
            RequestInfo(key=BLUE.public.id, kind="x"),
            e.KeyRevoked(key="0" * 32),
        ),
        ("applied twice", revision.asked, revision.events[0]),
        ("nobody asked", None, revision.events[0]),
        ("enrolment key", None, joined),
    ):
        found = verify([*story.log, signed_after(cell, Decision(asked=asked, events=(event,)))])
        assert (found["first_bad_offset"], words in found["problem"]) == (len(story.log), True)


@pytest.mark.parametrize("seed", range(6))
def test_a_log_from_a_simulation_with_faults_passes(audit, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("coordinator.chaos.simulation.cluster.keyring", lambda random: KEYS)
    path = write_archive(tmp_path / "storm", [record.data for record in simulate(seed)[0].log])
    assert audit("verify", "--tolerate", "foreign", archives=[path])["ok"]


def test_a_recovery_is_always_reported(audit, verify, story, tmp_path):
    tables = story.cell.state.copy()
    tables.incarnation, now_ms = 1, WALL_MS + 10**6
    recovery = [incarnation.seal_record(KEYS.root, "default", 1, now_ms)]
    recovery += incarnation.beginning(KEYS.root, tables, 0, "a disk failed", None, now_ms)
    log = [*story.log[:20], story.log[25], *recovery]
    found = verify(log)
    assert (found["first_bad_offset"], "a disk failed" in found["problem"]) == (20, True)
    assert verify(log, "--tolerate", "recovery", code=0)["recoveries"][0]["offset"] == 20
    after = {"archives": [tmp_path / "other.archive"]}
    assert audit("who", "box", "--at", 18, **after)["owner"] == "a"
    assert "was lost" in audit("who", "box", "--at", story.at["on b"], code=1, **after)["message"]
    assert audit("history", "box", **after)[-1]["kind"] == "log_recovered"
    assert audit("who", "box", archives=[tmp_path / "other.archive"])["phase"] == "stopped"
    assert not verify(log[:-1], "--tolerate", "recovery")["ok"]

    tip = story.cell.leader.chain.end
    survivor = Head(incarnation=0, seq=tip.seq, hash=tip.hash)
    recovery = list(incarnation.beginning(KEYS.root, tables, 0, "", survivor, now_ms))
    assert verify([*story.log, *recovery], "--tolerate", "recovery", code=0)["ok"]
    hidden = verify([*story.log[:30], *story.log[31:], *recovery], "--tolerate", "recovery")
    assert (hidden["first_bad_offset"], "do not reach" in hidden["problem"]) == (30, True)


def test_a_moved_claim_is_reported_at_its_own_offset(verify, story):
    at = max(n for n, data in enumerate(story.log) if decode(Frame, data).purpose == "claim")
    assert verify([*story.log[:10], story.log[at], *story.log[10:]])["first_bad_offset"] == 10


def test_a_query_that_reaches_an_altered_tail_is_refused(audit, story, tmp_path):
    altered = [data[:-1] + bytes([data[-1] ^ 1]) for data in story.log[30:]]
    there = {"archives": [write_archive(tmp_path / "altered", [*story.log[:30], *altered])]}
    assert "from offset 30" in audit("who", "box", code=1, **there)["message"]
    assert audit("who", "box", "--at", story.at["on a"], **there)["owner"] == "a"
    assert audit("who", "box", "--tolerate", "foreign", **there)["epoch"] == 1


@pytest.mark.parametrize("command", ["export", "timeline"])
def test_no_output_replaces_an_archive(audit, archive, command):
    assert "never replaced" in audit(command, "--out", archive, code=2)["message"]
    assert audit("verify")["ok"]


def test_an_archive_cut_or_changed_at_any_byte_is_refused(audit, story, tmp_path, monkeypatch):
    monkeypatch.setattr(archive_format, "BLOCK_BYTES", 8000)
    path = write_archive(tmp_path / "blocks", story.log)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            if at % 23 == 0 or at < HEADER_BYTES:
                path.write_bytes(data)
                with pytest.raises((Damaged, InvalidInput)):
                    Archive(path).check()
    for data in (whole[:-1], whole + b"\0", whole[:-50] + b"\0" + whole[-49:]):
        path.write_bytes(data)
        assert audit("verify", archives=[path], code=1)["first_bad_offset"] > 0
        assert audit("events", archives=[path], code=1, text=True) == ""
        assert audit("who", "box", "--at", 9, archives=[path], code=1)["error"] == "damaged"
        audit("export", "--out", tmp_path / "out", archives=[path], code=1)
    assert [file.name for file in tmp_path.iterdir() if "out" in file.name] == []


def test_a_file_that_is_not_this_cells_archive_is_refused(audit, archive, tmp_path):
    assert "another root key" in audit("verify", root=BLUE.public, code=1)["problem"]
    for content in (b"", b"PK\3\4" * 200):
        (tmp_path / "zip").write_bytes(content)
        assert "not an archive" in audit("replay", archives=[tmp_path / "zip"], code=2)["message"]
    assert "cannot read" in audit("replay", archives=[tmp_path / "none"], code=2)["message"]
    newer = Archive(archive).header.model_copy(update={"v": 2})
    with archive.open("r+b") as file:
        file.write(archive_format._packed(newer))
    assert "newer release" in audit("verify", code=2)["message"]


def test_archives_join_in_any_order_and_a_missing_one_is_named(audit, story, tmp_path):
    parts = [
        write_archive(tmp_path / f"part-{start}", story.log[start:end], start)
        for start, end in ((0, 10), (10, 20), (20, None))
    ]
    assert audit("replay", archives=parts[::-1]) == audit("replay")
    assert "do not meet" in audit("replay", archives=parts[::2], code=2)["message"]
    assert "give the archives" in audit("replay", archives=parts[1:], code=1)["message"]


def test_an_interrupted_append_leaves_the_archive_as_it_was(audit, story, tmp_path, monkeypatch):
    monkeypatch.setattr(archive_format, "BLOCK_BYTES", 1)
    path = write_archive(tmp_path / "growing", story.log[:10])
    rest = [Record(offset, None, data) for offset, data in enumerate(story.log)][10:]

    def crash():
        with Archive(path).appending(0) as appender:
            appender.add(rest)
            with pytest.raises(InvalidInput, match="another process"), Archive(path).appending(0):
                pass
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crash()
    assert audit("verify", archives=[path])["records"] == 10
    with Archive(path).appending(0) as appender:
        appender.add(rest)
    assert audit("verify", archives=[path]) == audit("verify")


def test_a_block_that_would_inflate_without_limit_is_refused(tmp_path, monkeypatch):
    path = write_archive(tmp_path / "bomb", [msgpack.packb(bytes(10**6))])
    monkeypatch.setattr(archive_format, "MAX_BLOCK_BYTES", 10**5)
    with pytest.raises(Damaged, match="size limit"):
        list(Archive(path).pages())


def test_the_fast_reader_gives_the_same_state_without_falling_back(monkeypatch):
    cell, read = history().cell, Frame.read
    scan = LogScan(lambda: Chain("default", 0, KEYS.root.public))
    scan.keeps_outcomes = True
    monkeypatch.setattr(
        Frame, "read", lambda frame, model: model is not Batch and read(frame, model)
    )
    scan.read_all(Record(offset, None, data) for offset, data in enumerate(cell.log))
    assert (scan.state.copy(), scan.chain.end) == (cell.state.copy(), cell.leader.chain.end)


def test_an_auditor_that_is_too_old_says_so_and_reports_no_damage(audit, story, tmp_path):
    newer = signed_bytes(KEYS.cell, Purpose.BATCH, "default", {"new": "layout"}, 3)
    archive = write_archive(tmp_path / "newer", [*story.log, newer])
    found = audit("verify", archives=[archive], code=1)
    assert (found["error"], "first_bad_offset" in found) == ("too_old", False)


def test_a_signed_record_with_a_field_that_its_level_lacks_is_not_passed(verify, story):
    frame = decode(Frame, story.log[-1])
    frame = frame.model_copy(
        update={"body": msgpack.packb({**msgpack.unpackb(frame.body), "new": 1})}
    )
    frame = Frame(**{name: getattr(frame, name) for name in Frame.model_fields})
    signed = encode(frame.model_copy(update={"signature": KEYS.cell.native.sign(frame.digest)}))
    assert "does not fit format level 2" in verify([*story.log[:-1], signed])["problem"]
