"""Write the latest level's golden log, snapshot and archive. Run it only until that is released."""

import json
from pathlib import Path

import msgpack

from coordinator.engine.log.incarnation import beginning, seal_record
from coordinator.engine.rules.status import sandbox_status
from coordinator.ops.recovery.salvage import Salvager
from coordinator.ops.signed_heads import HeadFile
from coordinator.protocol.records import Head
from tests.contract.generate import LATEST
from tests.contract.history import history
from tests.ops.audit.conftest import write_archive
from tests.story import KEYS, NAME


def write(folder):
    told = history()
    cell, tip = told.cell, told.cell.leader.chain.end
    folder.mkdir(exist_ok=True)
    (folder / "log.msgpack").write_bytes(msgpack.packb(cell.log))
    (folder / "snapshot.msgpack").write_bytes(msgpack.packb(told.snapshot))
    (folder / "requests.msgpack").write_bytes(told.frames[-1])
    statuses = [
        sandbox_status(row).model_dump(mode="json") for row in cell.state.sandboxes.values()
    ]
    (folder / "statuses.json").write_text(json.dumps(statuses, indent=1) + "\n")
    head = HeadFile.of(cell.publications[-1].head, NAME)
    (folder / "head.json").write_text(head.model_dump_json() + "\n")

    salvager, now_ms = Salvager(cell.replay().state, 1, cell.timing), cell.state.time.wall_ms
    salvager.stop_everything()
    salvager.certify(KEYS.root)
    survivor = Head(incarnation=0, seq=tip.seq, hash=tip.hash)
    recovery = beginning(KEYS.root, salvager.state.copy(), 0, "a drill", survivor, now_ms)
    (folder / "recovered.archive").unlink(missing_ok=True)
    log = [*cell.log, seal_record(KEYS.root, NAME, 1, now_ms), *recovery]
    write_archive(folder / "recovered.archive", log)


if __name__ == "__main__":
    write(Path(__file__).parent / "golden" / LATEST)
