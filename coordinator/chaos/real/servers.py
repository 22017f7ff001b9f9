"""The servers of a lab, which die with the process that started them."""

import asyncio
from pathlib import Path

from coordinator.chaos.real.crew import Crew
from coordinator.chaos.real.kafka import Brokers
from coordinator.chaos.real.redis import Stores
from coordinator.chaos.real.wires import Switchboard


class Servers:
    def __init__(self, folder: Path, *, brokers: int, sentinel: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.crew, self.switchboard = Crew(folder / "logs"), Switchboard()
        self.kafka = Brokers(brokers, folder, self.crew, self.switchboard)
        self.redis = Stores(sentinel, folder, self.crew)

    async def start(self) -> None:
        await asyncio.gather(self.kafka.start(), self.redis.start())

    def close(self) -> None:
        self.crew.kill(*self.crew.processes)
        for wire in self.kafka.mesh.values():
            self.switchboard.do(wire.close())
        self.switchboard.close()
