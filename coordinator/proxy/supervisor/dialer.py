"""Resolve a destination once, check every address, and dial only those addresses."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_network

import anyio
from anyio.abc import ByteStream

from coordinator import InvalidInput, Unavailable
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy import ssrf
from coordinator.proxy.policy.hosts import Destination, Ip, as_ip
from coordinator.proxy.policy.rules import Route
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
    """Connect to upstreams for all sandboxes. It keeps no state about any of them."""

    def __init__(
        self,
        settings: Settings,
        own_servers: OwnServers,
        resolve: Resolve = system_resolver,
        connect: Connect = anyio.connect_tcp,
    ) -> None:
        self._settings, self._own_servers = settings, own_servers
        self._resolve, self._connect = resolve, connect
        self._deny_list = [ssrf.DenyEntry.parse(text) for text in settings.deny]
        try:
            self.tls = verifying_context()
            if settings.upstream_roots is not None:
                self.tls.load_verify_locations(settings.upstream_roots)
        except OSError as error:
            raise InvalidInput(f"upstream_roots: {settings.upstream_roots}: {error}") from None
        self.tls.set_alpn_protocols(["http/1.1"])

    async def learn_own_servers(self) -> None:
        """Add Kafka, Redis and the credential service to the deny list, permanently."""
        credentials = Destination.parse(self._settings.credentials.address)
        for host, port in (credentials, *await self._own_servers()):
            try:
                addresses = await self._addresses(host)
            except ProxyError:
                why = f"cannot resolve {host}, to keep sandboxes from it"
                raise Unavailable("dns", why) from None
            found = (ssrf.DenyEntry(ip_network(address), port) for address in addresses)
            self._deny_list += [entry for entry in found if entry not in self._deny_list]

    async def refresh_own_servers(self) -> None:
        while True:
            await asyncio.sleep(SERVERS_REFRESHED_S)
            with suppress(Unavailable):
                await self.learn_own_servers()

    async def resolve(self, route: Route) -> Sequence[Ip]:
        ssrf.check(route.destination, (), route.address_rules, self._deny_list)
        host = route.destination.host
        return (await self._addresses(self._settings.aliases.get(host, host)))[:ADDRESSES_CHECKED]

    def check(self, route: Route, addresses: Sequence[Ip]) -> None:
        aliased = route.destination.host in self._settings.aliases
        ssrf.check(route.destination, addresses, route.address_rules, self._deny_list, aliased)

    async def dial(self, route: Route, addresses: Sequence[Ip]) -> ByteStream:
        self.check(route, addresses)
        for address in addresses[:ADDRESSES_TRIED]:
            with suppress(OSError):
                async with asyncio.timeout(CONNECT_S):
                    return await self._connect(str(address), route.destination.port)
        raise ProxyError("upstream_failed", f"cannot connect to {route.destination}")

    async def _addresses(self, host: str) -> list[Ip]:
        found: Sequence[str] = ()
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(RESOLVE_S):
                found = [host] if as_ip(host) else await self._resolve(host)
        if addresses := list(dict.fromkeys(filter(None, map(as_ip, found)))):
            return addresses
        raise ProxyError("upstream_failed", f"cannot resolve {host}")
