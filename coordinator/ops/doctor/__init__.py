"""Check a deployment's configuration, servers and cells, without writing to Kafka or Redis."""

import asyncio

from coordinator.config import Config
from coordinator.ops.doctor import cells, kafka, redis, settings
from coordinator.ops.doctor.findings import Finding, collect


async def examine(config: Config, timeout_s: float) -> list[Finding]:
    found = [*settings.secrets(config), *settings.encryption(config), *settings.timing(config)]
    servers = await asyncio.gather(
        collect("Kafka", kafka.examine(config)), collect("Redis", redis.examine(config))
    )
    found += [finding for each in servers for finding in each]
    if any(each[0].status != "ok" for each in servers):
        return [*found, Finding("cells", "unknown", "they cannot be checked without both servers")]
    checking = (collect(f"cell {c}", cells.examine(config, c, timeout_s)) for c in config.cells)
    return found + [finding for each in await asyncio.gather(*checking) for finding in each]
