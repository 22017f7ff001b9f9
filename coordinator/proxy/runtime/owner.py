"""The runtime's end of one replica's channel."""

import asyncio
from dataclasses import dataclass, field

from coordinator.proxy.wire.channel import Channel
from coordinator.proxy.wire.streams import Stream


@dataclass(eq=False)
class ReplicaChannel:
    channel: Channel
    socket: Stream
    epoch: int = 0
    lost: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it ceases to be the owner."""
    has_detached: bool = False
    activated: asyncio.Event = field(default_factory=asyncio.Event)
