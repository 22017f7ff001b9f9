"""The demo's sandboxes: a real `Fence` for each, behind one loopback socket."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from coordinator import Fence, Fenced, PublicKey, SigningKey
from coordinator.local.processes import HOST


@dataclass
class Runtime:
    key: SigningKey
    fence: Fence
    receipts: set[int] = field(default_factory=set)
    writes: list[tuple[int, str, str]] = field(default_factory=list)
    """The epoch, replica and policy of each write that the fence let through."""

    def answer(self, call: str, arguments: list[Any]) -> str | None:
        match call, arguments:
            case "challenge", []:
                return self.fence.challenge()
            case "accept", [str(grant), str(proof)]:
                receipt = self.fence.accept(grant, proof)
                self.receipts.add(self.fence.epoch)
                return receipt
            case "activate", [str(activation)]:
                self.fence.activate(activation)
            case "write", [int(epoch), str(replica), str(policy)]:
                self.fence.check(epoch)
                self.writes.append((epoch, replica, policy))
            case _:
                raise Fenced("no such call")
        return None


class Runtimes(dict[str, Runtime]):
    def add(self, sandbox: str, root: PublicKey) -> PublicKey:
        key = SigningKey.generate()
        self[sandbox] = Runtime(key, Fence(key, root=root, sandbox=sandbox))
        return key.public

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[int]:
        server = await asyncio.start_server(self._converse, HOST, 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, ValueError, KeyError, TypeError, asyncio.CancelledError):
            sandbox, call, *arguments = json.loads(await reader.readline())
            try:
                answer = {"value": self[sandbox].answer(call, arguments)}
            except Fenced as refusal:
                answer = {"refused": str(refusal)}
            writer.write(json.dumps(answer).encode() + b"\n")
        writer.close()


async def call(port: int, sandbox: str, *message: object) -> Any:
    """A supervisor's side of the socket. Raises `Fenced` if the runtime refuses."""
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(json.dumps([sandbox, *message]).encode() + b"\n")
        answer = json.loads(await reader.readline())
    finally:
        writer.close()
    if "refused" in answer:
        raise Fenced(answer["refused"])
    return answer["value"]
