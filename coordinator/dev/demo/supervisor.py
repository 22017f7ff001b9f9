"""A replica process for the demo. It writes to each runtime while `check()` passes.

A line `SANDBOX EPOCH` on standard input makes it try that session, however stale, and print what
its own SDK and the runtime each say.
"""

import asyncio
import json
import sys
from contextlib import suppress

from coordinator import Fenced, Replica, Session
from coordinator.dev.local.rpc import call
from coordinator.tasks import background

WRITE_EVERY_S = 0.1


class DemoSupervisor:
    def __init__(self, name: str, port: int) -> None:
        self._name, self._port = name, port
        self._sessions: dict[tuple[str, int], Session] = {}

    async def supervise(self, session: Session) -> None:
        port, sandbox = self._port, session.sandbox
        self._sessions[sandbox, session.epoch] = session
        proof = session.prove(await call(port, sandbox, "challenge"))
        receipt = await call(port, sandbox, "accept", session.grant, proof)
        await call(port, sandbox, "activate", await session.activate(receipt))
        async with background(self._keep_writing(session)):
            async for terms in session.revisions():
                session.acknowledge(terms)

    async def answer_probes(self) -> None:
        lines = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
        async for line in lines:
            sandbox, epoch = line.decode().split()
            session = self._sessions[sandbox, int(epoch)]
            refusals: dict[str, str | None] = {"sdk": None, "runtime": None}
            try:
                session.check()
            except Fenced as refusal:
                refusals["sdk"] = str(refusal)
            try:
                await self._write(session)  # as if it had paused just after a check that passed
            except Fenced as refusal:
                refusals["runtime"] = str(refusal)
            print(json.dumps(refusals), flush=True)

    async def _keep_writing(self, session: Session) -> None:
        while True:
            with suppress(Fenced):
                session.check()
                await self._write(session)
            await asyncio.sleep(WRITE_EVERY_S)

    async def _write(self, session: Session) -> None:
        policy = (session.terms.policy or b"").decode()
        await call(self._port, session.sandbox, "write", session.epoch, self._name, policy)


async def main(config: str, name: str, port: str) -> None:
    supervisor = DemoSupervisor(name, int(port))
    async with (
        Replica.connect(config, name=name, timeout=60) as replica,
        background(replica.serve(supervisor.supervise)),
    ):
        await supervisor.answer_probes()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
