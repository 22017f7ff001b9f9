"""Mutually authenticated TLS 1.3 between Ed25519 keys, with no certificate authority.

Each side's key signs its own certificate, and the other side trusts exactly that key. The client
knows the server's key or its id beforehand. It names its own in the SNI, so that the server knows
what to trust; what that key may then do is for the caller to decide.
"""

import asyncio
import base64
import ssl
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from coordinator import PublicKey, SigningKey
from coordinator.proxy import certificates
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.wire.channel import PROTOCOL
from coordinator.proxy.wire.sockets import connect
from coordinator.proxy.wire.streams import Stream
from coordinator.proxy.wire.tls import HANDSHAKE_S, TlsStream

PEERS_KEPT = 64
_ALWAYS = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
"""Certificates never expire: grants and leases limit a key, and need no wall clock."""


class TlsIdentity:
    def __init__(self, key: SigningKey) -> None:
        self._key, self._tls_key = key, certificates.TlsKey()
        issuer = certificates.Issuer(certificates.subject_name(key.public.id), key.native)
        subject, uses = certificates.subject_name(str(key.public)), certificates.leaf_extensions()
        self._certificate = certificates.issue(issuer, subject, self._tls_key.public, _ALWAYS, uses)
        self._context_for = lru_cache(PEERS_KEPT)(self._context)  # loading a key is slow

    async def dial(self, address: Destination, server: PublicKey | str) -> TlsStream:
        """`server` is a key, or a key's id."""
        return (await self.meet(address, server))[0]

    async def meet(
        self, address: Destination, server: PublicKey | str | None = None
    ) -> tuple[TlsStream, PublicKey]:
        """Connect, and return the key that the server has proved to hold. None accepts any."""
        name = base64.b32encode(self._key.public.raw).decode().rstrip("=").lower()
        async with asyncio.timeout(HANDSHAKE_S):
            socket = await connect(*address)
            try:
                stream = await TlsStream.start(socket, self._as_client, name)
                return stream, _signer(server, stream.peer_certificate)
            except BaseException:
                socket.close()
                raise

    async def answer(self, socket: Stream) -> tuple[TlsStream, PublicKey]:
        """Accept a connection, and return it with the key that the client has proved to hold."""
        context, claimed = _strict(ssl.PROTOCOL_TLS_SERVER), list[PublicKey]()

        def on_name(connection: Any, name: str | None, _: object) -> int | None:
            try:
                client = PublicKey(base64.b32decode(f"{name}====", casefold=True))
                if not claimed:  # a second hello must not name another key
                    connection.context = self._context_for(client.raw)
                    claimed.append(client)
            except ValueError:
                return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
            return None

        context.sni_callback, context.num_tickets = on_name, 0
        return await TlsStream.start(socket, context, None), claimed[0]

    @cached_property
    def _as_client(self) -> ssl.SSLContext:
        """One context serves for every server, so `dial` checks the certificate itself."""
        context = _strict(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_NONE
        self._tls_key.load(context, self._certificate)
        return context

    def _context(self, peer_key: bytes) -> ssl.SSLContext:
        """Build a server's context that trusts only `peer_key`."""
        context, peer = _strict(ssl.PROTOCOL_TLS_SERVER), PublicKey(peer_key)
        self._tls_key.load(context, self._certificate)
        # Nobody checks the signature on a trust anchor, so this side can make it.
        issuer = certificates.Issuer(certificates.subject_name("anchor"), self._key.native)
        subject, uses = certificates.subject_name(peer.id), certificates.ca_extensions(0)
        anchor = certificates.issue(issuer, subject, peer.native, _ALWAYS, uses)
        context.load_verify_locations(cadata=anchor.public_bytes(certificates.PEM).decode())
        return context


def _signer(key: PublicKey | str | None, der: bytes) -> PublicKey:
    try:
        certificate = x509.load_der_x509_certificate(der)
        if not isinstance(key, PublicKey):
            named = (str(part.value) for part in certificate.subject)
            keys = (PublicKey.parse(text) for text in named if text.startswith("ed25519:"))
            [key] = (each for each in keys if key in (None, each.id))
        key.native.verify(certificate.signature, certificate.tbs_certificate_bytes)
    except (ValueError, InvalidSignature, x509.InvalidVersion):
        raise ssl.SSLCertVerificationError("the server does not hold the expected key") from None
    return key


def _strict(side: ssl._SSLMethod) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols([PROTOCOL])
    return context


identity_of = lru_cache(4)(TlsIdentity)
"""Cached, because a replica's key changes only when it joins again."""
