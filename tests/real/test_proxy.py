"""The proxy's real processes, with curl and httpx, against an upstream on loopback."""

import asyncio
import hashlib
import json
import os
import signal
import ssl
import time
from contextlib import suppress
from datetime import timedelta

import jsonschema
import jwt
import psutil
import pytest
from aiohttp import web
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from coordinator import Phase, Replica, SigningKey
from coordinator.dev.demo.proxy.agent import AUTHORIZATION, PLACEHOLDER
from coordinator.dev.demo.proxy.deployment import POOL, SANDBOX
from coordinator.dev.demo.proxy.steps import STEPS
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST, free_port
from coordinator.proxy import certificates
from coordinator.proxy.credentials import roots
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.service_client import ServiceClient
from coordinator.proxy.supervisor.settings import ServiceAddress
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import Channel
from coordinator.proxy.wire.identity import TlsIdentity
from coordinator.proxy.wire.streams import MessageStream
from coordinator.tasks import background
from tests.real.conftest import coordinator, coordinator_json, until
from tests.real.proxied import client_of, error_of, one_sandbox, tunnel

MIB = 1024 * 1024


@pytest.mark.long
def test_the_demo_passes_every_step():
    printed = coordinator_json("demo", "--proxy")
    assert [(scene["name"], scene["ok"]) for scene in printed["scenes"]] == [
        (s, True) for s in STEPS
    ]


async def test_what_is_authorized_is_what_is_forwarded_and_recorded(proxied):
    async with proxied() as proxy:
        url, port, seen = proxy.upstream.url, proxy.upstream.port, proxy.upstream.seen
        kafka = Destination.parse(proxy.cell.config.kafka.bootstrap).port
        redis = int(proxy.cell.stack.address("redis").rpartition(":")[2])
        audited = {"host": NAME, "port": proxy.upstream.plain_port, "protocol": "rest"}
        audited |= {"access": "read-only", "enforcement": "audit"}
        also = [audited, {"host": "impostor.test", "port": port}]
        also += [{"host": NAME, "ports": [kafka, redis]}]
        policy = proxy.policy("* /open/**", also=also)
        agent = await one_sandbox(proxy, policy, aliases={NAME: HOST, "impostor.test": HOST})

        unusual = f"{url}/open//%61;v=1/?key=%7e"
        status, echoed = await agent.call("GET", unusual, "--path-as-is", "-H", "Upgrade: h2c")
        assert (status, echoed["target"]) == (200, "/open//%61;v=1/?key=%7e")
        assert seen[-1]["headers"]["authorization"] == f"Bearer {proxy.secrets['acme']}"
        assert proxy.secrets["acme"] not in json.dumps(echoed)
        assert "upgrade" not in echoed["headers"]
        plain = f"http://{NAME}:{proxy.upstream.plain_port}/"
        assert (await agent.curl("-X", "POST", "-U", "a:b", plain))[0] == 200
        assert "proxy-authorization" not in seen[-1]["headers"]

        refused = {
            (403, "policy_denied"): [
                (f"{url}/closed",),
                (f"{url}/open/a", "-H", "X-HTTP-Method-Override: DELETE"),
                ("http://elsewhere.test/",),
            ],
            (403, "request_authority_mismatch"): [
                (f"{url}/open/a", "-H", f"Host: impostor.test:{port}"),
                (f"{url}/open/a", "--request-target", f"https://impostor.test:{port}/open/a"),
            ],
            (403, "credential_endpoint_mismatch"): [
                (plain,),
                (f"{url}/open/{PLACEHOLDER}",),
                (f"http://{NAME}:{port}/open/a",),
                (f"https://impostor.test:{port}/",),
                (f"{url}/open/a", "-X", "TRACE"),
            ],
            (403, "ssrf_denied"): [(f"http://{NAME}:{kafka}/",), (f"http://{NAME}:{redis}/",)],
            (500, "credential_unavailable"): [(f"{url}/open/a", "-H", f"Key: {PLACEHOLDER}_2")],
            (400, "malformed_request"): [
                (f"{url}/open/%00",),
                (f"{url}/open/../closed", "--path-as-is"),
                (
                    f"{url}/open/a",
                    "--http1.1",
                    "-H",
                    "Content-Length: 0",
                    "-H",
                    "Transfer-Encoding: chunked",
                ),
                (f"{url}/open/a", "--http1.1", "-H", "Long: " + "x" * 100_000),
            ],
        }
        for expected, calls in refused.items():
            assert [error_of(await agent.call("GET", *c)) for c in calls] == [expected] * len(calls)
        status, printed = await agent.curl(f"https://impostor.test:{port}/")
        assert (status, "mismatch" in printed) == (502, True)
        with pytest.raises(ssl.SSLError, match="UNRECOGNIZED_NAME"):
            async with tunnel(agent, f"{NAME}:{port}", sni="impostor.test"):
                pass
        assert len(seen) == 2

        # The upstream may have stored the secret, so it is still masked after a revision.
        await proxy.authority.revise(SANDBOX, workspace="acme", auth_epoch=1)
        await proxy.serving("acme")
        status, printed = await agent.curl(
            "-H", f"Stored: {proxy.secrets['acme']}", f"{url}/open/a"
        )
        assert (status, proxy.secrets["acme"] in printed) == (200, False)

        await agent.call("GET", f"{url}/the-last")
        await until(lambda: "the-last" in json.dumps(proxy.decisions()))
        decisions, schemas = (
            proxy.decisions(),
            OcsfJsonSchemaEmbedded(get_ocsf_schema(version="1.8.0")),
        )
        for number, name in ((4001, "network_activity"), (4002, "http_activity")):
            validator = jsonschema.Draft202012Validator(
                schemas.get_class_schema(name, ["security_control"])
            )
            for decision in (each for each in decisions if each["class_uid"] == number):
                validator.validate(decision)
        codes = [decision.get("status_code") for decision in decisions]
        assert set(codes) == {None, "audit", "upstream_failed", *(code for _, code in refused)}
        assert codes.count("request_authority_mismatch") == 3
        assert proxy.secrets["acme"] not in json.dumps(decisions)


