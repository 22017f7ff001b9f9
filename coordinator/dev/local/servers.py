"""Configure the local Kafka and Redis, and build the commands that start them."""

import asyncio
import base64
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from coordinator.config import KafkaSettings
from coordinator.dev.local import programs
from coordinator.dev.local.processes import HOST, POLL_S, spawn, terminate
from coordinator.errors import Unavailable
from coordinator.transport.kafka.bus import admin

QUICK_START = "-XX:TieredStopAtLevel=1"
"""Turns off the optimizing compiler, which costs a short-lived JVM more than it saves."""
_JVM = (
    "-Xmx1g",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
)


async def redis_command(folder: Path, port: int) -> list[str]:
    """Build the command. Nothing is saved to disk, as a worker rebuilds Redis from the log."""
    folder.mkdir(exist_ok=True)
    return [
        str(await programs.find(programs.REDIS)),
        *("--bind", HOST, "--port", str(port), "--dir", str(folder)),
        *("--save", "", "--appendonly", "no", "--maxmemory-policy", "noeviction"),
    ]


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


async def kafka_command(
    folder: Path,
    port: int,
    controller_port: int,
    overrides: Mapping[str, object] | None = None,
    jvm: Sequence[str] = (),
    cluster: str | None = None,
    formatting: Sequence[str] = (),
) -> list[str]:
    """Build the command for a combined broker and controller, formatting its storage once."""
    folder.mkdir(exist_ok=True)
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{HOST}:{controller_port}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://{HOST}:{port},CONTROLLER://{HOST}:{controller_port}",
        "advertised.listeners": f"PLAINTEXT://{HOST}:{port}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        # Relative to the working directory: a properties file mangles commas and accents.
        "log.dirs": f"../{folder.name}/data",
        "auto.create.topics.enable": "false",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "group.initial.rebalance.delay.ms": 0,
        # A broker that was killed cannot register again until its old session has run out.
        "broker.session.timeout.ms": 4000,
        "broker.heartbeat.interval.ms": 500,
        "log.cleaner.dedupe.buffer.size": 4 * 1024 * 1024,
        **(overrides or {}),
    }
    properties = folder / "server.properties"
    properties.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    java = [str(await programs.find(programs.JAVA)), *_JVM, *jvm]
    java += ["-cp", f"{await programs.kafka_jars()}{os.sep}*"]
    config = f"../{folder.name}/{properties.name}"
    if not (folder / "data" / "meta.properties").exists():
        cluster = cluster or new_cluster_id()
        format_it = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", "-c", config]
        await _run([*java, QUICK_START, *format_it, *formatting], folder / "format.log")
    return [*java, "kafka.Kafka", config]


async def kafka_answers(settings: KafkaSettings) -> bool:
    async with admin(settings) as client:
        return bool((await client.describe_cluster())["brokers"])


async def _run(command: list[str], log: Path) -> None:
    process, child = spawn("format", command, log, dies_with_parent=True)
    try:
        while child.poll() is None:  # noqa: ASYNC110 - a child's exit has no event to wait on
            await asyncio.sleep(POLL_S)
    finally:
        terminate([process], 0)
    if child.wait():
        raise Unavailable("kafka", f"Kafka could not format its storage:\n{process.log_tail()}")
