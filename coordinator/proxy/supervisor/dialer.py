"""Resolving a destination once, checking every address, and dialling only those."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_network

import anyio
from anyio.abc import ByteStream

from coordinator import InvalidInput, Unavailable
from coordinator.proxy.policy import guards
from coordinator.proxy.policy.hosts import Destination, Ip, as_ip
from coordinator.proxy.policy.rules import Route
from coordinator.proxy.refusals import Refusal
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.wire.tls import verifying_context

Resolve = Callable[[str], Awaitable[Sequence[str]]]
Connect = Callable[[str, int], Awaitable[ByteStream]]
OwnServers = Callable[[], Awaitable[Collection[tuple[str, int]]]]

RESOLVE_S = 10.0
CONNECT_S = 5.0
ADDRESSES_TRIED = 4
ADDRESSES_CHECKED = 16
RESOLVER_THREADS = 32
SERVERS_REFRESHED_S = 30.0

# Not the loop's own threads, where tenants' slow names would hold up the SDK's lookups of Kafka.
_threads = ThreadPoolExecutor(RESOLVER_THREADS, "resolver")


async def system_resolver(host: str) -> list[str]:
    found = await asyncio.get_running_loop().run_in_executor(
        _threads, socket.getaddrinfo, host, None, socket.AF_UNSPEC, socket.SOCK_STREAM
    )
    return [str(address[0]) for *_, address in found]


class Dialer:
    """It remembers nothing about any sandbox."""

    def __init__(
        self,
        settings: Settings,
        own_servers: OwnServers,
        resolve: Resolve = system_resolver,
        connect: Connect = anyio.connect_tcp,
    ) -> None:
        self._settings, self._own_servers = settings, own_servers
        self._resolve, self._connect = resolve, connect
        self._denials = [guards.Denial.parse(text) for text in settings.deny]
        try:
            self.tls = verifying_context()
            if settings.upstream_roots is not None:
                self.tls.load_verify_locations(settings.upstream_roots)
        except OSError as error:
            raise InvalidInput(f"upstream_roots: {settings.upstream_roots}: {error}") from None
        self.tls.set_alpn_protocols(["http/1.1"])

    async def learn_own_servers(self) -> None:
        """Put Kafka, Redis and the credential service on the deny list, for good."""
        credentials = Destination.parse(self._settings.credentials.address)
        for host, port in (credentials, *await self._own_servers()):
            try:
                addresses = await self._addresses(host)
            except Refusal:
                raise Unavailable(
                    "dns", f"cannot resolve {host}, to keep sandboxes from it"
                ) from None
            found = (guards.Denial(ip_network(address), port) for address in addresses)
            self._denials += [denial for denial in found if denial not in self._denials]

    async def keep_learning(self) -> None:
        while True:
            await asyncio.sleep(SERVERS_REFRESHED_S)
            with suppress(Unavailable):
                await self.learn_own_servers()

    async def resolve(self, route: Route) -> Sequence[Ip]:
        guards.check(route.destination, (), route.reach, self._denials)
        host = route.destination.host
        return (await self._addresses(self._settings.aliases.get(host, host)))[:ADDRESSES_CHECKED]

    def check(self, route: Route, addresses: Sequence[Ip]) -> None:
        pinned = route.destination.host in self._settings.aliases
        guards.check(route.destination, addresses, route.reach, self._denials, pinned)

    async def dial(self, route: Route, addresses: Sequence[Ip]) -> ByteStream:
        self.check(route, addresses)
        for address in addresses[:ADDRESSES_TRIED]:
            with suppress(OSError):
                async with asyncio.timeout(CONNECT_S):
                    return await self._connect(str(address), route.destination.port)
        raise Refusal("upstream_failed", f"cannot connect to {route.destination}")

    async def _addresses(self, host: str) -> list[Ip]:
        found: Sequence[str] = ()
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(RESOLVE_S):
                found = [host] if as_ip(host) else await self._resolve(host)
        if addresses := list(dict.fromkeys(filter(None, map(as_ip, found)))):
            return addresses
        raise Refusal("upstream_failed", f"cannot resolve {host}")
