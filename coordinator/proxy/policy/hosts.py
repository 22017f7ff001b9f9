"""Parse hosts into one canonical spelling, and compile the patterns that match them."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import NamedTuple, Self
from urllib.parse import SplitResult, urlsplit

from coordinator.proxy.policy.globs import Glob

Ip = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

MAX_HOST_CHARS = 253
_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(:[0-9]{0,5})?")


def as_ip(host: str) -> Ip | None:
    """Parse an IP address, or return None. An IPv4-mapped IPv6 address becomes IPv4."""
    if ":" not in host and not host[-1:].isdigit():  # a failed parse is slow, and most are names
        return None
    with suppress(ValueError):
        address = ip_address(host.partition("%")[0] if ":" in host else host)
        return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
    return None


def as_network(text: str, *, strict: bool = True) -> Network:
    """Parse a network. An IPv4-mapped one becomes IPv4, to agree with `as_ip`."""
    network = ip_network(text, strict)
    if isinstance(network, IPv6Network) and (mapped := network.network_address.ipv4_mapped):
        return IPv4Network((mapped, network.prefixlen - 96))
    return network


def canonical_host(host: str) -> str:
    if address := as_ip(host.removeprefix("[").removesuffix("]")):
        return str(address)
    name = host.lower().removesuffix(".")
    if len(name) > MAX_HOST_CHARS or not all(map(_LABEL.fullmatch, name.split("."))):
        raise ValueError("must be a host name or an IP address")
    # Resolvers read `127.1` and `0x7f000001` as addresses, which rules would not recognize.
    if _NUMBER.fullmatch(name.rpartition(".")[2]):
        raise ValueError("an IPv4 address must be four decimal numbers, with no leading zeros")
    return name


def host_pattern(text: str) -> str:
    if len(text) > MAX_HOST_CHARS + 1:
        raise ValueError(f"a host has at most {MAX_HOST_CHARS} characters")
    if not text.isascii():
        text = text.encode("idna").decode()  # its errors are ValueErrors
    if "*" not in text:
        return canonical_host(text)
    canonical_host(text.replace("*", "x"))
    first, *rest = labels = text.lower().removesuffix(".").split(".")
    if len(labels) < 3 or "*" in rest[-1] or rest[-1].isdigit():
        raise ValueError("a wildcard needs three labels, and must end in a name")
    if any("**" in label for label in (rest if first == "**" else labels)):
        raise ValueError("** can only be the whole first label")
    return ".".join(labels)


def parse_url(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:  # its message quotes the input, which may hold the agent's password
        raise ValueError("the URL or Host is malformed") from None


def host_glob(pattern: str) -> Glob:
    return Glob(pattern, ".")


class Destination(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int | None = None) -> Self:
        """Parse `host:port`, or raise `ValueError`."""
        if _AUTHORITY.fullmatch(authority):
            parts = parse_url(f"//{authority}")
            if port := default_port if parts.port is None else parts.port:
                return cls(canonical_host(parts.hostname or ""), port)
        raise ValueError("must be host:port")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
