"""What an agent sees of a drain, a crash, a revision and sleep, with the real commands."""

import asyncio
import signal
import ssl
from contextlib import suppress

import httpx
import psutil
import pytest
from aiohttp import web

from coordinator import PublicKey, Refused, SigningKey
from coordinator.dev.demo.proxy.agent import AUTHORIZATION
from coordinator.dev.demo.proxy.deployment import SANDBOX
from coordinator.dev.local.processes import HOST, free_port
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.identity import TlsIdentity
from coordinator.proxy.wire.streams import MessageStream
from coordinator.replay.log_reader import replay
from tests.real.conftest import until
from tests.real.proxied import one_sandbox

BOX = SANDBOX, "--workspace", "acme"


def held_until(finish):
    async def answer(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"first,")
        await finish.wait()
        with suppress(ConnectionError):
            await response.write(b"last")
        return response

    return web.route("*", "/held", answer)


def status_when(proxy, condition):
    async def look():
        status = await proxy.authority.lookup(SANDBOX, workspace="acme")
        return condition(status) and status

    return until(look)


async def test_a_revision_a_drain_and_a_crash_fail_no_request(proxied):
    finish = asyncio.Event()
    async with proxied(held_until(finish)) as proxy:
        url, cell = proxy.upstream.url, proxy.cell
        agent = await one_sandbox(proxy, proxy.policy("* /**"))
        proxy.start_supervisor("beta")
        await proxy.wait_for_log("beta", "joined pool")
        trust = [ssl.create_default_context(cafile=agent.bundle) for _ in range(2)]
        usual = {"proxy": agent.proxy, "headers": AUTHORIZATION, "timeout": 60, "trust_env": False}
        async with (
            httpx.AsyncClient(verify=trust[0], **usual) as http1,
            httpx.AsyncClient(verify=trust[1], http2=True, **usual) as http2,
            http1.stream("POST", f"{url}/held") as first,
            http2.stream("POST", f"{url}/held") as second,
        ):
            wider = proxy.policy("* /**", also=[{"host": "other.test", "port": 443}])
            await proxy.authority.revise(SANDBOX, workspace="acme", policy=wider)
            assert (await http2.post(f"{url}/revised")).http_version == "HTTP/2"

            proxy.processes["alpha"].send(signal.SIGTERM)
            await status_when(proxy, lambda status: status.reason == "drained")

            async def told_to_close():
                return (await http1.post(f"{url}/moving")).headers.get("connection") == "close"

            await until(told_to_close)
            finish.set()
            assert [await each.aread() for each in (first, second)] == [b"first,last"] * 2
            served = len(proxy.upstream.seen)
            while (await status_when(proxy, bool)).epoch == 1 or served == len(proxy.upstream.seen):
                answers = [await client.post(f"{url}/meanwhile") for client in (http1, http2)]
                assert [answer.status_code for answer in answers] == [200, 200]
            assert await asyncio.to_thread(proxy.processes.children["alpha"].wait, 60) == 0

        moved = await proxy.serving("acme", 1)
        [child] = psutil.Process(proxy.processes["beta"].pid).children()
        child.kill()
        assert (await agent.call("POST", f"{url}/after"))[0] == 200
        assert (await proxy.serving("acme", moved.epoch)).owner == "beta"
        [dead] = [each for each in await proxy.operator.replicas() if each.id == moved.owner_id]
        assert (dead.state, (await cell.cli("audit", "verify"))["ok"]) == ("dead", True)


async def test_a_connection_is_held_for_a_while_and_what_is_refused_is_logged(proxied):
    async with proxied() as proxy:
        url, seen = proxy.upstream.url, proxy.upstream.seen
        plain = f"http://api.test:{proxy.upstream.plain_port}"
        policy = proxy.policy(
            "GET /**", also=[{"host": "api.test", "port": proxy.upstream.plain_port}]
        )
        agent = await proxy.start_sandbox("acme", policy, "--hold", "1")
        assert [status for status, _ in await asyncio.gather(*map(agent.curl, [url] * 3))] == [
            503
        ] * 3
        patient = await proxy.start_sandbox("globex", policy, "--hold", "60")
        assert (await patient.curl("--max-time", "0.2", f"{plain}/abandoned"))[0] == 0
        held = asyncio.create_task(patient.curl(f"{plain}/held"))
        proxy.start_supervisor("alpha")
        assert ((await held)[0], [each["target"] for each in seen]) == (200, ["/held"])

        def refusals():
            found = [each for each in proxy.decisions() if each.get("status_code") == "no_owner"]
            return {each["metadata"]["tenant_uid"]: each["count"] for each in found}

        await until(lambda: refusals().get("acme") == 3)
        await proxy.authority.revoke(SANDBOX, workspace="globex")
        await proxy.wait_for_log("globex", "frozen")
        assert (await patient.curl(url))[0] == 503  # at once, or curl would time out first


