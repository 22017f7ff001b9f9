"""A web server on loopback that records each request and echoes it."""

import asyncio
import hashlib
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from aiohttp import web

from coordinator.dev.local.processes import HOST, free_port
from coordinator.proxy import certificates

NAME = "api.test"
EVENT_EVERY_S = 0.05


class Upstream:
    def __init__(self, roots: Path, port: int | None = None) -> None:
        """Write the server's own root certificate, which no agent trusts, to `roots`."""
        self.port, self.plain_port = port or free_port(), free_port()
        self.url = f"https://{NAME}:{self.port}"
        self.seen: list[dict[str, Any]] = []
        self.app = web.Application()
        self.app.add_routes([web.get("/events", self._events)])
        key, tls_key = certificates.new_key(), certificates.TlsKey()
        root = certificates.root("upstream", key)
        roots.write_bytes(root.public_bytes(certificates.PEM))
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        issuer = certificates.Issuer(root.subject, key)
        tls_key.load(self._tls, certificates.for_host(issuer, NAME, tls_key.public))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.app.router.add_route("*", "/{_:.*}", self._echo)  # after any that the caller added
        runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, HOST, self.port, ssl_context=self._tls, backlog=1024).start()
            await web.TCPSite(runner, HOST, self.plain_port).start()
            yield
        finally:
            await runner.cleanup()

    def record(self, request: web.Request) -> dict[str, Any]:
        peer = request.transport and request.transport.get_extra_info("peername")
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen = {"method": request.method, "target": request.raw_path, "headers": headers}
        self.seen.append({**seen, "connection": peer and peer[1]})
        return self.seen[-1]

    async def _echo(self, request: web.Request) -> web.Response:
        seen, digest = self.record(request), hashlib.sha256()
        async for chunk in request.content.iter_any():
            digest.update(chunk)
        return web.json_response({**seen, "sha256": digest.hexdigest()})

    async def _events(self, request: web.Request) -> web.StreamResponse:
        self.record(request)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for number in count():
                await response.write(f"data: {number}\n\n".encode())
                await asyncio.sleep(EVENT_EVERY_S)
        return response
