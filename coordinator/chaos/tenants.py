"""The keys and the declaration of a run's two tenants, who share one pool."""

import zlib
from collections.abc import Callable
from typing import Any

from coordinator.chaos.checker.history import History
from coordinator.clock import Clock
from coordinator.engine.rules.sessions import MAX_RETRY_MS
from coordinator.protocol.codec import encode
from coordinator.protocol.commands import Configure
from coordinator.protocol.declaration import Declaration
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.timing import Timing
from coordinator.sdk.command_client import CommandClient
from coordinator.transport.connection import Connection

POOL = "shared"
WORKSPACES = ("red", "blue")
KAFKA_TIMEOUT_MS = 5000


class Tenants:
    def __init__(self, entropy: Callable[[int], bytes]) -> None:
        def key() -> SigningKey:
            return SigningKey.from_seed(entropy(32))

        self.enrolment, self.runtime = key(), key()
        self.authorities = {name: key() for name in WORKSPACES}
        self.spare = key()
        """A second key of the first authority's, which is revoked during the run."""

    async def declare(
        self,
        connection: Connection,
        operator: SigningKey,
        grace_ms: int = 0,
        rate: int | None = None,
    ) -> None:
        """`rate` limits the second workspace's commands a second."""
        keys = {name: [str(key.public)] for name, key in self.authorities.items()}
        keys[WORKSPACES[0]].append(str(self.spare.public))
        pool = {
            "placement": "gateway-group",
            "group": POOL,
            "accept_cross_workspace": True,
            "outage_grace_ms": grace_ms,
            "enrolment_keys": [str(self.enrolment.public)],
        }
        declared: dict[str, Any] = {
            "version": 1,
            "authorities": {
                name: {"group": POOL, "keys": keys[name], "http": True} for name in keys
            },
            "pools": {POOL: pool},
            "workspaces": {n: {"authority": n, "namespace_uid": n, "pool": POOL} for n in keys},
        }
        if rate is not None:
            declared["workspaces"][WORKSPACES[1]]["quota"] = {"commands_per_second": rate}
        async with (channel := CommandClient(connection, operator, timeout=120)).open():
            await channel.call(_configure(declared))


def templates() -> Configure:
    """Return the command that lets both authorities create workspaces. It needs level 2."""
    terms = {"group": POOL, "http": True, "templates": {"default": {"pool": POOL}}}
    return _configure({"version": 1, "authorities": dict.fromkeys(WORKSPACES, terms)})


def _configure(declared: dict[str, Any]) -> Configure:
    return Configure(declaration=zlib.compress(encode(Declaration.model_validate(declared))))


def recovery_bound_ms(timing: Timing) -> int:
    """Return the longest that recovery may take after the last fault.

    A call to Kafka times out, a standby takes over and waits up to a lease to count as connected,
    and then the longest back-off and one activation pass.
    """
    placing_ms = MAX_RETRY_MS + timing.activation_ms
    return KAFKA_TIMEOUT_MS + timing.takeover_ms + timing.lease_ms + placing_ms


def unix_offset_s(clock: Clock) -> float:
    """Return the Unix time at which `clock.now` read zero."""
    return clock.wall_ms() / 1000 - clock.now()


def empty_history(connection: Connection, timing: Timing, clock: Clock) -> History:
    times_s = (ms / 1000 for ms in (timing.lease_ms, timing.drift_ms, recovery_bound_ms(timing)))
    (lease_s, drift_s, bound_s), limited = times_s, timing.recovery_ms is not None
    cell, root = connection.cell, connection.root.raw
    return History(cell, root, lease_s, drift_s, bound_s, limited, unix_offset_s(clock))