async def test_an_idle_sandbox_sleeps_and_requests_to_its_port_wake_it_once(proxied):
    finish = asyncio.Event()
    async with proxied(held_until(finish)) as proxy:
        cell, port, seen, closed = (
            proxy.cell,
            proxy.upstream.plain_port,
            proxy.upstream.seen,
            free_port(),
        )
        await cell.declare(
            authorities={"default": {"http": True}},
            workspaces={"acme": {"suspend_after_idle": "1s"}},
        )
        proxy.start_supervisor("alpha", "--listen", str(listen := free_port()))
        api = await cell.start_api()
        exposed = "--expose", str(port), "--expose", str(closed)
        await proxy.start_sandbox("acme", proxy.policy("GET /**"), *exposed)
        box = f"{api}/v1/workspaces/acme/sandboxes/{SANDBOX}"
        bearer = {"Authorization": f"Bearer {cell.token()}"}
        async with httpx.AsyncClient(headers=bearer, timeout=60, trust_env=False) as http:
            since = (await status_when(proxy, lambda status: status.suspend_advised)).idle_since_ms
            events = (await http.get(f"{api}/v1/events", params={"workspace": "acme"})).json()
            assert "suspend_advised" in [event["kind"] for event in events["events"]]
            async with http.stream("GET", f"{box}/ports/{port}/held") as held:
                with pytest.raises(Refused, match="not_idle"):
                    await proxy.authority.suspend(SANDBOX, workspace="acme", if_idle_since=since)
                finish.set()
                assert await held.aread() == b"first,last"
            assert held.headers["content-security-policy"].startswith("sandbox")

            idle = await status_when(
                proxy, lambda s: s.suspend_advised and s.idle_since_ms != since
            )
            slept = await http.post(f"{box}/suspend", json={"if_idle_since": idle.idle_since_ms})
            assert slept.json()["phase"] == "suspended"
            posts = (http.post(f"{box}/ports/{port}/a%2Fb?n={n}", content="x") for n in range(20))
            assert {answer.status_code for answer in await asyncio.gather(*posts)} == {200}
            assert sorted(each["target"] for each in seen) == sorted(
                f"/a%2Fb?n={n}" for n in range(20)
            )
            assert not any("authorization" in each["headers"] for each in seen)
            events = (await http.get(f"{api}/v1/events", params={"workspace": "acme"})).json()
            assert [event["kind"] for event in events["events"]].count("sandbox_resumed") == 1

            finish.clear()
            async with http.stream("POST", f"{box}/ports/{port}/held") as held:
                before = await proxy.authority.suspend(SANDBOX, workspace="acme")
                await proxy.serving("acme", before.epoch)
                psutil.Process(proxy.processes["alpha"].pid).children()[0].kill()
                finish.set()
                assert await held.aread() == b"first,last"

            finish.clear()
            brief = {"Authorization": f"Bearer {cell.token(life_s=3)}"}
            with pytest.raises(httpx.RemoteProtocolError):
                await http.get(f"{box}/ports/{port}/held", headers=brief)

            operator = {"Authorization": f"Bearer {cell.token('operator')}"}
            refused = [
                await http.get(f"{box}/ports/{port}/", headers=operator),
                await http.get(f"{box}/ports/{port}/", headers={"Authorization": ""}),
                await http.get(f"{box}/ports/{proxy.upstream.port}/"),
                await http.get(f"{box}/ports/{closed}/"),
                await http.get(f"{box}2/ports/{port}/"),
            ]
            assert [(each.status_code, each.json()["error"]) for each in refused] == [
                (403, "out_of_scope"),
                (401, "unauthenticated"),
                (403, "port_not_exposed"),
                (502, "no_route"),
                (404, "unknown_sandbox"),
            ]

        status = await status_when(proxy, lambda status: status.idle_since_ms)
        owner = (await replay(cell.connection)).state.replicas[status.owner_id]
        stranger = TlsIdentity(SigningKey.generate())
        with await stranger.dial(Destination(HOST, listen), PublicKey(owner.key)) as stream:
            wanted = m.Connect(workspace="acme", sandbox=SANDBOX, epoch=status.epoch, port=port)
            await (messages := MessageStream(stream)).send(wanted)
            assert "may not act for this workspace" in (await messages.receive()).detail
        assert (await cell.cli("sandbox", "suspend", *BOX, "--if-idle"))["phase"] == "suspended"
        assert len(seen) == 20
