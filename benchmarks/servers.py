"""The processes of one run. Kafka flushes every append to disk, as etcd syncs every commit."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from coordinator.config import KafkaSettings
from coordinator.dev.local import programs, servers
from coordinator.dev.local.processes import HOST, Process, end, free_ports, python, spawn
from coordinator.errors import Unavailable
from coordinator.transport.kafka.bus import admin

ETCD = programs.Program("etcd", "--version", r"etcd Version: (\d+)", 3, "etcd==3.4.16")
CHECKOUT = Path(__file__).parent.parent
PATIENCE_S = 600.0
POLL_S = 0.02


async def until(holds: Callable[[], Awaitable[object] | bool]) -> None:
    async with asyncio.timeout(PATIENCE_S):
        while True:
            with suppress(Unavailable):
                if (look := holds()) and (look is True or await look):
                    return
            await asyncio.sleep(POLL_S)


def memory_of(process: Process) -> tuple[int, int]:
    """Resident bytes, now and at their peak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    kib = dict(re.findall(r"(Vm\w+):\s+(\d+)", status))
    return 1024 * int(kib["VmRSS"]), 1024 * int(kib["VmHWM"])


class Servers:
    def __init__(self, folder: Path, kafka: str, redis: str) -> None:
        self.folder, self.kafka, self.redis = folder, kafka, redis
        self._processes: list[Process] = []
        self._numbers = count(1)

    def name(self, kind: str) -> str:
        return f"{kind}-{next(self._numbers)}"

    def start(self, role: str, command: Sequence[str]) -> Process:
        log = self.folder / "logs" / f"{self.name(role)}.log"
        variables = {"PYTHONPATH": str(CHECKOUT)}
        process, _ = spawn(role, command, log, tethered=True, variables=variables)
        self._processes.append(process)
        return process

    @contextmanager
    def running(self, role: str, module: str, *arguments: object) -> Iterator[Process]:
        process = self.start(role, python(module, *map(str, arguments)))
        try:
            yield process
        finally:
            end([process], 0)

    @asynccontextmanager
    async def etcd(self) -> AsyncIterator[str]:
        """One node with its defaults, but for a history that is compacted."""
        client, peer = (f"http://{HOST}:{port}" for port in free_ports(2))
        command = [
            *(str(await programs.find(ETCD)), f"--data-dir={self.folder / self.name('etcd')}"),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            *(f"--initial-cluster=default={peer}", "--auto-compaction-retention=5m"),
        ]
        process = self.start("etcd", command)
        try:
            yield client.removeprefix("http://")
        finally:
            end([process], 0)

    def cpu_s(self) -> Counter[str]:
        """Used so far, by role. The driver is this process, which holds callers and replicas."""
        used: Counter[str] = Counter()
        for role, seconds in [("driver", time.process_time()), *self._children_cpu_s()]:
            used.update({role: seconds})
        return used

    def stop(self) -> None:
        end(self._processes, 0)

    def _children_cpu_s(self) -> Iterator[tuple[str, float]]:
        for process in self._processes:
            if found := process.find():
                yield process.role, sum(found.cpu_times()[:2])


@asynccontextmanager
async def started(jvm: Sequence[str] = ()) -> AsyncIterator[Servers]:
    """The data goes under `build`, since a system's temporary folder may not be on a disk."""
    kafka, controller, redis = free_ports(3)
    (CHECKOUT / "build").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=CHECKOUT / "build") as name:
        folder, durable = Path(name), {"log.flush.interval.messages": 1}
        (folder / "logs").mkdir()
        run = Servers(folder, f"{HOST}:{kafka}", f"redis://{HOST}:{redis}")

        async def kafka_answers() -> object:
            async with admin(KafkaSettings(bootstrap=run.kafka)) as client:
                return (await client.describe_cluster())["brokers"]

        try:
            run.start("redis", await servers.redis_command(folder / "redis", redis))
            command = servers.kafka_command(folder / "kafka", kafka, controller, durable, jvm)
            run.start("kafka", await command)
            await until(kafka_answers)
            yield run
        finally:
            run.stop()
