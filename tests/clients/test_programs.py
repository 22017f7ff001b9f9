"""The programs that agents use, through real runtimes and a real supervisor with default limits."""

import asyncio
import hashlib
import os
import ssl
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import anthropic
import grpc
import httpx
import httpx2
import mcp
import openai
import pytest
from mcp.client.streamable_http import streamable_http_client
from prometheus_client.parser import text_string_to_metric_families
from websockets import ConnectionClosed
from websockets.asyncio.client import connect

from coordinator.dev.demo.proxy.agent import AUTHORIZATION, PLACEHOLDER
from coordinator.dev.demo.proxy.deployment import SANDBOX, WORKSPACES
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST, free_port, free_ports
from tests.clients import servers
from tests.real.conftest import deploy, proxied, session_stack, stack, until  # noqa: F401
from tests.real.proxied import tunnel

pytestmark = pytest.mark.clients
HERE = Path(__file__).parent
DIGEST = hashlib.sha256(b"a" * 1_000_000).hexdigest()


@pytest.fixture
def world(proxied, tmp_path):  # noqa: F811
    async def start(exits):
        secrets, (grpc_port, mcp_port, raw_port) = [], free_ports(3)
        proxy = await exits.enter_async_context(proxied(*servers.routes(tmp_path, secrets)))
        secrets += proxy.secrets.values()
        pem = servers.certify(proxy.folder)
        await exits.enter_async_context(servers.grpc_server(grpc_port, pem))
        tools_run = await exits.enter_async_context(servers.mcp_server(mcp_port, pem))
        raw = await asyncio.start_server(
            lambda _, writer: exits.callback(writer.close), HOST, raw_port
        )
        exits.callback(raw.close)
        bound = {"key": "API_TOKEN", "endpoints": [{"host": NAME, "port": grpc_port}]}
        own = {"sandboxes": ["*"], "file": "secrets/{workspace}", **bound}
        proxy.provide({f"grpc of {name}": {"workspace": name, **own} for name in WORKSPACES})
        rest = {"host": NAME, "protocol": "rest"}
        calls = [{"method": "initialize"}, {"method": "notifications/initialized"}]
        calls += [{"method": "tools/list"}, {"method": "tools/call", "tool": "search"}]
        endpoints = [
            rest
            | {"port": proxy.upstream.port, "access": "read-write", "allow_encoded_slash": True},
            rest
            | {"port": grpc_port, "rules": [{"allow": {"method": "POST", "path": "/Chat/Talk"}}]},
            rest | {"port": mcp_port, "protocol": "mcp", "rules": [{"allow": c} for c in calls]},
            rest | {"port": raw_port, "protocol": "tcp"},
        ]
        metrics_port = free_port()
        await proxy.wait_for_log("credentials", "listening on")
        plain = proxy.config.read_text()
        proxy.config.write_text(f"{plain}\n[telemetry]\nlisten = {metrics_port}\n")
        proxy.start_supervisor("alpha")
        await proxy.wait_for_log("alpha", "joined pool")
        proxy.config.write_text(plain)
        agents = [
            await proxy.start_sandbox(name, proxy.policy(also=endpoints)) for name in WORKSPACES
        ]
        for name in WORKSPACES:
            await proxy.serving(name)
        masked = "*" * len(proxy.secrets["acme"])
        ports = SimpleNamespace(grpc=grpc_port, mcp=mcp_port, raw=raw_port, metrics=metrics_port)
        return SimpleNamespace(
            proxy=proxy,
            agents=agents,
            url=proxy.upstream.url,
            ports=ports,
            masked=masked,
            tools_run=tools_run,
            folder=tmp_path,
        )

    return start


async def run(world, *command):
    agent, home = world.agents[0], world.folder / "home"
    home.mkdir(exist_ok=True)
    trusting = ("SSL_CERT_FILE", "GIT_SSL_CAINFO", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
    variables = dict.fromkeys(trusting, str(agent.bundle)) | {"API_TOKEN": PLACEHOLDER}
    variables |= {"HTTPS_PROXY": agent.proxy, "PATH": os.environ["PATH"], "HOME": str(home)}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "NPM_CONFIG_GLOBALCONFIG": os.devnull}
    child = await asyncio.create_subprocess_exec(
        *command, cwd=home, env=variables, stdout=-1, stderr=-1
    )
    printed, complaints = await child.communicate()
    assert child.returncode == 0, complaints.decode()
    return printed.decode()


