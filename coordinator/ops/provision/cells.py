"""Create the keys, configuration, topics and each cell's first record for `coordinator init`.

Every step keeps what it finds, so an interrupted run is finished by running it again.
"""

from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from coordinator.config import KEY_NAMES, Config, read_config
from coordinator.engine.log.chain import Chain, ChainBroken, open_head
from coordinator.engine.log.genesis import FIRST_HOLDER, Keyring, genesis
from coordinator.errors import InvalidInput, Unavailable
from coordinator.files import write_durably
from coordinator.key_files import read_key
from coordinator.ops.provision.topic_checks import require_safe
from coordinator.ops.provision.topics import SAFE_REPLICATION, SHARED_PARTITIONS, create_topics
from coordinator.ops.recovery.survey import survey
from coordinator.protocol.codec import checked
from coordinator.protocol.levels import LATEST_LEVEL
from coordinator.replay.log_reader import records
from coordinator.transport.connection import Connection, connect
from coordinator.transport.ports import Message, Topic
from coordinator.transport.security import client_context, password

CONFIG_NAME = "coordinator.toml"
DECLARATION_NAME = "cell.yaml"
FIRST_RECORD_WITHIN = 100


@dataclass(frozen=True)
class ProvisionSpec:
    kafka: str
    redis: str
    prefix: str = "coordinator"
    cells: tuple[str, ...] = ("default",)
    workspace: str = "default"
    pool: str = "default"
    receipts: bool = True
    replication: int = SAFE_REPLICATION
    """Below `SAFE_REPLICATION`, the configuration is written with `development = true`."""
    shared_partitions: int = SHARED_PARTITIONS
    timing: dict[str, int] = field(default_factory=dict)
    sentinels: str | None = None
    settings: dict[str, dict[str, object]] = field(default_factory=dict)
    """More of the configuration, by section."""
    level: int = LATEST_LEVEL


async def provision(directory: Path, spec: ProvisionSpec) -> Path:
    """Create whatever a worker still lacks, and return the configuration's path."""
    path = directory.absolute() / CONFIG_NAME
    if not path.exists():
        _write_files(path, spec)
    config = read_config(path, {})
    asked = spec.kafka.replace(" ", ""), spec.prefix
    if (config.kafka.bootstrap, config.kafka.prefix) != asked or {*spec.cells} - {*config.cells}:
        raise InvalidInput(
            f"{path} already names another Kafka, prefix or cells; edit it or use another --dir"
        )
    for section, more in spec.settings.items():
        if any(str(getattr(getattr(config, section), k, None)) != str(v) for k, v in more.items()):
            raise InvalidInput(f"{path} exists, with other [{section}] settings; edit it instead")
    await prepare_servers(config, spec)
    return path


async def prepare_servers(config: Config, spec: ProvisionSpec) -> None:
    """Create the topics, and start the log of each cell that has none."""
    await create_topics(
        config.kafka,
        cells=max(config.cells.values()) + 1,
        shared_partitions=spec.shared_partitions,
        replication=spec.replication,
    )
    if spec.replication >= SAFE_REPLICATION and not config.development:
        await require_safe(config.kafka)
    if new := [cell for cell in config.cells if not await _has_log(config, cell)]:
        await _write_first_records(config, new, spec)


def _write_files(path: Path, spec: ProvisionSpec) -> None:
    keys = Keyring()
    sentinels = {"sentinels": spec.sentinels} if spec.sentinels else {}
    values: dict[str, Any] = {
        "version": 1,
        "root_key": str(keys.root.public),
        "development": spec.replication < SAFE_REPLICATION,
        "cell": spec.cells[0],
        "workspace": spec.workspace,
        "cells": {cell: partition for partition, cell in enumerate(spec.cells)},
        "kafka": {"bootstrap": spec.kafka, "prefix": spec.prefix},
        "redis": {"url": spec.redis, "prefix": spec.prefix, **sentinels},
        "keys": {name: f"keys/{name}.pem" for name in KEY_NAMES},
        "timing": spec.timing,
    }
    for section, more in spec.settings.items():
        values[section] = {**values.get(section, {}), **more}
    _require_readable_files(checked(Config.model_validate, values))
    _first_record(keys, spec.cells[0], 0, spec)  # a bad name fails before any file is written
    folder = path.parent / "keys"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in KEY_NAMES:
        if not (file := folder / f"{name}.pem").exists():
            write_durably(file, getattr(keys, name).to_pem())
    keys = Keyring(*(read_key(folder / f"{n}.pem", f"the {n} key") for n in KEY_NAMES))
    values["root_key"] = str(keys.root.public)
    values["snapshot_keys"] = [str(keys.cell.public)]
    write_durably(path.with_name(DECLARATION_NAME), _declaration(keys, spec).encode())
    write_durably(path, tomli_w.dumps(values).encode())


