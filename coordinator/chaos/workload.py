"""What the clients do: ordinary commands, repeats, and attempts that must be refused."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import count
from random import Random
from typing import Any, NamedTuple

from coordinator.chaos.cast import WORKSPACES
from coordinator.chaos.checker.history import Box, Call, Status
from coordinator.chaos.clients import Clients
from coordinator.chaos.runtimes import Runtimes
from coordinator.errors import Unavailable
from coordinator.protocol.keys import SigningKey

CALLERS = 3
RETRIES = 2
_NEXT = {
    "running": {"suspend": 6, "revise": 4, "rotate": 2, "restart": 2, "revoke": 3, "delete": 1},
    "suspended": {"resume": 12, "revise": 2, "revoke": 1, "delete": 1},
    "stopped": {"restart": 8, "delete": 1},
}
_ANY_TIME = {"lookup": 2, "inspect": 1, "repeat": 1, "go back": 2, "trespass": 1}
_OPENING = ("suspend", "resume", "revise", "trespass", "revoke", "go back", "restart")


class Sent(NamedTuple):
    key: SigningKey
    kind: str
    box: Box
    fields: dict[str, Any]


class Workload:
    def __init__(self, clients: Clients, runtimes: Runtimes, random: Random, pace_s: float) -> None:
        self._clients, self._runtimes, self._random = clients, runtimes, random
        self._clock, self._pace_s = clients.clock, pace_s
        self._numbers = count(1)
        self._boxes: list[Box] = []
        self._known: dict[Box, Status] = {}
        self._retired: defaultdict[Box, list[str]] = defaultdict(list)
        self._deleted: list[Box] = []
        self._last: Sent | None = None
        self.bystanders: list[Box] = []
        """No command names them after their admission."""
        self.dead: set[str] = set()
        """The names of replicas whose processes are known to have died."""

    async def populate(self, busy: int, bystanders: int) -> None:
        boxes = [self._new_box() for _ in range(busy + bystanders)]
        self._boxes, self.bystanders = boxes[:busy], boxes[busy:]
        await asyncio.gather(*map(self._admit, boxes))

    async def run(self, disruptive: bool, may_delete_a_workspace: bool = False) -> None:
        """Until cancelled. Only a `disruptive` operator drains and evicts."""
        async with asyncio.TaskGroup() as group:
            for caller in range(CALLERS):
                group.create_task(self._call_all(_OPENING if caller == 0 else ()))
            if disruptive:
                group.create_task(self._operate_all(may_delete_a_workspace))

    async def _call_all(self, opening: tuple[str, ...]) -> None:
        for action in opening:  # so that even a short run tries everything
            await self._act(0, action)
            await self._clock.sleep(self._pace_s / 4)
        while True:
            await self._clock.sleep(self._random.expovariate(1 / self._pace_s))
            place = self._random.randrange(len(self._boxes))
            known = self._known.get(self._boxes[place])
            if known is None:
                await self._admit(self._boxes[place])
                continue
            stage = known.phase if known.phase in _NEXT else "running"
            choices = _NEXT[stage] | _ANY_TIME
            await self._act(place, *self._random.choices(list(choices), list(choices.values())))

    async def _act(self, place: int, action: str) -> None:
        box, random = self._boxes[place], self._random
        generation = box in self._known and self._known[box].generation
        if action in ("lookup", "inspect", "resume"):
            await self._send(action, box)
        elif action == "suspend":
            call = await self._send(action, box)
            if call.status and (fence := self._runtimes.fences.get((box, generation or ""))):
                fence.suspend()
                self._known[box] = call.status._replace(phase="suspended")
        elif action == "revise":
            await self._send(action, box, policy=f"policy {random.randrange(4)}".encode())
        elif action == "rotate":
            await self._send("revise", box, auth_epoch=next(self._numbers))
        elif action == "restart":
            self._retired[box].append(generation or "1")
            await self._start("restart", box, f"g{next(self._numbers)}")
        elif action == "revoke":
            self._retired[box].append(generation or "1")
            if status := (await self._send(action, box, generation=generation or "1")).status:
                self._known[box] = status._replace(phase="stopped")
        elif action == "delete":
            await self._replace(place)
        elif action == "repeat" and self._last:
            key, kind, about, fields = self._last
            await self._clients.ask(key, kind, about, **fields)
        elif action == "go back":
            await self._go_back(box)
        elif action == "trespass":
            keys = self._clients.cast.authorities
            stranger = next(key for name, key in keys.items() if name != box.workspace)
            await self._clients.ask(stranger, random.choice(["suspend", "delete", "inspect"]), box)

    async def _replace(self, place: int) -> None:
        """Delete a sandbox, and admit another. Sometimes a removal races that admission."""
        old, new = self._boxes[place], self._new_box()
        self._boxes[place] = new
        self._deleted.append(old)
        await self._send("delete", old)
        rivals = [self._send("revoke", new, generation="1")] if self._random.random() < 0.3 else []
        await asyncio.gather(self._admit(new), *rivals)

    async def _go_back(self, box: Box) -> None:
        random = self._random
        if self._deleted and random.random() < 0.5:
            await self._start("admit", random.choice(self._deleted), "1")
        elif self._retired[box]:
            await self._start("restart", box, random.choice(self._retired[box]))
        else:
            await self._send("revise", box, policy=b"an old policy", policy_revision=0)

    async def _admit(self, box: Box) -> None:
        if (await self._start("admit", box, "1", policy=b"policy 0")).outcome == "refused":
            await self._start("admit", box, f"g{next(self._numbers)}")
            await self._send("inspect", box)

    async def _start(self, kind: str, box: Box, generation: str, **fields: Any) -> Call:
        runtime_key = self._clients.cast.runtime.public
        return await self._send(kind, box, generation=generation, runtime_key=runtime_key, **fields)

    async def _send(self, kind: str, box: Box, **fields: Any) -> Call:
        cast = self._clients.cast
        spare = (
            box.workspace == WORKSPACES[0] and box in self._known and self._random.random() < 0.1
        )
        key = cast.spare if spare else cast.authorities[box.workspace]
        if kind not in ("lookup", "inspect", "revoke", "delete"):
            fields["command_id"] = f"c{next(self._numbers)}"
            self._last = Sent(key, kind, box, fields)
        for _ in range(1 + RETRIES):
            call = await self._clients.ask(key, kind, box, **fields)
            if call.outcome != "unknown":
                break
        if call.status is not None:
            self._known[box] = call.status
        return call

    async def _operate_all(self, may_delete_a_workspace: bool) -> None:
        clients, random = self._clients, self._random
        while True:
            await self._clock.sleep(random.expovariate(1 / (1.5 * clients.history.lease_s)))
            draw = random.random()
            if draw < 0.1:
                await clients.operate("revoke_key", clients.cast.spare.public.id)
            elif draw < 0.2 and may_delete_a_workspace:
                await clients.operate("delete_workspace", WORKSPACES[1])
            else:
                with suppress(Unavailable):
                    await self._retire_a_replica()

    async def _retire_a_replica(self) -> None:
        clients = self._clients
        live = [r for r in await clients.operator.replicas() if r.state in ("live", "silent")]
        if doomed := [replica for replica in live if replica.name in self.dead]:
            await clients.operate("attest_death", doomed[0].id)
        elif live:
            replica = self._random.choice(live).id
            if self._random.random() < 0.7:
                await clients.operate("drain", replica)
                await self._clock.sleep(self._pace_s)
            await clients.operate("evict", replica)

    def _new_box(self) -> Box:
        number = next(self._numbers)
        return Box(WORKSPACES[number % 3 == 0], f"box-{number}")