async def test_bodies_stream_with_backpressure_and_nothing_is_sent_twice(proxied):
    written, attempts, stalled = [0], [], asyncio.Event()

    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        with suppress(ConnectionError):
            while written[0] < 256 * MIB:
                writing = asyncio.ensure_future(response.write(bytes(MIB // 16)))
                if not (await asyncio.wait([writing], timeout=1))[0]:
                    stalled.set()
                await writing
                written[0] += MIB // 16
        stalled.set()
        return response

    async def drop(request):
        attempts.append(request.method)
        request.transport.abort()
        return web.Response()

    async def websocket(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str((await socket.receive_str()).upper())
        return socket

    async def speaks_first(reader, writer):
        writer.write(b"220 hello\r\n")
        writer.write((await reader.read())[::-1])
        writer.close()

    routes = web.get("/endless", endless), web.route("*", "/drop", drop), web.get("/ws", websocket)
    other = await asyncio.start_server(speaks_first, HOST, raw_port := free_port())
    async with other, proxied(*routes) as proxy:
        url, port = proxy.upstream.url, proxy.upstream.port
        also = [{"host": NAME, "ports": [port, raw_port]}]
        agent = await one_sandbox(proxy, proxy.policy(also=also))
        async with client_of(agent) as client:
            body = os.urandom(5 * MIB)

            async def pieces():
                for start in range(0, len(body), 100_000):
                    yield body[start : start + 100_000]

            for content in (body, pieces()):
                echoed = (await client.put(f"{url}/up", content=content)).json()
                assert echoed["sha256"] == hashlib.sha256(body).hexdigest()
            assert (await client.head(f"{url}/up")).status_code == 200
            assert len({each["connection"] for each in proxy.upstream.seen}) == 1

            async with client.stream("GET", f"{url}/endless") as unread:
                await stalled.wait()
                assert written[0] < 64 * MIB  # what the kernel's buffers hold, on three hops
                assert (await client.get(f"{url}/meanwhile")).status_code == 200
                received, then = 0, written[0]
                async for chunk in unread.aiter_raw():
                    if (received := received + len(chunk)) > then + MIB:
                        break

            for method in ("GET", "POST"):
                await client.get(f"{url}/warm")
                answer = await client.request(method, f"{url}/drop")
                assert (answer.status_code, answer.json()["error"]) == (502, "upstream_failed")
            assert attempts == ["GET", "POST"]

        waiting = "-H", "Expect: 100-continue", "--expect100-timeout", "60", "-d", "abc"
        for options in (waiting, ("--http1.0", "-d", "abc")):
            _, echoed = await agent.call("POST", f"{url}/up", *options)
            assert echoed["sha256"] == hashlib.sha256(b"abc").hexdigest()
        async with (
            agent.python() as python,
            python.ws_connect(f"{url}/ws", proxy=agent.proxy) as socket,
        ):
            await socket.send_str("hello")
            assert await socket.receive_str() == "HELLO"
        reader, writer = await asyncio.open_connection(HOST, agent.proxy_port)
        writer.write(f"GET {url}/half-closed HTTP/1.1\r\nHost: {NAME}:{port}\r\n\r\n".encode())
        writer.write_eof()  # as BusyBox's wget does
        assert b'"target": "/half-closed"' in await reader.read()
        writer.close()
        async with tunnel(agent, f"{NAME}:{raw_port}") as (reader, writer):
            assert await reader.readline() == b"220 hello\r\n"
            writer.write(b"abc")
            writer.write_eof()
            assert await reader.read() == b"cba"

        skipping = proxy.policy(also=[{"host": NAME, "port": port, "tls": "skip"}])
        await proxy.authority.revise(SANDBOX, workspace="acme", policy=skipping)
        await proxy.serving("acme")
        _, echoed = await agent.call("GET", url, "--cacert", str(proxy.folder / "upstream.pem"))
        assert echoed["headers"]["authorization"] == AUTHORIZATION["Authorization"]


@pytest.mark.long
async def test_limits_hold_one_sandbox_and_not_its_neighbour(proxied):
    async with proxied() as proxy:
        url, policy = proxy.upstream.url, proxy.policy("* /**")
        limits = {"connections": 2, "bytes_per_second": MIB // 4, "requests_per_second": 20}
        agent = await one_sandbox(proxy, policy, limits={"sandbox": limits})
        neighbour = await proxy.start_sandbox("globex", policy)
        await proxy.serving("globex")
        async with agent.following(f"{url}/events"), agent.following(f"{url}/events"):
            assert (await agent.call("GET", url))[0] == 429
            assert (await neighbour.call("GET", url))[0] == 200

        async def let_in():
            return (await agent.call("GET", url))[0] == 200

        await until(let_in)
        async with client_of(agent) as client:
            # A rate is a floor under the time, which no slow machine can break.
            for content, calls in ((bytes(MIB // 2), 1), (b"", 40)):
                began = time.monotonic()
                statuses = {
                    (await client.put(url, content=content)).status_code for _ in range(calls)
                }
                assert (statuses, time.monotonic() - began > 0.9) == ({200}, True)


async def test_a_token_is_exchanged_only_for_the_sandboxs_own_svid_and_roots_rotate(proxied):
    issuer, forms = certificates.new_key(), []

    def svid(workspace="acme", key=issuer, life_s=300, audience="sts"):
        claims = {"sub": f"spiffe://test/{workspace}/{SANDBOX}", "aud": [audience]}
        return jwt.encode(claims | {"exp": time.time() + life_s}, key, "ES256", {"kid": "one"})

    async def token(request):
        forms.append(dict(await request.post()))
        return web.json_response({"access_token": f"exchanged-{len(forms)}", "expires_in": 0.001})

    async with proxied(web.post("/token", token)) as proxy:
        url, file = proxy.upstream.url, proxy.folder / "svid"
        jwk = jwt.algorithms.ECAlgorithm.to_jwk(issuer.public_key(), as_dict=True)
        bundle = {"keys": [jwk | {"kid": "one", "use": "jwt-svid"}]}
        (proxy.folder / "bundle.json").write_text(json.dumps(bundle))
        at = {"url": f"http://{HOST}:{proxy.upstream.plain_port}/token", "audience": "api"}
        bound = [{"host": NAME, "port": proxy.upstream.port, "path": "/v1/**"}]
        provider = {"workspace": "acme", "sandboxes": [SANDBOX], "key": "API_TOKEN"}
        spiffe = {"trust_bundle": "bundle.json", "id": "spiffe://test/{workspace}/{sandbox}"}
        proxy.provide(
            {"acme": provider | {"endpoints": bound, "exchange": at}},
            spiffe=spiffe | {"audience": "sts"},
        )
        file.write_text(own := svid())
        agent = await one_sandbox(proxy, proxy.policy("GET /**"), "--svid", str(file))

        await agent.call("GET", f"{url}/v1/a")
        assert proxy.upstream.seen[-1]["headers"]["authorization"] == "Bearer exchanged-1"
        assert (forms[0]["subject_token"], forms[0]["audience"]) == (own, "api")
        assert forms[0]["grant_type"] == "urn:ietf:params:oauth:grant-type:token-exchange"
        assert error_of(await agent.call("GET", f"{url}/v2")) == (
            403,
            "credential_endpoint_mismatch",
        )

        for bad, why in (
            (svid("globex"), "InvalidSubjectError"),
            (svid(key=certificates.new_key()), "InvalidSignatureError"),
            (svid(life_s=-300), "ExpiredSignatureError"),
            (svid(audience="other"), "InvalidAudienceError"),
        ):
            file.write_text(bad)

            async def refused(why=why):
                return why in (await agent.call("GET", f"{url}/v1/a"))[1].get("detail", "")

            await until(refused)
        assert {form["subject_token"] for form in forms} == {own}
        assert not any(own in proxy.log(name) for name in proxy.processes)

        proxy.provide()
        (proxy.folder / "secrets" / "acme").write_text("two\r\nInjected: lines")
        assert error_of(await agent.call("GET", url)) == (500, "credential_unavailable")

        (old := proxy.folder / "old.pem").write_bytes(agent.bundle.read_bytes())
        roots.rotate(proxy.folder / "ca", timedelta(0))
        assert (await agent.curl(url))[0] == 200  # under the old root, by the new bundle
        await proxy.authority.revise(SANDBOX, workspace="acme")
        await proxy.serving("acme")
        assert [(await agent.curl(*trust, url))[0] for trust in ((), ("--cacert", str(old)))] == [
            200,
            0,
        ]


async def test_an_old_owner_that_ignores_its_sdk_gets_no_secret_and_no_channel(proxied):
    held = asyncio.Future()

    async def attach(session, address, identity, proof=None):
        transport = await identity.dial(address, session.runtime_key)
        channel, first = Channel(transport, is_supervisor=True), asyncio.Queue()
        running = asyncio.create_task(channel.run(first.put))
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        proxy.cell.exits.callback(transport.close)
        messages = MessageStream(await first.get())
        challenge = (await messages.receive()).challenge
        await messages.send(m.Attach(grant=session.grant, proof=proof or session.prove(challenge)))
        return running, messages, await messages.receive()

    async def rogue(session):
        address = Destination.parse(session.runtime_address)
        *_, borrowed = await attach(session, address, TlsIdentity(SigningKey.generate()))
        running, messages, attached = await attach(session, address, TlsIdentity(session.key))
        await messages.send(m.ActivateFence(activation=await session.activate(attached.receipt)))
        held.set_result(
            (session, address, running, borrowed, session.prove(m.CREDENTIALS_CHALLENGE))
        )
        await asyncio.Future()

    async with proxied() as proxy:
        agent = await proxy.start_sandbox("acme", proxy.policy("GET /**"), "--silence", "600")
        service = ServiceClient(ServiceAddress(address=proxy.service[0], key=str(proxy.service[1])))
        proxy.cell.exits.callback(service.close)
        async with (
            Replica.connect(proxy.config, pool=POOL) as replica,
            background(replica.serve(rogue)),
        ):
            session, address, channel, borrowed, proof = await held
            assert "another key than this connection's" in borrowed.detail
            before = await proxy.serving("acme")

            async def secret(key=session.key, workspace="acme"):
                owner = m.OwnerProof(
                    workspace=workspace, sandbox=SANDBOX, epoch=session.epoch, proof=proof
                )
                where = {"destination": f"{NAME}:{proxy.upstream.port}", "tls": True, "path": "/"}
                try:
                    want = m.SecretRequest(owner=owner, key="API_TOKEN", **where)
                    return (await service.call(key, want)).secret
                except ProxyError as refusal:
                    return refusal.detail

            assert await secret() == proxy.secrets["acme"]
            assert "not the owner's" in await secret(key=SigningKey.generate())
            assert "not the current owner" in await secret(workspace="globex")
            proxy.start_supervisor("alpha")
        await proxy.serving("acme", before.epoch)
        assert "not the current owner" in await secret()
        await asyncio.wait([channel])
        *_, refusal = await attach(session, address, TlsIdentity(session.key), "stale")
        assert isinstance(refusal, m.Declined)
        assert (await agent.call("GET", proxy.upstream.url))[0] == 200


async def test_hooks_follow_the_owner_and_only_an_unplanned_loss_ends_the_run(proxied):
    async with proxied() as proxy:
        file = proxy.folder / "hooks"
        file.touch()
        hook = f"sh -c 'echo $SANDBOX_EVENT >> {file}'"
        hooks = [word for event in ("freeze", "thaw", "end") for word in (f"--on-{event}", hook)]
        proxy.start_supervisor("alpha")
        await proxy.wait_for_log("alpha", "joined pool")
        timing = "--recovery-window", "2", "--silence", "3", "--hold", "0"
        agent = await proxy.start_sandbox("acme", proxy.policy("GET /**"), *hooks, *timing)
        first = await proxy.serving("acme")

        await proxy.authority.suspend(SANDBOX, workspace="acme")
        await proxy.authority.wait_for(SANDBOX, Phase.SUSPENDED, workspace="acme")
        await proxy.wait_for_log("acme", "frozen")
        outlasted = time.monotonic() + 2.5
        while time.monotonic() < outlasted:
            assert error_of(await agent.call("GET", "http://api.test/")) == (503, "no_owner")
        await proxy.authority.resume(SANDBOX, workspace="acme")
        await proxy.serving("acme", first.epoch)

        async with agent.following(f"{proxy.upstream.url}/events") as events:
            proxy.processes["alpha"].send(signal.SIGSTOP)
            await proxy.wait_for_log("acme", "no owner came within 2 s")
            await until(lambda: events.cut_at and proxy.processes.children["acme"].poll() == 1)
        assert file.read_text().split() == ["thaw", "freeze", "thaw", "freeze", "end"]


async def test_a_supervisor_in_a_pool_that_waives_receipts_exits_with_the_cause(deploy):
    async with deploy(receipts=False) as cell:
        service = {"address": f"{HOST}:{free_port()}", "key": str(SigningKey.generate().public)}
        file = cell.directory / "supervisor.yaml"
        file.write_text(json.dumps({"version": 1, "credentials": service}))
        arguments = "supervisor", "--settings", file, "--name", "alpha", "--timeout", "60"
        done = await asyncio.to_thread(coordinator, *arguments, config=cell.path)
        assert (done.returncode, "pool default waives receipts" in done.stderr) == (2, True)


async def test_a_stand_in_in_a_pool_that_requires_receipts_exits_with_the_cause(deploy):
    async with deploy(receipts=True) as cell:
        refused = await cell.cli("replica", "run", "--name", "a", "--timeout", "60", code=2)
        assert "pool default requires receipts" in refused["message"]


async def test_one_tenants_unusable_sandbox_does_not_stop_the_supervisor(proxied):
    async with proxied() as proxy:
        agent = await one_sandbox(proxy, proxy.policy("GET /**"))
        key = SigningKey.generate().public
        await proxy.authority.admit("odd", workspace="globex", runtime_key=key, policy=b"\xff")
        await proxy.wait_for_log("alpha", "has no runtime address")
        assert (await agent.call("GET", proxy.upstream.url))[0] == 200


async def test_each_of_several_processes_is_a_replica_and_only_a_killed_one_is_replaced(proxied):
    async with proxied() as proxy:

        async def live():
            return sorted(r.name for r in await proxy.operator.replicas() if r.state == "live")

        async def both_joined():
            return await live() == ["alpha-1", "alpha-2"]

        async def both_gone():
            return not await live()

        async def one_is_dead():
            return "dead" in [each.state for each in await proxy.operator.replicas()]

        for code in (0, 1):
            proxy.start_supervisor("alpha", "--processes", "2")
            await until(both_joined)
            parent = proxy.processes.children["alpha"]
            if code:
                await proxy.cell.cli("replica", "evict", "alpha-1")
            else:
                psutil.Process(parent.pid).children()[0].kill()
                await until(one_is_dead)
                await until(both_joined)
                os.killpg(parent.pid, signal.SIGTERM)  # as systemd does
            assert await asyncio.to_thread(parent.wait, 60) == code
            await until(both_gone)
