"""The checker, given one legal history and then illegal ones made from it."""

import copy
import random
from dataclasses import replace

import msgpack
import pytest

from coordinator.chaos.checker.check import check_history
from coordinator.chaos.checker.history import LogRecord, Status
from coordinator.chaos.checker.measures import durations, percentiles
from coordinator.chaos.simulation.cluster import keyring
from coordinator.chaos.simulation.run import simulate
from coordinator.protocol.values import digest_of

ILLEGAL = []


def illegal(guarantee, words):
    def register(change):
        ILLEGAL.append(pytest.param(change, guarantee, words, id=f"{guarantee}-{change.__name__}"))

    return register


@pytest.fixture(scope="module")
def legal():
    """The first seed in which something of every kind happened."""
    for seed in range(100):
        history, _ = simulate(seed)
        kinds = {call.kind for call in history.calls if call.outcome == "ok"}
        no_grace = b"outage_grace_ms\x00" in b"".join(
            r.data for r in history.log if b"gateway" in r.data
        )
        if (
            no_grace
            and history.survivors
            and any(b"level_raised" in record.data for record in history.log)
            and kinds >= {"revoke", "delete", "revise", "restart", "resume"}
        ):
            assert check_history(history).verdict == "passed"
            history.key = keyring(random.Random(seed)).cell
            return history
    raise AssertionError("no seed was busy enough")


@pytest.fixture
def history(legal):
    return copy.deepcopy(legal, {id(legal.key): legal.key})


def handover(history):
    spans = sorted(history.spans, key=lambda span: span.since)
    return next(
        (a, b) for a in spans for b in spans if a.sandbox == b.sandbox and a.epoch < b.epoch
    )


def acknowledged(history, kind):
    return next(call for call in history.calls if (call.kind, call.outcome) == (kind, "ok"))


def running(history):
    return next(span for span in history.spans if not span.closed)


def span_of(history, call):
    """One that the call should have ended, and that goes on for just over a lease."""
    until = call.ended + history.lease_s + history.drift_s + 0.001
    span = replace(history.spans[0], sandbox=call.sandbox, until=until, closed_at=until)
    history.spans.append(span)
    return span


def logged(history, kind):
    batches = [msgpack.unpackb(msgpack.unpackb(record.data)["body"]) for record in history.log]
    decisions = [decision for batch in batches for decision in batch.get("decisions", ())]
    return next((d, e) for d in decisions for e in d["events"] if e["kind"] == kind)


def append(history, *events, asked=None, **changes):
    """One more batch, properly signed: what a faulty worker could write."""
    head, frames = (
        history.final_state.head,
        [msgpack.unpackb(record.data) for record in history.log],
    )
    tip = msgpack.unpackb(msgpack.unpackb(head)["body"])
    at = next(n for n, f in enumerate(frames) if digest(f) == tip["hash"])
    decision = {"events": events} | ({"asked": asked} if asked else {})
    body = msgpack.unpackb(frames[at]["body"]) | {"seq": tip["seq"] + 1, "previous": tip["hash"]}
    frame = frames[at] | {"body": msgpack.packb(body | {"decisions": [decision]} | changes)}
    frame["signature"] = history.key.native.sign(digest(frame))
    history.log[at + 1 :] = [LogRecord(at + 1, msgpack.packb(frame))]


def digest(frame):
    context = f"sandbox-coordinator\0{frame['v']}\0{frame['purpose']}\0default\0".encode()
    return digest_of(context + frame["key"] + frame["body"])


def reservation(span, **changes):
    about = {
        "workspace": span.sandbox.workspace,
        "sandbox": span.sandbox.id,
        "replica": span.replica,
    }
    return {"kind": "session_reserved", **about, "epoch": span.epoch + 1, **changes}


@illegal(1, "still passed")
def two_owners_for_an_instant(history):
    old, new = handover(history)
    old.until = new.since


@illegal(1, "shared an epoch")
def two_replicas_at_one_epoch(history):
    span = running(history)
    history.spans.append(replace(span, replica="other", since=span.until + 1, until=span.until + 2))


@illegal(1, "the runtime accepted epoch")
def a_write_under_an_older_epoch(history):
    history.writes.append(history.writes[-1]._replace(epoch=history.writes[-1].epoch - 1))


@illegal(1, "two replicas at epoch")
def two_writers_at_one_epoch(history):
    history.writes.append(history.writes[-1]._replace(replica="other"))


@illegal(1, "while it had an owner")
def a_reservation_over_a_session(history):
    append(history, reservation(running(history)))


@illegal(1, "not the current one")
def an_activation_of_an_old_session(history):
    append(history, reservation(running(history), kind="session_activated"))


@illegal(2, "went from epoch")
def an_epoch_used_twice(history):
    span = running(history)
    again = reservation(span, epoch=span.epoch)
    append(history, again | {"kind": "session_released"}, again)


