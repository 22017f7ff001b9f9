"""What is read from Redis, through the real adapter. Redis may hold anything."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import msgpack

from coordinator.config import RedisSettings
from coordinator.engine.log.chain import open_head
from coordinator.errors import Unavailable
from coordinator.protocol.codec import encode
from coordinator.protocol.frames import Purpose
from coordinator.sdk.status_reader import Cursor, StatusReader
from coordinator.transport.redis.reader import RedisProjectionReader
from tests.fuzz import corpus
from tests.fuzz.connection import connect
from tests.fuzz.harness import target
from tests.fuzz.mutate import pack
from tests.fuzz.signing import Input
from tests.story import KEYS

CHECKPOINT = {"stamp": "w.1", "seq": "7", "whole": "9", "ready": "1", "wall_ms": "1800000000000"}
TIMEOUT_S = 0.01
MAX_PAGES = 4


class FakeRedis:
    """Stands in for the Redis client, and answers in the shapes that it does."""

    def __init__(self, checkpoint=CHECKPOINT, rows=(), scores=(), replicas=()):
        self.checkpoint = {_raw(name): _raw(value) for name, value in checkpoint.items()}
        self.rows, self.scores, self.replicas = dict(rows), dict(scores), list(replicas)
        self._answers = []

    def projection(self):
        projection = RedisProjectionReader(RedisSettings(url="redis://unused.invalid"), "default")
        projection.client = self
        return projection

    @asynccontextmanager
    async def pipeline(self, transaction):
        yield self

    def hgetall(self, key):
        self._answers = [self.checkpoint]
        return self

    def hmget(self, key, names):
        self._answers.append([self.rows.get(name.encode()) for name in names])

    def hvals(self, key):
        self._answers.append(self.replicas)

    def zrangebyscore(self, key, low, high, start, num, withscores):
        found = [pair for pair in self.scores.items() if float(low[1:]) < pair[1] <= high]
        self._answers.append(sorted(found, key=lambda pair: pair[::-1])[start : start + num])

    async def execute(self):
        return self._answers


def _raw(value):
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass")


async def _read(stored, read):
    """What a client's lookup returns, or None if it says that Redis cannot be used."""
    connection, _ = connect()
    task = asyncio.create_task(
        read(StatusReader(replace(connection, projection=stored.projection()), TIMEOUT_S))
    )
    await connection.clock.advance(2 * TIMEOUT_S, until=task.done)
    try:
        return task.result()
    except Unavailable as error:
        said = str(error)
    assert said.isprintable()
    assert len(said) < 16 * 1024
    return None


def _status(name):
    return msgpack.unpackb(encode(corpus.recorded_history().statuses[name]))


@target(rounds=4)
async def checkpoints(fuzz):
    rows = {b"box": pack(_status("sandbox-status"))}
    for _ in range(16):
        fields = fuzz.mutate.structure(CHECKPOINT | fuzz.random.choice(({}, {}, {"halted": "why"})))
        stored = FakeRedis(fields if isinstance(fields, dict) else {}, rows)
        checkpoint, _ = await stored.projection().replicas()
        assert checkpoint.stamp.encode("latin-1") == stored.checkpoint.get(
            b"stamp", b""
        )  # it is sent back
        assert all(
            0 <= number < 2**63
            for number in (checkpoint.seq, checkpoint.complete_through or 0, checkpoint.wall_ms)
        )
        status = await _read(stored, lambda reader: reader.sandbox("default", "box"))
        assert (status is not None) == (checkpoint.ready and not checkpoint.halted)
        fuzz.record(Input(fields), status)


@target(rounds=4)
async def rows(fuzz):
    for _ in range(8):
        given = Input(fuzz.mutate.encoded(_status("sandbox-status")))
        stored = FakeRedis(rows={b"box": given.data})
        status = await _read(stored, lambda reader: reader.sandbox("default", "box"))
        assert status is None or (status.workspace, status.id) == ("default", "box")
        fuzz.record(given, status)
        given = Input(fuzz.mutate.encoded(_status("replica-status")))
        fuzz.record(given, await _read(FakeRedis(replicas=[given.data]), StatusReader.replicas))


@target(rounds=4)
async def changes(fuzz):
    async def list_all(reader):
        found, cursor = [], Cursor()
        for _ in range(MAX_PAGES):
            before = cursor.after
            statuses, more = await reader.changes("default", cursor)
            assert cursor.after > before or not (more or statuses), "the cursor does not move"
            found += statuses
            if not more:
                assert await reader.changes("default", cursor) == ([], False)
                return found
        raise AssertionError("the list does not end")

    random, status = fuzz.random, _status("sandbox-status")
    for _ in range(16):
        scores = {f"s{version}".encode(): float(version) for version in (1, 2, 3)}
        rows = {n: status | {"id": n.decode(), "version": int(v)} for n, v in scores.items()}
        name = random.choice(list(scores))
        match random.randrange(3):
            case 0:
                odd = (0.5, scores[name] + 0.5, float("inf"), float("-inf"), 1e300)
                scores[name] = random.choice((*odd, *[float(fuzz.mutate.number(2))] * 3))
            case 1:
                scores[fuzz.mutate.mutate_bytes(name)] = scores.pop(name)
            case 2:
                rows[name] = fuzz.mutate.structure(rows[name])
        stored = FakeRedis(rows={name: pack(row) for name, row in rows.items()}, scores=scores)
        found = await _read(stored, list_all)
        assert len({status.id for status in found or ()}) == len(found or ())
        fuzz.record(Input((scores, rows)), found)


@target(Purpose.HEAD, rounds=4)
async def stored_heads(fuzz):
    [sample] = corpus.frames("head")
    for _ in range(16):
        given = fuzz.frame(sample, KEYS.cell)
        checkpoint, _ = await FakeRedis(CHECKPOINT | {"head": given.data}).projection().replicas()
        fuzz.record(given, open_head(checkpoint.head, "default", frozenset([KEYS.cell.public.raw])))
