"""The audit's queries and exports, and the times that they accept."""

import csv
import json
import time
from datetime import UTC, datetime
from itertools import groupby

import jsonschema
import pytest
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from coordinator import InvalidInput
from coordinator.clock import SystemClock
from coordinator.engine.rules.status import sandbox_status
from coordinator.ops.audit.entries import KINDS
from coordinator.ops.audit.sentences import _SENTENCES
from coordinator.ops.audit.times import parse
from coordinator.ops.timeline import Bar
from tests.contract.history import history
from tests.ops.audit.conftest import BLUE, FORMULA, write_archive
from tests.story import KEYS


@pytest.mark.parametrize(
    ("moment", "phase", "owner", "epoch", "revision", "handover"),
    [
        ("on a", "active", "a", 1, 1, None),
        ("a is silent", "active", "a", 1, 2, "stopped renewing"),
        ("offered to b", "reserved", "b", 2, 2, "could not act yet"),
        ("on b", "active", "b", 2, 2, None),
        ("suspended", "suspended", None, 2, 2, None),
    ],
)
def test_who(audit, story, moment, phase, owner, epoch, revision, handover):
    found = audit("who", "box", "--at", story.at[moment])
    assert [found[x] for x in ("phase", "owner", "epoch", "policy_revision", "generation")] == [
        *(phase, owner, epoch, revision, "1")
    ]
    text = audit("who", "box", "--at", story.at[moment], text=True)
    assert (found["handover"], "inside a handover" in text) == (bool(handover), bool(handover))
    assert (handover or "") in text


def test_a_moment_outside_the_archive_is_refused(audit, story):
    assert audit("who", "box", "--at", story.at["before"], code=1)["error"] == "unknown_sandbox"
    for beyond in ("2100-01-01", "9999"):
        assert "beyond the archive" in audit("who", "box", "--at", beyond, code=2)["message"]
    assert "ambiguous" in audit("replay", "--until", "03/04/2026", code=2)["message"]


def test_replay_gives_the_leaders_own_state_and_any_earlier_one(audit, story):
    rows = [sandbox_status(row) for _, row in sorted(story.cell.state.sandboxes.items())]
    assert audit("replay")["sandboxes"] == [row.model_dump(mode="json") for row in rows]
    then = audit("replay", "--until", story.at["on a"])
    assert audit("replay", "--until", then["seq"]) == then
    assert [(r["name"], r["sessions"]) for r in then["replicas"]] == [("a", 2), ("blue-replica", 1)]
    assert audit("replay", "--until", 0)["sandboxes"] == []
    assert "blue" not in audit("replay", "--workspace", "default", text=True)


def test_history_tells_each_change_its_reason_who_asked_and_what_was_refused(audit):
    lines = [line.partition("  ")[2] for line in audit("history", "box", text=True).splitlines()]
    ours = f"asked by authority default with key {KEYS.authority.public.id}"
    assert lines[0] == f"admitted as generation 1 in pool default, at policy revision 1, {ours}"
    remaining = iter(lines)
    for words in (
        *("active on a", "revised, to policy revision 2", "refused to suspend: out_of_scope"),
        *(
            "no longer holds epoch 1: replica_expired",
            "active on b",
            "generation 1 stopped for good: revoked",
        ),
        "refused to resume: generation_retired",
    ):
        assert any(words in line for line in remaining), words
    assert any(f"blue-gateway with key {BLUE.public.id}" in line for line in lines)
    assert audit("history", "never", code=1)["error"] == "unknown_sandbox"


def test_events_are_filtered(audit, story):
    def seen(field, *options):
        return {entry[field] for entry in audit("events", *options)}

    assert seen("workspace", "--workspace", "blue") == {"blue"}
    assert seen("replica_name", "--pool", "blue-pool") == {"blue-replica", None}
    assert seen("replica_name", "--replica", "b") == {"b"}
    assert seen("replica_name", "--replica", story.cell.replicas["a"].id[:6]) == {"a"}
    assert seen("kind", "--kind", "refused", "--kind", "term_claimed") == {
        "refused",
        "term_claimed",
    }
    assert seen("kind", "--kind", "all") - seen("kind") == {"lease_renewed", "directives_applied"}
    period = "--since", story.at["a is silent"], "--until", story.at["on b"], "--sandbox", "box"
    assert seen("kind", *period) == {"session_released", "session_reserved", "session_activated"}
    assert audit("events", "--pool", "blue-pool", "--sandbox", "box") == []


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        *(
            (command, options, message)
            for command in ("events", "export", "timeline")
            for options, message in (
                (("--sandbox", "bxo"), "no sandbox 'bxo'"),
                (("--sandbox", "box", "--workspace", "blue"), "no sandbox 'box' in workspace blue"),
                (("--workspace", "bleu"), "no workspace 'bleu'"),
                (("--pool", "blue"), "no pool 'blue'"),
            )
        ),
        ("export", ("--sandbox", "bxo", "--until", "3"), "no sandbox 'bxo'"),
        ("export", ("--sandbox", ""), "no sandbox ''"),
        ("export", ("--replica", "c"), "no replica 'c'"),
        ("replay", ("--workspace", "bleu"), "no workspace 'bleu'"),
        ("who", ("bxo",), "no sandbox 'bxo' in workspace default"),
        ("who", ("box", "--workspace", "bleu"), "no workspace 'bleu'"),
        ("history", ("box", "--workspace", "bleu"), "no workspace 'bleu'"),
    ],
)
def test_a_name_that_the_log_never_held_is_refused(audit, tmp_path, command, options, message):
    out = ("--out", tmp_path / "out") if command in ("export", "timeline") else ()
    assert message in audit(command, *options, *out, code=1)["message"]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "option",
    [("--sandbox", "box"), ("--workspace", "blue"), ("--replica", "b"), ("--pool", "blue-pool")],
)
def test_a_name_that_first_appears_after_the_period_is_accepted(audit, option):
    assert audit("events", *option, "--until", "0") == []


