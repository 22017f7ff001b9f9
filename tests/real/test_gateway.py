"""Labels, selectors, attribution and routers, on real servers."""

import asyncio
import json
import signal
import sys
from pathlib import Path

import httpx
import pytest
import tomli_w

from coordinator import Refused, Subscriber
from coordinator.config import read_toml
from coordinator.dev.local.processes import free_port, python
from coordinator.tasks import background
from tests.real.conftest import coordinator, until

ROUTER = Path(__file__).parents[2] / "examples" / "router.py"


def without_keys(cell):
    values, path = read_toml(cell.path), cell.directory / "public.toml"
    del values["keys"]
    path.write_text(tomli_w.dumps(values))
    return path


async def test_one_command_changes_every_match_and_can_be_run_again(deploy, tmp_path):
    async with deploy() as cell:
        await cell.add_replica("a")
        admit, policy = cell.authority.admit, tmp_path / "policy.yaml"
        teams = {f"s{n}": "b" if n % 4 == 0 else "a" for n in range(400)}
        await asyncio.gather(
            *(admit(s, policy=b"old", labels={"team": t}) for s, t in teams.items())
        )
        await cell.declare(workspaces={"default": {"quota": {"commands_per_second": 200}}})
        policy.write_bytes(b"new")
        await cell.authority.revise("s1", policy=b"new")  # as if an earlier run was cut short
        revise = "sandbox", "revise", "--selector", "team=a", "--policy", policy

        async def revisions():
            listed = await cell.cli("sandbox", "list")
            return {(row["labels"]["team"], row["policy_revision"]) for row in listed}

        assert len(await cell.cli(*revise, "--dry-run")) == 300
        assert await revisions() == {("a", 1), ("a", 2), ("b", 1)}
        assert len(await cell.cli(*revise, "--wait", "--timeout", "60")) == 300
        assert await revisions() == {("a", 2), ("b", 1)}
        for verb, phase in (("suspend", "suspended"), ("revoke", "stopped"), ("delete", "deleted")):
            changed = await cell.cli("sandbox", verb, "-l", "team!=a", "--wait", "--timeout", "60")
            assert [row["phase"] for row in changed] == [phase] * 100
        assert await cell.cli("sandbox", "delete", "-l", "team!=a") == []
        assert len(await cell.cli("sandbox", "list", "-l", "team")) == 300
        assert await cell.cli("sandbox", "delete", "-l", "other", "-l", "team") == []
        for mistake in (["-l", ""], [], ["s1", "-l", "team=a"], ["-l", "team", "--unseen"]):
            await cell.cli("sandbox", "delete", *mistake, code=2)


async def test_a_policy_that_no_owner_confirms_reaches_only_a_few(deploy):
    async with deploy() as cell:
        await asyncio.gather(*(cell.authority.admit(f"s{n}", labels={"a": ""}) for n in range(300)))
        await cell.cli("sandbox", "revise", "-l", "a", "--wait", "--timeout", "3", code=1)
        assert sum(s.policy_revision == 2 for s in await cell.authority.sandboxes()) == 256


