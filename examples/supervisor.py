"""A supervisor, a runtime and a gateway, in one process so that it runs as it is.

COORDINATOR_CONFIG=path/to/coordinator.toml python examples/supervisor.py
"""

import asyncio
import contextlib
import uuid
from dataclasses import dataclass, field

from coordinator import Authority, Config, Fence, Phase, Replica, Session, SigningKey


@dataclass
class Runtime:
    """The trusted process inside a sandbox. A real supervisor reaches it over a connection."""

    fence: Fence
    requests: asyncio.Queue[str] = field(default_factory=asyncio.Queue)
    answers: asyncio.Queue[str] = field(default_factory=asyncio.Queue)


runtimes: dict[str, Runtime] = {}


async def supervise(session: Session) -> None:
    """Serve one session. It is cancelled when ownership ends."""
    runtime = runtimes[session.sandbox]
    await attach(session, runtime.fence)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(serve_requests(session, runtime))
        async for terms in session.revisions():
            serving.cancel()  # nothing that the old policy allowed may stay open
            session.acknowledge(terms)
            serving = tasks.create_task(serve_requests(session, runtime))


async def attach(session: Session, fence: Fence) -> None:
    if session.grant is None:  # the pool waives receipts
        await session.activate()
        return
    receipt = fence.accept(session.grant, session.prove(fence.challenge()))
    if activation := await session.activate(receipt):
        fence.activate(activation)


async def serve_requests(session: Session, runtime: Runtime) -> None:
    allowed = (session.terms.policy or b"").decode().split()
    while True:
        host = await runtime.requests.get()
        session.check()  # before every action; raises Fenced
        if session.grant is not None:
            runtime.fence.check(session.epoch)  # the runtime's own check of what reaches it
        verdict = "allowed" if host in allowed else "denied"
        runtime.answers.put_nowait(f"{host} {verdict} at epoch {session.epoch}")


async def gateway(authority: Authority, config: Config) -> None:
    sandbox, key = str(uuid.uuid4()), SigningKey.generate()
    fence = Fence(
        key, root=config.root, cell=config.cell, workspace=config.workspace, sandbox=sandbox
    )
    runtime = runtimes[sandbox] = Runtime(fence)

    async def ask(host: str) -> None:
        await authority.wait_for(sandbox, Phase.ACTIVE)
        runtime.requests.put_nowait(host)
        async with asyncio.timeout(10):
            print(await runtime.answers.get())

    await authority.admit(sandbox, runtime_key=key.public, policy=b"api.example.com")
    await ask("api.example.com")

    await authority.revise(sandbox, policy=b"docs.example.com")
    await ask("api.example.com")

    await authority.suspend(sandbox)
    await authority.wait_for(sandbox, Phase.SUSPENDED)
    fence.suspend()
    fence.restore()
    await authority.resume(sandbox)
    await ask("docs.example.com")

    await authority.delete(sandbox)


async def main() -> None:
    config = Config.load()
    async with (
        Authority.connect(config) as authority,
        Replica.connect(config, pool="default", capacity=5000) as replica,
    ):
        serving = asyncio.create_task(replica.serve(supervise))
        await gateway(authority, config)
        serving.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await serving


if __name__ == "__main__":
    asyncio.run(main())
