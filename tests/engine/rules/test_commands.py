"""Retries, expiry, scope and bad input."""

from collections import Counter

import msgpack
import pytest

from coordinator import InvalidInput, Reason, SigningKey
from coordinator.engine.leader import commands
from coordinator.engine.leader.budget import LANE_MESSAGES
from coordinator.protocol import commands as c
from coordinator.protocol.codec import decode, encode
from coordinator.protocol.enums import Lane
from coordinator.protocol.frames import Frame, Purpose, signed_bytes
from coordinator.protocol.records import Batch, Position
from coordinator.protocol.values import MAX_ENVELOPE_BYTES, MAX_POLICY_BYTES
from tests.story import KEYS, WALL_MS

BOX = {"workspace": "default", "sandbox": "box"}
ADMIT = c.Admit(**BOX, generation="1")
HOUR_MS = 3_600_000


def set_aside(cell):
    cell.advance(2000).replay()
    batches = [entry for entry in cell.entries if isinstance(entry, Batch)]
    return sum((Counter(batch.set_aside) for batch in batches), Counter())


@pytest.mark.parametrize("new_worker", [False, True])
def test_a_retry_gets_the_first_outcome_and_no_second_effect(box, new_worker):
    request = box.request(c.Revise(**BOX))
    first = box.deliver(request)
    box.do(c.Suspend, "box")
    if new_worker:
        box.take_over()
    assert box.deliver(request) == first
    assert (first.sandbox.phase, box.status("box").policy_revision) == ("active", 2)


def test_a_refusal_is_remembered_too(cell):
    assert cell.send(c.Suspend(**BOX), command_id="x") == Reason.UNKNOWN_SANDBOX
    cell.admit("box")
    assert cell.send(c.Suspend(**BOX), command_id="x") == Reason.UNKNOWN_SANDBOX


def test_a_command_id_with_other_content_is_refused(box):
    box.send(c.Revise(**BOX), command_id="x")
    assert box.send(c.Suspend(**BOX), command_id="x") == Reason.COMMAND_ID_REUSED
    assert box.send(c.Revise(**BOX), command_id="x") is None
    assert (box.status("box").phase, box.status("box").policy_revision) == ("active", 2)


def test_an_outcome_is_forgotten_only_when_its_command_can_no_longer_apply(box):
    request = box.request(c.Revise(**BOX), life_ms=5000)
    box.deliver(request)
    assert box.advance(63_000).state.outcomes == {}
    assert box.deliver(request).refusal.reason == Reason.EXPIRED
    assert box.status("box").policy_revision == 2


def test_a_retry_with_a_later_expiry_is_remembered_until_then(box):
    box.send(c.Revise(**BOX), command_id="x", life_ms=5000)
    retry = box.request(c.Revise(**BOX), "x", life_ms=60_000)
    box.deliver(retry)
    box.advance(30_000).take_over().deliver(retry)
    assert box.status("box").policy_revision == 2


@pytest.mark.parametrize(
    ("error_ms", "reason"), [(-HOUR_MS, Reason.EXPIRED), (HOUR_MS, Reason.CLOCK_AHEAD)]
)
def test_a_wrong_wall_clock_is_named(cell, error_ms, reason):
    refusal = cell.deliver(cell.request(ADMIT, life_ms=error_ms)).refusal
    assert refusal.reason == reason
    assert "clock" in refusal.detail


def test_a_command_refused_as_early_does_not_apply_when_its_time_comes(cell):
    early = cell.request(ADMIT, life_ms=HOUR_MS)
    cell.deliver(early)
    cell.now_ms += HOUR_MS - 1000
    assert cell.deliver(early).refusal.reason == Reason.CLOCK_AHEAD


def test_logged_wall_time_never_falls_so_a_forgotten_command_stays_expired(box):
    request = box.request(c.Revise(**BOX), life_ms=1000)
    box.deliver(request)
    box.advance(5000).wall_error_ms = -HOUR_MS
    assert box.take_over().deliver(request).refusal.reason == Reason.EXPIRED


def test_a_revocation_never_expires(box):
    request = box.request(c.Revoke(**BOX, generation="1")).model_copy(update={"expires_ms": 1})
    assert box.deliver(request, Lane.REVOCATIONS).refusal is None


def test_a_full_memory_of_outcomes_delays_commands_but_not_revocations(box, monkeypatch):
    monkeypatch.setattr(commands, "MAX_OUTCOMES", 1)
    box.put(Lane.COMMANDS, box.envelope([box.request(c.Revise(**BOX), life_ms=90_000)]))
    box.put(Lane.REVOCATIONS, box.envelope([box.request(c.Delete(**BOX))], Lane.REVOCATIONS))
    box.turn()
    assert (box.row("box").goal, len(box.queues[Lane.COMMANDS])) == ("deleted", 1)


