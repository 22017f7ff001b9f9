"""Get a copy of the whole state, as of a batch that the log has accepted."""

import asyncio

from coordinator.engine.leader.leader import Leader
from coordinator.engine.leader.signer import Publication


class StateCopier:
    def __init__(self, leader: Leader, wake: asyncio.Event) -> None:
        self._leader, self._wake = leader, wake
        self._wanted: list[asyncio.Future[Publication]] = []
        self._in_flight: list[asyncio.Future[Publication]] = []

    async def take(self) -> Publication:
        """Return the publication of the next batch, which then holds a state copy."""
        waiter: asyncio.Future[Publication] = asyncio.get_running_loop().create_future()
        self._wanted.append(waiter)
        self._leader.request_state_copy()
        self._wake.set()
        return await waiter

    def closed(self) -> None:
        self._in_flight, self._wanted = self._wanted, []

    def accepted(self, publication: Publication) -> None:
        for waiter in self._in_flight:
            if not waiter.done():
                waiter.set_result(publication)
        self._in_flight = []
