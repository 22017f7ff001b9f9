"""Leave through a company's own forward proxy, with a CONNECT for every connection."""

import base64
import ssl
from collections.abc import Sequence

from coordinator import InvalidInput
from coordinator.files import as_text, read_secret
from coordinator.proxy.http.http1 import Http1
from coordinator.proxy.http.messages import Request
from coordinator.proxy.policy.hosts import Destination, Ip
from coordinator.proxy.policy.ssrf import DenyEntry
from coordinator.proxy.policy.targets import split_url
from coordinator.proxy.supervisor.settings import UpstreamProxy
from coordinator.proxy.wire.streams import Stream, log
from coordinator.proxy.wire.tls import TlsStream

MAX_PASSWORD_BYTES = 4096
PROXY_AUTHENTICATION_REQUIRED = 407


class ForwardProxy:
    def __init__(self, settings: UpstreamProxy, tls: ssl.SSLContext) -> None:
        scheme, self.address, _ = split_url(settings.url)
        self._settings, self._tls = settings, tls if scheme == "https" else None
        self._bypass = [DenyEntry.parse(text) for text in settings.bypass]
        self._login: list[tuple[bytes, bytes]] = []
        if (file := settings.password_file) is not None:
            data = read_secret(file, MAX_PASSWORD_BYTES, "upstream_proxy.password_file")
            if len(lines := as_text(data, str(file)).splitlines()) != 1:
                raise InvalidInput(f"{file} must hold the password alone, on one line")
            pair = base64.b64encode(f"{settings.username}:{lines[0]}".encode())
            self._login.append((b"Proxy-Authorization", b"Basic " + pair))

    def serves(self, destination: Destination, addresses: Sequence[Ip]) -> bool:
        """A tenant may control a name's addresses, so one of them is not enough for a bypass."""

        def listed(address: Ip | None) -> bool:
            return any(entry.covers(destination, address) for entry in self._bypass)

        return not (listed(None) or all(map(listed, addresses)))

    async def tunnel(
        self, socket: Stream, destination: Destination, address: Ip
    ) -> tuple[Stream, bytes]:
        """Return a tunnel to an address that has been checked, and what its server has sent."""
        stream = (
            await TlsStream.start(socket, self._tls, self.address.host) if self._tls else socket
        )
        by_name = self._settings.connect_by == "name"
        target = str(destination if by_name else destination._replace(host=str(address))).encode()
        proxy = Http1(stream)
        proxy.start(Request(b"CONNECT", target, [(b"Host", target), *self._login], has_body=False))
        await proxy.send()
        if not 200 <= (status := (await proxy.response()).status) < 300:
            if status == PROXY_AUTHENTICATION_REQUIRED:
                log.warning("the upstream proxy at %s refuses the login", self.address)
            raise ProxyRefused(f"the upstream proxy answered {status} for {destination}")
        return stream, proxy.unread


class ProxyRefused(ConnectionError):
    """The forward proxy answered, and opened no tunnel."""