def _require_readable_files(config: Config) -> None:
    """Refuse a wrong path now, because a configuration that exists is never written again."""
    for section, settings in (("kafka", config.kafka), ("redis", config.redis)):
        password(settings.password_file, f"{section}.password_file")
        if settings.tls:
            client_context(settings, section)
    password(config.redis.sentinel_password_file, "redis.sentinel_password_file")


def _declaration(keys: Keyring, spec: ProvisionSpec) -> str:
    """Return a cell.yaml that declares the same as the first record, for the user to edit."""
    pool = {
        "placement": "workspace",
        "receipts": "required" if spec.receipts else "waived",
        "enrolment_keys": [str(keys.enrolment.public)],
    }
    workspace = {"authority": FIRST_HOLDER, "namespace_uid": spec.workspace, "pool": spec.pool}
    declaration = {
        "version": 1,
        "operators": {FIRST_HOLDER: {"keys": [str(keys.operator.public)]}},
        "api_keys": [str(keys.api.public)],
        "authorities": {FIRST_HOLDER: {"http": True, "keys": [str(keys.authority.public)]}},
        "pools": {spec.pool: pool},
        "workspaces": {spec.workspace: workspace},
    }
    return yaml.safe_dump(declaration, sort_keys=False, allow_unicode=True)


def _first_record(keys: Keyring, cell: str, partition: int, spec: ProvisionSpec) -> bytes:
    names = {"workspace": spec.workspace, "pool": spec.pool}
    return genesis(keys, cell, partition, **names, receipts=spec.receipts, level=spec.level)


async def _write_first_records(config: Config, new: list[str], spec: ProvisionSpec) -> None:
    """Start the logs of new cells.

    No other step needs every key, so `init` still runs once the root key is offline or replaced.
    """
    keys = Keyring(**{name: config.key(name) for name in KEY_NAMES})
    if keys.root.public != config.root:
        raise InvalidInput(f"to begin cell {new[0]}, keys.root must be the key of root_key")
    for cell in config.cells:
        if cell not in new:
            await _require_unrevoked(config, cell, keys)
    for cell in new:
        async with connect(config, cell) as connection, connection.bus.writer() as writer:
            record = _first_record(keys, cell, connection.partition, spec)
            await writer.send([Message(Topic.LOG, connection.partition, record)])


async def _has_log(config: Config, cell: str) -> bool:
    async with connect(config, cell) as connection:
        first, end = await connection.bus.bounds(Topic.LOG, connection.partition)
        if end > 0:
            if first == 0 and not await _is_ours(connection, end):
                raise InvalidInput(
                    f"the log of cell {cell} was started with another root key; "
                    "use that deployment's --dir, or another --prefix"
                )
            return True
        # Beginning again would restart epochs at 1, so any trace of an earlier log forbids it.
        traces = [
            (await connection.bus.bounds(topic, connection.partition))[1]
            for topic in (Topic.SNAPSHOTS, Topic.REPORTS)
        ]
        ours = frozenset([config.key("cell").public.raw])
        head = open_head((await connection.projection.checkpoint()).head, cell, ours)
    if head is not None or any(traces):
        lost = f"cell {cell} has run before but its log is empty"
        raise Unavailable("kafka", f"{lost}; restore the log, or see `coordinator recover`")
    return False


async def _require_unrevoked(config: Config, cell: str, keys: Keyring) -> None:
    """Refuse keys that `cell` has revoked. A new cell would not know, and would accept them."""
    async with connect(config, cell) as connection:
        surveyed = await survey(connection, [keys.cell.public, *connection.snapshot_keys])
    if surveyed.damage is not None:
        unknown = f"cannot tell which keys cell {cell} has revoked ({surveyed.damage})"
        raise Unavailable("kafka", f"{unknown}; recover it before you add a cell")
    for name in KEY_NAMES:
        if getattr(keys, name).public.id in surveyed.chain.state.revoked_keys:
            remedy = "use another --prefix and --dir" if name == "root" else "name its replacement"
            raise InvalidInput(f"cell {cell} has revoked keys.{name}; to add a cell, {remedy}")


async def _is_ours(connection: Connection, end: int) -> bool:
    """Return whether our root key signed the start of the log."""
    chain = Chain(connection.cell, connection.partition, connection.root)
    async with aclosing(records(connection, Topic.LOG, 0, min(end, FIRST_RECORD_WITHIN))) as found:
        async for record in found:
            try:
                chain.read(record.offset, record.value)
            except ChainBroken as broken:
                return broken.sealed_at is not None  # our root key started a recovery here
            if chain.tip is not None:
                return True
    return False