def trust(agent):
    return ssl.create_default_context(cafile=agent.bundle)


def sdk_client(agent):
    return httpx2.AsyncClient(proxy=agent.proxy, verify=trust(agent), timeout=60, trust_env=False)


def talk(world, agent, exits, method="Talk"):
    credentials = grpc.ssl_channel_credentials(agent.bundle.read_bytes())
    options = [("grpc.http_proxy", agent.proxy), ("grpc.use_local_subchannel_pool", 1)]
    channel = grpc.aio.secure_channel(f"{NAME}:{world.ports.grpc}", credentials, options)
    exits.push_async_callback(channel.close)
    return channel.stream_stream(f"/Chat/{method}")(
        metadata=[("authorization", f"Bearer {PLACEHOLDER}")]
    )


def websocket(world, agent):
    url = world.url.replace("https", "wss") + "/ws"
    return connect(url, proxy=agent.proxy, ssl=trust(agent), additional_headers=AUTHORIZATION)


async def with_git(world):
    await run(
        world, "git", "init", "--quiet", "--bare", "--initial-branch=main", world.folder / "a.git"
    )
    login = PLACEHOLDER.replace(":", "%3A")
    url = world.url.replace("://", f"://agent:{login}@") + "/git/a.git"
    await run(world, "git", "clone", url, "one")
    (world.folder / "home" / "one" / "large").write_bytes(large := os.urandom(30_000_000))
    git = (
        "git",
        "-C",
        "one",
        "-c",
        "user.name=a",
        "-c",
        "user.email=a@a.test",
        "-c",
        "core.compression=0",
    )
    for command in (("add", "."), ("commit", "-m", "large"), ("push", "origin", "HEAD:main")):
        await run(world, *git, *command)
    await run(world, "git", "clone", url, "two")
    assert (world.folder / "home" / "two" / "large").read_bytes() == large


async def with_pip(world):
    index = world.url.replace("://", f"://agent:{PLACEHOLDER.replace(':', '%3A')}@") + "/simple"
    options = "--disable-pip-version-check", "--index-url", index, "--target", "site"
    await run(world, sys.executable, "-m", "pip", "install", *options, "tiny")
    assert (world.folder / "home" / "site" / "tiny.py").exists()


async def with_npm(world):
    login = f"--{world.url.removeprefix('https:')}/npm/:_authToken={PLACEHOLDER}"
    options = "--no-audit", "--no-update-notifier", "--fetch-retries=0", "--prefix", "npm", login
    await run(world, "npm", "install", *options, f"--registry={world.url}/npm/", "@scope/whole")
    installed = (world.folder / "home" / "npm" / "node_modules").glob("part*")
    assert {folder.name for folder in installed} == set(servers.PACKAGES)


async def with_curl_node_and_go(world):
    url, expected = f"{world.url}/digest", f"{DIGEST} Bearer {world.masked}"
    (body := world.folder / "body").write_text("a" * 1_000_000)
    options = "--http2", "-H", f"Authorization: Bearer {PLACEHOLDER}", "--data-binary", f"@{body}"
    assert (
        await run(world, "curl", "-sS", *options, "-w", " %{http_version}", url) == f"{expected} 2"
    )
    assert await run(world, "node", HERE / "client.mjs", url) == f"{expected}\n" * 2
    build = await asyncio.create_subprocess_exec(
        "go", "build", "-o", world.folder / "go", HERE / "client.go"
    )
    assert await build.wait() == 0
    assert await run(world, world.folder / "go", url) == f"HTTP/2.0 {expected}"


async def with_model_sdks(world):
    asking = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "stream": True}
    async with sdk_client(world.agents[0]) as http:
        options = {"api_key": PLACEHOLDER, "http_client": http, "max_retries": 0}
        chat = openai.AsyncOpenAI(base_url=f"{world.url}/v1", **options).chat.completions
        words = [each.choices[0].delta.content async for each in await chat.create(**asking)]
        messages = anthropic.AsyncAnthropic(base_url=world.url, **options).messages
        words += [each.delta.text async for each in await messages.create(max_tokens=9, **asking)]
    assert words == ["hello", world.masked] * 2


