"""Bring a local stack up and down. All of its state is in its folder."""

import asyncio
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Literal

import tomli_w
from filelock import AsyncFileLock
from pydantic import Field, ValidationError

from coordinator.config import KafkaSettings, RedisSettings, read_config, read_toml
from coordinator.dev.local import servers
from coordinator.dev.local.processes import (
    HOST,
    Process,
    free_port,
    is_free,
    python,
    spawn,
    terminate,
)
from coordinator.errors import InvalidInput, Unavailable
from coordinator.files import read_limited, write_durably
from coordinator.ops.provision.cells import CONFIG_NAME, ProvisionSpec, provision
from coordinator.ops.usage.reader import stored_progress
from coordinator.protocol.codec import checked
from coordinator.protocol.timing import Timing
from coordinator.protocol.values import Model
from coordinator.transport.connection import connect
from coordinator.transport.redis.reader import RedisProjectionReader

READY_S = 120.0
POLL_S = 0.05
GRACE_S = 15.0
SHARED_PARTITIONS = 2
MAX_FILE_BYTES = 128 * 1024


class StackState(Model):
    v: Literal[1] = 1
    ports: dict[str, int] = Field(default_factory=dict)
    workers: int = 1
    processes: tuple[Process, ...] = Field((), fail_fast=True)


