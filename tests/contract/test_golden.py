"""What a release stored must open in every later one. Never regenerate a released version."""

import json
from pathlib import Path

import msgpack
import pytest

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
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.protocol.records import Batch, Genesis
from coordinator.protocol.values import digest_of
from coordinator.sdk.cellfile import CellFile
from tests.contract.test_schemas import kinds
from tests.story import KEYS

GOLDEN = Path(__file__).parent / "golden"
V1 = GOLDEN / "v1"
V1_DIGEST = "3f3c7f9a904ecb7d14d915ea9c26e836e3a5ab0d0bda890ceac6342b1a4e51d7"
every_level = pytest.mark.parametrize("level", range(1, LATEST_LEVEL + 1))


def test_the_first_levels_files_have_not_changed():
    contents = b"".join(path.read_bytes() for path in sorted(V1.iterdir()))
    assert digest_of(contents).hex() == V1_DIGEST


@every_level
def test_the_log_and_the_snapshot_give_the_recorded_state(level):
    def records(name):
        return msgpack.unpackb((GOLDEN / f"v{level}" / name).read_bytes())

    chain = Chain("default", 0, KEYS.root.public)
    entries = [chain.read(offset, data) for offset, data in enumerate(records("log.msgpack"))]
    assert not any(isinstance(entry, Skipped) for entry in entries)
    groups = [d for entry in entries if isinstance(entry, Batch) for d in entry.decisions]
    groups += [entry for entry in entries if isinstance(entry, Genesis)]
    later = {"level_raised", "deletions_compacted", "leases_renewed", "session_explained"}
    later |= {"move_planned", "release_requested", "release_cancelled"}
    later |= {"activity_reported", "suspend_advised", "idle_limit_set"}
    later |= {"program_pinned", "termination_sent"}
    later = later if level < 2 else set()
    assert {event.kind for group in groups for event in group.events} == kinds(Event) - later
    assert chain.state.level == level

    expected = json.loads((GOLDEN / f"v{level}" / "statuses.json").read_text())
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


@every_level
async def test_an_archive_with_a_recovery_verifies_against_its_saved_head(level):
    folder = GOLDEN / f"v{level}"
    source = LogSource(
        "default", 0, KEYS.root.public, archives=[Archive(folder / "recovered.archive")]
    )
    scan, head = source.new_scan(), HeadFile.read(folder / "head.json", "default")
    scan.seek([head.head])
    await source.feed(scan)
    scan.finish()
    assert head.signer in scan.signers
    assert (scan.holds(head.head), scan.state.incarnation, scan.gaps) == (True, 1, [])
    assert len(scan.state.sandboxes) == len(json.loads((folder / "statuses.json").read_text()))
