"""The benchmark's log must be like a worker's, or its figure means nothing."""

from itertools import islice

import msgpack

from benchmarks.logs import LogGenerator
from coordinator.protocol import commands as c
from tests.ops.audit.conftest import write_archive
from tests.story import KEYS, Cell


def field_sets(log):
    batches = [msgpack.unpackb(msgpack.unpackb(record)["body"]) for record in log[2:]]
    decisions = [decision for batch in batches for decision in batch["decisions"]]
    parts = [part for d in decisions for part in (*d["events"], *filter(None, [d.get("asked")]))]
    return {(part["kind"], frozenset(part)) for part in parts} | {frozenset().union(*batches)}


def test_it_verifies_and_has_the_same_events_with_the_same_fields(audit, tmp_path):
    cell = Cell()
    cell.join("a").cell.admit("box")
    for command in (c.Suspend, c.Resume):
        cell.do(command, "box")
    written = list(islice(LogGenerator(KEYS).busy(300), 100))
    before_its_lease = {each for each in field_sets(cell.log) if "lease_renewed" in each}
    assert field_sets(written) == field_sets(cell.log) - before_its_lease
    assert audit("verify", archives=[write_archive(tmp_path / "written", written)])["ok"]
