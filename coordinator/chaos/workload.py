"""What the clients do: ordinary commands, repeats, and attempts that must be refused."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import count
from random import Random
from typing import Any, NamedTuple
from uuid import UUID

from coordinator.chaos.checker.history import BAD_POLICY, Call, SandboxRef, Status
from coordinator.chaos.clients import Clients
from coordinator.chaos.runtimes import RecordingRuntimes
from coordinator.chaos.tenants import WORKSPACES
from coordinator.errors import Unavailable
from coordinator.protocol.keys import PublicKey, SigningKey

RETRIES = 2
_NEXT = {
    "running": {"suspend": 6, "revise": 4, "rotate": 2, "restart": 2, "revoke": 3, "delete": 1},
    "suspended": {"resume": 12, "revise": 2, "revoke": 1, "delete": 1},
    "stopped": {"restart": 8, "delete": 1},
}
_ANY_TIME = {"lookup": 2, "inspect": 1, "repeat": 1, "revive": 2, "out of scope": 1}
_ANY_TIME |= {"relocate": 2, "relabel": 1, "bad policy": 1, "nap": 3, "doze": 5, "tenancy": 1}
_FIRST_ACTIONS = ("suspend", "resume", "revise", "out of scope", "revoke", "revive", "restart")


class Sent(NamedTuple):
    key: SigningKey
    kind: str
    sandbox: SandboxRef
    fields: dict[str, Any]


class Workload:
    def __init__(
        self,
        clients: Clients,
        runtimes: RecordingRuntimes,
        random: Random,
        pace_s: float,
        callers: int = 3,
    ) -> None:
        """Each caller waits `pace_s` on average between its actions."""
        self._clients, self._runtimes, self._random = clients, runtimes, random
        self._clock, self._pace_s, self._callers = clients.clock, pace_s, callers
        self._numbers = count(1)
        self._sandboxes: list[SandboxRef] = []
        self._known: dict[SandboxRef, Status] = {}
        self._retired: defaultdict[SandboxRef, list[str]] = defaultdict(list)
        self._deleted: list[SandboxRef] = []
        self._runtime_keys: defaultdict[SandboxRef, list[PublicKey]] = defaultdict(list)
        self._last: Sent | None = None
        self._revocations: dict[SandboxRef, Sent] = {}
        self.bystanders: list[SandboxRef] = []
        """Sandboxes that no command names after their admission."""
        self.dead: set[str] = set()
        """The names of replicas whose processes are known to have died."""

    async def populate(self, busy: int, bystanders: int) -> None:
        sandboxes = [self._new_sandbox() for _ in range(busy + bystanders)]
        self._sandboxes, self.bystanders = sandboxes[:busy], sandboxes[busy:]
        await asyncio.gather(*map(self._admit, sandboxes))

    async def run(self, disruptive: bool, may_delete_a_workspace: bool = False) -> None:
        """Send commands until cancelled. Only a `disruptive` run drains and evicts."""
        async with asyncio.TaskGroup() as group:
            for caller in range(self._callers):
                group.create_task(self._call_all(_FIRST_ACTIONS if caller == 0 else ()))
            if disruptive:
                group.create_task(self._operate_all(may_delete_a_workspace))

    async def _call_all(self, first_actions: tuple[str, ...]) -> None:
        for action in first_actions:  # so that even a short run tries everything
            await self._act(0, action)
            await self._clock.sleep(self._pace_s / 4)
        while True:
            await self._clock.sleep(self._random.expovariate(1 / self._pace_s))
            slot = self._random.randrange(len(self._sandboxes))
            known = self._known.get(self._sandboxes[slot])
            if known is None:
                await self._admit(self._sandboxes[slot])
                continue
            phase = known.phase if known.phase in _NEXT else "running"
            choices = _NEXT[phase] | _ANY_TIME
            await self._act(slot, *self._random.choices(list(choices), list(choices.values())))

    async def _act(self, slot: int, action: str) -> None:
        sandbox, random = self._sandboxes[slot], self._random
        generation = sandbox in self._known and self._known[sandbox].generation
        if action in ("lookup", "inspect", "resume"):
            await self._send(action, sandbox)
        elif action in ("suspend", "doze"):
            call = await (
                self._send(action, sandbox) if action == "suspend" else self._doze(sandbox)
            )
            if call.status and (fence := self._runtimes.fences.get((sandbox, generation or ""))):
                fence.suspend()
                self._known[sandbox] = call.status._replace(phase="suspended")
        elif action == "nap":  # faster than any owner can follow, and than some quotas allow
            for step in ("suspend", "resume") * random.randint(1, 2):
                await self._act(slot, step)
        elif action == "revise":
            await self._send(action, sandbox, policy=f"policy {random.randrange(4)}".encode())
        elif action in ("relocate", "relabel", "bad policy"):
            await self._act_at_level_2(sandbox, action)
        elif action == "tenancy":
            await self._create_and_delete_a_workspace()
        elif action == "rotate":
            await self._send("revise", sandbox, auth_epoch=next(self._numbers))
        elif action == "restart":
            self._retired[sandbox].append(generation or "1")
            await self._start("restart", sandbox, f"g{next(self._numbers)}")
            if sent := self._revocations.pop(sandbox, None):  # it must spare the new generation
                await self._clients.ask(sent.key, sent.kind, sandbox, **sent.fields)
        elif action == "revoke":
            self._retired[sandbox].append(generation or "1")
            named = {"generation": generation or "1"}
            call = await self._send(action, sandbox, **(named if random.random() < 0.5 else {}))
            if call.reason == "unknown_format":  # the cell is at level 1
                call = await self._send(action, sandbox, **named)
            if call.status:
                self._known[sandbox] = call.status._replace(phase="stopped")
        elif action == "delete":
            await self._replace(slot)
        elif action == "repeat" and self._last:
            key, kind, about, fields = self._last
            await self._clients.ask(key, kind, about, **fields)
        elif action == "revive":
            await self._try_to_revive(sandbox)
        elif action == "out of scope":
            keys = self._clients.tenants.authorities
            stranger = next(key for name, key in keys.items() if name != sandbox.workspace)
            kind = random.choice(["suspend", "delete", "inspect"])
            await self._clients.ask(stranger, kind, sandbox)

    async def _doze(self, sandbox: SandboxRef) -> Call:
        """Suspend a sandbox if it is idle, after a moment in which it may get work."""
        key, since_ms = self._clients.tenants.authorities[sandbox.workspace], None
        with suppress(Unavailable):
            status = await self._clients.authorities[key].lookup(
                sandbox.id, workspace=sandbox.workspace
            )
            since_ms = status.idle_since_ms if status else None
        if since_ms is None:
            limit_s = self._random.choice([0, 1, 4])
            await self._clients.ask(key, "revise", sandbox, suspend_after_idle=limit_s)
        await self._clock.sleep(self._random.uniform(0, self._pace_s / 2))
        return await self._clients.ask(key, "suspend", sandbox, if_idle_since=since_ms or 0)

    async def _create_and_delete_a_workspace(self) -> None:
        """Either authority sends each command, though only one can own the workspace."""
        clients, name = self._clients, str(UUID(int=next(self._numbers)))
        await clients.allow_templates()
        for kind in ("create_workspace", "delete_workspace", "create_workspace"):
            key = clients.tenants.authorities[self._random.choice(WORKSPACES)]
            await clients.change_workspace(key, kind, name)

    async def _act_at_level_2(self, sandbox: SandboxRef, action: str) -> None:
        """Send commands that a cell at level 1 must refuse."""
        random, keys = self._random, self._runtime_keys[sandbox]
        if action == "relocate":
            new, earlier = self._runtimes.new_key(), [self._clients.tenants.runtime.public, *keys]
            for key in new, *([random.choice(earlier)] if random.random() < 0.4 else []):
                address = f"pod-{next(self._numbers)}:7443"
                call = await self._send("resume", sandbox, runtime_key=key, runtime_address=address)
                if call.outcome == "ok":
                    keys.append(key)
            return
        labels = {"team": random.choice(["a", "b", None])}
        call = await self._send("revise", sandbox, labels=labels, actor="chaos", reason=action)
        if action == "relabel":
            await self._send("revise", sandbox, policy=b"policy a", selector="team=a")
        elif call.outcome == "ok":
            await self._send("revise", sandbox, policy=BAD_POLICY)
            if random.random() < 0.8:  # it races the owner's rejection
                await self._send("revise", sandbox, policy=b"policy 0")

    async def _replace(self, slot: int) -> None:
        """Delete a sandbox, and admit another. Sometimes a removal races that admission."""
        old, new = self._sandboxes[slot], self._new_sandbox()
        self._sandboxes[slot] = new
        self._deleted.append(old)
        await self._send("delete", old)
        rivals = [self._send("revoke", new, generation="1")] if self._random.random() < 0.3 else []
        await asyncio.gather(self._admit(new), *rivals)

    async def _try_to_revive(self, sandbox: SandboxRef) -> None:
        random = self._random
        if self._deleted and random.random() < 0.5:
            await self._start("admit", random.choice(self._deleted), "1")
        elif self._retired[sandbox]:
            await self._start("restart", sandbox, random.choice(self._retired[sandbox]))
        else:
            await self._send("revise", sandbox, policy=b"an old policy", policy_revision=0)

    async def _admit(self, sandbox: SandboxRef) -> None:
        if (await self._start("admit", sandbox, "1", policy=b"policy 0")).outcome == "refused":
            await self._start("admit", sandbox, f"g{next(self._numbers)}")
            await self._send("inspect", sandbox)

    async def _start(self, kind: str, sandbox: SandboxRef, generation: str, **fields: Any) -> Call:
        first = self._clients.tenants.runtime.public
        key = self._runtimes.new_key() if self._runtime_keys[sandbox] else first
        return await self._send(kind, sandbox, generation=generation, runtime_key=key, **fields)

    async def _send(self, kind: str, sandbox: SandboxRef, **fields: Any) -> Call:
        tenants = self._clients.tenants
        has_spare = sandbox.workspace == WORKSPACES[0] and sandbox in self._known
        spare = has_spare and self._random.random() < 0.1
        key = tenants.spare if spare else tenants.authorities[sandbox.workspace]
        if kind not in ("lookup", "inspect", "revoke", "delete"):
            fields["command_id"] = f"c{next(self._numbers)}"
            self._last = Sent(key, kind, sandbox, fields)
        of_the_current = kind == "revoke" and not fields
        if of_the_current:
            fields["command_id"] = f"c{next(self._numbers)}"
        for _ in range(1 + RETRIES):
            call = await self._clients.ask(key, kind, sandbox, **fields)
            if call.outcome != "unknown":
                break
        if of_the_current and call.outcome == "ok":
            self._revocations[sandbox] = Sent(key, kind, sandbox, fields)
        if call.status is not None:
            self._known[sandbox] = call.status
        return call

    async def _operate_all(self, may_delete_a_workspace: bool) -> None:
        clients, random = self._clients, self._random
        while True:
            await self._clock.sleep(random.expovariate(1 / (1.5 * clients.history.lease_s)))
            draw = random.random()
            if draw < 0.1:
                await clients.operate("revoke_key", clients.tenants.spare.public.id)
            elif draw < 0.2 and may_delete_a_workspace:
                await clients.operate("delete_workspace", WORKSPACES[1])
            else:
                with suppress(Unavailable):
                    await self._retire_a_replica()

    async def _retire_a_replica(self) -> None:
        clients = self._clients
        live = [r for r in await clients.operator.replicas() if r.state in ("live", "silent")]
        if dead := [replica for replica in live if replica.name in self.dead]:
            await clients.operate("attest_death", dead[0].id)
        elif live:
            replica = self._random.choice(live).id
            if self._random.random() < 0.7:
                deadline = self._random.choice([None, 0.5, 2])
                await clients.operate("drain", replica, deadline=deadline)
                await self._clock.sleep(self._pace_s)
                if self._random.random() < 0.3:
                    undone = await clients.operate("uncordon", replica)
                    if undone.outcome == "ok":
                        return
            await clients.operate("evict", replica)

    def _new_sandbox(self) -> SandboxRef:
        number = next(self._numbers)
        return SandboxRef(WORKSPACES[number % 3 == 0], f"box-{number}")
