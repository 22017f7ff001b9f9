"""Start a sandbox behind the proxy's real processes, and act as its agent."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import httpx

from coordinator.dev.local.processes import HOST


async def one_sandbox(proxy, policy, *options, **settings):
    proxy.start_supervisor("alpha", **settings)
    agent = await proxy.start_sandbox("acme", policy, *options)
    await proxy.serving("acme")
    return agent


def client_of(agent):
    trust = ssl.create_default_context(cafile=agent.bundle)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13
    return httpx.AsyncClient(proxy=agent.proxy, verify=trust, timeout=60, trust_env=False)


@asynccontextmanager
async def tunnel(agent, destination, sni=None):
    reader, writer = await asyncio.open_connection(HOST, agent.proxy_port)
    try:
        writer.write(f"CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n\r\n".encode())
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
        if sni:
            await writer.start_tls(
                ssl.create_default_context(cafile=agent.bundle), server_hostname=sni
            )
        yield reader, writer
    finally:
        writer.transport.abort()


def error_of(answer):
    status, body = answer
    return status, body and body.get("error")