def test_a_period_that_ends_before_it_begins_is_refused(audit):
    assert "is after --until" in audit("events", "--since", "9", "--until", "3", code=2)["message"]


@pytest.mark.parametrize(
    ("command", "name", "options"),
    [
        ("export", "x.xlsx", ()),
        ("export", "x.XLSX", ("--format", "csv")),
        ("export", "x.csv", ("--format", "ocsf")),
        ("export", "x.jsonl.gz", ()),
        ("timeline", "x.png", ()),
    ],
)
def test_a_file_is_never_written_in_another_format_than_its_name_says(
    audit, tmp_path, command, name, options
):
    message = audit(command, "--out", tmp_path / name, *options, code=2)["message"]
    assert f"names a .{name.rpartition('.')[2].lower()} file" in message
    assert not (tmp_path / name).exists()
    assert audit(command, "--out", tmp_path / "audit.2027-01-15", *options)["ok"]


def test_who_understands_the_times_that_we_print(audit, story, tmp_path):
    [entry] = audit("events", "--sandbox", "box", "--kind", "sandbox_suspended")
    options = "--format", "ocsf", "--sandbox", "box", "--kind", "sandbox_suspended"
    record = json.loads(audit("export", *options, text=True))
    for printed in (record["time"], entry["time"], f"batch {entry['seq']}"):
        assert audit("who", "box", "--at", printed)["at"] == entry["time"]


def test_every_kind_is_valid_ocsf_with_an_id_of_its_own_that_never_changes(audit, tmp_path):
    def exported(log, *options):
        archive = write_archive(tmp_path / "all", log)
        lines = audit("export", "--format", "ocsf", *options, archives=[archive], text=True)
        return [json.loads(line) for line in lines.splitlines()]

    schemas, log = OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0")), history().cell.log
    validator = jsonschema.Draft202012Validator(schemas.get_class_schema("entity_management", []))
    events = exported(log, "--kind", "all")
    for event in events:
        validator.validate(event)
    assert not validator.is_valid({**events[0], "activity_id": 77})
    assert set(KINDS) - {event["metadata"]["event_code"] for event in events} == {
        "set_aside",
        "log_recovered",
    }
    assert set(_SENTENCES) == set(KINDS)
    ids = [event["metadata"]["uid"] for event in events]
    assert len(set(ids)) == len(ids)
    some = exported(log[:-5], "--sandbox", "box")
    assert [event for event in events if event in some] == some != []


@pytest.mark.parametrize("form", ["jsonl", "csv", "ocsf"])
def test_an_export_holds_no_secret_and_nothing_of_another_workspace(audit, form):
    def exported(*options):
        return audit("export", "--format", form, "--kind", "all", *options, text=True)

    assert ("blue-command" in exported(), "secret" in exported()) == (True, False)
    ours, theirs = exported("--workspace", "default"), exported("--workspace", "blue")
    assert ("blue" in ours, BLUE.public.id in ours, "out_of_scope" in ours) == (False, False, True)
    assert ("blue-box" in theirs, "HYPERLINK" in theirs, KEYS.authority.public.id in theirs) == (
        True,
        False,
        False,
    )


def test_no_cell_of_a_csv_is_a_formula(audit, tmp_path):
    assert audit("export", "--out", tmp_path / "Out.CSV")["events"] > 0
    with (tmp_path / "Out.CSV").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert "'=HYPERLINK(\"x\");'@SUM(1)" in {row["sandbox"] for row in rows}
    assert FORMULA in {entry["sandbox"] for entry in audit("events")}


