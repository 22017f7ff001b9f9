"""Ownership on etcd: a row for each sandbox, a watched key for each session, a lease per replica.

A cycle is four transactions and two watch events, the least that keeps one owner and rising epochs.
Where there was a choice, it went to etcd: the gateway and the replicas share one cache of the rows,
so nobody reads or watches them, and the replica checks its own receipt without a round trip.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import grpc
import msgpack

from benchmarks.etcd.store import BatchingStore, EtcdStore, Swap
from benchmarks.etcd.tokens import TokenIssuer
from benchmarks.loads import for_each
from benchmarks.servers import BenchServers
from benchmarks.system import REPLICAS, Sandboxes, run_and_wait
from coordinator import SigningKey
from coordinator.protocol.timing import DEFAULT_LEASE_MS, Timing


class Row(NamedTuple):
    phase: str
    epoch: int = 0
    owner: str | None = None


class Etcd:
    def __init__(self, store: EtcdStore, receipts: bool, timing: Timing, group: asyncio.TaskGroup):
        self._store, self._timing, self._group = store, timing, group
        self._issuer = TokenIssuer()
        self.sandboxes = Sandboxes(self._issuer.root, receipts)
        self.tasks: set[asyncio.Task[None]] = set()
        self._rows: dict[str, Row] = {}
        self._keys: dict[str, SigningKey] = {}
        self._loads: dict[str, int] = {}
        self._heartbeats: dict[str, asyncio.Task[None]] = {}

    async def admit(self, name: str) -> None:
        self.sandboxes.create(name)
        await self.resume(name)

    async def resume(self, name: str) -> None:
        owner = min(self._loads, key=self._loads.__getitem__)
        self._loads[owner] += 1
        epoch = (self._rows[name].epoch if name in self._rows else 0) + 1
        grant = None
        if self.sandboxes.receipts:
            grant = self._issuer.grant(name, epoch, self._keys[owner].public)
        session = _session_key(owner, name), msgpack.packb(grant)
        await self._set(name, Row("reserved", epoch, owner), session, f"/replicas/{owner}".encode())

    async def suspend(self, name: str, phase: str = "releasing") -> None:
        _, epoch, owner = self._rows[name]
        await self._set(name, Row(phase, epoch, owner), (_session_key(owner, name), None))

    async def revoke(self, name: str) -> None:
        await self.suspend(name, "revoking")

    async def add_replicas(self, number: int) -> None:
        for _ in range(number):
            key = SigningKey.generate()
            owner, timing = key.public.id, self._timing
            events = await self._store.watch(_session_key(owner, ""))
            lease_s = timing.lease_ms // 1000
            lease = await self._store.register(f"/replicas/{owner}".encode(), lease_s)
            self._keys[owner], self._loads[owner] = key, 0
            self._start(self._serve(key, events))
            send_heartbeat = self._store.keep_alive(lease, timing.heartbeat_ms / 1000)
            self._heartbeats[owner] = self._start(send_heartbeat)

    async def lose_a_replica_with(self, names: list[str]) -> Callable[[], Awaitable[float]]:
        await self.add_replicas(1)
        [victim] = self._loads
        await for_each(names, partial(run_and_wait, self, self.admit))
        await self.add_replicas(REPLICAS)
        expiries = await self._store.watch(b"/replicas/")
        self._heartbeats[victim].cancel()
        self.sandboxes.active.clear()
        expired = asyncio.get_running_loop().create_future()

        async def reassign() -> None:
            await anext(expiries)
            expired.set_result(time.time())  # etcd looks for expiries only twice a second
            del self._loads[victim]
            await for_each(names, self.resume)

        self._start(reassign())
        return lambda: expired

    async def _serve(self, key: SigningKey, events: AsyncIterator[Any]) -> None:
        ended: dict[str, asyncio.Future[None]] = {}
        async for event in events:
            name = event.kv.key.decode().rpartition("/")[2]
            if event.type == event.DELETE:
                ended.pop(name).set_result(None)
            else:
                ended[name] = asyncio.get_running_loop().create_future()
                self._start(self._session(key, name, msgpack.unpackb(event.kv.value), ended[name]))

    async def _session(
        self, key: SigningKey, name: str, grant: str | None, ended: asyncio.Future[None]
    ) -> None:
        (_, epoch, _), owner, issuer = self._rows[name], key.public.id, self._issuer

        async def activate(receipt: str | None) -> str | None:
            activation = receipt and issuer.activation(receipt, self.sandboxes.keys[name])
            await self._set(name, Row("active", epoch, owner))
            return activation

        prove = partial(issuer.proof, key, name, epoch, grant or "")
        await self.sandboxes.attach(name, grant, prove, activate)
        await ended
        self._loads[owner] -= 1
        if self._rows[name].phase == "revoking":
            self.sandboxes.detach(name)
            await self._set(name, Row("stopped", epoch))
        else:
            await self._set(name, Row("suspended", epoch))
            self.sandboxes.detach(name)  # only now could a resume's compare succeed

    async def _set(
        self,
        name: str,
        row: Row,
        other: tuple[bytes, bytes | None] | None = None,
        alive: bytes | None = None,
    ) -> None:
        # The cache is written first, because a watch event can overtake the transaction's answer.
        old, self._rows[name] = self._rows.get(name), row
        before = b"" if old is None else msgpack.packb(old)
        key = f"/sandboxes/{name}".encode()
        await self._store.swap(Swap(key, before, msgpack.packb(row), other, alive))

    def _start(self, work: Any) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task


def _session_key(owner: str | None, name: str) -> bytes:
    return f"/sessions/{owner}/{name}".encode()


@asynccontextmanager
async def deployed(
    servers: BenchServers,
    *,
    receipts: bool = False,
    batched: bool = False,
    lease_ms: int = DEFAULT_LEASE_MS,
) -> AsyncIterator[Etcd]:
    """Start an etcd of its own, with no replica yet."""
    direct = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    async with (
        servers.etcd() as address,
        grpc.aio.insecure_channel(address, direct) as channel,
        asyncio.TaskGroup() as group,
    ):
        await channel.channel_ready()
        store = BatchingStore(channel) if batched else EtcdStore(channel)
        etcd = Etcd(store, receipts, Timing(lease_ms=lease_ms), group)
        if isinstance(store, BatchingStore):
            etcd.tasks.add(group.create_task(store.run()))
        yield etcd
        for task in etcd.tasks:
            task.cancel()
