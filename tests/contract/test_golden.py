"""What a release stored must open in every later one. Never regenerate a released version."""

import json
from pathlib import Path

import msgpack

from coordinator import Fence
from coordinator.config import read_config
from coordinator.dev.local.stack import Stack
from coordinator.engine.log import snapshot
from coordinator.engine.log.chain import Chain, Skipped
from coordinator.engine.rules.status import sandbox_status
from coordinator.ops.audit.archive import Archive
from coordinator.ops.audit.source import LogSource
from coordinator.ops.signed_heads import HeadFile
from coordinator.protocol.events import Event
from coordinator.protocol.records import Batch, Genesis
from coordinator.protocol.values import digest_of
from coordinator.sdk.cellfile import CellFile
from tests.contract.test_schemas import kinds
from tests.story import KEYS

V1 = Path(__file__).parent / "golden" / "v1"


def records(name):
    return msgpack.unpackb((V1 / name).read_bytes())


def test_the_log_and_the_snapshot_give_the_recorded_state():
    chain = Chain("default", 0, KEYS.root.public)
    entries = [chain.read(offset, data) for offset, data in enumerate(records("log.msgpack"))]
    assert not any(isinstance(entry, Skipped) for entry in entries)
    groups = [d for entry in entries if isinstance(entry, Batch) for d in entry.decisions]
    groups += [entry for entry in entries if isinstance(entry, Genesis)]
    assert {event.kind for group in groups for event in group.events} == kinds(Event)

    expected = json.loads((V1 / "statuses.json").read_text())
    found = [sandbox_status(row).model_dump(mode="json") for row in chain.state.sandboxes.values()]
    assert all(was.items() <= now.items() for was, now in zip(expected, found, strict=True))

    *chunks, last = records("snapshot.msgpack")
    manifest = snapshot.open_manifest(last, "default", [KEYS.cell.public])
    state = snapshot.read(manifest.chunks, {digest_of(chunk): chunk for chunk in chunks})
    assert (manifest.tip, state.copy()) == (chain.end, chain.state.copy())


def test_the_files_that_users_keep_open():
    config = read_config(V1 / "coordinator.toml", {})
    assert (config.root, config.timing.lease_ms) == (KEYS.root.public, 7000)
    fence = Fence(KEYS.root, root=config.root, sandbox="box", epoch_file=V1 / "epoch.json")
    assert fence.epoch == 7
    assert CellFile(V1 / "cell.yaml").declaration.workspaces["007"].quota.sessions == 2000
    assert Stack(V1).address("kafka") == "127.0.0.1:20001"


async def test_an_archive_with_a_recovery_verifies_against_its_saved_head():
    source = LogSource("default", 0, KEYS.root.public, archives=[Archive(V1 / "recovered.archive")])
    scan, head = source.new_scan(), HeadFile.read(V1 / "head.json", "default")
    scan.seek([head.head])
    await source.feed(scan)
    scan.finish()
    assert head.signer in scan.signers
    assert (scan.holds(head.head), scan.state.incarnation, scan.gaps) == (True, 1, [])
    assert len(scan.state.sandboxes) == len(json.loads((V1 / "statuses.json").read_text()))
