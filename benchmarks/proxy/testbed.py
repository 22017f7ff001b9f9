"""One supervisor with its credential service, and the upstreams that it is measured against."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import aiohttp
import psutil
from aiohttp import web
from cryptography import x509

from benchmarks.proxy.generator import Way, program
from benchmarks.proxy.peers import private_pem
from benchmarks.servers import CHECKOUT
from coordinator.dev.demo.cell import demo_cell
from coordinator.dev.demo.proxy.agent import AUTHORIZATION, PLACEHOLDER
from coordinator.dev.demo.proxy.deployment import WORKSPACES, ProxyDeployment
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST, Process, free_port, python
from coordinator.protocol.timing import DEFAULT_LEASE_MS
from coordinator.proxy import certificates
from coordinator.proxy.supervisor.settings import MIB, SandboxLimits

ABUSER, TENANT = WORKSPACES
NO_LIMITS = dict.fromkeys(SandboxLimits.model_fields, 10**12)
CHUNK = bytes(MIB // 16)


class ProxySizes(NamedTuple):
    sessions: int
    streams: int
    runs: int
    run_s: float


FULL = ProxySizes(sessions=1000, streams=200, runs=3, run_s=3)
QUICK = ProxySizes(sessions=100, streams=200, runs=1, run_s=2)


@dataclass(frozen=True)
class UpstreamRoute:
    """A route to the upstream: through a sandbox's proxy, or else direct."""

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
        """Make one small request, on a connection of its own unless `client` is given."""
        async with nullcontext(client) if client else self.client() as connected:
            await (await self.get(connected, "/small")).read()


def replica_of(supervisor: Process) -> Process:
    """Return the child process that does a supervisor's work."""
    [child] = psutil.Process(supervisor.pid).children()
    return supervisor.model_copy(update={"pid": child.pid})


class Testbed:
    def __init__(self, deployment: ProxyDeployment, sizes: ProxySizes, port: int) -> None:
        self.deployment, self.sizes, agent = deployment, sizes, deployment.agents[TENANT]
        roots = ssl.create_default_context(cafile=deployment.folder / "upstream.pem")
        self.direct = UpstreamRoute(f"https://{HOST}:{deployment.upstream.port}", roots)
        bundle = ssl.create_default_context(cafile=agent.bundle)
        self.proxied = UpstreamRoute(deployment.upstream.url, bundle, agent.proxy)
        self.parent = deployment.processes["unlimited"]
        self.supervisor = replica_of(self.parent)
        # The load generator has an upstream of its own, which requires the real secret.
        self.load_direct = Way(
            f"localhost:{port}", deployment.folder / "upstream.pem", deployment.secrets[TENANT]
        )
        self.load_proxied = Way(
            f"{NAME}:{port}", agent.bundle, PLACEHOLDER, f"{HOST}:{agent.proxy_port}"
        )

    async def start(self, name: str, **arguments: object) -> Process:
        """Run one of this package's modules in a process of its own, until it says `ready`."""
        command = python(f"{__package__}.{name}", json.dumps(arguments))
        (self.deployment.processes.logs / f"{name}.log").unlink(missing_ok=True)
        process = self.deployment.processes.start(name, command, PYTHONPATH=str(CHECKOUT))
        await self.deployment.wait_for_log(name, "ready")
        return process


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


ROUTES = web.get("/small", _small), web.get("/endless", _endless)


async def _start_fast_upstream(deployment: ProxyDeployment) -> int:
    """Start the load generator's upstream, and bind the tenant's secret to it."""
    port, folder, now = free_port(), deployment.folder, datetime.now(UTC)
    root_key, key = certificates.new_key(), certificates.new_key()
    root = certificates.root("fast upstream", root_key)
    names = x509.SubjectAlternativeName([*map(x509.DNSName, (NAME, "localhost"))])
    issuer, subject = certificates.Issuer(root.subject, root_key), certificates.subject_name("host")
    valid = now - timedelta(hours=1), now + timedelta(days=1)
    leaf = certificates.issue(issuer, subject, key.public_key(), valid, [], [names])
    (folder / "fast.pem").write_bytes(leaf.public_bytes(certificates.PEM) + private_pem(key))
    with (folder / "upstream.pem").open("ab") as roots:
        roots.write(root.public_bytes(certificates.PEM))
    provider: dict[str, object] = {"workspace": TENANT, "sandboxes": ["*"], "key": "API_TOKEN"}
    provider |= {"file": f"secrets/{TENANT}", "endpoints": [{"host": NAME, "port": port}]}
    deployment.provide({"fast": provider})
    options = f"-target={HOST}:{port}", "-pem=fast.pem", f"-token={deployment.secrets[TENANT]}"
    deployment.processes.start("fast", [program(), *options, "serve"])
    await deployment.wait_for_log("fast", "ready")
    return port


@asynccontextmanager
async def testbed(sizes: ProxySizes) -> AsyncIterator[Testbed]:
    """Start a supervisor with no effective limits, so that only the proxy's own cost shows."""
    async with demo_cell(DEFAULT_LEASE_MS // 1000) as stage:
        deployment = ProxyDeployment(stage.stack.config, stage.authority, stage.operator)
        deployment.upstream.app.add_routes(ROUTES)
        async with deployment.running():
            port = await _start_fast_upstream(deployment)
            limits = {"sandbox": NO_LIMITS, "workspace": NO_LIMITS}
            deployment.start_supervisor("unlimited", "--capacity", "2000", limits=limits)
            rules = [{"allow": {"method": "GET", "path": "/**"}}]
            fast = {"host": NAME, "port": port, "protocol": "rest", "rules": rules}
            await deployment.start_sandbox(TENANT, deployment.policy("GET /**", also=[fast]))
            await deployment.serving(TENANT)
            yield Testbed(deployment, sizes, port)
