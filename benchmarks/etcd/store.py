"""Compare-and-swap, leases and watches on etcd's own gRPC stubs."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from pyetcd.etcdrpc import rpc_pb2, rpc_pb2_grpc

from benchmarks.loads import CALLERS

SWAPS_PER_TRANSACTION = 64
"""A swap is up to two operations, and etcd allows 128 by default."""
TRANSACTIONS_IN_FLIGHT = 4


class Swap(NamedTuple):
    """Replace `old` with `new`. An empty `old` means that the key must not exist."""

    key: bytes
    old: bytes
    new: bytes
    other: tuple[bytes, bytes | None] | None = None
    """A second key to write in the same step, or with None to delete."""
    alive: bytes | None = None
    """A key that must exist."""


class Conflict(Exception):
    pass


class EtcdStore:
    """One transaction for each swap."""

    def __init__(self, channel: Any) -> None:
        self._kv = rpc_pb2_grpc.KVStub(channel)
        self._watches = rpc_pb2_grpc.WatchStub(channel)
        self._leases = rpc_pb2_grpc.LeaseStub(channel)
        self._places = asyncio.Semaphore(CALLERS)

    async def swap(self, swap: Swap) -> None:
        async with self._places:
            if not await self._commit([swap]):
                raise Conflict(swap.key)

    async def watch(self, prefix: bytes) -> AsyncIterator[Any]:
        """Start a watch, and return its events once it is in place."""
        stream, after = self._watches.Watch(), prefix[:-1] + bytes([prefix[-1] + 1])
        create = rpc_pb2.WatchCreateRequest(key=prefix, range_end=after)
        await stream.write(rpc_pb2.WatchRequest(create_request=create))
        await stream.read()

        async def events() -> AsyncIterator[Any]:
            while True:
                for event in (await stream.read()).events:
                    yield event

        return events()

    async def register(self, key: bytes, lease_s: int) -> int:
        """Write a key that lives as long as its lease, whose id is returned."""
        lease: int = (await self._leases.LeaseGrant(rpc_pb2.LeaseGrantRequest(TTL=lease_s))).ID
        await self._kv.Put(rpc_pb2.PutRequest(key=key, lease=lease))
        return lease

    async def keep_alive(self, lease: int, every_s: float) -> None:
        stream = self._leases.LeaseKeepAlive()
        while True:
            await stream.write(rpc_pb2.LeaseKeepAliveRequest(ID=lease))
            await stream.read()
            await asyncio.sleep(every_s)

    async def _commit(self, swaps: Sequence[Swap]) -> bool:
        request, compare = rpc_pb2.TxnRequest(), rpc_pb2.Compare
        for key, old, new, other, alive in swaps:
            if old:
                request.compare.add(key=key, target=compare.VALUE, value=old)
            else:
                request.compare.add(key=key, target=compare.VERSION, version=0)
            if alive:
                request.compare.add(key=alive, result=compare.GREATER, version=0)
            put = request.success.add().request_put
            put.key, put.value = key, new
            if other and other[1] is None:
                request.success.add().request_delete_range.key = other[0]
            elif other:
                put = request.success.add().request_put
                put.key, put.value = other[0], other[1] or b""
        return bool((await self._kv.Txn(request, wait_for_ready=True)).succeeded)


class BatchingStore(EtcdStore):
    """Share one transaction among the swaps that queue up while others are in flight."""

    def __init__(self, channel: Any) -> None:
        super().__init__(channel)
        self._waiting = asyncio.Queue[tuple[Swap, asyncio.Future[bool]]]()

    async def swap(self, swap: Swap) -> None:
        done = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((swap, done))
        if not await done:  # another swap in its batch may be the one that failed
            await super().swap(swap)

    async def run(self) -> None:
        await asyncio.gather(*(self._commit_all() for _ in range(TRANSACTIONS_IN_FLIGHT)))

    async def _commit_all(self) -> None:
        while True:
            batch = [await self._waiting.get()]
            while len(batch) < SWAPS_PER_TRANSACTION and not self._waiting.empty():
                batch.append(self._waiting.get_nowait())
            succeeded = await self._commit([swap for swap, _ in batch])
            for _, done in batch:
                if not done.done():
                    done.set_result(succeeded)
