"""Checking a cell's word with nothing but the root public key."""

from typing import TypeVar

from coordinator.crypto import tokens
from coordinator.crypto.frames import Frame, Purpose
from coordinator.crypto.keys import PublicKey
from coordinator.errors import InvalidInput
from coordinator.model.claims import Certificate, Claims
from coordinator.model.codec import decode
from coordinator.model.directives import Notice
from coordinator.model.replies import Replies

C = TypeVar("C", bound=Claims)
B = TypeVar("B", Notice, Replies)

MAX_CERTIFICATES_CACHED = 16


class Trust:
    def __init__(self, root: PublicKey, cell: str) -> None:
        self.root = root
        self.cell = cell
        self._certified: dict[str, PublicKey] = {}

    def cell_key(self, certificate: object) -> PublicKey:
        if not isinstance(certificate, str):
            raise InvalidInput("there is no certificate for the signing key")
        if certificate not in self._certified:
            claims = tokens.verify(Certificate, certificate, self.root)
            self._require_cell(claims)
            if len(self._certified) >= MAX_CERTIFICATES_CACHED:
                self._certified.clear()
            self._certified[certificate] = PublicKey(claims.key)
        return self._certified[certificate]

    def open(self, model: type[B], purpose: Purpose, data: bytes) -> B:
        frame = decode(Frame, data)
        frame.require(purpose, self.cell)
        body = frame.read(model)
        if self.cell_key(body.certificate) != frame.signer:
            raise InvalidInput("the certificate is for another key")
        return body

    def token(self, kind: type[C], token: str) -> C:
        header, _ = tokens.unverified(kind, token)
        claims = tokens.verify(kind, token, self.cell_key(header.get("crt")))
        self._require_cell(claims)
        return claims

    def _require_cell(self, claims: Claims) -> None:
        if claims.cell != self.cell:
            raise InvalidInput(f"the token is for cell {claims.cell}, not {self.cell}")
