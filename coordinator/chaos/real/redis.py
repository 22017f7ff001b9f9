"""One Redis, or a primary and its replica under three Sentinels."""

from pathlib import Path
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from coordinator.dev.local import programs, servers
from coordinator.dev.local.processes import HOST, ProcessGroup, free_ports, until
from coordinator.errors import Unavailable

SERVICE = "coordinator"
DOWN_AFTER_MS = 2000


class RedisServers:
    def __init__(self, sentinel: bool, folder: Path, processes: ProcessGroup) -> None:
        self._folder, self._processes = folder, processes
        self.nodes = ["redis-1", "redis-2"] if sentinel else ["redis-1"]
        self.sentinels = [f"sentinel-{number}" for number in (1, 2, 3) if sentinel]
        names = [*self.nodes, *self.sentinels]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))

    def settings(self, ports: dict[int, int] | None = None) -> dict[str, str]:
        """Return the `[redis]` section. `ports` maps the servers' ports to their proxies'."""
        at = {name: f"{HOST}:{ports[port] if ports else port}" for name, port in self.ports.items()}
        if not self.sentinels:
            return {"url": f"redis://{at['redis-1']}/0"}
        sentinels = ",".join(at[name] for name in self.sentinels)
        return {"url": f"redis://{SERVICE}/0", "sentinels": sentinels}

    async def start(self) -> None:
        """Start every server empty, with the first node as the primary."""
        first = self.ports[self.nodes[0]]
        for name in self.nodes:
            await self.start_node(name, None if name == self.nodes[0] else first)
        if self.sentinels:  # a Sentinel that started sooner would not look again for ten seconds
            await until(self._replicated, "Redis to replicate")
        for name in self.sentinels:
            settings = self._folder / f"{name}.conf"
            settings.write_text(
                f"bind {HOST}\nport {self.ports[name]}\n"
                f"sentinel monitor {SERVICE} {HOST} {first} 2\n"
                f"sentinel down-after-milliseconds {SERVICE} {DOWN_AFTER_MS}\n"
                f"sentinel failover-timeout {SERVICE} {2 * DOWN_AFTER_MS}\n"
            )
            program = str(await programs.find(programs.REDIS))
            self._processes.start(name, [program, str(settings), "--sentinel"])
        await self.until_healthy()

    async def start_node(self, name: str, primary_port: int | None) -> None:
        command = await servers.redis_command(self._folder / name, self.ports[name])
        (self._folder / name / "dump.rdb").unlink(missing_ok=True)
        following = [] if primary_port is None else ["--replicaof", HOST, str(primary_port)]
        self._processes.start(name, [*command, *following, "--repl-diskless-sync-delay", "0"])

    async def ask(self, name: str, *commands: tuple[object, ...]) -> list[Any]:
        """Run commands on one server. Several run as one transaction."""
        retry = Retry(NoBackoff(), 0)
        try:
            async with (
                Redis(host=HOST, port=self.ports[name], retry=retry, socket_timeout=5) as client,
                client.pipeline(transaction=len(commands) > 1) as pipe,
            ):
                for command in commands:
                    pipe.execute_command(*command)
                return list(await pipe.execute())
        except (RedisError, OSError) as error:
            raise Unavailable("redis", f"{name}: {error}") from None

    async def primary(self) -> str:
        if not self.sentinels:
            return self.nodes[0]
        command = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE
        [(_, port)] = await self.ask(self.sentinels[0], command)
        return next(name for name in self.nodes if self.ports[name] == int(port))

    async def until_healthy(self) -> None:
        async def healthy() -> bool:
            self._processes.require_running(*self.ports)
            for name in self.sentinels:
                [info] = await self.ask(name, ("INFO",))
                seen = info["master0"]
                if (seen["status"], seen["slaves"], seen["sentinels"]) != ("ok", 1, 3):
                    return False
            return await self._replicated()

        await until(healthy, "Redis to be healthy")

    async def _replicated(self) -> bool:
        infos = [(await self.ask(name, ("INFO",)))[0] for name in self.nodes]
        states = sorted(info.get("master_link_status", "primary") for info in infos)
        return states == ["primary", "up"][: len(self.nodes)]
