"""Write a cell's projection to Redis, with one atomic script for each write."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import msgpack

from coordinator.config import RedisSettings
from coordinator.transport.ports import Write, WriteResult
from coordinator.transport.redis.reader import RedisProjectionReader

F = TypeVar("F", str, bytes)
Argument = str | bytes | int

NOTICE_LIFE_MS = 60 * 60 * 1000
"""A replica's keys are renewed with its lease, and expire by themselves once it has ended."""
ARGUMENTS_PER_CALL = 2000
"""Lua's `unpack` fails near 8,000."""

_SCRIPT = """
local mark = KEYS[1]
local after, stamp, seq, afresh, calls, sizes, fields = unpack(cmsgpack.unpack(ARGV[1]))
local held = redis.call('HMGET', mark, 'stamp', 'seq')
if held[1] == stamp then return 'done' end
if not afresh and (tonumber(held[2]) or 0) > seq then return 'stale' end
if (held[1] or '') ~= after then return 'diverged' end

-- Redis does not undo a script that fails half way, so until the end nothing counts as complete.
redis.call('HSET', mark, 'stamp', 'torn ' .. stamp, 'ready', 0, 'whole', '')
for _, call in ipairs(calls) do
  redis.call(call[1], KEYS[call[2]], unpack(call[3]))
end
for _, size in ipairs(sizes) do
  if redis.call(size[1], KEYS[size[2]]) ~= size[3] then return 'damaged' end
end
redis.call('HDEL', mark, 'halted')
redis.call('HSET', mark, unpack(fields))
return 'done'
"""


class _Plan:
    """The Redis commands that the script will run. Every key is declared, as scripts require."""

    def __init__(self, checkpoint: str) -> None:
        self.keys = {checkpoint: 1}
        self.calls: list[tuple[str, int, list[str | bytes]]] = []

    def key(self, name: str) -> int:
        return self.keys.setdefault(name, len(self.keys) + 1)

    def call(self, command: str, key: str, *arguments: Argument) -> None:
        # Numbers go as text, because Lua would print a large one in floating point.
        values = [str(value) if isinstance(value, int) else value for value in arguments]
        for start in range(0, len(values) or 1, ARGUMENTS_PER_CALL):
            self.calls.append((command, self.key(key), values[start : start + ARGUMENTS_PER_CALL]))

    def update(self, key: str, fields: Mapping[F, bytes | None]) -> None:
        if gone := [name for name, value in fields.items() if value is None]:
            self.call("HDEL", key, *gone)
        if kept := [
            x for name, value in fields.items() if value is not None for x in (name, value)
        ]:
            self.call("HSET", key, *kept)


class RedisProjection(RedisProjectionReader):
    def __init__(self, settings: RedisSettings, cell: str) -> None:
        super().__init__(settings, cell)
        self._script = self.client.register_script(_SCRIPT)

    async def write(self, write: Write) -> WriteResult:
        plan, checkpoint = self._plan(write), write.checkpoint
        sizes = [
            (command, plan.key(table + workspace), rows)
            for workspace, rows in write.population.items()
            for command, table in (("HLEN", self.keys.sandboxes), ("ZCARD", self.keys.changes))
        ]
        fields = [
            *(
                "stamp",
                checkpoint.stamp,
                "seq",
                str(checkpoint.seq),
                "head",
                checkpoint.head or b"",
            ),
            *(
                "whole",
                "" if checkpoint.complete_through is None else str(checkpoint.complete_through),
            ),
            *("ready", "1" if checkpoint.ready else "0", "wall_ms", str(checkpoint.wall_ms)),
            *("read", " ".join(map(str, checkpoint.read))),
        ]
        after, refresh = write.after.encode("latin-1"), write.clear is not None
        # Redis's msgpack library cannot read the binary type.
        arguments = msgpack.packb(
            [after, checkpoint.stamp, checkpoint.seq, refresh, plan.calls, sizes, fields],
            use_bin_type=False,
        )
        async with self.deadline():
            answer = await self._script(keys=list(plan.keys), args=[arguments])
        return WriteResult(answer.decode())

    async def note_halt(self, cause: str) -> None:
        async with self.deadline():
            await self.client.hset(self.keys.checkpoint, "halted", cause)

    def _plan(self, write: Write) -> _Plan:
        keys = self.keys
        plan = _Plan(keys.checkpoint)
        for workspace in write.clear or ():
            plan.call("UNLINK", keys.sandboxes + workspace)
            plan.call("UNLINK", keys.changes + workspace)
        if write.restart is not None:
            plan.call("UNLINK", keys.replicas)
            for pool in (None, *write.restart):
                plan.call("UNLINK", keys.policies(pool))
        rows: defaultdict[str, list[Argument]] = defaultdict(list)
        versions: defaultdict[str, list[Argument]] = defaultdict(list)
        for workspace, sandbox, version, status in write.sandboxes:
            rows[workspace] += (sandbox, status)
            versions[workspace] += (version, sandbox)
        for workspace in rows:
            plan.call("HSET", keys.sandboxes + workspace, *rows[workspace])
            plan.call("ZADD", keys.changes + workspace, *versions[workspace])
        plan.update(keys.replicas, write.replicas)
        compacted: defaultdict[str, list[str]] = defaultdict(list)
        for workspace, sandbox in write.compacted:
            compacted[workspace].append(sandbox)
        for workspace, ids in compacted.items():
            plan.call("HDEL", keys.sandboxes + workspace, *ids)
            plan.call("ZREM", keys.changes + workspace, *ids)
        for (pool, digest), document in write.policies.items():
            plan.update(keys.policies(pool), {digest: document})
        for replica, notice in write.leases.items():
            plan.call("SET", keys.lease(replica), notice, "PX", NOTICE_LIFE_MS)
        for replica, last, notice in write.directives:
            plan.call("ZADD", keys.directives(replica), last, notice)
            plan.call("PEXPIRE", keys.directives(replica), NOTICE_LIFE_MS)
        for replica, applied in write.applied.items():
            plan.call("ZREMRANGEBYSCORE", keys.directives(replica), 0, applied)
        return plan
