"""Many sandboxes' real runtimes in one process. Each has a loopback address of its own."""

import asyncio
import json
import sys
from ipaddress import IPv4Address
from typing import NamedTuple

import uvloop

from coordinator import Fence, PublicKey, SigningKey
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.agent import Agent, RuntimeOptions
from coordinator.proxy.runtime.runtime import Runtime

FIRST_ADDRESS = IPv4Address("127.77.0.1")


class RuntimeSpec(NamedTuple):
    sandbox: str
    key: SigningKey
    listen: Destination
    proxy: Destination


def runtime_specs(number: int, ports: list[int], prefix: str = "idle") -> list[RuntimeSpec]:
    def spec(n: int) -> RuntimeSpec:
        listen, proxy = (Destination(str(FIRST_ADDRESS + n), port) for port in ports)
        return RuntimeSpec(f"{prefix}-{n}", SigningKey.from_seed(n.to_bytes(32)), listen, proxy)

    return [spec(n) for n in range(number)]


async def serve(
    root: str, workspace: str, number: int, ports: list[int], prefix: str = "idle"
) -> None:
    async with asyncio.TaskGroup() as group:
        for sandbox, key, listen, proxy in runtime_specs(number, ports, prefix):
            fence = Fence(key, root=PublicKey.parse(root), workspace=workspace, sandbox=sandbox)
            listening = asyncio.Event()
            runtime = Runtime(fence, key, Agent(RuntimeOptions(listen, proxy)))
            group.create_task(runtime.serve(listening.set))
            await listening.wait()
        print("ready", flush=True)


if __name__ == "__main__":
    uvloop.run(serve(**json.loads(sys.argv[1])))
