"""Call the credential service, on connections that are kept briefly for the next call."""

import asyncio
from contextlib import ExitStack, suppress

from coordinator import PublicKey, SigningKey
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.service_probe import UNREACHABLE
from coordinator.proxy.supervisor.settings import ServiceAddress
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import MessageStream, Stream, log

REQUEST_S = 20.0
KEPT_S = 2.0
MAX_KEPT = 4


class ServiceClient:
    def __init__(self, service: ServiceAddress) -> None:
        self._address, self._key = Destination.parse(service.address), PublicKey.parse(service.key)
        self._kept: dict[Stream, tuple[SigningKey, asyncio.TimerHandle]] = {}

    async def call(self, key: SigningKey, request: m.ProxyMessage) -> m.ProxyMessage:
        """Raise `ProxyError` if the service declines or cannot be reached."""
        try:
            async with asyncio.timeout(REQUEST_S):
                answer = await self._on_any_connection(key, request)
        except OSError as error:
            # The agent is not shown the error, which may name the service's address.
            log.warning("no answer from the credential service at %s: %r", self._address, error)
            raise ProxyError("credential_unavailable", UNREACHABLE) from None
        if isinstance(answer, m.Declined):
            raise ProxyError(answer.code, answer.detail)
        return answer

    def close(self) -> None:
        for stream in list(self._kept):
            self._take(stream).close()

    async def _on_any_connection(self, key: SigningKey, request: m.ProxyMessage) -> m.ProxyMessage:
        if kept := next((stream for stream, (own, _) in self._kept.items() if own is key), None):
            with suppress(OSError):  # the service may have closed it, and a request can be repeated
                return await self._exchange(self._take(kept), key, request)
        stream = await identity_of(key).dial(self._address, self._key)
        return await self._exchange(stream, key, request)

    async def _exchange(
        self, stream: Stream, key: SigningKey, request: m.ProxyMessage
    ) -> m.ProxyMessage:
        """A connection is kept only after its whole answer, so no caller gets another's."""
        with ExitStack() as unless_kept:
            await (messages := MessageStream(unless_kept.enter_context(stream))).send(request)
            answer = await messages.receive()
            if len(self._kept) < MAX_KEPT and not messages.unread:
                loop = asyncio.get_running_loop()
                self._kept[stream] = (
                    key,
                    loop.call_later(KEPT_S, lambda: self._take(stream).close()),
                )
                unless_kept.pop_all()
        return answer

    def _take(self, stream: Stream) -> Stream:
        self._kept.pop(stream)[1].cancel()
        return stream
