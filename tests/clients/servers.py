"""The servers that real programs talk to: git, a package index of each kind, models, gRPC, MCP."""

import asyncio
import base64
import hashlib
import io
import json
import os
import tarfile
import zipfile
from contextlib import asynccontextmanager

import grpc
import uvicorn
from aiohttp import web
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from benchmarks.proxy.peers import private_pem
from coordinator.dev.demo.proxy.upstream import NAME
from coordinator.dev.local.processes import HOST
from coordinator.proxy import certificates
from coordinator.tasks import background
from tests.real.conftest import until

PACKAGES = [f"part{number}" for number in range(40)]


def wheel():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as files:
        files.writestr("tiny.py", "")
        files.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        files.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr("tiny-1.dist-info/RECORD", "")
    return content.getvalue()


def manifest(name):
    needs = dict.fromkeys(PACKAGES, "1.0.0") if name.startswith("@") else {}
    return {"name": name, "version": "1.0.0", "dependencies": needs}


def tarball(name):
    text, entry = json.dumps(manifest(name)).encode(), tarfile.TarInfo("package/package.json")
    entry.size = len(text)
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as files:
        files.addfile(entry, io.BytesIO(text))
    return content.getvalue()


def routes(repositories, secrets):
    """Each requires one of the real `secrets`, which the caller fills in."""

    def authorized(handle):
        async def checked(request):
            told = request.headers.get("X-Api-Key") or request.headers.get("Authorization", "")
            if told.startswith("Basic "):
                told = base64.b64decode(told[6:]).decode().partition(":")[2]
            if told.removeprefix("Bearer ") not in secrets:
                return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="a"'})
            return await handle(request)

        return checked

    async def git(request):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "agent",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": f"/{request.match_info['path']}",
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
        }
        child = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=variables, stdin=-1, stdout=-1
        )
        printed, _ = await child.communicate(await request.content.read())
        head, _, body = printed.partition(b"\r\n\r\n")
        return web.Response(
            body=body, headers=[line.split(": ", 1) for line in head.decode().splitlines()]
        )

    async def index(request):
        link = '<a href="/files/tiny-1-py3-none-any.whl">tiny-1-py3-none-any.whl</a>'
        page = web.Response(text=link, content_type="text/html")
        page.enable_compression()
        return page

    async def file(request):
        return web.Response(body=wheel())

    async def npm(request):
        name, packed, _ = request.match_info["name"].partition("/-/")
        if packed:
            return web.Response(body=tarball(name))
        dist = {"tarball": f"https://{request.host}/npm/{name}/-/1.0.0.tgz"}
        versions = {"1.0.0": manifest(name) | {"dist": dist}}
        return web.json_response(
            {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        )

    async def model(request):
        """Stream two words, of which the second is the key that it was given."""
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        key = request.headers.get("X-Api-Key") or request.headers["Authorization"][7:]
        for word in ("hello", key):
            event = {"choices": [{"index": 0, "delta": {"content": word}}], "index": 0}
            event |= {"type": "content_block_delta", "delta": {"type": "text_delta", "text": word}}
            named = "event: content_block_delta\n" if request.path.endswith("messages") else ""
            await stream.write(f"{named}data: {json.dumps(event)}\n\n".encode())
        return stream

    async def socket(request):
        await (opened := web.WebSocketResponse()).prepare(request)
        async for message in opened:
            await opened.send_str(f"{message.data} {request.headers['Authorization']}")
        return opened

    async def digest(request):
        found = hashlib.sha256(await request.content.read()).hexdigest()
        return web.Response(text=f"{found} {request.headers['Authorization']}")

    handlers = {"/git/{path:.*}": git, "/simple/tiny/": index, "/files/{name}": file}
    handlers |= {"/npm/{name:.*}": npm, "/v1/{call:.*}": model, "/ws": socket, "/digest": digest}
    return [web.route("*", path, authorized(handle)) for path, handle in handlers.items()]


def certify(folder):
    """Return a file with a key and a certificate, whose root the supervisor will trust."""
    root_key, key = certificates.new_key(), certificates.new_key()
    root = certificates.root("more upstreams", root_key)
    leaf = certificates.for_host(
        certificates.Issuer(root.subject, root_key), NAME, key.public_key()
    )
    with (folder / "upstream.pem").open("ab") as roots:
        roots.write(root.public_bytes(certificates.PEM))
    (file := folder / "server.pem").write_bytes(
        leaf.public_bytes(certificates.PEM) + private_pem(key)
    )
    return file


@asynccontextmanager
async def grpc_server(port, pem):
    """`Chat/Talk` answers each message with itself, the caller's token and the caller's address."""

    async def talk(messages, call):
        token = dict(call.invocation_metadata())["authorization"].encode()
        call.set_trailing_metadata([("token", token.decode())])
        async for message in messages:
            yield b" ".join([message, token, call.peer().encode()])

    methods = dict.fromkeys(("Talk", "Erase"), grpc.stream_stream_rpc_method_handler(talk))
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Chat", methods)])
    server.add_secure_port(f"{HOST}:{port}", grpc.ssl_server_credentials([(pem.read_bytes(),) * 2]))
    await server.start()
    try:
        yield
    finally:
        await server.stop(0)


@asynccontextmanager
async def mcp_server(port, pem):
    """Yield the names of the tools that have been run."""
    tools, run = MCPServer("tools"), []

    @tools.tool()
    def search(text: str) -> str:
        run.append("search")
        return text.upper()

    @tools.tool()
    def send_email(text: str) -> str:
        run.append("send_email")
        return text

    hosts = TransportSecuritySettings(allowed_hosts=[f"{NAME}:{port}"])
    app = tools.streamable_http_app(transport_security=hosts)
    server = uvicorn.Server(uvicorn.Config(app, HOST, port, ssl_certfile=pem, log_level="error"))
    async with background(server.serve()):
        await until(lambda: server.started)
        yield run
