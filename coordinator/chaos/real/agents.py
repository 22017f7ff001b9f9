"""Agents that never repeat a request, and the server that counts how often each one arrives."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from random import Random

import aiohttp
from aiohttp import web

from coordinator.chaos.checker.history import AgentRequest, SandboxRef

STREAM_EVENTS, EVENT_EVERY_S = 50, 0.1
TIMEOUT = aiohttp.ClientTimeout(total=90)
_EVENT = b"data: a token\n\n"


class Traffic:
    """Each request is a POST, which no HTTP library sends again by itself."""

    def __init__(
        self, requests: list[AgentRequest], now: Callable[[], float], random: Random
    ) -> None:
        self._requests, self._now, self._random = requests, now, random
        self._in_flight: dict[int, AgentRequest] = {}
        self.stopping = asyncio.Event()
        self.exposed: set[SandboxRef] = set()
        """The sandboxes whose requests may fail for now."""
        self.route = web.post("/{number:[0-9]+}/{events:[0-9]+}", self._answer)

    def expose(self, sandboxes: set[SandboxRef]) -> None:
        self.exposed = sandboxes
        for request in self._in_flight.values():
            request.may_fail |= request.sandbox in sandboxes

    async def poll(self, sandbox: SandboxRef, client: aiohttp.ClientSession, url: str) -> None:
        while await self._rest(0.02, 0.4):
            await self._request(sandbox, client, url, 1)

    async def stream(self, sandbox: SandboxRef, client: aiohttp.ClientSession, url: str) -> None:
        while await self._rest(0, 0.5):
            await self._request(sandbox, client, url, STREAM_EVENTS)

    async def stream_without_a_gap(
        self, sandbox: SandboxRef, client: aiohttp.ClientSession, url: str
    ) -> None:
        async with asyncio.TaskGroup() as group:
            while await self._rest(2, 3):
                group.create_task(self._request(sandbox, client, url, STREAM_EVENTS))

    async def visit(self, sandbox: SandboxRef, client: aiohttp.ClientSession, url: str) -> None:
        """Send a few requests at once, about when the sandbox is being put to sleep."""
        while await self._rest(1, 5):
            lengths = [self._random.choice([1, 1, 5]) for _ in range(self._random.randint(1, 4))]
            await asyncio.gather(*(self._request(sandbox, client, url, n) for n in lengths))

    async def _rest(self, shortest_s: float, longest_s: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._random.uniform(shortest_s, longest_s)):
                await self.stopping.wait()
        return not self.stopping.is_set()

    async def _request(
        self, sandbox: SandboxRef, client: aiohttp.ClientSession, url: str, events: int
    ) -> None:
        request = AgentRequest(sandbox, self._now(), may_fail=sandbox in self.exposed)
        self._in_flight[number := len(self._requests)] = request
        self._requests.append(request)
        try:
            async with client.post(f"{url}/{number}/{events}", timeout=TIMEOUT) as response:
                request.answered, body = self._now(), await response.read()
            is_whole = (response.status, body) == (200, _EVENT * events)
            request.error = None if is_whole else f"{response.status} {body[:200]!r}"
        except (aiohttp.ClientError, OSError) as error:
            request.error = repr(error)[:200]
        finally:
            del self._in_flight[number]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        self._requests[int(request.match_info["number"])].times_served += 1
        response = web.StreamResponse()
        with suppress(ConnectionError):
            await response.prepare(request)
            for number in range(int(request.match_info["events"])):
                await asyncio.sleep(EVENT_EVERY_S if number else 0)
                await response.write(_EVENT)
        return response
