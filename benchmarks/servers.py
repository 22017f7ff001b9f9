"""The processes of one run. Kafka flushes every append to disk, as etcd syncs every commit."""

import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from coordinator.config import KafkaSettings
from coordinator.dev.local import processes, programs, servers
from coordinator.dev.local.processes import HOST, Process, free_ports, python, spawn, terminate

ETCD = programs.Program("etcd", "--version", r"etcd Version: (\d+)", 3, "etcd==3.4.16")
CHECKOUT = Path(__file__).parent.parent
TIMEOUT_S = 600.0
POLL_S = 0.02


async def until(holds: Callable[[], Awaitable[object] | bool]) -> None:
    """Poll until `holds` gives a true value, also while it raises `Unavailable`."""

    async def probe() -> object:
        return result if isinstance(result := holds(), bool) else await result

    await processes.until(probe, "a benchmark's next step", TIMEOUT_S, POLL_S)


def memory_of(process: Process) -> tuple[int, int]:
    """Return the process's resident bytes, now and at their peak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    kib = dict(re.findall(r"(Vm\w+):\s+(\d+)", status))
    return 1024 * int(kib["VmRSS"]), 1024 * int(kib["VmHWM"])


class BenchServers:
    def __init__(self, folder: Path, kafka: str, redis: str) -> None:
        self.folder, self.kafka, self.redis = folder, kafka, redis
        self._processes: list[Process] = []
        self._numbers = count(1)

    def name(self, kind: str) -> str:
        return f"{kind}-{next(self._numbers)}"

    def start(self, role: str, command: Sequence[str], source: Path = CHECKOUT) -> Process:
        log = self.folder / "logs" / f"{self.name(role)}.log"
        variables = {"PYTHONPATH": str(source)}
        process, _ = spawn(role, command, log, dies_with_parent=True, variables=variables)
        self._processes.append(process)
        return process

    @contextmanager
    def running(
        self, role: str, module: str, *arguments: object, source: Path = CHECKOUT
    ) -> Iterator[Process]:
        process = self.start(role, python(module, *map(str, arguments)), source)
        try:
            yield process
        finally:
            terminate([process], 0)

    @asynccontextmanager
    async def etcd(self) -> AsyncIterator[str]:
        """Run one etcd node with its defaults, apart from compaction of its history."""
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
            terminate([process], 0)

    def cpu_s(self) -> Counter[str]:
        """Return the CPU time so far by role. The driver is this process, with callers and
        replicas."""
        used: Counter[str] = Counter()
        for role, seconds in [("driver", time.process_time()), *self._children_cpu_s()]:
            used.update({role: seconds})
        return used

    def stop(self) -> None:
        terminate(self._processes, 0)

    def _children_cpu_s(self) -> Iterator[tuple[str, float]]:
        for process in self._processes:
            if found := process.find():
                yield process.role, sum(found.cpu_times()[:2])


@asynccontextmanager
async def started(jvm: Sequence[str] = ()) -> AsyncIterator[BenchServers]:
    """Start Kafka and Redis. Data goes under `build`, as the temporary folder may be in memory."""
    kafka, controller, redis = free_ports(3)
    (CHECKOUT / "build").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=CHECKOUT / "build") as name:
        folder, durable = Path(name), {"log.flush.interval.messages": 1}
        (folder / "logs").mkdir()
        run = BenchServers(folder, f"{HOST}:{kafka}", f"redis://{HOST}:{redis}")

        try:
            run.start("redis", await servers.redis_command(folder / "redis", redis))
            command = servers.kafka_command(folder / "kafka", kafka, controller, durable, jvm)
            run.start("kafka", await command)
            await until(lambda: servers.kafka_answers(KafkaSettings(bootstrap=run.kafka)))
            yield run
        finally:
            run.stop()
