"""The proxy's real processes: a runtime that moves, and statuses that say what is wrong."""

import asyncio
import json
import signal
import socket
import subprocess

import pytest
import yaml

from coordinator import SigningKey
from coordinator.dev.demo.proxy.agent import Agent
from coordinator.dev.demo.proxy.deployment import SANDBOX
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST, free_port, terminate
from coordinator.dev.local.stack import Stack
from tests.real.conftest import coordinator, coordinator_json, until
from tests.real.proxied import error_of, one_sandbox

BOX = SANDBOX, "--workspace", "acme"
WAIT = "--wait", "--timeout", "60"


async def says(proxy, words):
    async def look():
        status = await proxy.authority.lookup(SANDBOX, workspace="acme")
        return status if words in (status.message or "") else None

    return await until(look)


async def test_a_sandbox_wakes_at_another_address_with_another_key(proxied):
    async with proxied() as proxy:
        old = await one_sandbox(proxy, proxy.policy("GET /**"), "--hold", "0")
        cli, url = proxy.cell.cli, f"{proxy.upstream.url}/x"
        old_key = (await cli("key", "show", proxy.folder / "acme.pem"))["key"]
        await cli("sandbox", "suspend", *BOX, *WAIT)

        key, address = str(proxy.new_key("moved")), f"{HOST}:{free_port()}"
        await cli("sandbox", "resume", *BOX, "--runtime-key", key)
        await says(proxy, "does not hold the sandbox's runtime key")  # the old one still answers
        new = Agent("acme", free_port(), old.bundle)
        where = "--listen", address, "--proxy", str(new.proxy_port)
        proxy.start("moved", "runtime", *BOX, "--key", "moved.pem", *where)
        status = await cli("sandbox", "resume", *BOX, "--runtime-address", address, *WAIT)
        assert (status["generation"], status["message"]) == ("1", None)
        await proxy.wait_for_log("moved", "thawed at epoch")
        assert (await new.call("GET", url))[0] == 200
        assert (await old.call("GET", url))[0] == 503
        refused = await cli("sandbox", "resume", *BOX, "--runtime-key", old_key, code=1)
        assert refused["error"] == "key_retired"

        restart = "sandbox", "restart", *BOX, "--runtime-key", key
        warned = await asyncio.to_thread(coordinator, *restart, config=proxy.config)
        assert "which a running runtime refuses" in warned.stderr
        await says(proxy, "this runtime was started as generation 1")


async def test_each_bad_policy_fails_the_wait_with_its_cause(proxied, tmp_path):
    async with proxied() as proxy:
        good, file = proxy.policy("GET /**"), tmp_path / "policy.yaml"
        agent, url = await one_sandbox(proxy, good, "--hold", "0"), f"{proxy.upstream.url}/x"
        with_binaries = yaml.safe_load(good)
        with_binaries["network_policies"]["api"]["binaries"] = [{"path": "/usr/bin/curl"}]
        revise = "sandbox", "revise", *BOX, "--policy", file, *WAIT
        for document, cause in (
            (b"{not: [yaml", "the policy is invalid"),
            (b"", "empty"),
            (good.replace(b"network_policies", b"network_polices"), "network_polices"),
            (good + b"network_middlewares: {m: 1}", "middleware"),
            (yaml.safe_dump(with_binaries).encode(), "binaries"),
        ):
            file.write_bytes(document)
            failed = await proxy.cell.cli(*revise, code=1)
            assert (failed["error"], cause in failed["message"]) == ("policy_rejected", True), (
                failed
            )
            assert (await agent.call("GET", url))[0] == 503
        file.write_bytes(good)
        await proxy.cell.cli(*revise)
        await proxy.serving("acme")
        assert (await agent.call("GET", url))[0] == 200


@pytest.mark.long
async def test_a_status_names_a_lost_credential_service_and_a_dead_runtime(proxied):
    async with proxied() as proxy:
        await one_sandbox(proxy, proxy.policy("GET /**"), "--silence", "3")
        proxy.processes.kill("credentials")
        await says(proxy, "the credential service does not answer")
        proxy.processes.start("credentials")
        await proxy.authority.wait_for(SANDBOX, workspace="acme")
        proxy.processes["acme"].send(signal.SIGSTOP)
        assert (await says(proxy, "has not answered 3 pings")).phase != "active"
        proxy.processes.kill("acme")
        assert (await says(proxy, "the connection was refused")).phase != "active"
        with socket.create_server((HOST, 0)) as silent:
            address = f"{HOST}:{silent.getsockname()[1]}"
            await proxy.authority.resume(SANDBOX, workspace="acme", runtime_address=address)
            await says(proxy, f"{address}: it does not answer")


async def test_a_secret_follows_a_label(proxied):
    async with proxied() as proxy:
        endpoints = [{"host": NAME, "port": proxy.upstream.port}]
        bound = {"workspace": "acme", "key": "API_TOKEN", "file": "secrets/acme"}
        proxy.provide({"acme": {**bound, "labels": {"team": "a"}, "endpoints": endpoints}})
        agent = await one_sandbox(proxy, proxy.policy("GET /**"))
        unavailable = 500, "credential_unavailable"
        for team, expected in (("b", unavailable), ("a", (200, None)), (None, unavailable)):
            await proxy.authority.revise(SANDBOX, workspace="acme", labels={"team": team})
            await proxy.authority.wait_for(SANDBOX, workspace="acme")
            assert error_of(await agent.call("GET", f"{proxy.upstream.url}/x")) == expected


@pytest.mark.long
def test_three_commands_and_a_policy_govern_a_sandbox(tmp_path):
    folder, policy = tmp_path / "my stack", tmp_path / "policy.yaml"
    endpoint = {"host": "api.example.com", "port": 443, "protocol": "rest", "access": "read-only"}
    policy.write_text(
        json.dumps({"version": 1, "network_policies": {"a": {"endpoints": [endpoint]}}})
    )
    govern = "local", "sandbox", "box", "--dir", folder, "--policy", policy
    try:
        roles = [
            p["role"]
            for p in coordinator_json("local", "up", "--dir", folder, "--proxy", "--lease", "6")[
                "processes"
            ]
        ]
        assert roles == ["credentials", "kafka", "redis", *["supervisor"] * 2, "usage", "worker"]
        with (folder / "proxy" / "supervisor.yaml").open("a") as settings:
            settings.write("aliases: {api.example.com: 127.0.0.1}\n")  # so no name is looked up
        terminate(Stack(folder).running("supervisor"), 0)
        coordinator_json("local", "up", "--dir", folder)
        started = coordinator_json(*govern)
        assert not started["sandbox"]["receipts_waived"]
        curl = "curl", "-qs", "--proxy", started["proxy"], "--cacert", started["ca"], "-X", "DELETE"
        denied = subprocess.run([*curl, "https://api.example.com/items"], capture_output=True)
        assert json.loads(denied.stdout)["error"] == "policy_denied"
        again = coordinator_json(*govern)
        for each in (started, again):  # the owner reports these in its own time
            for name in ("version", "idle_since_ms"):
                each["sandbox"].pop(name, None)
        assert again == started
        elsewhere = "--runtime-key", str(SigningKey.generate().public)
        coordinator_json("sandbox", "resume", "box", *elsewhere, config=Stack(folder).config)
        assert coordinator_json(*govern)["sandbox"]["phase"] == "active"
        assert len(Stack(folder).running("runtime")) == 1
        policy.write_text("network_polices: {}")
        assert coordinator_json(*govern, code=1)["error"] == "policy_rejected"
    finally:
        Stack(folder).down(0)
