"""Addresses that one template can give to IPv4, IPv6 and dual-stack hosts."""

import re
import socket


def without_needless_brackets(address: str) -> str:
    """Turn `[10.0.0.1]:80` into `10.0.0.1:80`, so that `[$POD_IP]:80` suits either family."""
    return re.sub(r"\A\[([0-9.]+)\]", r"\1", address)


def listener(host: str, port: int, backlog: int | None = None) -> socket.socket:
    """Listen on a host. `::` stands for every address of each family that the kernel has."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::"
    return socket.create_server((host, port), family=family, backlog=backlog, dualstack_ipv6=both)
