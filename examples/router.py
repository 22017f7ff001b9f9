"""A router that redirects `GET /SANDBOX` to the sandbox's owner. It needs no private key.

COORDINATOR_CONFIG=path/to/coordinator.toml python examples/router.py 8080
"""

import asyncio
import sys

from aiohttp import web

from coordinator import Phase, Refused, Subscriber, Unavailable


async def follow(subscriber: Subscriber, owners: dict[str, str]) -> None:
    while True:
        try:
            async for status in subscriber.watch():
                if status.phase is Phase.ACTIVE and status.owner_address:
                    owners[status.id] = status.owner_address
                else:
                    owners.pop(status.id, None)
        except Unavailable:
            pass
        except Refused as refusal:
            if refusal.reason != "cursor_gone":
                raise
        owners.clear()  # a router that stores its table goes on with `after=status.version`
        await asyncio.sleep(0.5)


async def main(port: int) -> None:
    owners: dict[str, str] = {}

    async def route(request: web.Request) -> web.Response:
        owner = owners.get(request.match_info["sandbox"])
        if owner is None or not subscriber.ready:  # no answer is better than an old one
            raise web.HTTPServiceUnavailable(headers={"Retry-After": "1"})
        raise web.HTTPTemporaryRedirect(f"http://{owner}{request.raw_path}")

    app = web.Application()
    app.router.add_get("/{sandbox}", route)
    async with Subscriber.connect() as subscriber:
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        await follow(subscriber, owners)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
