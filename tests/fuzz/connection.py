"""A connection to servers in memory, with no worker behind them."""

from coordinator.testing.clock import ManualClock
from coordinator.testing.servers import MemoryServers, MemoryTransport
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Topic
from tests.story import KEYS


def connect(log=(), entropy=bytes):
    servers = MemoryServers(ManualClock())
    for data in log:
        servers.topics[Topic.LOG, 0].append(data)
    link = MemoryTransport(servers)
    return Connection("default", 0, KEYS.root.public, link, link, servers.clock, entropy), servers
