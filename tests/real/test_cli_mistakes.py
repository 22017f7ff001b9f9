"""A mistyped or incomplete command changes nothing, and says so."""

import asyncio
import os
import pty
import subprocess

import pytest
import yaml

from coordinator.replay.log_reader import replay
from tests.real.conftest import coordinator

TENANT = {"authority": "default", "namespace_uid": "acme", "pool": "acme"}


async def test_removing_what_was_never_admitted_records_nothing(deploy):
    async with deploy() as cell:
        await cell.declare(pools={"acme": {"receipts": "waived"}}, workspaces={"acme": TENANT})
        await cell.authority.admit("box1", workspace="acme")
        before = (await replay(cell.connection)).state.sandboxes

        for mistake in (["revoke", "box1"], ["delete", "bx1", "--workspace", "acme"]):
            refused = await cell.cli("sandbox", *mistake, code=1)
            assert (refused["error"], "--unseen" in refused["message"]) == ("unknown_sandbox", True)
        several = await cell.cli("sandbox", "revoke", "box*", "b", "--generation", "1", code=1)
        assert [row["error"] for row in several] == ["unknown_sandbox"] * 2
        other = "revoke", "box1", "--workspace", "acme", "--generation", "2"
        assert (await cell.cli("sandbox", *other, code=1))["error"] == "wrong_generation"
        assert (await replay(cell.connection)).state.sandboxes == before

        assert (await cell.cli("sandbox", "revoke", "early", "--unseen"))["phase"] == "stopped"
        assert (await cell.cli("sandbox", "delete", "early", code=1))["error"] == "unknown_sandbox"
        assert (await cell.cli("sandbox", "delete", "early", "--unseen"))["phase"] == "deleted"


@pytest.mark.long
async def test_pruning_says_how_many_sandboxes_would_end_and_needs_confirming(deploy):
    async with deploy() as cell:
        smaller = cell.directory / "smaller.yaml"
        smaller.write_text((cell.directory / "cell.yaml").read_text())
        tenants = {"acme": TENANT, "other": TENANT | {"pool": "other"}}
        pools = {name: {"receipts": "waived"} for name in tenants}
        await cell.declare(pools=pools, workspaces=tenants)
        for number in range(3):
            await cell.authority.admit(f"box{number}", workspace="acme")

        async def prune(file, *options, typed=None):
            keyboard, terminal = pty.openpty()
            os.write(keyboard, typed or b"")
            stdin = subprocess.DEVNULL if typed is None else terminal
            arguments = "apply", "-f", file, "--prune", *options
            done = await asyncio.to_thread(coordinator, *arguments, config=cell.path, stdin=stdin)
            os.close(keyboard), os.close(terminal)
            live = [w.id for w in (await cell.operator.describe()).workspaces if w.state == "live"]
            return done.returncode, live, done.stdout + done.stderr

        everyone = ["acme", "default", "other"]
        assert await prune(cell.directory / "cell.yaml") == (0, everyone, "No changes.\n")
        for typed in (None, b"\n"):
            code, live, output = await prune(smaller, typed=typed)
            assert (code, live, "end 3 sandboxes" in output) == (1, everyone, True)
        planned = await cell.cli("apply", "-f", smaller, "--prune", "--dry-run")
        assert planned["sandboxes_ended"] == 3

        declared = yaml.safe_load(smaller.read_text())
        declared["workspaces"]["other"] = tenants["other"]
        (medium := cell.directory / "middling.yaml").write_text(yaml.safe_dump(declared))
        assert (await prune(medium, typed=b"y\n"))[:2] == (0, ["default", "other"])
        assert (await prune(smaller, "--yes"))[:2] == (0, ["default"])
