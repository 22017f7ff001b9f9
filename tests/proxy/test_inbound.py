"""Who may connect into a sandbox."""

import asyncio
from types import SimpleNamespace

from coordinator import SigningKey
from coordinator.proxy.supervisor.inbound import Inbound
from coordinator.tasks import background


def sandbox_in(workspace, require_caller):
    credentials = SimpleNamespace(require_caller=require_caller)
    return SimpleNamespace(session=SimpleNamespace(workspace=workspace), credentials=credentials)


async def test_strangers_hold_up_neither_another_workspace_nor_a_known_key():
    inbound, api, asked = Inbound({}), SigningKey.generate().public, asyncio.Queue()

    async def only_the_api(key):
        asked.put_nowait(key)
        if key is not api:
            await asyncio.Future()

    flooded, other = (sandbox_in(name, only_the_api) for name in ("acme", "globex"))
    strangers = (inbound._authorize(flooded, SigningKey.generate().public) for _ in range(40))
    async with background(*strangers):
        await asked.get()
        await inbound._authorize(other, api)
        await inbound._authorize(flooded, api)
        assert asked.qsize() == 2
