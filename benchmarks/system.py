"""The interface of both sides of a comparison, and the supervisor's work that they share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from coordinator import Fence, PublicKey, SigningKey

REPLICAS = 3


class Sandboxes:
    """The runtimes, and what the replicas have seen of them."""

    def __init__(self, root: PublicKey, receipts: bool) -> None:
        self.root, self.receipts = root, receipts
        self.keys: dict[str, PublicKey] = {}
        self.active: set[str] = set()
        self.fences: dict[str, Fence] = {}
        self._waiting: dict[str, asyncio.Future[None]] = {}

    def create(self, name: str) -> PublicKey | None:
        if self.receipts:
            key = SigningKey.generate()
            self.fences[name] = Fence(key, root=self.root, sandbox=name)
            self.keys[name] = key.public
        return self.keys.get(name)

    async def attach(
        self,
        name: str,
        grant: str | None,
        prove: Callable[[str], str],
        activate: Callable[[str | None], Awaitable[str | None]],
    ) -> None:
        if grant is None:
            await activate(None)
        else:
            fence = self.fences[name]
            receipt = fence.accept(grant, prove(fence.challenge()))
            fence.activate(await activate(receipt) or "")
        self.begin(name)

    def begin(self, name: str) -> None:
        self.active.add(name)
        self._changed(name)

    def detach(self, name: str) -> None:
        self.active.discard(name)
        self._changed(name)

    def next_change(self, name: str) -> asyncio.Future[None]:
        waiting = self._waiting[name] = asyncio.get_running_loop().create_future()
        return waiting

    def _changed(self, name: str) -> None:
        if (waiting := self._waiting.pop(name, None)) and not waiting.done():
            waiting.set_result(None)


class System(Protocol):
    """Each call returns once the command is durable, which may be before a replica has seen it."""

    sandboxes: Sandboxes

    async def admit(self, name: str) -> object: ...

    async def suspend(self, name: str) -> object: ...

    async def resume(self, name: str) -> object: ...

    async def revoke(self, name: str) -> object: ...

    async def add_replicas(self, number: int) -> None: ...

    async def lose_a_replica_with(self, names: list[str]) -> Callable[[], Awaitable[float]]:
        """Admit the sandboxes on one replica, add the others, and silence that one.

        Once they have moved, the returned function gives the Unix time at which its lease ran out.
        """


async def run_and_wait(
    system: System, command: Callable[[str], Awaitable[object]], name: str
) -> None:
    """Run a command, and wait until a replica has acted on it."""
    change = system.sandboxes.next_change(name)
    await command(name)
    await change