@illegal(2, "a lower epoch")
def a_reply_that_goes_back(history):
    call = acknowledged(history, "revoke")
    older = call.status._replace(epoch=call.status.epoch - 1)
    history.calls.append(replace(call, began=call.ended + 1, ended=call.ended + 2, status=older))


@illegal(3, "before the log held its activation")
def a_session_that_runs_early(history):
    running(history).since = 0


@illegal(3, "the runtime thawed")
def a_write_that_the_log_never_allowed(history):
    history.writes.append(history.writes[-1]._replace(epoch=999))


@illegal(3, "which the log did not hold")
def a_status_from_nowhere(history):
    acknowledged(history, "admit").status = Status("1", "active", 999, "nobody", 1)


@illegal(3, "was acknowledged, and the log did not hold it")
def a_lost_command(history):
    acknowledged(history, "revise").command_id = "never logged"


@illegal(3, "was acknowledged, and the log did not hold it")
def a_revocation_acknowledged_early(history):
    acknowledged(history, "revoke").ended = 0


@illegal(3, "applied twice")
def a_retry_that_applies_again(history):
    append(history, asked=logged(history, "sandbox_revised")[0]["asked"])


@illegal(3, "another outcome")
def a_retry_with_another_answer(history):
    call = acknowledged(history, "revise")
    history.calls.append(replace(call, status=acknowledged(history, "admit").status))


@illegal(3, "and was applied")
def a_refusal_that_was_applied(history):
    call = acknowledged(history, "revise")
    call.outcome, call.reason, call.status = "refused", "stale_revision", None


@illegal(4, "after the revoke")
def a_revoked_session_that_goes_on(history):
    call = acknowledged(history, "revoke")
    span_of(history, call).generation = call.target


@illegal(4, "after the delete")
def a_deleted_session_that_goes_on(history):
    span_of(history, acknowledged(history, "delete"))


@illegal(4, "after the revise")
def an_old_policy_that_goes_on(history):
    span_of(history, acknowledged(history, "revise")).policy_revision = 0


@illegal(4, "after the revise")
def an_old_credential_that_goes_on(history):
    call = acknowledged(history, "revise")
    call.auth_epoch = 10**6
    span_of(history, call).policy_revision = 10**6


@illegal(4, "after the evict")
def an_evicted_replica_that_goes_on(history):
    call = replace(acknowledged(history, "revoke"), kind="evict", target=history.spans[0].replica)
    span_of(history, call)
    history.calls.append(replace(call, sandbox=None, status=None))


@illegal(5, "deleted")
def a_deleted_id_admitted(history):
    sandbox = acknowledged(history, "delete").sandbox
    append(
        history,
        logged(history, "sandbox_admitted")[1]
        | dict(zip(("workspace", "sandbox"), sandbox, strict=True)),
    )


@illegal(5, "a retired run")
def a_retired_generation_restarted(history):
    append(history, logged(history, "sandbox_restarted")[1] | {"generation": "1"})


@illegal(5, "an older revision")
def an_older_revision_logged(history):
    revised = logged(history, "sandbox_revised")[1]
    append(history, revised | {"revision": revised["revision"] | {"policy_revision": 0}})


@illegal(5, "went back to an older revision")
def a_new_owner_on_an_older_revision(history):
    handover(history)[1].policy_revision = 0


@illegal(5, "ended")
def an_ended_replica_renewed(history):
    renewed = logged(history, "lease_renewed")[1]
    append(history, renewed | {"kind": "replica_ended", "standing": "expired"}, renewed)


@illegal(5, "the format level did not rise")
def a_level_that_falls(history):
    append(history, {"kind": "level_raised", "level": 1})


@illegal(7, "was compacted in use")
def a_running_sandbox_compacted(history):
    workspace, name = running(history).sandbox
    append(history, {"kind": "deletions_compacted", "workspace": workspace, "sandboxes": [name]})


@illegal(5, "revoked key")
def a_revoked_key_added(history):
    added = logged(history, "key_added")[1]
    append(history, {"kind": "key_revoked", "key": digest_of(added["key"]).hex()[:32]}, added)


@illegal(5, "after the removal")
def an_admission_acknowledged_after_a_deletion(history):
    deleted, admitted = acknowledged(history, "delete"), acknowledged(history, "admit")
    history.calls.append(
        replace(admitted, sandbox=deleted.sandbox, began=deleted.ended + 1, command_id="x")
    )


@illegal(6, "another workspace's key")
def an_out_of_scope_command_that_is_answered(history):
    next(call for call in history.calls if call.reason == "out_of_scope").outcome = "ok"


@illegal(6, "had no right")
def an_out_of_scope_command_that_is_logged(history):
    decision, _ = logged(history, "sandbox_revised")
    other = {"red": "blue", "blue": "red"}[decision["asked"]["workspace"]]
    append(history, asked=decision["asked"] | {"workspace": other, "command_id": "x"})


@illegal(6, "chose its own pool")
def a_replica_in_a_pool_that_it_named(history):
    append(history, logged(history, "replica_joined")[1] | {"replica": "new", "pool": "default"})


