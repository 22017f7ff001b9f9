"""Check the addresses that a destination resolves to, against server-side request forgery."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_network
from typing import NamedTuple

from coordinator.proxy.errors import ProxyError
from coordinator.proxy.policy.globs import Glob, StepBudget
from coordinator.proxy.policy.hosts import (
    Destination,
    Ip,
    Network,
    as_ip,
    as_network,
    host_glob,
    host_pattern,
)

CONTROL_PLANE_PORTS = frozenset({2379, 2380, 6443, 10250, 10255})
_ALWAYS_BLOCKED = [
    ip_network(network)
    for network in (
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"),
        *("::/96", "fe80::/10", "ff00::/8"),
        *("100.100.100.200/32", "168.63.129.16/32", "fd00:ec2::/32"),  # clouds' own services
    )
]
_HOST_AND_PORT = re.compile(r"(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?")
_NAT64 = IPv6Network("64:ff9b::/96")


class AddressRules(NamedTuple):
    """What the endpoints that match a destination say about its addresses."""

    allow_private: bool
    allowed_ips: tuple[Sequence[Network], ...]


class DenyEntry(NamedTuple):
    """An entry of the operator's deny list."""

    pattern: Network | Glob
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "DenyEntry":
        """Parse a host, a wildcard, an address or a network, with or without a port."""
        with suppress(ValueError):
            return cls(as_network(text), None)
        if not (match := _HOST_AND_PORT.fullmatch(text)) or not 0 < int(match[3] or 1) < 65_536:
            raise ValueError("must be a host, an address or a network, with or without a port")
        host, port = match[1] or match[2], int(match[3]) if match[3] else None
        if match[1] or "/" in host or as_ip(host):
            return cls(as_network(host), port)
        return cls(host_glob(host_pattern(host)), port)

    def covers(self, destination: Destination, address: Ip | None) -> bool:
        if self.port not in (None, destination.port):
            return False
        if isinstance(self.pattern, Glob):
            return address is None and self.pattern.matches(destination.host, StepBudget())
        return address is not None and address in self.pattern


def check(
    destination: Destination,
    addresses: Iterable[Ip],
    rules: AddressRules,
    deny_list: Sequence[DenyEntry] = (),
    aliased: bool = False,
) -> None:
    """Raise unless every address may be dialled. `aliased` means that the operator chose it."""
    for address in (None, *(each for given in addresses for each in _with_embedded_ipv4(given))):
        if any(entry.covers(destination, address) for entry in deny_list):
            raise ProxyError("ssrf_denied", f"{destination} is on the operator's deny list")
        if address is not None and (why := _why_blocked(address, destination.port, rules, aliased)):
            raise ProxyError("ssrf_denied", f"{destination} {why}")


def _with_embedded_ipv4(address: Ip) -> list[Ip]:
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.sixtofour
        if inner is not None:
            return [address, inner]
    return [address]


def _why_blocked(address: Ip, port: int, rules: AddressRules, aliased: bool) -> str | None:
    if not aliased and any(address in network for network in _ALWAYS_BLOCKED):
        return "is a loopback, link-local, multicast or unspecified address"
    if not all(any(address in network for network in networks) for networks in rules.allowed_ips):
        return "has an address outside allowed_ips"
    if address.is_global and not (isinstance(address, IPv6Address) and address.is_site_local):
        return None
    if port in CONTROL_PLANE_PORTS:
        return "is a control-plane port on a private address"
    return None if rules.allow_private or aliased else "is private, and only a wildcard allows it"
