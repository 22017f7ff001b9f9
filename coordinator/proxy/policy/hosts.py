"""Hosts in one spelling, and the patterns that match them."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from coordinator.proxy.policy.globs import Glob

Ip = IPv4Address | IPv6Address

MAX_HOST_CHARS = 253
_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_AUTHORITY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(:[0-9]{0,5})?")


def as_ip(host: str) -> Ip | None:
    """An IPv4 address is the same one when it is written as IPv6."""
    with suppress(ValueError):
        address = ip_address(host.partition("%")[0] if ":" in host else host)
        return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
    return None


def canonical_host(host: str) -> str:
    if address := as_ip(host.removeprefix("[").removesuffix("]")):
        return str(address)
    name = host.lower().removesuffix(".")
    if len(name) > MAX_HOST_CHARS or not all(map(_LABEL.fullmatch, name.split("."))):
        raise ValueError("must be a host name or an IP address")
    return name


def host_pattern(text: str) -> str:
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


def host_glob(pattern: str) -> Glob:
    return Glob(pattern.split("."))


class Destination(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, authority: str, default_port: int | None = None) -> Self:
        """From `host:port`. Raises `ValueError`."""
        if _AUTHORITY.fullmatch(authority):
            parts = urlsplit(f"//{authority}")
            if port := default_port if parts.port is None else parts.port:
                return cls(canonical_host(parts.hostname or ""), port)
        raise ValueError("must be host:port")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