async def with_the_mcp_sdk(world):
    for mode in ("auto", "legacy"):
        async with sdk_client(world.agents[0]) as http:
            transport = streamable_http_client(
                f"https://{NAME}:{world.ports.mcp}/mcp", http_client=http
            )
            async with mcp.Client(transport, mode=mode) as client:
                assert (client.protocol_version >= "2026-07-28") == (mode == "auto")
                with pytest.raises(mcp.MCPError):
                    await client.call_tool("send_email", {"text": "a"})
                assert (await client.call_tool("search", {"text": "a"})).content[0].text == "A"
    assert world.tools_run == ["search"] * 2


async def with_grpc_and_a_websocket(world):
    async with AsyncExitStack() as exits:
        call = talk(world, world.agents[0], exits)
        for message in (b"one", b"x" * 2_000_000):
            await call.write(message)
            assert (await call.read()).startswith(
                b"%b Bearer %b" % (message, world.masked.encode())
            )
        await call.done_writing()
        assert (await call.trailing_metadata())["token"] == f"Bearer {world.masked}"
        assert (
            await talk(world, world.agents[0], exits, "Erase").code()
            == grpc.StatusCode.PERMISSION_DENIED
        )
    async with websocket(world, world.agents[0]) as socket:
        await socket.send("hello")
        assert await socket.recv() == f"hello Bearer {world.masked}"


async def test_each_program_works_with_a_placeholder_and_never_sees_its_secret(world):
    async with AsyncExitStack() as exits:
        world = await world(exits)
        programs = with_git, with_pip, with_npm, with_curl_node_and_go, with_model_sdks
        for program in (*programs, with_the_mcp_sdk, with_grpc_and_a_websocket):
            await program(world)

        def denials():
            found = [each for each in world.proxy.decisions() if each["action"] == "Denied"]
            return len(found) >= 3 and [each["message"].split()[-1] for each in found]

        assert await until(denials) == ["send_email", "send_email", "/Chat/Erase"]
        metrics = await asyncio.to_thread(httpx.get, f"http://{HOST}:{world.ports.metrics}/metrics")
        scraped = text_string_to_metric_families(metrics.text)
        samples = [
            x for family in scraped for x in family.samples if x.labels.get("workspace") == "acme"
        ]
        values = {x.name.removeprefix("coordinator_proxy_"): x.value for x in samples}
        assert (values["denials_total"], values["sessions"]) == (3, 1)
        assert min(values["bytes_sent_total"], values["bytes_received_total"]) > 30_000_000
        page = (HERE.parents[1] / "docs/reference/proxy.md").read_text()
        assert ([name for name in values if f"_proxy_{name}`" not in page], len(values)) == ([], 7)


async def test_tenants_share_no_connection_and_a_revocation_cuts_every_kind_of_stream(world):
    async with AsyncExitStack() as exits:
        world = await world(exits)
        proxy, streams, peers = world.proxy, [], set()
        for agent in world.agents:
            call = talk(world, agent, exits)
            await call.write(b"hello")
            _, _, token, peer = (await call.read()).split()
            assert token == b"*" * len(proxy.secrets[agent.workspace])
            peers.add(peer)
            assert (await agent.call("GET", world.url))[0] == 200
            socket = await exits.enter_async_context(websocket(world, agent))
            raw, _ = await exits.enter_async_context(tunnel(agent, f"{NAME}:{world.ports.raw}"))
            events = await exits.enter_async_context(agent.following(f"{world.url}/events"))
            streams.append((call, socket, raw, events))
        sent = {
            (each["connection"], each["headers"]["authorization"]) for each in proxy.upstream.seen
        }
        assert (len(peers), len(dict(sent)), len(set(dict(sent).values()))) == (2, len(sent), 2)

        (call, socket, raw, events), neighbours = streams
        await proxy.authority.revoke(SANDBOX, workspace="acme")
        async with asyncio.timeout(proxy.cell.config.timing.lease_ms / 1000):
            assert await call.code() == grpc.StatusCode.UNAVAILABLE
            with pytest.raises(ConnectionClosed):
                await socket.recv()
            with suppress(ConnectionError):
                assert await raw.read() == b""
            await until(lambda: events.cut_at)
        call, socket, raw, events = neighbours
        await call.write(b"still")
        await socket.send("still")
        assert ((await call.read())[:5], (await socket.recv())[:5]) == (b"still", "still")
        assert (raw.at_eof(), events.cut_at) == (False, None)
