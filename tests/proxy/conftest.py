"""A supervisor's connections and the credential service, both real, on loopback with no cell."""

import asyncio
import json
import ssl
from contextlib import AsyncExitStack, closing, nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import h11
import pytest
import yaml

from coordinator import Revision, SigningKey, Terms
from coordinator.dev.local.processes import HOST, free_port
from coordinator.files import write_durably
from coordinator.proxy import certificates
from coordinator.proxy.credentials import roots
from coordinator.proxy.credentials.service import CredentialService
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.policy.rules import Policy
from coordinator.proxy.supervisor.connection import AgentConnection
from coordinator.proxy.supervisor.context import SandboxContext, Shared
from coordinator.proxy.supervisor.decision_log import DecisionLog
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.middleware import Middlewares
from coordinator.proxy.supervisor.scheduler import FairScheduler
from coordinator.proxy.supervisor.service_client import ServiceClient
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.throttle import Budget, Throttle, WorkspaceBudget
from coordinator.proxy.wire.sockets import listening

NAME = "api.test"
SECRET = "sk-live/4fT9+xQ2mZ7=pL0aa"
MASKED = b"*" * len(SECRET)
PLACEHOLDER = "openshell:resolve:env:TOKEN"
BEARER = f"Authorization: Bearer {PLACEHOLDER}"


def response(body=b"", *headers, status="200 OK"):
    lines = [f"HTTP/1.1 {status}", *headers, f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(lines).encode() + body


def terms(labels=None, **changes):
    return Terms(Revision(number=1, policy_revision=1, **changes), None, labels or {})


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class HttpMessage:
    """A request or a response, read from a socket piece by piece."""

    def __init__(self, reader, writer, http):
        self.reader, self.writer, self._http = reader, writer, http
        self.body, self.trailers = b"", None

    async def _next(self):
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self.reader.read(65536))
        return event

    async def start(self):
        self.head = await self._next()
        self.headers = dict(getattr(self.head, "headers", ()))
        return self

    async def read(self, size=float("inf")):
        """Read until the body has `size` bytes, or ends."""
        while self.trailers is None and len(self.body) < size:
            if isinstance(event := await self._next(), h11.Data):
                self.body += event.data
            else:
                self.trailers = dict(event.headers)
        return self

    @property
    def refusal(self):
        told = json.loads(self.body)
        return f"{self.head.status_code} {told['error']}: {told['detail']}"