class Stack:
    def __init__(self, directory: Path, *, dies_with_parent: bool = False) -> None:
        """Unless it `dies_with_parent`, a stack runs until `down`."""
        self.directory = directory.expanduser().absolute()
        self.config = self.directory / CONFIG_NAME
        self.proxy_folder = self.directory / "proxy"
        """Only a stack with a proxy has it."""
        self._file = self.directory / "stack.json"
        self._logs = self.directory / "logs"
        self._dies_with_parent = dies_with_parent
        self._children: list[subprocess.Popen[bytes]] = []

    @property
    def exists(self) -> bool:
        return self._file.exists()

    def lock(self) -> AsyncFileLock:
        return AsyncFileLock(self.directory / ".lock")

    def running(self, role: str | None = None) -> list[Process]:
        return [p for p in self._state().processes if role in (None, p.role) and p.find()]

    def problems(self) -> list[str]:
        wanted = {"kafka": 1, "redis": 1, "worker": self._state().workers, "usage": 1}
        wanted |= {"credentials": 1, "supervisor": 2} if self.proxy_folder.is_dir() else {}
        missing = [role for role, count in wanted.items() if len(self.running(role)) < count]
        restarts = [f"a {role} process is missing; `local up` starts it" for role in missing]
        return self._paused() + restarts

    def _paused(self) -> list[str]:
        paused = [process for process in self.running() if process.paused]
        return [f"{p.role} is paused; `kill -CONT {p.pid}` resumes it" for p in paused]

    def address(self, server: str) -> str:
        return f"{HOST}:{self._state().ports[server]}"

    def log_of(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    async def up(
        self, *, workers: int | None = None, lease_ms: int | None = None, receipts: bool = False
    ) -> None:
        """Start whatever is not running, and return when the cell has a leader."""
        timing = {} if lease_ms is None else {"lease_ms": lease_ms}
        checked(Timing.model_validate, timing)
        if self.config.exists() and not self.exists:
            raise InvalidInput(f"{self.config} was not made by `local up`; use another --dir")
        if paused := self._paused():
            raise Unavailable("local", "; ".join(paused))
        self._logs.mkdir(parents=True, exist_ok=True)
        async with self.lock():
            if workers is not None:
                self._save(workers=workers)
            await self.start_servers()
            plan = ProvisionSpec(
                kafka=self.address("kafka"),
                redis=f"redis://{self.address('redis')}/0",
                receipts=receipts,
                replication=1,
                shared_partitions=SHARED_PARTITIONS,
                timing=timing,
            )
            self._update_config(plan)
            await provision(self.directory, plan)
            missing = self._state().workers - len(self.running("worker"))
            await asyncio.gather(*(self.start_worker(self.config) for _ in range(missing)))
            if self.running("worker"):
                await self._until_leader()

    async def start_servers(self, *only: str) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        needed = [role for role in only or ("redis", "kafka") if not self.running(role)]
        if "redis" in needed:
            command = await servers.redis_command(self.directory / "redis", self.port("redis"))
            self.start("redis", command, self.address("redis"))
        if "kafka" in needed:
            quick = [servers.QUICK_START] if self._dies_with_parent else []
            ports = self.port("kafka"), self.port("controller")
            command = await servers.kafka_command(self.directory / "kafka", *ports, jvm=quick)
            self.start("kafka", command, self.address("kafka"))
        for role in only or ("redis", "kafka"):
            answers = self._redis_answers if role == "redis" else self._kafka_answers
            await self.until(self._last(role), answers)

    async def start_worker(self, config: Path, *options: str) -> Process:
        """Start one more worker, and wait until it has joined the workers' group."""
        number = sum(1 for _ in self._logs.glob("worker-*.log")) + 1
        ready = self._logs / f"worker-{number}.ready"
        ready.unlink(missing_ok=True)
        serve = python("coordinator", "serve", "--config", str(config), "--ready-file", str(ready))
        worker = self.start("worker", [*serve, *options], None, f"worker-{number}")

        async def joined() -> bool:
            return ready.exists()

        await self.until(worker, joined)
        return worker

    def start_usage(self) -> None:
        if not self.running("usage"):
            serve = python("coordinator", "usage", "serve", "--config", str(self.config))
            self.start("usage", serve, None)

    async def until_usage_is_counted(self) -> None:
        async with connect(read_config(self.config, {})) as connection:

            async def counted() -> bool:
                return await stored_progress(connection) is not None

            await self.until(self._last("usage"), counted)

    def down(self, grace_s: float = GRACE_S) -> None:
        """Stop everything, and keep the data. Clients stop first, so that they can hand over."""
        terminate(self.running("supervisor"), grace_s)
        terminate([*self.running("worker"), *self.running("usage")], grace_s)
        terminate(self.running(), grace_s)
        for child in self._children:
            child.poll()

    def start(
        self, role: str, command: Sequence[str], address: str | None, name: str = ""
    ) -> Process:
        log = self.log_of(name or role)

        def record(process: Process) -> None:
            self._save(processes=(*self.running(), process))

        process, child = spawn(
            role,
            command,
            log,
            dies_with_parent=self._dies_with_parent,
            address=address,
            record=record,
        )
        self._children.append(child)
        return process

    def _last(self, role: str) -> Process:
        for process in reversed(self._state().processes):
            if process.role == role:
                return process
        raise Unavailable(role, f"{role} did not start; see {self._logs / role}.log")

    def port(self, name: str) -> int:
        """Return the same port as last time, unless something else has taken it."""
        ports = self._state().ports
        if name not in ports or not is_free(ports[name]):
            self._save(ports={**ports, name: free_port(*ports.values())})
        return self._state().ports[name]

    def _update_config(self, plan: ProvisionSpec) -> None:
        if not self.config.exists():
            return
        read_config(self.config, {})
        values = read_toml(self.config)
        before = tomli_w.dumps(values)
        values["kafka"]["bootstrap"], values["redis"]["url"] = plan.kafka, plan.redis
        values["timing"] = plan.timing or values.get("timing", {})
        if (after := tomli_w.dumps(values)) != before:
            write_durably(self.config, after.encode())
            for role in (
                "supervisor",
                "credentials",
                "usage",
                "worker",
            ):  # each reads it at its start
                terminate(self.running(role), GRACE_S)

    async def until(self, process: Process, ready: Callable[[], Awaitable[bool]]) -> None:
        give_up = asyncio.get_running_loop().time() + READY_S
        while True:
            with suppress(Unavailable):
                if await ready():
                    return
            if not process.find() or asyncio.get_running_loop().time() > give_up:
                message = f"{process.role} is not ready. {process.log} ends with:"
                raise Unavailable(process.role, f"{message}\n{process.log_tail()}")
            await asyncio.sleep(POLL_S)

    def _projection(self) -> RedisProjectionReader:
        url = f"redis://{self.address('redis')}"
        return RedisProjectionReader(RedisSettings(url=url), "default")

    async def _redis_answers(self) -> bool:
        async with aclosing(self._projection()) as projection:
            return await projection.checkpoint() is not None

    async def _kafka_answers(self) -> bool:
        return await servers.kafka_answers(KafkaSettings(bootstrap=self.address("kafka")))

    async def _until_leader(self) -> None:
        """Wait for a new stamp in Redis, which a live leader writes at every heartbeat."""
        async with aclosing(self._projection()) as projection:
            first = await projection.checkpoint()

            async def settled() -> bool:
                checkpoint = await projection.checkpoint()
                written = checkpoint.ready and checkpoint.stamp != first.stamp
                return written or bool(checkpoint.halted)

            await self.until(self._last("worker"), settled)
            if halted := (await projection.checkpoint()).halted:
                raise Unavailable("worker", halted)

    def _state(self) -> StackState:
        if not self.exists:
            return StackState()
        try:
            return StackState.model_validate_json(read_limited(self._file, MAX_FILE_BYTES, "file"))
        except ValidationError:
            raise InvalidInput(f"{self._file} is damaged, or is from a newer release") from None

    def _save(self, **changes: object) -> None:
        updated = self._state().model_copy(update=changes)
        write_durably(self._file, updated.model_dump_json(indent=2).encode())
