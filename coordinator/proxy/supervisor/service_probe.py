"""Keep track of whether the credential service answers, once for all of a replica's sessions."""

import asyncio

from coordinator import PublicKey, SigningKey
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.settings import ServiceAddress
from coordinator.proxy.wire.identity import TlsIdentity
from coordinator.proxy.wire.streams import log

WHILE_UP_S = 2.0
WHILE_DOWN_S = 0.25
HANDSHAKE_S = 5.0
UNREACHABLE = "the credential service does not answer"
"""Tenants see this, so it leaves out the service's address."""


class ServiceProbe:
    def __init__(self, service: ServiceAddress) -> None:
        self._address, self._key = Destination.parse(service.address), PublicKey.parse(service.key)
        self._identity = TlsIdentity(SigningKey.generate())
        self.problem: str | None = None

    async def run(self) -> None:
        while True:
            await self._probe()
            await asyncio.sleep(WHILE_DOWN_S if self.problem else WHILE_UP_S)

    async def _probe(self) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                (await self._identity.dial(self._address, self._key)).close()
        except OSError as error:
            if self.problem is None:
                log.warning("no answer from the credential service at %s: %r", self._address, error)
            self.problem = UNREACHABLE
        else:
            self.problem = None