class ProxyFixture:
    def __init__(self, folder, exits):
        self.folder, self._exits = folder, exits
        self.address, self.service = (Destination(HOST, free_port()) for _ in range(2))
        self.port, self.tls_port, self.bundle = free_port(), free_port(), folder / roots.BUNDLE
        self.seen, self._decisions, self.settings, self.more = [], [], {}, {}
        self.labels = {}
        self.log = DecisionLog(folder / "unwritten")
        self.answer = response()
        """What the upstream sends: bytes, or a coroutine function of the request."""

    async def start(self, policy=None, aliases=(), **endpoint):
        key, self.replica = SigningKey.generate(), SigningKey.generate()
        own = {"host": NAME, "ports": [self.port, self.tls_port], **endpoint}
        usual = {"version": 1, "network_policies": {"api": {"endpoints": [own]}}} | self.more
        self._policy = (policy or yaml.safe_dump(usual)).encode()
        roots.create(self.folder)
        write_durably(self.folder / "secret", SECRET.encode())
        self.provide()
        await self._start_upstream()
        service = CredentialService(self, key, self.folder / "providers.yaml", self.folder)
        settings = Settings(
            version=1,
            credentials={"address": str(self.service), "key": str(key.public)},
            aliases=dict.fromkeys([NAME, *aliases], HOST),
            upstream_roots=self.folder / "upstream.pem",
            **self.settings,
        )
        context = self.context = self._context(settings)
        self._exits.callback(context.close)
        await self._exits.enter_async_context(context.middlewares.running())
        await self._exits.enter_async_context(service.listening(self.service))
        await self._exits.enter_async_context(
            listening(self.address, lambda stream: AgentConnection(context, stream).serve(), 64)
        )
        return self

    def provide(self, path="", file_wide=None, **more):
        ports = self.port, self.tls_port
        bound = [{"host": NAME, "port": port, "path": path, "plaintext": True} for port in ports]
        source = {} if "exchange" in more else {"file": "secret"}
        one = {"workspace": "acme", "sandboxes": ["*"], "key": "TOKEN", "endpoints": bound}
        content = {"version": 1, "providers": {"one": one | source | more}, **(file_wide or {})}
        write_durably(self.folder / "providers.yaml", yaml.safe_dump(content).encode())

    def _context(self, settings):
        about = {"workspace": "acme", "sandbox": "box", "generation": "1", "epoch": 1, "move": None}
        session = self.session = SimpleNamespace(**about, key=self.replica, prove=str)
        session.terms, session.acknowledge = terms(), partial(setattr, session, "terms")
        session.check, session.busy, session.postpone_move = lambda: None, nullcontext, nullcontext
        workspace = WorkspaceBudget("acme", settings.limits.workspace)
        throttle = Throttle(FairScheduler(), Budget(settings.limits.sandbox), workspace)
        policy = Policy(self._policy, "policy", False, settings.middlewares)
        dialer, middlewares = Dialer(settings, None), Middlewares(settings.middlewares)
        service = self._exits.enter_context(closing(ServiceClient(settings.credentials)))
        shared = Shared(settings, dialer, middlewares, self.log, service)
        return SandboxContext(session, policy, throttle, shared)

    @property
    def decisions(self):
        self._decisions += map(json.loads, self.log.take(0).splitlines())
        return self._decisions

    # The fixture stands in for the service's view of the cell.

    async def verify(self, sandbox, **_):
        return SimpleNamespace(owner_id=self.replica.public.id, labels=self.labels)

    def policy(self, sandbox, **_):
        return self._policy

    async def _start_upstream(self):
        key, holder = certificates.new_key(), certificates.TlsKey()
        root = certificates.root("upstream", key)
        (self.folder / "upstream.pem").write_bytes(root.public_bytes(certificates.PEM))
        self.upstream_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.upstream_tls.set_alpn_protocols(["http/1.1", "h2"])
        self.issuer, self.holder = certificates.Issuer(root.subject, key), holder
        holder.load(self.upstream_tls, certificates.for_host(self.issuer, NAME, holder.public))
        for port, tls in ((self.port, None), (self.tls_port, self.upstream_tls)):
            server = await asyncio.start_server(self._serve_upstream, HOST, port, ssl=tls)
            self._exits.callback(server.close)

    async def _serve_upstream(self, reader, writer):
        self._exits.callback(writer.transport.abort)
        with suppress(h11.RemoteProtocolError, OSError):
            while True:
                request = await HttpMessage(reader, writer, h11.Connection(h11.SERVER)).start()
                if not isinstance(request.head, h11.Request):
                    return
                self.seen.append(await request.read())
                answer = self.answer
                writer.write(answer if isinstance(answer, bytes) else await answer(request) or b"")
                if b"upgrade" in request.headers:
                    return

    async def connect(self):
        reader, writer = await asyncio.open_connection(*self.address)
        self._exits.callback(writer.transport.abort)
        return reader, writer

    async def tunnel(self, port, host=NAME):
        reader, writer = await self.connect()
        writer.write(f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n".encode())
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        return reader, writer

    async def send(self, line, *headers, body=b"", tls=False):
        """Send `METHOD /target` exactly as it is written, and return the response, unread."""
        method, target = line.split()
        authority = f"{NAME}:{self.tls_port if tls else self.port}"
        first = f"{method} {'https' if tls else 'http'}://{authority}{target} HTTP/1.1"
        head = "\r\n".join([first, f"Host: {authority}", *headers, "", ""])
        reader, writer = await self.connect()
        writer.write(head.encode() + body)
        http = h11.Connection(h11.CLIENT)
        offer = [("Upgrade", "any")] if "Upgrade:" in head else []
        http.send(h11.Request(method=method, target="/", headers=[("Host", NAME), *offer]))
        return HttpMessage(reader, writer, http)

    async def call(self, *arguments, **options):
        return await (await (await self.send(*arguments, **options)).start()).read()


@pytest.fixture
async def proxy(tmp_path):
    async with AsyncExitStack() as exits:
        yield ProxyFixture(tmp_path, exits)
