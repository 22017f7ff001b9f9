"""Many real runtimes in one process, since thousands of processes would not fit in memory."""

import asyncio
import gc
import json
import sys
from pathlib import Path

from coordinator import Fence, PublicKey, SigningKey
from coordinator.cli.servers import serve_until_stopped
from coordinator.controller.names import RUNTIME_PORT
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.agent import Agent, RuntimeOptions
from coordinator.proxy.runtime.runtime import Runtime


async def serve(plan):
    root, controller = map(PublicKey.parse, (plan["root"], plan["controller"]))
    async with asyncio.TaskGroup() as group:
        for sandbox, (address, token) in plan["runtimes"].items():
            key, ready = SigningKey.generate(), asyncio.Event()
            fence = Fence(
                key, root=root, workspace=plan["workspace"], sandbox=sandbox, generation=None
            )
            where = Destination(address, RUNTIME_PORT), Destination(address, 3128)
            options = RuntimeOptions(
                *where, silence_s=600, controllers=[controller], token_file=Path(token)
            )
            runtime = Runtime(fence, key, Agent(options))
            for peer in (controller.raw, bytes.fromhex(plan["supervisor"])):
                runtime._identity._context_for(peer)  # in a cluster, this is another node's work
            group.create_task(runtime.serve(ready.set))
            await ready.wait()
        print("all are listening", flush=True)


if __name__ == "__main__":
    gc.disable()  # or one collection would stall every runtime
    serve_until_stopped(serve(json.loads(Path(sys.argv[1]).read_text())))
