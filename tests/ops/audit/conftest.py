"""The audit commands on archives of logs that the real leader wrote. No server is needed."""

import json
import sys
from types import SimpleNamespace

import pytest

from coordinator import SigningKey
from coordinator.cli import main
from coordinator.ops.audit.archive import Archive, Header
from coordinator.protocol import commands as c
from coordinator.protocol.reports import Release
from coordinator.transport.ports import Record
from tests.story import KEYS, WALL_MS, Cell

BLUE = SigningKey.from_seed(b"b" * 32)
ENROLMENT = SigningKey.from_seed(b"e" * 32)
FORMULA = '=HYPERLINK("x");@SUM(1)'


def write_archive(path, log, first=0, taken_ms=WALL_MS + 10**6):
    about = {"cell": "default", "partition": 0, "root": KEYS.root.public.raw}
    archive = Archive.create(path, Header(**about, first=first, end=first))
    with archive.appending(taken_ms) as appender:
        appender.add([Record(offset, None, data) for offset, data in enumerate(log, first)])
    return path


@pytest.fixture(scope="session")
def story():
    """`box` runs on a, is revised, loses a, moves to b, is suspended, and is revoked."""
    cell, at = Cell(), {}

    def save_time(name):
        at[name] = f"@{(WALL_MS + cell.now_ms) / 1000}"
        cell.advance(750)

    cell.apply(
        authorities={"blue-gateway": {"keys": [str(BLUE.public)]}},
        pools={"blue-pool": {"receipts": "waived", "enrolment_keys": [str(ENROLMENT.public)]}},
        workspaces={
            "blue": {"authority": "blue-gateway", "namespace_uid": "blue-uid", "pool": "blue-pool"}
        },
    )
    save_time("before")
    cell.join("a").cell.join("blue-replica", pool="blue-pool", enrolment=ENROLMENT)
    cell.admit("box", policy=b"the secret policy", pins={"svid": "the secret pin"})
    cell.admit(FORMULA)
    cell.send(c.Admit(workspace="blue", sandbox="blue-box", generation="1"), BLUE)
    save_time("on a")
    cell.do(c.Revise, "box")
    cell.send(c.Suspend(workspace="default", sandbox="box"), BLUE, command_id="blue-command")
    cell.send(c.SetCanary(workspace="default", pool="blue-pool", percent=1), KEYS.operator)
    cell.replicas["blue-replica"].send(Release(workspace="default", sandbox="box", epoch=1))
    cell.advance(1500).join("b").activates = False
    cell.silence("a").advance(6000)
    save_time("a is silent")
    while cell.where("box")[1] != "b":
        cell.advance(750)
    save_time("offered to b")
    cell.replicas["b"].activates = True
    cell.replicas["b"].table.changed.update(dict.fromkeys(cell.replicas["b"].handler_runs.values()))
    cell.run().take_over()
    save_time("on b")
    cell.do(c.Suspend, "box")
    save_time("suspended")
    cell.do(c.Revoke, "box", generation="1")
    cell.do(c.Resume, "box")
    cell.advance(3000)
    return SimpleNamespace(cell=cell, log=tuple(cell.log), at=at)


@pytest.fixture
def archive(story, tmp_path):
    return write_archive(tmp_path / "log.archive", story.log)


@pytest.fixture
def audit(archive, capsys, monkeypatch):
    """Run a command in this process, with only an archive and the root public key."""
    monkeypatch.delenv("COORDINATOR_CONFIG", raising=False)

    def run(*arguments, code=0, archives=(archive,), root=KEYS.root.public, text=False):
        source = [x for path in archives for x in ("--archive", path)] + ["--root", root]
        words = ["coordinator", "audit", *arguments, *source, *([] if text else ["--json"])]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        assert exited.value.code == code, (out, err)
        return out if text else json.loads(out)

    return run
