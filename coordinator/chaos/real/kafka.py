"""One Kafka node or three, with a fault proxy between each pair."""

import asyncio
import socket
from itertools import permutations
from pathlib import Path
from typing import Any

from coordinator.chaos.real.fault_proxy import FaultProxy, LoopThread
from coordinator.config import KafkaSettings
from coordinator.dev.local import servers
from coordinator.dev.local.processes import HOST, ProcessGroup, free_ports, until
from coordinator.transport.kafka.bus import admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Topic


class KafkaServers:
    def __init__(
        self, count: int, folder: Path, processes: ProcessGroup, proxy_thread: LoopThread
    ) -> None:
        self._folder, self._processes, self._proxy_thread = folder, processes, proxy_thread
        self.names = {node: f"broker-{node}" for node in range(1, count + 1)}
        self._ports = {node: free_ports(3) for node in self.names}
        """Each node's ports: for clients, for other brokers and for other controllers."""
        self.mesh: dict[tuple[int, int], FaultProxy] = {}

    @property
    def ports(self) -> dict[int, int]:
        return {node: ports[0] for node, ports in self._ports.items()}

    def settings(self, *nodes: int, prefix: str = "coordinator") -> KafkaSettings:
        addresses = (f"{HOST}:{self.ports[node]}" for node in nodes or self.names)
        return KafkaSettings(bootstrap=",".join(addresses), prefix=prefix, timeout_ms=2000)

    async def start(self) -> None:
        # Each node has a hosts file that resolves the other nodes' names to its own proxies.
        for source, target in permutations(self.names, 2):
            proxy = self.mesh[source, target] = FaultProxy()
            for port in self._ports[target][1:]:
                self._proxy_thread.do(proxy.relay(port, (_alias(source, target), port), None))
        cluster = servers.new_cluster_id()
        commands = await asyncio.gather(*(self._command(node, cluster) for node in self.names))
        for name, command in zip(self.names.values(), commands, strict=True):
            self._processes.start(name, command)
        await self.until_healthy()

    async def log(self, prefix: str, *asking: int) -> dict[str, Any]:
        """Return the `leader` and the `isr` of a deployment's log topic."""
        settings = self.settings(*asking, prefix=prefix)
        async with admin(settings) as client:
            [topic] = await client.describe_topics([topic_name(settings, Topic.LOG)])
        return dict(topic["partitions"][0]) if topic["partitions"] else {"leader": -1, "isr": []}

    async def until_healthy(self) -> None:
        async def healthy() -> bool:
            self._processes.require_running(*self.names.values())
            async with admin(self.settings()) as client:
                brokers = (await client.describe_cluster())["brokers"]
                topics = await client.describe_topics()
            return len(brokers) == len(self.names) and all(
                len(partition["isr"]) == len(partition["replicas"]) and partition["leader"] > 0
                for topic in topics
                for partition in topic["partitions"]
            )

        await until(healthy, "every broker to be in sync")

    async def _command(self, node: int, cluster: str) -> list[str]:
        name, (outer, inner, quorum) = self.names[node], self._ports[node]
        hosts = self._folder / f"{name}.hosts"
        lines = [f"{_alias(node, other)} {known}" for other, known in self.names.items()]
        hosts.write_text("\n".join([*lines, f"{HOST} localhost {socket.gethostname()}\n"]))
        voters = (f"{other}@{known}:{self._ports[other][2]}" for other, known in self.names.items())
        listening = f"INNER://{HOST}:{inner},CONTROLLER://{HOST}:{quorum}"
        advertised = f"INNER://{name}:{inner},CONTROLLER://{name}:{quorum}"
        settings = {
            "node.id": node,
            "controller.quorum.voters": ",".join(voters),
            "listeners": f"PLAINTEXT://{HOST}:{outer},{listening}",
            "advertised.listeners": f"PLAINTEXT://{HOST}:{outer},{advertised}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,INNER:PLAINTEXT,"
            "CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "INNER",
            "offsets.topic.replication.factor": len(self.names),
        }
        jvm = [servers.QUICK_START, f"-Djdk.net.hosts.file={hosts}"]
        folder = self._folder / name
        return await servers.kafka_command(folder, outer, quorum, settings, jvm, cluster)


def _alias(source: int, target: int) -> str:
    return HOST if source == target else f"127.0.{source}.{target}"
