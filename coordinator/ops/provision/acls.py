"""List the minimum Kafka and Redis permissions that each role needs."""

import hashlib
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from coordinator.config import Config
from coordinator.engine.log.genesis import FIRST_HOLDER
from coordinator.transport.ports import (
    LEADER,
    SHARED_TOPICS,
    WORKER_TOPICS,
    Channel,
    PoolTopic,
    Topic,
)
from coordinator.transport.redis.reader import RedisKeys


class RoleRights(NamedTuple):
    """One role's permissions. In Kafka, Read, Write and Delete each include Describe."""

    topics: dict[str, Sequence[Topic]]
    """The topics for each Kafka operation."""
    keys: Sequence[str]
    """The Redis keys that it reads, as named in `_key_patterns`."""
    commands: str
    groups: Sequence[str] = ()
    writes_redis: bool = False
    every_cell: bool = False
    """Whether it may read every cell's Redis keys, rather than only the configured cell's."""
    listens: str | None = None
    """The channels that it subscribes to, as named in `_key_patterns`. It then pushes too."""


class KafkaAcl(NamedTuple):
    operation: str
    type: str
    name: str
    pattern: str = "literal"
    """`prefixed` if it covers every name that starts with `name`."""


class Scope(NamedTuple):
    """What one tenant's accounts may read."""

    pools: tuple[str, ...] = ()
    workspaces: tuple[str, ...] = ()


_LANES = Topic.COMMANDS, Topic.REVOCATIONS, Topic.REPORTS
_LOG_AND_SNAPSHOTS = Topic.LOG, Topic.SNAPSHOTS
_USAGE = Topic.USAGE, Topic.USAGE_PROGRESS
_STATUSES = "checkpoint", "every status"
_LOOKUPS = "hgetall hmget hvals zrangebyscore multi exec"
_SCRIPT = "evalsha script|load hgetall hmget hset hdel hlen set pexpire unlink"
_SCRIPT += " zadd zcard zremrangebyscore"
_AUDITS = f"{_LOOKUPS} hscan hget"
_SENDS_COMMANDS: dict[str, Sequence[Topic]] = {
    "Read": (Topic.REPLIES,),
    "Write": (Topic.COMMANDS, Topic.REVOCATIONS),
}

