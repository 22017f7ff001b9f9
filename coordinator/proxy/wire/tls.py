"""Mutually authenticated TLS 1.3 between Ed25519 keys, with no certificate authority.

Each side's key signs its own certificate, and the other side trusts exactly that key. The client
knows the server's key beforehand. It names its own in the SNI, so that the server knows what to
trust; what that key may then do is for the caller to decide.
"""

import asyncio
import base64
import ssl
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from coordinator import PublicKey, SigningKey
from coordinator.proxy import certificates
from coordinator.proxy.policy.hosts import Destination

HANDSHAKE_S = 10.0
PEERS_KEPT = 64
_ALWAYS = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
"""Certificates never expire: grants and leases limit a key, and need no wall clock."""


class TlsIdentity:
    def __init__(self, key: SigningKey) -> None:
        self._key, self._tls_key = key, certificates.TlsKey()
        issuer = certificates.Issuer(certificates.subject_name(key.public.id), key.native)
        subject, uses = certificates.subject_name("peer"), certificates.leaf_extensions()
        self._certificate = certificates.issue(issuer, subject, self._tls_key.public, _ALWAYS, uses)
        self._context_for = lru_cache(PEERS_KEPT)(self._context)  # loading a key is slow

    async def dial(self, address: Destination, server: PublicKey) -> TLSStream:
        context = self._context_for(ssl.PROTOCOL_TLS_CLIENT, server.raw)
        name = base64.b32encode(self._key.public.raw).decode().rstrip("=").lower()
        async with asyncio.timeout(HANDSHAKE_S):
            socket = await anyio.connect_tcp(*address)
            try:
                return await handshake(socket, context, name)
            except BaseException:
                await socket.aclose()
                raise

    async def answer(self, socket: ByteStream) -> tuple[TLSStream, PublicKey]:
        """Accept a connection, and return it with the key that the client has proved to hold."""
        context, claimed = _strict(ssl.PROTOCOL_TLS_SERVER), list[PublicKey]()

        def on_name(connection: Any, name: str | None, _: object) -> int | None:
            try:
                client = PublicKey(base64.b32decode(f"{name}====", casefold=True))
                if not claimed:  # a second hello must not name another key
                    connection.context = self._context_for(ssl.PROTOCOL_TLS_SERVER, client.raw)
                    claimed.append(client)
            except ValueError:
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            return None

        context.sni_callback, context.num_tickets = on_name, 0
        return await handshake(socket, context, None), claimed[0]

    def _context(self, side: ssl._SSLMethod, peer_key: bytes) -> ssl.SSLContext:
        """Build a context that trusts only `peer_key`."""
        context, peer = _strict(side), PublicKey(peer_key)
        self._tls_key.load(context, self._certificate)
        # Nobody checks the signature on a trust anchor, so this side can make it.
        issuer = certificates.Issuer(certificates.subject_name("anchor"), self._key.native)
        subject, uses = certificates.subject_name(peer.id), certificates.ca_extensions(0)
        anchor = certificates.issue(issuer, subject, peer.native, _ALWAYS, uses)
        context.load_verify_locations(cadata=anchor.public_bytes(certificates.PEM).decode())
        return context


async def handshake(stream: ByteStream, context: ssl.SSLContext, server: str | None) -> TLSStream:
    """Start TLS as a client of the named `server`, or as the server if that is None."""
    async with asyncio.timeout(HANDSHAKE_S):
        return await TLSStream.wrap(
            stream, hostname=server, ssl_context=context, standard_compatible=False
        )


def verifying_context(roots: Path | None = None) -> ssl.SSLContext:
    """Return a client context that checks the chain and the name, against `roots` or the system's.

    Python 3.13 also demands strict RFC 5280 certificates, which many private authorities do not
    issue. That check is turned off, so that every version connects to the same servers.
    """
    context = ssl.create_default_context(cafile=roots)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _strict(side: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


identity_of = lru_cache(4)(TlsIdentity)
"""Cached, because a replica's key changes only when it joins again."""
