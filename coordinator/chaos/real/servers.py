"""The servers of a lab, which die with the process that started them."""

import asyncio
from pathlib import Path

from coordinator.chaos.real.fault_proxy import LoopThread
from coordinator.chaos.real.kafka import KafkaServers
from coordinator.chaos.real.redis import RedisServers
from coordinator.dev.local.processes import ProcessGroup


class LabServers:
    def __init__(self, folder: Path, *, brokers: int, sentinel: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.processes, self.proxy_thread = ProcessGroup(folder / "logs"), LoopThread()
        self.kafka = KafkaServers(brokers, folder, self.processes, self.proxy_thread)
        self.redis = RedisServers(sentinel, folder, self.processes)

    async def start(self) -> None:
        await asyncio.gather(self.kafka.start(), self.redis.start())

    def close(self) -> None:
        self.processes.kill_all()
        for proxy in self.kafka.mesh.values():
            self.proxy_thread.do(proxy.close())
        self.proxy_thread.close()