@illegal(6, "outside its pool")
def a_session_outside_its_pool(history):
    append(history, reservation(running(history), replica="a stranger"))


@illegal(7, "does not extend the chain")
def a_gap(history):
    append(history, seq=10**6)


@illegal(7, "does not extend the chain")
def an_altered_batch(history):
    at = next(n for n, record in enumerate(history.log) if b"sandbox_admitted" in record.data)
    history.log[at] = LogRecord(at, history.log[at].data.replace(b"box-", b"fox-"))


@illegal(7, "the log lacks")
def a_cut_tail(history):
    del history.log[len(history.log) // 2 :]


@illegal(7, "its log gives")
def a_state_that_the_log_does_not_give(history):
    del history.final_state.statuses[running(history).sandbox]


@illegal(8, "check() fails")
def an_active_sandbox_that_nobody_serves(history):
    running(history).closed_at = 0


@illegal(8, "to recover")
def a_slow_recovery(history):
    running(history).since = history.healed + history.recovery_bound_s + 1


@illegal(8, "it is pending")
def waiting_for_room_that_is_there(history):
    sandbox, final_state = running(history).sandbox, history.final_state
    final_state.statuses[sandbox] = final_state.statuses[sandbox]._replace(phase="pending")
    final_state.reasons[sandbox] = "waiting_for_capacity"


@illegal(8, "does not say why")
def stopped_without_a_reason(history):
    sandbox, final_state = running(history).sandbox, history.final_state
    final_state.statuses[sandbox] = final_state.statuses[sandbox]._replace(phase="stopped")


@illegal(8, "could have recovered")
def a_recovery_that_failed_for_no_cause(history):
    sandbox, final_state = history.survivors[0], history.final_state
    final_state.statuses[sandbox] = final_state.statuses[sandbox]._replace(phase="stopped")
    final_state.reasons[sandbox] = "recovery_failed"


@illegal(8, "nobody asked")
def a_stop_that_nobody_asked_for(history):
    span, history.recovery_limited = running(history), False
    about = {"workspace": span.sandbox.workspace, "sandbox": span.sandbox.id}
    stopped = {"kind": "generation_stopped", "generation": span.generation}
    append(history, about | stopped | {"cause": "recovery_failed"})


@illegal(8, "its pool had no replica")
def waiting_without_saying_why(history):
    history.without_replicas = history.final_state


@illegal(8, "ran ahead")
def a_log_whose_time_is_in_the_future(history):
    history.unix_offset_s -= 3600


@illegal(8, "was interrupted")
def an_interruption_that_was_ruled_out(history):
    history.undisturbed = [handover(history)[0].sandbox]


@illegal(8, "did not answer again")
def a_cell_that_never_comes_back(history):
    history.final_state = None


@pytest.mark.parametrize(("change", "guarantee", "words"), ILLEGAL)
def test_an_illegal_history_is_caught(history, change, guarantee, words):
    change(history)
    found = check_history(history).violations
    assert [text for number, text in found if number == guarantee and words in text], found


def test_every_guarantee_has_an_illegal_history():
    assert {case.values[1] for case in ILLEGAL} == set(range(1, 9))


def test_what_is_just_inside_the_rules_passes(history):
    extended = copy.deepcopy(history, {id(history.key): history.key})
    old, new = handover(extended)
    old.until = (
        min(
            span.since
            for span in extended.spans
            if span.sandbox == new.sandbox and span.epoch > old.epoch
        )
        - 1e-6
    )
    assert [v for v in check_history(extended).violations if v.guarantee == 1] == []
    append(history)
    call = acknowledged(history, "delete")
    span = span_of(history, call)
    span.until -= 0.002
    # The added span is older than this sandbox's earlier calls too, which are not at issue here.
    found = check_history(history).violations
    assert [v for v in found if v.guarantee == 7 or "after the delete of" in v.text] == []


@pytest.mark.parametrize("missing", ["calls", "writes", "faults", "proofs", "refusals"])
def test_too_little_activity_is_inconclusive(history, missing):
    if missing == "proofs":
        history.faults = [replace(fault, proof=None) for fault in history.faults]
    elif missing == "refusals":
        history.calls = [call for call in history.calls if call.outcome != "refused"]
    else:
        setattr(history, missing, [])
    assert check_history(history).verdict == "inconclusive"


def test_times_are_measured_from_the_spans(history):
    call = acknowledged(history, "revoke")
    old = replace(history.spans[0], sandbox=call.sandbox, generation=call.target, epoch=1, since=0)
    old.until = old.closed_at = call.ended + 3
    history.spans = [old, replace(old, epoch=2, since=old.until + 5, until=old.until + 6)]
    history.calls = [call]
    measured = durations(history)
    assert (measured["freeze"], measured["revocation"]) == ([pytest.approx(5)], [pytest.approx(9)])
    assert percentiles(range(1, 101)) == {"count": 100, "p50": 50, "p95": 95, "p99": 99, "max": 100}