ROLES = {
    "worker": RoleRights(
        {
            "Read": (*_LANES, *_LOG_AND_SNAPSHOTS, Topic.CELLS),
            "Write": (*_LOG_AND_SNAPSHOTS, Topic.OWNERSHIP, Topic.REPLIES),
            "Delete": (Topic.SNAPSHOTS,),
            "DescribeConfigs": WORKER_TOPICS,
        },
        keys=(),
        commands=f"{_SCRIPT} publish subscribe",
        groups=("workers",),
        writes_redis=True,
    ),
    "authority": RoleRights(
        _SENDS_COMMANDS, ("checkpoint", "own statuses"), _LOOKUPS, listens="replies"
    ),
    "controller": RoleRights(
        {**_SENDS_COMMANDS, "Read": (Topic.REPLIES, *_LOG_AND_SNAPSHOTS)},
        keys=("checkpoint",),
        commands="hgetall",
        listens="replies",
    ),
    # `upgrade finalize` empties the shared topics.
    "operator": RoleRights(
        {**_SENDS_COMMANDS, "Delete": SHARED_TOPICS}, _STATUSES, _LOOKUPS, listens="replies"
    ),
    "replica": RoleRights(
        {"Read": (Topic.OWNERSHIP,), "Write": (Topic.REPORTS, Topic.REQUESTS)},
        keys=("own pools",),
        commands="get hget zrangebyscore",
        listens="own notices",
    ),
    # Heartbeats carry signed heads, which show a cut tail.
    "auditor": RoleRights(
        {"Read": (*_LOG_AND_SNAPSHOTS, Topic.REPORTS, Topic.REQUESTS, *_USAGE)},
        (*_STATUSES, "every policy"),
        _AUDITS,
    ),
    "siem": RoleRights(
        {"Read": (*_LOG_AND_SNAPSHOTS, Topic.REQUESTS), "Write": (Topic.OCSF,)},
        keys=(),
        commands="",
        groups=("ocsf", "ocsf-requests"),
    ),
    "usage": RoleRights(
        {"Read": (*_LOG_AND_SNAPSHOTS, *_USAGE), "Write": _USAGE}, (), "", groups=("usage",)
    ),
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


def user_of(config: Config, name: str, tenant: str = FIRST_HOLDER) -> str:
    """Return a role's default user name, for one pool or authority.

    A role that reads one cell's keys has a user for each cell. The cell on partition 0, and the
    pool or authority named `default`, add nothing to the name.
    """
    role = ROLES[name]
    shared = role.every_cell or not role.keys
    user = name if shared or config.cells[config.cell] == 0 else f"{name}-{config.cell}"
    if not re.fullmatch(r"[\w.-]{1,63}", tenant, re.ASCII):
        tenant = hashlib.sha256(tenant.encode()).hexdigest()[:16]
    return user if tenant == FIRST_HOLDER else f"{user}.{tenant}"


def kafka_acls(config: Config, roles: Collection[str], scope: Scope) -> list[KafkaAcl]:
    acls = {acl for role in roles for acl in _kafka_acls(config, role, scope)}
    return sorted(acls, key=lambda acl: (acl.operation, acl.type, acl.pattern, acl.name))


def _kafka_acls(config: Config, name: str, scope: Scope) -> Iterator[KafkaAcl]:
    role, prefix = ROLES[name], config.kafka.prefix
    for operation, topics in role.topics.items():
        yield from (KafkaAcl(operation, "topic", f"{prefix}.{topic}") for topic in topics)
    for pool in scope.pools if name == "replica" else ():
        yield KafkaAcl("Read", "topic", f"{prefix}.{PoolTopic(config.cell, pool)}")
    for operation in {"worker": ("Create", "Write"), "admin": ("All",)}.get(name, ()):
        yield KafkaAcl(operation, "topic", f"{prefix}.{Topic.OWNERSHIP}.", "prefixed")
    for group in role.groups:
        yield KafkaAcl(
            "Read", "group", f"{prefix}.{group}", "prefixed" if name == "worker" else "literal"
        )
    if name in ("doctor", "admin"):
        yield KafkaAcl("DescribeConfigs", "cluster", "kafka-cluster")
    if name in ("operator", "admin"):  # an upgrade and a restore both look at the workers
        yield KafkaAcl("Describe", "group", f"{prefix}.workers", "prefixed")
    if name == "admin":  # a trim waits for the SIEM agent
        yield KafkaAcl("Describe", "group", f"{prefix}.ocsf")


def kafka_commands(config: Config, principal: str, acls: Sequence[KafkaAcl]) -> Iterator[str]:
    connect = ["--bootstrap-server", config.kafka.bootstrap, "--command-config", "admin.properties"]
    for (operation, kind, pattern), group in groupby(acls, key=lambda a: (*a[:2], a.pattern)):
        named = [word for acl in group for word in (f"--{kind}", acl.name)]
        resources = ["--cluster"] if kind == "cluster" else named
        resources += ["--resource-pattern-type", pattern] if pattern != "literal" else []
        grant = ["--add", "--allow-principal", f"User:{principal}", "--operation", operation]
        yield shlex.join(["kafka-acls.sh", *connect, *grant, *resources])


def redis_rules(config: Config, roles: Collection[str], scope: Scope) -> str:
    """Return `ACL SETUSER` rules that replace all of a user's rights, and keep its passwords."""
    patterns, commands, selectors = set[str](), {"select"}, set[str]()
    for role in map(ROLES.__getitem__, roles):
        commands.update(role.commands.split())
        if role.writes_redis:
            patterns.add(f"~{config.redis.prefix}:*")
        if "subscribe" in role.commands:
            patterns.add(f"&{config.redis.prefix}:*")
        for cell in config.cells if role.every_cell else [config.cell]:
            named = _key_patterns(keys := RedisKeys(config.redis.prefix, cell), scope)
            if role.listens:  # a selector keeps each channel to one direction
                selectors.update(_selector("subscribe", each) for each in named[role.listens])
                selectors.add(_selector("publish", keys.channel(LEADER)))
            patterns.update(f"%R~{pattern}" for name in role.keys for pattern in named[name])
    allowed = [*sorted(patterns), "-@all", *(f"+{command}" for command in sorted(commands))]
    return " ".join(
        ["on", "resetkeys", "resetchannels", "clearselectors", *allowed, *sorted(selectors)]
    )


def _selector(command: str, channel: str) -> str:
    """A new selector starts with the server's `acl-pubsub-default`, which may be every channel."""
    return f"(resetchannels +{command} &{channel})"


def _key_patterns(keys: RedisKeys, scope: Scope) -> dict[str, list[str]]:
    # A workspace's id may hold the characters that are special in a pattern.
    own = [re.sub(r"[][*?\\]", r"\\\g<0>", workspace) for workspace in scope.workspaces]
    return {
        "checkpoint": [keys.checkpoint],
        "own statuses": [table + name for table in (keys.sandboxes, keys.changes) for name in own],
        "every status": [f"{keys.sandboxes}*", f"{keys.changes}*", keys.replicas],
        "own pools": [f"{keys.of_pool(pool)}*" for pool in scope.pools],
        "replies": [f"{keys.channel(Channel(client=b''))}*"],
        "own notices": [keys.channel(Channel(replica=(pool, "*"))) for pool in scope.pools],
        "every policy": [keys.policies(None), keys.policies("*")],
    }
