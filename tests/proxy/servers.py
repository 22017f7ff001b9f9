"""An operator's own servers, which a supervisor's settings name."""

import asyncio
import base64
from contextlib import asynccontextmanager

from aiohttp import web

from coordinator.dev.local.processes import HOST, free_port
from coordinator.files import write_durably
from tests.proxy.conftest import response

LOGIN = b"Basic " + base64.b64encode(b"me:pass word")


@asynccontextmanager
async def company_proxy(folder):
    """A forward proxy that joins each tunnel to its port on loopback, and the tunnels' targets."""
    targets = []

    async def copy(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if LOGIN not in head:
            writer.write(response(status="407 Who"))
            return writer.close()
        targets.append(target := head.split()[1].decode())
        if target.endswith(":25"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n220 hello\r\n")
            return writer.close()
        theirs = await asyncio.open_connection(HOST, int(target.rpartition(":")[2]))
        writer.write(b"HTTP/1.0 200 Connection established\r\n\r\n")
        return await asyncio.gather(
            copy(reader, theirs[1]), copy(theirs[0], writer), return_exceptions=True
        )

    write_durably(file := folder / "password", b"pass word\r\n")
    server = await asyncio.start_server(serve, HOST, port := free_port())
    yield {"url": f"http://{HOST}:{port}", "username": "me", "password_file": str(file)}, targets
    server.close()


@asynccontextmanager
async def middleware_service():
    """A service that does what each stage's `config` says, and the questions that it was asked."""
    asked = []

    async def judge(request):
        asked.append(question := await request.json())
        body, config = base64.b64decode(question["body"]), question["config"]
        if body == b"crash":
            return web.Response(status=500)
        if body == b"deny":
            return web.json_response({"decision": "deny", "reason": "it says so"})
        changed = (
            config["replace"].encode() if "replace" in config else body + config["add"].encode()
        )
        return web.json_response({"decision": "allow", "body": base64.b64encode(changed).decode()})

    app = web.Application()
    app.router.add_post("/", judge)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, HOST, port := free_port()).start()
    yield {"url": f"http://{HOST}:{port}/", "max_body_bytes": 100}, asked
    await runner.cleanup()
