"""Verify a cell's tokens with nothing but root public keys."""

from collections.abc import Iterable
from typing import TypeVar

from cachetools import FIFOCache

from coordinator.errors import InvalidInput
from coordinator.protocol import tokens
from coordinator.protocol.fence_claims import Certificate, public_key
from coordinator.protocol.keys import PublicKey

C = TypeVar("C", bound=tokens.Claims)

MAX_CERTIFICATES_CACHED = 16


class CellKeys:
    """Accepts what a cell key signed, if a root has certified that key and it is not revoked.

    Each cell key has a serial, and every message carries `floor`, the lowest serial that is still
    current. Once a client has seen a floor, it refuses keys below it. No key can raise the floor
    above its own serial.
    """

    def __init__(self, roots: Iterable[PublicKey], cell: str) -> None:
        self.cell = cell
        self._roots = {root.id: root for root in roots}
        self._certified: FIFOCache[str, tuple[PublicKey, int]] = FIFOCache(MAX_CERTIFICATES_CACHED)
        self._floor = 0

    def token(self, kind: type[C], token: str) -> C:
        header = tokens.unverified_header(kind, token)
        key, serial = self._cell_key(header.get("crt"))
        claims = tokens.verify(kind, token, key)
        self._require_cell(claims)
        if isinstance(floor := header.get("floor"), int):
            self._floor = max(self._floor, min(floor, serial))
        return claims

    def _cell_key(self, certificate: object) -> tuple[PublicKey, int]:
        if not isinstance(certificate, str):
            raise InvalidInput("there is no certificate for the signing key")
        if certificate not in self._certified:
            root = self._roots.get(
                str(tokens.unverified_header(Certificate, certificate).get("kid"))
            )
            if root is None:
                raise InvalidInput("no trusted root key signed the certificate")
            claims = tokens.verify(Certificate, certificate, root)
            self._require_cell(claims)
            if claims.role != "cell":
                raise InvalidInput("the certificate is not for a cell key")
            self._certified[certificate] = public_key(claims.key), claims.serial
        key, serial = self._certified[certificate]
        if serial < self._floor:
            raise InvalidInput(f"cell key {key.id} has been revoked")
        return key, serial

    def _require_cell(self, claims: tokens.Claims) -> None:
        if claims.cell != self.cell:
            raise InvalidInput(f"the token is for cell {claims.cell}, not {self.cell}")
