"""List the minimum Kafka and Redis permissions that each role needs."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from coordinator.config import Config
from coordinator.transport.ports import Topic
from coordinator.transport.redis.reader import RedisKeys


class RoleRights(NamedTuple):
    """One role's permissions. In Kafka, Read, Write and Delete each include Describe."""

    topics: dict[str, Sequence[Topic]]
    """The topics for each Kafka operation."""
    keys: Sequence[str]
    """The Redis keys that it reads, by their names in `RedisKeys`."""
    commands: str
    group: str | None = None
    writes_redis: bool = False
    every_cell: bool = False
    """Whether it may read every cell's Redis keys, rather than only the configured cell's."""


class KafkaAcl(NamedTuple):
    operation: str
    type: str
    name: str


_LANES = Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS
_LOG_AND_SNAPSHOTS = Topic.LOG, Topic.SNAPSHOTS
_USED_BY_WORKERS = [topic for topic in Topic if topic is not Topic.OCSF]
_STATUSES = "checkpoint", "sandboxes", "changes", "replicas"
_LOOKUPS = "hgetall hmget hvals zrangebyscore multi exec"
_SCRIPT = "evalsha script|load hgetall hmget hset hdel hlen set pexpire unlink"
_SCRIPT += " zadd zcard zremrangebyscore"
_AUDITS = f"{_LOOKUPS} hscan hget"

ROLES = {
    "worker": RoleRights(
        {
            "Read": (*_LANES, *_LOG_AND_SNAPSHOTS, Topic.CELLS),
            "Write": (*_LOG_AND_SNAPSHOTS, Topic.OWNERSHIP, Topic.REPLIES),
            "Delete": (Topic.SNAPSHOTS,),
            "DescribeConfigs": _USED_BY_WORKERS,
        },
        keys=(),
        commands=_SCRIPT,
        group="workers",
        writes_redis=True,
    ),
    "authority": RoleRights(
        {"Read": (Topic.REPLIES,), "Write": (Topic.COMMANDS, Topic.REVOCATIONS)},
        keys=_STATUSES,
        commands=_LOOKUPS,
    ),
    "replica": RoleRights(
        {"Read": (Topic.OWNERSHIP,), "Write": (Topic.REPORTS,)},
        keys=("lease", "directives", "policies"),
        commands="get hget zrangebyscore",
    ),
    # Heartbeats carry signed heads, which show a cut tail.
    "auditor": RoleRights(
        {"Read": (*_LOG_AND_SNAPSHOTS, Topic.REPORTS)}, (*_STATUSES, "policies"), _AUDITS
    ),
    "siem": RoleRights({"Read": _LOG_AND_SNAPSHOTS, "Write": (Topic.OCSF,)}, (), "", "ocsf"),
    "doctor": RoleRights(
        {"Read": (Topic.LOG,), "Describe": list(Topic), "DescribeConfigs": list(Topic)},
        keys=("checkpoint",),
        commands="hgetall info time",
        every_cell=True,
    ),
    "admin": RoleRights(
        {"All": list(Topic)}, (), f"{_SCRIPT} {_AUDITS} info time", writes_redis=True
    ),
}
SENTINEL_RULES = "resetkeys resetchannels -@all +sentinel|masters +sentinel|slaves"


def user_of(config: Config, name: str) -> str:
    """Return a role's default user name.

    A role that reads one cell's keys has a user for each cell, and the cell on partition 0 uses the
    bare name.
    """
    role = ROLES[name]
    shared = role.every_cell or not role.keys
    return name if shared or config.cells[config.cell] == 0 else f"{name}-{config.cell}"


def kafka_acls(config: Config, roles: Collection[str]) -> list[KafkaAcl]:
    return sorted({acl for role in roles for acl in _kafka_acls(config.kafka.prefix, role)})


def _kafka_acls(prefix: str, name: str) -> Iterator[KafkaAcl]:
    role = ROLES[name]
    for operation, topics in role.topics.items():
        yield from (KafkaAcl(operation, "topic", f"{prefix}.{topic}") for topic in topics)
    if role.group:
        yield KafkaAcl("Read", "group", f"{prefix}.{role.group}")
    if name in ("doctor", "admin"):
        yield KafkaAcl("DescribeConfigs", "cluster", "kafka-cluster")
    if name == "admin":  # a trim waits for the SIEM agent, and a restore for the workers to stop
        yield from (KafkaAcl("Describe", "group", f"{prefix}.{g}") for g in ("workers", "ocsf"))


def kafka_commands(config: Config, principal: str, acls: Sequence[KafkaAcl]) -> Iterator[str]:
    connect = ["--bootstrap-server", config.kafka.bootstrap, "--command-config", "admin.properties"]
    for (operation, kind), group in groupby(acls, key=lambda acl: acl[:2]):
        named = [word for acl in group for word in (f"--{kind}", acl.name)]
        resources = ["--cluster"] if kind == "cluster" else named
        grant = ["--add", "--allow-principal", f"User:{principal}", "--operation", operation]
        yield shlex.join(["kafka-acls.sh", *connect, *grant, *resources])


def redis_rules(config: Config, roles: Collection[str]) -> str:
    """Return `ACL SETUSER` rules that replace all of a user's rights, and keep its passwords."""
    patterns, commands = set[str](), {"select"}
    for role in map(ROLES.__getitem__, roles):
        commands.update(role.commands.split())
        if role.writes_redis:
            patterns.add(f"~{config.redis.prefix}:*")
        for cell in config.cells if role.every_cell else [config.cell]:
            keys = RedisKeys(config.redis.prefix, cell)
            patterns.update(re.sub(":$", ":*", f"%R~{getattr(keys, key)}") for key in role.keys)
    allowed = [*sorted(patterns), "-@all", *(f"+{command}" for command in sorted(commands))]
    return " ".join(["on", "resetkeys", "resetchannels", "clearselectors", *allowed])
