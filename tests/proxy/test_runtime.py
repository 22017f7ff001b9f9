"""A real runtime and a real supervisor, in a cell whose time the test moves."""

import asyncio
import time

from coordinator import SigningKey
from coordinator.cli import load_command
from coordinator.dev.local.processes import HOST, free_port
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.agent import Agent, RuntimeOptions
from coordinator.proxy.runtime.runtime import Runtime
from coordinator.proxy.supervisor.dialer import Dialer
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.supervisor import Supervisor
from coordinator.proxy.wire.identity import TlsIdentity
from coordinator.proxy.wire.sockets import listening
from coordinator.proxy.wire.tls import HANDSHAKE_S
from coordinator.tasks import background
from coordinator.testing import MemoryCell

A_WEEK_S = 7 * 86_400


async def test_by_default_a_runtime_waits_for_an_owner_without_a_limit(tmp_path, monkeypatch):
    key, loop = SigningKey.generate(), asyncio.get_running_loop()
    given = load_command("runtime").make_context("runtime", ["box", "--key", "unread"])
    addresses = [Destination(HOST, free_port()) for _ in range(2)]
    options = RuntimeOptions(*addresses, hold_s=0, window_s=given.params["window_s"])
    service = {"address": f"{HOST}:{free_port()}", "key": str(key.public)}
    settings = Settings(version=1, credentials=service, decision_log=tmp_path / "decisions")
    supervise, ready = Supervisor(settings, Dialer(settings, None))._supervise, asyncio.Event()

    async def until_the_agent_gets(status):
        answer = b""
        while status not in answer:
            await cell.settle()
            reader, writer = await asyncio.open_connection(*options.proxy)
            writer.write(b"GET http://api.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n")
            [answer] = await asyncio.gather(reader.read(), return_exceptions=True)
            answer = answer if isinstance(answer, bytes) else b""
            writer.close()

    async with MemoryCell(receipts=True) as cell:
        runtime = Runtime(cell.fence(key, "box"), key, Agent(options))
        async with background(runtime.serve(ready.set)):
            await ready.wait()
            # More strangers wait than it has room for, and its owner still gets in.
            strangers = [await asyncio.open_connection(*options.listen) for _ in range(200)]
            assert await asyncio.wait_for(strangers[100][0].read(), HANDSHAKE_S / 2) == b""
            first = await cell.add_replica("first", supervise)
            pins = {"runtime": str(options.listen)}
            await cell.authority.admit("box", runtime_key=key.public, pins=pins)
            await until_the_agent_gets(b"the sandbox has no policy")

            for _, writer in strangers:
                writer.close()
            await cell.remove_replica(first)
            await until_the_agent_gets(b"no_owner")
            monkeypatch.setattr(loop, "time", lambda: time.monotonic() + A_WEEK_S)
            await until_the_agent_gets(b"no_owner")

            await cell.add_replica("second", supervise)
            await until_the_agent_gets(b"the sandbox has no policy")


async def test_a_runtime_of_another_release_is_refused_by_name(tmp_path):
    key, address = SigningKey.generate(), Destination(HOST, free_port())
    service = {"address": f"{HOST}:{free_port()}", "key": str(key.public)}
    settings = Settings(version=1, credentials=service, decision_log=tmp_path / "decisions")
    identity = TlsIdentity(key)
    context_for = identity._context_for

    def with_another_protocol(*arguments):
        context = context_for(*arguments)
        context.set_alpn_protocols(["h2"])
        return context

    async def answer(socket):
        await (await identity.answer(socket))[0].receive()

    identity._context_for = with_another_protocol
    async with MemoryCell(receipts=True) as cell, listening(address, answer, 8):
        await cell.add_replica("first", Supervisor(settings, Dialer(settings, None))._supervise)
        await cell.authority.admit("box", runtime_key=key.public, runtime_address=str(address))
        while not (message := (await cell.authority.inspect("box")).message):
            await cell.settle()
        assert (
            message == "its runtime is of another release, and does not speak coordinator-channel/2"
        )