def test_one_sender_cannot_fill_the_memory_of_outcomes(box, monkeypatch):
    monkeypatch.setattr(commands, "MAX_OUTCOMES", 50)
    answers = [box.do(c.Revise, "box") for _ in range(60)]
    assert answers == [None] * 39 + [Reason.RATE_LIMITED] * 21
    assert box.take_over().do(c.Revise, "box") == Reason.RATE_LIMITED
    assert box.operate(c.Cordon, "b") is None
    assert box.advance(70_000).do(c.Revise, "box") is None


def test_workspaces_never_meet(cell):
    rival = SigningKey.generate()
    cell.apply(
        authorities={"rival": {"keys": [str(rival.public)]}},
        pools={"theirs": {"receipts": "waived"}},
        workspaces={"theirs": {"authority": "rival", "namespace_uid": "n", "pool": "theirs"}},
    )
    cell.send(ADMIT, command_id="x")
    for command in (c.Inspect(**BOX), c.Delete(**BOX), c.Revoke(**BOX, generation="1"), ADMIT):
        assert cell.send(command, rival) == Reason.OUT_OF_SCOPE
    theirs = {**BOX, "workspace": "theirs"}
    assert cell.send(c.Admit(**theirs, generation="1"), rival, command_id="x") is None
    assert cell.send(c.Delete(**theirs), rival) is None
    assert cell.status("box").phase == "pending"


@pytest.mark.parametrize("key", [KEYS.operator, KEYS.enrolment, KEYS.cell])
def test_only_an_authority_changes_sandboxes(cell, key):
    assert cell.send(ADMIT, key) == Reason.OUT_OF_SCOPE


def test_only_an_operator_ends_replicas(box):
    assert box.send(c.AttestDeath(replica=box.replicas["a"].id)) == Reason.OUT_OF_SCOPE
    assert box.send(c.Evict(replica="0" * 32), KEYS.operator) == Reason.UNKNOWN_REPLICA


def test_an_unknown_key_is_told_so_and_leaves_no_decision(cell):
    assert cell.send(ADMIT, SigningKey.generate()) == Reason.UNKNOWN_KEY
    assert cell.decisions() == []