def test_the_timeline_shows_a_freeze_between_two_owners_and_then_a_suspension(
    audit, story, tmp_path
):
    def drawn(*options):
        audit("timeline", "--out", tmp_path / "page", "--sandbox", "box", *options)
        data = (tmp_path / "page").read_text().partition('id="data">')[2].partition("</script>")[0]
        return json.loads(data)

    whole = drawn()
    bars = [Bar(*each) for each in whole["bars"] if each[3] > each[2]]
    assert [each for each, _ in groupby((bar.kind, bar.epoch) for bar in bars)] == [
        *(("active", 1), ("frozen", 1), ("reserved", 2), ("active", 2), ("suspended", None))
    ]
    for bar in bars:
        for moment in (bar.since, bar.until - 0.001):
            found = audit("who", "box", "--at", f"@{moment:.3f}")
            assert (found["standing"], found["handover"]) == (bar.kind, bar.cause is not None)
    assert [mark[1] for mark in whole["marks"]] == ["revision", "revocation"]
    part = drawn("--since", story.at["on b"], "--until", story.at["on b"])
    assert {(bar[2], bar[3]) for bar in part["bars"]} == {(float(story.at["on b"][1:]),) * 2}


def test_a_period_of_one_date_is_that_whole_day(audit, story, tmp_path, monkeypatch):
    there = {"archives": [write_archive(tmp_path / "later", story.log, taken_ms=2**41)]}
    day = "--since", "2027-01-15Z", "--until", "2027-01-15Z"
    monkeypatch.setattr(SystemClock, "wall_ms", lambda clock: 2**41)
    assert audit("events", *day, **there) == audit("events")


@pytest.fixture
def in_berlin(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield lambda text: parse(text, int(datetime(2026, 7, 1, 12, tzinfo=UTC).timestamp() * 1000))
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2026-03-01T14:05:00Z", "2026-03-01T14:05:00.000Z"),
        (" 2026-03-01t14:05:00,25z ", "2026-03-01T14:05:00.250Z"),
        ("2026-03-01 14:05 +05:30", "2026-03-01T08:35:00.000Z"),
        ("2026-03-01 14:05 UTC", "2026-03-01T14:05:00.000Z"),
        ("20260301T140500-0100", "2026-03-01T15:05:00.000Z"),
        ("2026-03-01 14:05", "2026-03-01T13:05:00.000Z"),
        ("2026-06-01", "2026-05-31T22:00:00.000Z"),
        ("2026-06-01+05:00", "2026-05-31T19:00:00.000Z"),
        ("2026-06-01 UTC", "2026-06-01T00:00:00.000Z"),
        ("10m ago", "2026-07-01T11:50:00.000Z"),
        ("1h30m ago", "2026-07-01T10:30:00.000Z"),
        ("2 Days, 1.5 hours AGO", "2026-06-29T10:30:00.000Z"),
        ("an hour ago", "2026-07-01T11:00:00.000Z"),
        ("yesterday", "2026-06-29T22:00:00.000Z"),
        ("today 03:47", "2026-07-01T01:47:00.000Z"),
        ("Yesterday at 3:47:05 pm", "2026-06-30T13:47:05.000Z"),
        ("today 12am", "2026-06-30T22:00:00.000Z"),
        ("today 03:47 UTC", "2026-07-01T03:47:00.000Z"),
        ("today 01:00 +14:00", "2026-07-01T11:00:00.000Z"),
        ("1800000010123", "2027-01-15T08:00:10.123Z"),
        ("@1800000010123", "2027-01-15T08:00:10.123Z"),
        ('"2026-03-01T14:05:00.250+00:00",', "2026-03-01T14:05:00.250Z"),
        ("2026-03-01 14:05:00,250", "2026-03-01T13:05:00.250Z"),
        (str(2**40 + 7), f"batch {2**40 + 7}"),
        (str(2**41 + 7), f"batch {2**41 + 7}"),
        ("now", "2026-07-01T12:00:00.000Z"),
        ("@1700000000.5", "2023-11-14T22:13:20.500Z"),
        ("42", "batch 42"),
        ("seq:20260301", "batch 20260301"),
    ],
)
def test_a_time_as_people_type_it(in_berlin, typed, meant):
    assert str(in_berlin(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("03/04/2026", "either way round"),
        ("3.4.26 10:00", "either way round"),
        ("2026-10-25 02:30", "happened twice"),
        ("2026-03-29 02:30", "never happened"),
        ("2026-03-01 14:05 CST", "zone names are shared"),
        ("14:05", "no date"),
        ("10m", "add `ago`"),
        ("1M ago", "months and years"),
        ("2026-03-01 14.05", "with colons"),
        ("2026-03-01 14:05-15:05", "not a time"),
        ("today 25:00", "not a time"),
        ("today 3", "not a time"),
        ("today 13:00 pm", "not a time"),
        ("20260301", "a date or a batch"),
        ("1700000000", "Unix time or a batch"),
        *(
            (text, "not a time")
            for text in ("", "ago", "soon", "2026-02-30", "9" * 200, "1e400s ago")
        ),
        ("99999999999999999999 weeks ago", "not a time"),
    ],
)
def test_an_ambiguous_time_is_refused_by_name(in_berlin, typed, why):
    with pytest.raises(InvalidInput, match=why):
        in_berlin(typed)
