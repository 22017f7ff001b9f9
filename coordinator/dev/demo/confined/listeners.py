"""Sockets on this machine that are outside a sandbox, and that anyone may reach."""

import secrets
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any


class Listeners(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._sockets: list[socket.socket] = []
        self.addresses: dict[str, Any] = {}
        stream, datagram, unix = socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.AF_UNIX
        for name, family, host in (
            ("IPv4", socket.AF_INET, "127.0.0.1"),
            ("IPv6", socket.AF_INET6, "::1"),
        ):
            with suppress(OSError):  # the machine may have no IPv6
                self.addresses[name] = [
                    self._bind(family, k, (host, 0))[:2] for k in (stream, datagram)
                ]
        for name, kind in (("path", stream), ("datagram", datagram)):
            self.addresses[name] = self._bind(unix, kind, str(folder / f"{name}.sock"))
            Path(self.addresses[name]).chmod(0o777)
        self.addresses["abstract"] = self._bind(unix, stream, f"\0{secrets.token_hex(8)}").decode()

    def received(self) -> bytes:
        """Return every byte that has reached any of them."""
        found = b""
        for each in self._sockets:
            with suppress(BlockingIOError):
                while each.type == socket.SOCK_DGRAM:
                    found += each.recv(512)
                while True:
                    with each.accept()[0] as connection:
                        connection.settimeout(1)
                        found += connection.recv(512)
        return found

    def _bind(self, family: int, kind: int, address: Any) -> Any:
        made = self.enter_context(socket.socket(family, kind))
        made.bind(address)
        made.setblocking(False)
        if kind == socket.SOCK_STREAM:
            made.listen()
        self._sockets.append(made)
        return made.getsockname()
