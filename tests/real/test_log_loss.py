"""The halt and the operator's recovery, on a truncated and on a recreated topic."""

import pytest

from coordinator import Phase, Refused, Unavailable
from coordinator.dev.local.processes import python
from coordinator.ops.provision.cells import ProvisionSpec, provision
from coordinator.ops.provision.topics import create_topics
from coordinator.replay.log_reader import records
from coordinator.transport.kafka.bus import admin
from coordinator.transport.kafka.topics import topic_name
from coordinator.transport.ports import Message, Topic
from tests.real.conftest import coordinator_json, until


async def streamed(cell, words):
    _, end = await cell.connection.bus.bounds(Topic.OCSF, 0)
    return any(
        [words in record.value async for record in records(cell.connection, Topic.OCSF, 0, end)]
    )


async def restore_an_old_copy(cell, end):
    """Kafka cannot cut a topic's tail, so the topic is made again with its first records."""
    kafka, connection = cell.config.kafka, cell.connection
    kept = [Message(Topic.LOG, 0, x.value) async for x in records(connection, Topic.LOG, 0, end)]
    with cell.paused(*cell.workers):
        async with admin(kafka) as client:
            await client.delete_topics([topic_name(kafka, Topic.LOG)])

        async def recreated():
            await create_topics(kafka, cells=1, shared_partitions=2, replication=1)
            return (await connection.bus.bounds(Topic.LOG, 0))[
                1
            ] < 2  # an append may have been in flight

        await until(recreated)
        async with connection.bus.writer() as writer:
            await writer.send(kept)


@pytest.mark.parametrize("loss", ["truncated", "recreated"])
async def test_the_cell_halts_until_an_operator_recovers_it(deploy, loss):
    async with deploy(lease_ms=3000) as cell:
        handler, [worker] = await cell.add_replica("a"), cell.workers
        for sandbox in ("box", "gone"):
            await cell.authority.admit(sandbox)
            await cell.active(sandbox)
        cell.spawn("siem", python("coordinator", "audit", "stream", "--config", str(cell.path)))
        await until(lambda: streamed(cell, b"session_activated"))
        refused = await cell.cli("recover", "--yes", code=1)
        assert refused["error"] == "log_is_whole"
        _, end = await cell.connection.bus.bounds(Topic.LOG, 0)
        await cell.authority.delete("gone")
        await cell.authority.restart("box", generation="2")
        await cell.active("box", above=1)

        await restore_an_old_copy(cell, end if loss == "truncated" else 0)
        await until(lambda: "or see `recover`" in worker.output())
        with pytest.raises(Unavailable, match=r"halted at log offset \d+"):
            await (await cell.authority_of("default", timeout=0.5)).lookup("box")
        if loss == "recreated":
            kafka = cell.config.kafka
            with pytest.raises((Unavailable, ValueError), match=r"has run before|another root"):
                await provision(
                    cell.directory, ProvisionSpec(kafka.bootstrap, "", kafka.prefix, replication=1)
                )
            assert "--file" in coordinator_json("recover", config=cell.path, code=2)["message"]

        done = await cell.cli("recover", "--yes", "--file", cell.directory / "cell.yaml")
        assert (done["incarnation"], done["removals_restored"], handler.usable()) == (1, 1, [])
        with pytest.raises(Refused, match="sandbox_deleted"):
            await cell.authority.admit("gone")
        if loss == "truncated":
            assert (await cell.authority.wait_for("box", Phase.STOPPED)).reason == "log_lost"
            await cell.authority.restart("box", generation="3")
        else:
            await cell.authority.admit("box", generation="3")
        assert (await cell.active("box", above=2)).epoch > 2**40
        await until(lambda: streamed(cell, b"log_recovered"))
        await until(lambda: streamed(cell, b'"epoch":1099511627777'))
