"""Find the running workers through their consumer groups."""

from collections.abc import Collection
from typing import Any, NamedTuple

from aiokafka.errors import for_code

from coordinator.config import KafkaSettings
from coordinator.errors import Unavailable
from coordinator.protocol.levels import Software
from coordinator.protocol.values import digest_of
from coordinator.transport.kafka.bus import about_groups, admin

_CLIENT_ID = "coordinator_"


class GroupMember(NamedTuple):
    host: str
    software: Software


def workers_group(kafka: KafkaSettings, only: Collection[str] = ()) -> str:
    """Name the group of the workers that serve every cell, or else exactly these."""
    subset = digest_of(" ".join(sorted(only)).encode()).hex()[:12]
    return f"{kafka.prefix}.workers" + (f".{subset}" if only else "")


def client_id() -> str:
    """Return the name by which a member of a group shows its release."""
    return _CLIENT_ID + Software().encode().decode().replace(" ", "_")


async def running_workers(kafka: KafkaSettings) -> list[GroupMember]:
    """Return the workers that have joined a group. One that is still loading has not."""
    start = f"{workers_group(kafka)}."

    async def describe() -> list[Any]:
        names = [name for name, *_ in await client.list_consumer_groups() if name.startswith(start)]
        answers = await client.describe_consumer_groups([workers_group(kafka), *names])
        groups = [group for answer in answers for group in answer.groups]
        for code, *_ in groups:
            if code and for_code(code).retriable:  # as when a broker has just started
                raise for_code(code)
        return groups

    async with admin(kafka) as client:
        groups = await about_groups(describe)
    found = []
    for code, *_, members in groups:
        if code:
            why = f"{for_code(code).__name__}; see `coordinator acl`"
            raise Unavailable("kafka", f"Kafka does not show the workers' group ({why})")
        for _, name, host, *_ in members:
            ours = name.removeprefix(_CLIENT_ID) if name.startswith(_CLIENT_ID) else ""
            found.append(
                GroupMember(host.lstrip("/"), Software.parse(ours.replace("_", " ").encode()))
            )
    return found
