"""Workers that serve some of the cells, and clients that find a workspace's cell."""

import httpx
import pytest
import yaml

from coordinator import InvalidInput, Operator, Refused, Verifier
from tests.real.conftest import TIMEOUT_S, until

CELLS = ("default", "b", "c")


async def declare(cell, name, *workspaces):
    """Give the cell `name` these workspaces too, and return the configuration that names it."""
    config, file = cell.config.model_copy(update={"cell": name}), cell.directory / f"{name}.yaml"
    pools = {each: {"receipts": "waived"} for each in workspaces}
    terms = {each: {"authority": "default", "namespace_uid": each, "pool": each} for each in pools}
    file.write_text(yaml.safe_dump({"version": 1, "pools": pools, "workspaces": terms}))
    async with Operator.connect(config, timeout=TIMEOUT_S) as operator:
        await operator.apply(file)
    return config


async def test_workers_share_out_their_own_cells_and_clients_find_each_workspace(deploy):
    async with deploy(workers=0, cells=CELLS) as cell:
        subsets = ["--cell=b"], ["--cell=c", "--cell=default"], ["--cell=default", "--cell=c"]
        alone, *pair = [await cell.stack.start_worker(cell.path, *some) for some in subsets]

        def led():
            return sorted([name for name in CELLS if cell.leads(worker, name)] for worker in pair)

        await until(lambda: led() == [["c"], ["default"]] and cell.leads(alone, "b"))
        assert "cell default" not in alone.output()
        assert not any("cell b" in worker.output() for worker in pair)

        await declare(cell, "b", "both")
        third = await declare(cell, "c", "far", "both")
        authority, there = cell.authority, await cell.authority_of("c")
        await authority.admit("box", workspace="far")
        await there.admit("own")
        assert (await there.lookup("box", workspace="far")).phase == "pending"
        assert await authority.lookup("own") is None  # each cell has a workspace `default`
        with pytest.raises(InvalidInput, match="is in cells b and c"):
            await authority.admit("box", workspace="both")
        with pytest.raises(Refused, match="out_of_scope"):
            await authority.admit("box", workspace="nowhere")

        [listed] = await cell.cli("sandbox", "list", "--workspace", "far")
        revoked = await cell.cli("sandbox", "revoke", listed["id"], "--workspace", "far")
        assert revoked["phase"] == "stopped"

        url, headers = await cell.start_api(), {"Authorization": f"Bearer {cell.token()}"}
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=TIMEOUT_S) as http:
            made = await http.post(
                "/v1/workspaces/far/sandboxes", json={"id": "web", "generation": "1"}
            )
            assert made.json()["pool"] == "far"
            events = (await http.get("/v1/events", params={"workspace": "far"})).json()["events"]
            assert "web" in {event["sandbox"] for event in events}
            assert (await http.get("/v1/workspaces/nowhere/sandboxes")).status_code == 403

        await there.revise("web", workspace="far", policy=b"far away")
        async with Verifier.connect(cell.config, cells=CELLS, timeout=TIMEOUT_S) as verifier:
            await until(lambda: verifier.policy("web", workspace="far") == b"far away")

        await cell.cli("workspace", "delete", "far")
        async with Operator.connect(third, timeout=TIMEOUT_S) as operator:
            states = {each.id: each.state for each in (await operator.describe()).workspaces}
        assert states["far"] == "workspace_deleted"
        refusal = await cell.cli("serve", "--cell", "d", code=2)
        assert "d is not under [cells]" in refusal["message"]
