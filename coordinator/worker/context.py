"""The configuration, key and connections that one cell's runner uses."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from coordinator.errors import Unavailable
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.timing import Timing
from coordinator.transport.connection import Connection
from coordinator.transport.ports import Projection

T = TypeVar("T")

RETRY_S = 0.1


@dataclass(frozen=True, kw_only=True)
class WorkerContext(Connection):
    projection: Projection
    worker: str
    key: SigningKey
    timing: Timing
    snapshot_events: int

    @property
    def heartbeat_s(self) -> float:
        return self.timing.heartbeat_ms / 1000

    @property
    def signers(self) -> tuple[PublicKey, ...]:
        """The keys whose snapshots this worker may load."""
        return self.key.public, *self.snapshot_keys

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` until it succeeds. An outage is logged once."""
        reported = False
        while True:
            try:
                result = await attempt()
            except Unavailable as error:
                if not reported:
                    self.log.warning("%s; retrying", error)
                reported = True
                await self.clock.sleep(RETRY_S)
            else:
                if reported:
                    self.log.info("Kafka answers again")
                return result
