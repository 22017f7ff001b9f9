"""A snapshot only saves time, so one that cannot be read in full is skipped."""

import zlib
from dataclasses import replace

import msgpack
import pytest

from coordinator.engine.log import snapshot
from coordinator.protocol.frames import Purpose, signed_bytes
from coordinator.protocol.values import digest_of
from coordinator.replay import log_reader, snapshots
from coordinator.transport.ports import Topic


def stream_of(tables):
    return b"".join(map(msgpack.packb, snapshot._pages(tables)))


DAMAGE = {
    "no chunks": lambda _: [],
    "not zlib": lambda _: [b"junk"],
    "not a page": lambda tables: [zlib.compress(stream_of(tables) + b"\x07")],
    "the stream cut short": lambda tables: [zlib.compress(stream_of(tables))[:-8]],
    "a page cut short": lambda tables: [zlib.compress(stream_of(tables)[:-8])],
    "a replica with no pool": lambda tables: [zlib.compress(stream_of(replace(tables, pools={})))],
    "another cell": lambda tables: [zlib.compress(stream_of(replace(tables, cell="other")))],
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_cold_start_falls_back_on_the_log(cell, owner, damage, caplog):
    context = cell._worker.context
    whole = await log_reader.replay(context)
    chunks = DAMAGE[damage](whole.state.copy())
    manifest = snapshot.Manifest(incarnation=0, tip=whole.end, chunks=map(digest_of, chunks))
    for data in (*chunks, signed_bytes(context.key, Purpose.SNAPSHOT, context.cell, manifest)):
        cell._servers.topics[Topic.SNAPSHOTS, 0].append(data)

    chain = await snapshots.load(context, [context.key.public])
    assert chain.offset == 0
    assert "reading the log from its start" in caplog.text
    assert (await log_reader.replay(context, chain)).state.copy() == whole.state.copy()
