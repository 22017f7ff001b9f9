"""A partition's end counts only if most of its replicas agree on who leads it."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from aiokafka.errors import KafkaConnectionError, KafkaError
from aiokafka.protocol.metadata import MetadataRequest

from coordinator.transport.kafka import metadata
from coordinator.transport.kafka.metadata import Brokers

NODES = (0, 1, 2)


class Cluster:
    """Three brokers, each with its own idea of the leader and of the partition's end."""

    def __init__(self):
        self.leaders, self.ends = dict.fromkeys(NODES, 0), dict.fromkeys(NODES, 10)
        self.down, self.hung = set(), set()
        self.asked = asyncio.Queue()

    async def dial(self, address, _options):
        node = address[1]

        async def send(request):
            self.asked.put_nowait(node)
            if node in self.hung:
                await asyncio.Future()
            if node in self.down:
                raise KafkaConnectionError
            if not isinstance(request, MetadataRequest):
                return SimpleNamespace(topics=[("log", [(0, 0, -1, self.ends[node])])])
            partitions = [(0, 0, self.leaders[node], NODES)]
            brokers = [(each, "broker", each) for each in NODES]
            return SimpleNamespace(brokers=brokers, topics=[(0, "log", partitions)])

        return SimpleNamespace(send=send, close=lambda: None)

    def elect(self, leader, told, end):
        self.leaders.update(dict.fromkeys(told, leader))
        self.ends[leader] = end


@pytest.fixture
async def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(metadata, "dial", cluster.dial)
    async with aclosing(Brokers(["broker:0"], {})) as cluster.client:
        yield cluster


async def end(cluster):
    return (await cluster.client.bounds("log", 0))[1]


async def test_a_leader_that_was_replaced_and_never_told_is_not_used(cluster):
    assert await end(cluster) == 10
    cluster.elect(1, told=(1, 2), end=15)
    assert await end(cluster) == 15


async def test_the_only_bootstrap_broker_is_outvoted_too(cluster):
    cluster.elect(2, told=(1, 2), end=15)
    assert await end(cluster) == 15


@pytest.mark.parametrize("fault", ["down", "hung"])
async def test_two_of_three_are_enough(cluster, fault):
    getattr(cluster, fault).add(2)
    assert await end(cluster) == 10


async def test_a_leader_that_is_the_only_broker_in_reach_gives_no_answer(cluster):
    assert await end(cluster) == 10
    cluster.down = {1, 2}
    with pytest.raises(KafkaError, match="too few of the brokers"):
        await end(cluster)


async def test_a_leader_that_hangs_is_left_once_the_others_have_moved_on(cluster):
    assert await end(cluster) == 10
    cluster.hung = {0}
    cluster.elect(1, told=(1, 2), end=15)
    assert await end(cluster) == 15


async def test_brokers_that_disagree_are_asked_again_until_most_agree(cluster):
    cluster.down = {2}
    cluster.elect(1, told=(1,), end=15)
    asking = asyncio.create_task(end(cluster))
    for _ in range(3 * len(NODES)):
        await cluster.asked.get()
    assert not asking.done()
    cluster.elect(1, told=(0,), end=15)
    assert await asking == 15
