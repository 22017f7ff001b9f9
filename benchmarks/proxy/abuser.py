"""A tenant that floods the proxy as fast as it can, against an upstream of its own."""

import asyncio
import json
import signal
import ssl
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.proxy.testbed import ROUTES
from coordinator.dev.demo.proxy.agent import AUTHORIZATION
from coordinator.dev.demo.proxy.upstream import Upstream
from coordinator.tasks import background

CALLERS_OF_EACH_KIND = 24


async def flood(url: str, proxy: str, trust: ssl.SSLContext, done: Counter[str]) -> None:
    connector = aiohttp.TCPConnector(ssl=trust, limit=0)
    async with aiohttp.ClientSession(url, connector=connector, proxy=proxy) as client:

        async def ask(method: str, headers: dict[str, str]) -> None:
            await (await client.request(method, "/small", headers=headers)).read()

        async def download() -> None:
            async with client.get("/endless") as response:
                async for chunk in response.content.iter_any():
                    done["bytes"] += len(chunk)

        async def for_ever(kind: Callable[[], Awaitable[None]]) -> None:
            while True:
                with suppress(aiohttp.ClientError):
                    await kind()
                done["requests"] += 1

        kinds = (
            lambda: ask("GET", {}),
            lambda: ask("GET", {"Connection": "close"}),
            lambda: ask("DELETE", {}),  # denied
            lambda: ask("GET", AUTHORIZATION),  # a secret that is not bound to this upstream
            download,
        )
        await asyncio.gather(*map(for_ever, kinds * CALLERS_OF_EACH_KIND))


async def serve(port: int, proxy: str, bundle: str) -> None:
    """Flood from each SIGUSR1 until the next SIGUSR2."""
    upstream, loop = Upstream(Path("abuser.pem"), port), asyncio.get_running_loop()
    upstream.app.add_routes(ROUTES)
    trust = ssl.create_default_context(cafile=bundle)
    flooding, quiet = asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGUSR1, flooding.set)
    loop.add_signal_handler(signal.SIGUSR2, quiet.set)
    async with upstream.running():
        print("ready", flush=True)
        while await flooding.wait():
            done = Counter[str]()
            async with background(flood(upstream.url, proxy, trust, done)):
                await quiet.wait()
            flooding.clear()
            quiet.clear()
            print(json.dumps(done), flush=True)


if __name__ == "__main__":
    uvloop.run(serve(**json.loads(sys.argv[1])))
