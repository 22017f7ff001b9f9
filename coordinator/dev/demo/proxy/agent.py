"""What runs inside a sandbox: `curl` and Python, which know only a proxy and a bundle."""

import asyncio
import json
import os
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from coordinator.dev.local.processes import HOST
from coordinator.tasks import background

PLACEHOLDER = "openshell:resolve:env:API_TOKEN"
AUTHORIZATION = {"Authorization": f"Bearer {PLACEHOLDER}"}


@dataclass
class Events:
    received: int = 0
    cut_at: float | None = None


@dataclass
class Agent:
    workspace: str
    proxy_port: int
    bundle: Path

    @property
    def proxy(self) -> str:
        return f"http://{HOST}:{self.proxy_port}"

    async def curl(self, *arguments: str) -> tuple[int, str]:
        """Run curl. Return the last status, which is the tunnel's if it was refused, and the
        output."""
        variables = {"https_proxy": self.proxy, "http_proxy": self.proxy}
        child = await asyncio.create_subprocess_exec(
            *("curl", "-q", "--silent", "--max-time", "30", "--cacert", str(self.bundle)),
            *("--write-out", "%{stderr}%{http_connect} %{http_code} ", *arguments),
            env={"PATH": os.environ.get("PATH", os.defpath), **variables},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            printed, statuses = await child.communicate()
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        tunnel, status = map(int, statuses.split()[-2:])
        return status or (0 if tunnel == 200 else tunnel), printed.decode()

    async def call(self, method: str, url: str, *arguments: str) -> tuple[int, Any]:
        """Make a request with curl, with the placeholder as its bearer token."""
        token = f"Authorization: Bearer {PLACEHOLDER}"
        status, printed = await self.curl("-X", method, "-H", token, *arguments, url)
        return status, json.loads(printed) if status and printed else None

    def python(self) -> aiohttp.ClientSession:
        trusting = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self.bundle))
        return aiohttp.ClientSession(connector=trusting, proxy=self.proxy, headers=AUTHORIZATION)

    @asynccontextmanager
    async def following(self, url: str) -> AsyncIterator[Events]:
        """Count server-sent events until they are cut."""
        events = Events()

        async def follow(response: aiohttp.ClientResponse) -> None:
            with suppress(aiohttp.ClientError):
                async for line in response.content:
                    events.received += line.startswith(b"data:")
            events.cut_at = time.monotonic()

        async with (
            self.python() as client,
            client.get(url, raise_for_status=True) as response,
            background(follow(response)),
        ):
            yield events
