"""One supervisor with its credential service, and two ways to the same upstream."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from aiohttp import web

from benchmarks.servers import CHECKOUT
from coordinator.dev.demo.proxy.agent import AUTHORIZATION
from coordinator.dev.demo.proxy.site import WORKSPACES, Site
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.demo.stage import set_stage
from coordinator.dev.local.processes import HOST, Process, python, spawn
from coordinator.protocol.timing import DEFAULT_LEASE_MS
from coordinator.proxy.supervisor.settings import MIB, SandboxLimits

ABUSER, TENANT = WORKSPACES
LIFTED = dict.fromkeys(SandboxLimits.model_fields, 10**12)
EVENT_EVERY_S = 0.1
CHUNK = bytes(MIB // 16)


class Effort(NamedTuple):
    sessions: int
    streams: int
    runs: int
    run_s: float


FULL = Effort(sessions=1000, streams=200, runs=3, run_s=8)
QUICK = Effort(sessions=20, streams=10, runs=1, run_s=0.5)


@dataclass(frozen=True)
class Way:
    """To the upstream: through a sandbox's proxy, or else directly."""

    url: str
    trust: ssl.SSLContext
    proxy: str | None = None

    def client(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            self.url,
            connector=aiohttp.TCPConnector(ssl=self.trust, limit=0),
            proxy=self.proxy,
            headers=AUTHORIZATION,
            raise_for_status=True,
            timeout=aiohttp.ClientTimeout(),
        )

    async def get(self, client: aiohttp.ClientSession, path: str) -> aiohttp.ClientResponse:
        return await client.get(path, server_hostname=NAME)

    async def call(self, client: aiohttp.ClientSession | None = None) -> None:
        """One small request, on a connection of its own unless `client` is given."""
        async with nullcontext(client) if client else self.client() as connected:
            await (await self.get(connected, "/small")).read()


class Rig:
    def __init__(self, site: Site, effort: Effort) -> None:
        self.site, self.effort, agent = site, effort, site.agents[TENANT]
        roots = ssl.create_default_context(cafile=site.folder / "upstream.pem")
        self.direct = Way(f"https://{HOST}:{site.upstream.port}", roots)
        bundle = ssl.create_default_context(cafile=agent.bundle)
        self.proxied = Way(site.upstream.url, bundle, agent.proxy)
        self.supervisor = site.processes["lifted"]

    async def start(self, name: str, **arguments: object) -> Process:
        """Run one of this package's modules in a process of its own, until it says `ready`."""
        site, variables = self.site, {"PYTHONPATH": str(CHECKOUT)}
        command = python(f"{__package__}.{name}", json.dumps(arguments))
        site.processes[name], site.children[name] = spawn(
            name, command, site.folder / f"{name}.log", tethered=True, variables=variables
        )
        await site.says(name, "ready")
        return site.processes[name]


async def _small(_: web.Request) -> web.Response:
    return web.Response(body=CHUNK[:1024])


async def _endless(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse()
    with suppress(ConnectionError):
        await response.prepare(request)
        while True:
            await response.write(CHUNK)
            await asyncio.sleep(0)
    return response


async def _times(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        while True:
            await asyncio.sleep(EVENT_EVERY_S)
            await response.write(f"data: {time.monotonic()}\n\n".encode())
    return response


ROUTES = web.get("/small", _small), web.get("/endless", _endless), web.get("/times", _times)


@asynccontextmanager
async def rigged(effort: Effort) -> AsyncIterator[Rig]:
    """Its limits are lifted, so that it is the proxy's own cost that shows."""
    async with set_stage(DEFAULT_LEASE_MS // 1000) as stage:
        site = Site(stage.stack.config, stage.authority, stage.operator)
        site.upstream.app.add_routes(ROUTES)
        async with site.running():
            limits = {"sandbox": LIFTED, "workspace": LIFTED}
            site.start_supervisor("lifted", "--capacity", "2000", limits=limits)
            await site.start_sandbox(TENANT, site.policy("GET /**"))
            await site.serving(TENANT)
            yield Rig(site, effort)
