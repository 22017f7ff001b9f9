"""Check that Redis answers, is a primary, evicts no keys and has the right time."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from coordinator.clock import SystemClock
from coordinator.config import Config
from coordinator.ops.doctor.findings import Finding, skew
from coordinator.transport.redis.primary import NOT_PRIMARY
from coordinator.transport.redis.reader import RedisProjectionReader

NEARLY_FULL = 0.8


async def examine(config: Config) -> AsyncIterator[Finding]:
    async with aclosing(RedisProjectionReader(config.redis, config.cell)) as projection:
        await projection.checkpoint()
        yield Finding("Redis", "ok", "it answers")
        async with projection.deadline():
            info = await projection.client.info()
            seconds, microseconds = await projection.client.time()
        ahead_ms = SystemClock().wall_ms() - (1000 * seconds + microseconds // 1000)
    # Connecting refuses a Redis replica only if the server supports HELLO.
    if info.get("role", "master") != "master":
        yield Finding("Redis", "fail", NOT_PRIMARY)
    yield _eviction(info)
    yield skew("this host", "Redis", ahead_ms, affects_expiry=False)


def _eviction(info: dict[str, Any]) -> Finding:
    check, policy, limit = "Redis eviction", info.get("maxmemory_policy"), info.get("maxmemory")
    if policy is None:
        message = "Redis does not report maxmemory-policy"
        return Finding(check, "warn", message, "ask its provider whether it evicts keys")
    if policy != "noeviction":
        message = f"maxmemory-policy is {policy}, and each evicted key forces a rebuild"
        remedy = "CONFIG SET maxmemory-policy noeviction"
        return Finding(check, "fail" if limit else "warn", message, remedy)
    if limit and (share := info.get("used_memory", 0) / limit) >= NEARLY_FULL:
        message = f"it is {share:.0%} full, and lookups go stale once it refuses writes"
        return Finding(check, "fail" if share >= 1 else "warn", message, "raise maxmemory")
    return Finding(check, "ok", "it evicts nothing")