PLAIN = {"kind": "admit", **BOX, "generation": "1"}


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (b"\xc1", "msgpack"),
        (b"\x91" * 100_000, "msgpack"),
        (b"\xdd\xff\xff\xff\xff", "msgpack"),
        (msgpack.packb({**PLAIN, "kind": "conquer"}), "conquer"),
        (msgpack.packb({**PLAIN, "pool": "other"}), "pool"),
        (msgpack.packb({**PLAIN, "epoch": 9}), "epoch"),
        (msgpack.packb({**PLAIN, "sandbox": "two words"}), "whitespace"),
        (msgpack.packb({**PLAIN, "sandbox": 7}), "sandbox"),
        (msgpack.packb({**PLAIN, "generation": "UPPER"}), "generation"),
        (msgpack.packb({**PLAIN, "policy_revision": 2**32}), "policy_revision"),
        (msgpack.packb({**PLAIN, "auth_epoch": -1}), "auth_epoch"),
        (msgpack.packb({**PLAIN, "auth_epoch": True}), "auth_epoch"),
        (msgpack.packb({**PLAIN, "policy": bytes(MAX_POLICY_BYTES + 1)}), "policy"),
        (msgpack.packb({**PLAIN, "pins": {"a": "x" * 5000}}), "pins"),
        (msgpack.packb({**PLAIN, "\x1b[2J" + "x" * 50_000: 1}), "\\x1b"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_command_is_refused_by_name_beside_a_good_one(cell, command, named):
    bad = c.Request(id="bad", command=command, expires_ms=WALL_MS + 60_000)
    good = cell.request(c.Admit(workspace="default", sandbox="good", generation="1"))
    cell.put(Lane.COMMANDS, cell.envelope([bad, good]))
    refusal = cell.run().replies[bad.digest()].refusal
    assert refusal.reason == Reason.MALFORMED
    assert named in refusal.detail
    assert refusal.detail.isprintable()
    assert [key.id for key in cell.state.sandboxes] == ["good"]
    assert len(cell.log[-1]) < 2000


def test_a_command_on_the_wrong_lane_is_refused(cell):
    assert cell.deliver(cell.request(ADMIT), Lane.REVOCATIONS).refusal.reason == Reason.MISDIRECTED


def test_a_command_needs_an_expiry(cell):
    request = cell.request(ADMIT).model_copy(update={"expires_ms": None})
    assert cell.deliver(request).refusal.reason == Reason.MALFORMED


def test_an_oversized_envelope_from_a_known_key_is_refused(cell):
    request = c.Request(id="big", command=bytes(MAX_ENVELOPE_BYTES), expires_ms=WALL_MS)
    assert cell.deliver(request).refusal.reason == Reason.OVERSIZED


def test_junk_ahead_of_a_revocation_is_counted_and_set_aside(box):
    lane, delete = Lane.REVOCATIONS, box.request(c.Delete(**BOX))
    signed = decode(Frame, box.envelope([delete], lane))
    stranger = decode(Frame, box.envelope([delete], lane, SigningKey.generate()))
    from_the_future = signed_bytes(SigningKey.generate(), Purpose.REVOCATIONS, "default", {}, 3)
    junk = [
        b"",
        b"garbage" * 1000,
        signed.body,
        bytes(2 * 1024 * 1024),
        encode(signed.model_copy(update={"signature": stranger.signature})),
        encode(stranger.model_copy(update={"key": signed.key})),
        box.envelope([delete], lane, cell="other"),
        box.envelope([delete], Lane.COMMANDS),
        encode(stranger),
        from_the_future,
    ]
    before = sum(map(len, box.log))
    for data in junk * 100:
        box.put(lane, data)
    box.do(c.Revoke, "box", generation="1")
    assert box.status("box").phase == "stopped"
    assert sum(map(len, box.log)) - before < 3000
    assert set_aside(box) == {
        Reason.MALFORMED: 300,
        Reason.OVERSIZED: 100,
        Reason.BAD_SIGNATURE: 200,
        Reason.MISDIRECTED: 200,
        Reason.UNKNOWN_KEY: 200,
    }


@pytest.mark.parametrize("lane", Lane)
def test_a_signed_envelope_with_a_foreign_body_stalls_no_lane(box, lane):
    for key in (KEYS.authority, box.replicas["a"].table.key):
        box.put(lane, signed_bytes(key, Purpose(lane), "default", Position()))
    box.do(c.Suspend, "box")
    box.do(c.Delete, "box")
    assert box.status("box").phase == "deleted"


def test_a_flood_of_commands_delays_no_revocation_or_heartbeat(box):
    for _ in range(40):
        box.put(Lane.COMMANDS, box.envelope(box.request(c.Inspect(**BOX)) for _ in range(100)))
    box.put(Lane.REVOCATIONS, box.envelope([box.request(c.Delete(**BOX))], Lane.REVOCATIONS))
    box.replicas["b"].table.send_heartbeat(box.replicas["b"].now)
    box.replicas["b"].act()
    box.replies.clear()
    box.turn()
    assert box.row("box").goal == "deleted"
    assert box.replicas["b"].inbox[-1].replaces_lease
    assert len(box.replies) <= LANE_MESSAGES + 100


def test_a_retry_that_was_sent_in_time_finds_its_outcome_however_late_it_is_read(box):
    box.send(c.Revise(**BOX), command_id="x")
    box.now_ms += 50_000
    retry = box.request(c.Revise(**BOX), "x")
    box.now_ms += 50_000
    box.take_over().turn()
    assert box.deliver(retry).sandbox.policy_revision == box.status("box").policy_revision == 2


def test_an_envelope_of_countless_bad_elements_is_refused_before_they_are_validated():
    body = msgpack.packb({"client": bytes(16), "reply_partition": 0, "requests": [{}] * 300_000})
    for model, data in (
        (c.Requests, body),
        (Frame, msgpack.packb(dict.fromkeys(map(str, range(99))))),
    ):
        with pytest.raises(InvalidInput, match="within the limits"):
            decode(model, data)


def test_unknown_senders_bytes_end_a_lanes_step_too(cell):
    for _ in range(10):
        cell.put(Lane.COMMANDS, bytes(300_000))
    cell.turn()
    assert len(cell.queues[Lane.COMMANDS]) == 8


def test_replaying_refused_messages_grows_the_log_by_less_than_their_size(box):
    expired = box.envelope(box.request(ADMIT, life_ms=-1) for _ in range(256))
    box.put(Lane.COMMANDS, expired)
    assert len(box.run().log[-1]) < len(expired) / 4


def test_a_key_that_sends_no_commands_leaves_no_outcome(cell):
    cell.send(ADMIT, KEYS.enrolment)
    cell.send(ADMIT, life_ms=2**50)
    assert cell.state.outcomes == {}


@pytest.mark.parametrize(("error_ms", "heals_in_ms"), [(-HOUR_MS, 0), (HOUR_MS, HOUR_MS)])
def test_a_wall_clock_that_was_wrong_at_a_takeover_is_put_right(cell, error_ms, heals_in_ms):
    cell.wall_error_ms = error_ms
    cell.take_over().run().wall_error_ms = 0
    cell.advance(5000).now_ms += heals_in_ms + 600_000
    assert cell.advance(1000).send(ADMIT) is None


def test_a_brief_jump_of_the_wall_clock_is_ignored(box):
    box.wall_error_ms = HOUR_MS
    box.advance(3000).wall_error_ms = 0
    assert box.do(c.Revise, "box") is None
