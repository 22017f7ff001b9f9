"""Dial a sandbox's runtime, ahead of time if its move to this replica is planned."""

import asyncio
import ssl
from contextlib import ExitStack, suppress

from coordinator import PublicKey, Session, SigningKey, Terminated, Upcoming
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.throttle import Throttle
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import Channel, ChannelStream
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import MessageStream, log
from coordinator.proxy.wire.tls import HANDSHAKE_S, TlsStream

REDIAL_S = 0.25
SLOW_DIAL_S = 1.5
SLOT_S = 0.008
"""A dial starts when the one before has ended, or has taken this long. The first of a burst then
ends first, and its agent's requests do not wait behind all the other handshakes."""
KEPT_S = HANDSHAKE_S - 2
"""A runtime hangs up on a replica that has shown no grant within `HANDSHAKE_S`."""

Dialled = tuple[TlsStream, bytes]
"""A connection, and what has been received on it."""


class RuntimeDialer:
    def __init__(self) -> None:
        self._ready: dict[object, Dialled] = {}
        self._dialling = asyncio.Lock()

    async def prepare(self, upcoming: Upcoming) -> None:
        """Connect, and read the runtime's challenge. The present owner notices nothing."""
        if upcoming.runtime_address is None or upcoming.runtime_key is None:
            return
        with suppress(OSError, ValueError), ExitStack() as on_failure:
            address = Destination.parse(upcoming.runtime_address)
            dialled = await identity_of(upcoming.key).dial(address, upcoming.runtime_key)
            ready = dialled, await on_failure.enter_context(dialled).receive()
            subject = _subject(upcoming.key, address, upcoming.runtime_key)
            if self._ready.setdefault(subject, ready) is ready:
                on_failure.pop_all()
                asyncio.get_running_loop().call_later(KEPT_S, self._expire, subject, ready)

    async def dial(
        self, session: Session, address: Destination, key: PublicKey, throttle: Throttle
    ) -> Dialled:
        if ready := self._ready.pop(_subject(session.key, address, key), None):
            if ready[0].is_quiet:
                return ready
            ready[0].close()
        await self._dialling.acquire()
        with ExitStack() as slot:
            slot.callback(self._dialling.release)
            slot.callback(asyncio.get_running_loop().call_later(SLOT_S, slot.close).cancel)
            return await _dial_runtime(session, address, key, throttle), b""

    def _expire(self, subject: object, ready: Dialled) -> None:
        if self._ready.get(subject) is ready:
            self._ready.pop(subject)[0].close()


async def tell_of_its_end(ended: Terminated) -> None:
    """The runtime hangs up once it has read the message. It has often gone already."""

    async def on_stream(control: ChannelStream) -> None:
        await MessageStream(control).send(m.Terminate(termination=ended.termination))

    with suppress(OSError, ValueError):
        address = Destination.parse(ended.runtime_address)
        with await identity_of(ended.key).dial(address, ended.runtime_key) as tls:
            await Channel(tls, is_supervisor=True).run(on_stream)


def _subject(own: SigningKey, address: Destination, runtime: PublicKey) -> object:
    return own.public.id, address, runtime.id


def in_words(error: BaseException) -> str:
    if isinstance(error, ssl.SSLError):
        return "what answers there does not hold the sandbox's runtime key"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return str(error) or ("it does not answer" if isinstance(error, TimeoutError) else "it hung up")


async def _dial_runtime(
    session: Session, address: Destination, key: PublicKey, throttle: Throttle
) -> TlsStream:
    """Retry until the runtime answers, since it may be starting. The cell sets the time limit."""
    unreachable, warned = f"cannot reach its runtime at {address}", False
    while True:
        await throttle.wait_turn()
        # The cell may withdraw the session before a dial that gets no answer has timed out.
        silent = f"{unreachable}: {in_words(TimeoutError())}"
        slow = asyncio.get_running_loop().call_later(SLOW_DIAL_S, session.explain, silent)
        try:
            return await identity_of(session.key).dial(address, key)
        except OSError as error:
            if not warned:
                log.warning("%r %s yet: %s", session, unreachable, error)
            warned = True
            session.explain(f"{unreachable}: {in_words(error)}")
        finally:
            slow.cancel()
        await asyncio.sleep(REDIAL_S)