async def test_the_audit_says_who_asked_why_and_what_changed(deploy, tmp_path):
    async with deploy() as cell:
        url, first = await cell.start_api(), b"version: 1\nhost: a\xff\n"
        await cell.authority.admit("box", policy=first, labels={"team": "a"}, actor="gateway")
        (file := tmp_path / "policy.yaml").write_bytes(b"version: 1\nhost: b\n")
        why = "--actor", "on call", "--reason", "=ticket 7"
        await cell.cli("sandbox", "revise", "box", "--policy", file, "--remove-label", "team", *why)
        await cell.cli("sandbox", "suspend", "box", "--reason", "a\nb", code=2)
        headers, box = (
            {"Authorization": f"Bearer {cell.token()}"},
            "/v1/workspaces/default/sandboxes",
        )
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=60) as http:
            await http.post(f"{box}/box/revise", json={"labels": {"x": "y"}, "actor": "portal"})
            moved = await http.post(f"{box}/box/resume", json={"runtime_address": "pod:1"})
            assert moved.json()["runtime_address"] == "pod:1"
            for selector, count in (("x=y", 1), ("x=z", 0)):
                page = await http.get(box, params={"selector": selector})
                assert len(page.json()["sandboxes"]) == count
            assert (await http.get(box, params={"selector": ""})).status_code in (400, 422)
            assert (await http.get(f"{box}/box/policy")).json()["policy"] == file.read_text()
            guarded = await http.request("DELETE", f"{box}/box", json={"selector": "x=z"})
            assert guarded.json()["error"] == "not_selected"
            for query in ("selector=x%3Dz", "selecter=x", "selector=z&selector=x"):
                assert (await http.delete(f"{box}/box?{query}")).status_code in (400, 409, 422)
            events = (await http.get("/v1/events")).json()["events"]
            assert {"gateway", "on call", "portal"} <= {event["actor"] for event in events}

        history = await cell.cli("audit", "history", "box", "--diff")
        [admitted] = [entry for entry in history if entry["kind"] == "sandbox_admitted"]
        revised = next(entry for entry in history if entry["kind"] == "sandbox_revised")
        assert (revised["actor"], revised["actor_reason"]) == ("on call", "=ticket 7")
        assert {"-label team=a", "-host: a\\xff", "+host: b"} <= set(revised["detail"]["diff"])
        text = coordinator("audit", "history", "box", "--diff", config=cell.path).stdout
        assert 'actor "on call"; reason "=ticket 7"\n    -label team=a\n' in text
        assert coordinator("sandbox", "policy", "box", config=cell.path).stdout == file.read_text()
        then = await cell.cli("sandbox", "policy", "box", "--at", admitted["seq"])
        assert then["policy"] == first.decode(errors="replace")

        await cell.cli("workspace", "delete", "default", "--reason", "the contract ended")
        [ended] = await cell.cli("audit", "events", "--kind", "workspace_ended")
        assert ended["actor_reason"] == "the contract ended"


async def test_a_cursor_outlives_its_subscriber_which_needs_no_key(deploy):
    async with deploy() as cell:
        public = without_keys(cell)
        for name in ("one", "two"):
            await cell.authority.admit(name)
            await cell.authority.suspend(name)
        async with Subscriber.connect(public, timeout=60) as subscriber:
            first = await anext(subscriber.watch())
            assert first == await subscriber.lookup("one") == await cell.authority.inspect("one")
            for wrong, reason in (
                ({"workspace": "x"}, "unknown_name"),
                ({"after": 10**9}, "cursor"),
            ):
                with pytest.raises(Refused, match=reason):
                    await anext(subscriber.watch(**wrong))
        watch = "sandbox", "watch", "--json", "--after", str(first.version), "--config", str(public)
        process, child = cell.spawn("watch", python("coordinator", *watch, "--timeout", "60"))
        await until(lambda: '"two"' in process.output())
        await cell.authority.delete("one")
        await until(lambda: '"deleted"' in process.output())
        process.send(signal.SIGINT)
        assert await asyncio.to_thread(child.wait) == 0
        seen = [json.loads(line) for line in process.output().splitlines() if line[0] == "{"]
        assert [(s["id"], s["phase"]) for s in seen] == [("two", "suspended"), ("one", "deleted")]
        refused = await cell.cli("sandbox", "watch", "--workspace", "defualt", code=1)
        assert "no workspace defualt" in refused["message"]


async def test_the_example_router_follows_a_failover_and_a_loss_of_redis(deploy):
    async with deploy() as cell, httpx.AsyncClient(trust_env=False) as http:
        port, answers = free_port(), [None]
        variable = f"COORDINATOR_CONFIG={without_keys(cell)}"
        cell.spawn("router", ["env", variable, sys.executable, str(ROUTER), str(port)])

        async def ask_all_the_time():
            while True:
                try:
                    answer = (await http.get(f"http://127.0.0.1:{port}/box")).headers.get(
                        "location"
                    )
                except httpx.TransportError:
                    answer = None
                if answer not in (None, answers[-1]):
                    answers.append(answer)
                await asyncio.sleep(0.01)

        async def routed_to(name):
            await until(lambda: answers[-1] == f"http://{name}.test:1/box")

        async with background(ask_all_the_time()):
            first, _ = await cell.start_replica("a", "--address", "a.test:1")
            await cell.authority.admit("box")
            await routed_to("a")
            second, _ = await cell.start_replica("b", "--address", "b.test:1")
            first.send(signal.SIGKILL)
            await routed_to("b")
            await cell.start_replica("c", "--address", "c.test:1")
            await cell.connection.projection.client.flushall()
            with cell.paused(*cell.stack.running("redis")):
                second.send(signal.SIGTERM)
                await routed_to("c")
        assert answers[1:] == [f"http://{name}.test:1/box" for name in "abc"]
