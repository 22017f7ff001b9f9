"""Gather what is known of the running releases, and finish a cell's move to the latest level."""

from collections import defaultdict
from contextlib import aclosing
from typing import NamedTuple

from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.ops.provision.workers import running_workers
from coordinator.protocol.levels import Software
from coordinator.protocol.replies import RunningSoftware, UpgradeStatus
from coordinator.sdk.operator import Operator
from coordinator.transport.kafka.bus import KafkaBus
from coordinator.transport.ports import SHARED_TOPICS

_NEVER_SEEN = (
    "readers of the log: every `Verifier`, the credential service, `audit stream`, and an API "
    "process that has relayed no command in ten minutes",
    "programs with an authority or operator key that have sent no command in ten minutes",
    "processes that are stopped or still starting, and would come back as an older release",
)
_RUNNING_NOW = ("leader", "worker", "replica")


class UpgradeReport(NamedTuple):
    status: UpgradeStatus
    cannot_see: tuple[str, ...]

    @property
    def blockers(self) -> list[RunningSoftware]:
        """The workers and replicas that are not ready. A client that was seen may have ended."""
        return [each for each in self.status.running if each.problem and each.role in _RUNNING_NOW]


async def report(operator: Operator, kafka: KafkaSettings) -> UpgradeReport:
    status = await operator.upgrade_status()
    hosts: defaultdict[Software, list[str]] = defaultdict(list)
    try:
        for member in await running_workers(kafka):
            hosts[member.software].append(member.host)
    except Unavailable as error:
        return UpgradeReport(status, (f"the standby workers, as {error}", *_NEVER_SEEN))
    workers = [
        RunningSoftware(
            role="worker",
            release=software.release,
            problem=software.problem,
            count=len(some),
            names=tuple(sorted(set(some))),
        )
        for software, some in hosts.items()
    ]
    leader, *others = status.running
    everyone = status.model_copy(update={"running": (leader, *workers, *others)})
    return UpgradeReport(everyone, _NEVER_SEEN)


async def empty_shared_topics(kafka: KafkaSettings) -> None:
    """Drop the replies and notices that level 1 left readable. Any still needed is sent again."""
    async with aclosing(KafkaBus(kafka)) as bus:
        for topic in SHARED_TOPICS:
            for partition in range(await bus.partitions(topic)):
                first, end = await bus.bounds(topic, partition)
                if first < end:
                    await bus.trim(topic, partition, end)
