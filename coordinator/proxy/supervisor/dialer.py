"""Resolve a destination once, check every address, and dial only those addresses."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from ipaddress import ip_network

from coordinator import InvalidInput, Unavailable
from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy import ssrf
from coordinator.proxy.policy.hosts import Destination, Ip, as_ip
from coordinator.proxy.policy.routes import Route
from coordinator.proxy.policy.targets import split_url
from coordinator.proxy.supervisor.settings import Settings
from coordinator.proxy.supervisor.upstream_proxy import ForwardProxy, ProxyRefused
from coordinator.proxy.wire import sockets
from coordinator.proxy.wire.streams import Stream
from coordinator.proxy.wire.tls import verifying_context

Resolve = Callable[[str], Awaitable[Sequence[str]]]
Connect = Callable[[str, int], Awaitable[Stream]]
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
        connect: Connect = sockets.connect,
    ) -> None:
        self._settings, self._own_servers = settings, own_servers
        self._resolve, self._connect = resolve, connect
        self._deny_list = [ssrf.DenyEntry.parse(text) for text in settings.deny]
        self.tls = {http2: self._tls_context(http2) for http2 in (False, True)}
        """By whether it offers HTTP/2."""
        way_out = settings.upstream_proxy
        self._proxy = way_out and ForwardProxy(way_out, self.tls[False])

    def _tls_context(self, http2: bool) -> ssl.SSLContext:
        context, roots = verifying_context(), self._settings.upstream_roots
        try:
            if roots is not None:
                context.load_verify_locations(roots)
        except OSError as error:
            raise InvalidInput(f"upstream_roots: {roots}: {error}") from None
        context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
        return context

    async def learn_own_servers(self) -> None:
        """Add every server that the supervisor itself uses to the deny list, permanently."""
        settings = self._settings
        own = [Destination.parse(settings.credentials.address)]
        own += [split_url(service.url)[1] for service in settings.middlewares.values()]
        own += [self._proxy.address] if self._proxy else []
        for host, port in (*own, *await self._own_servers()):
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

    async def resolve(self, destination: Destination) -> Sequence[Ip]:
        ssrf.check(destination, (), ssrf.AddressRules(False, ()), self._deny_list)
        host = destination.host
        return (await self._addresses(self._settings.aliases.get(host, host)))[:ADDRESSES_CHECKED]

    def check(self, route: Route) -> None:
        aliased = route.destination.host in self._settings.aliases
        ssrf.check(
            route.destination, route.addresses, route.address_rules, self._deny_list, aliased
        )

    async def dial(self, route: Route) -> tuple[Stream, bytes]:
        """Return a connection, and what has been received on it already."""
        self.check(route)
        addresses = route.addresses
        destination, why = route.destination, f"cannot connect to {route.destination}"
        proxy = self._proxy if self._proxy and self._proxy.serves(destination, addresses) else None
        for address in addresses[:ADDRESSES_TRIED]:
            try:
                async with asyncio.timeout(CONNECT_S):
                    if proxy is None:
                        return await self._connect(str(address), destination.port), b""
                    return await self._through(proxy, destination, address)
            except ProxyRefused as refusal:
                why = str(refusal)
            except OSError:
                continue
        raise ProxyError("upstream_failed", why)

    async def _through(
        self, proxy: ForwardProxy, destination: Destination, address: Ip
    ) -> tuple[Stream, bytes]:
        with ExitStack() as on_failure:
            socket = on_failure.enter_context(await self._connect(*proxy.address))
            tunnel = await proxy.tunnel(socket, destination, address)
            on_failure.pop_all()
        return tunnel

    async def _addresses(self, host: str) -> list[Ip]:
        found: Sequence[str] = ()
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(RESOLVE_S):
                found = [host] if as_ip(host) else await self._resolve(host)
        if addresses := list(dict.fromkeys(filter(None, map(as_ip, found)))):
            return addresses
        raise ProxyError("upstream_failed", f"cannot resolve {host}")
