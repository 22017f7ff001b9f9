"""Ed25519 keys and their ids.

libsodium signs and verifies in half the time of OpenSSL, and signs with the same bytes. The two
differ on signatures that a signer has built from points of small order. Readers of the log must
never differ, so whatever they all check stays with OpenSSL, which every release has used.
"""

import base64
import hashlib
import hmac
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from nacl import bindings as sodium
from nacl.exceptions import BadSignatureError

from coordinator.errors import InvalidInput

_PREFIX = "ed25519:"
SIGNATURE_BYTES = 64


def key_id(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()[:32]


@dataclass(frozen=True)
class PublicKey:
    """An Ed25519 public key. `str()` gives the form that `parse` reads."""

    raw: bytes

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a key that is written as `ed25519:...`."""
        if not re.fullmatch(rf"{_PREFIX}[A-Za-z0-9_-]{{43}}", text):
            raise InvalidInput(f"a public key is {_PREFIX!r} followed by 43 base64url characters")
        return cls(base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "="))

    def __str__(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(self.raw).decode().rstrip("=")

    @cached_property
    def id(self) -> str:
        return key_id(self.raw)

    @cached_property
    def native(self) -> Ed25519PublicKey:
        """The key as `cryptography` and JWT libraries take it."""
        return Ed25519PublicKey.from_public_bytes(self.raw)

    def verifies(self, signature: bytes, message: bytes) -> bool:
        """Return whether this key signed the message."""
        try:
            self.native.verify(signature, message)
        except InvalidSignature:
            return False
        return True


class SigningKey:
    """An Ed25519 private key. Its `repr` shows only its id."""

    def __init__(self, native: Ed25519PrivateKey) -> None:
        self.native = native
        self.public = PublicKey(native.public_key().public_bytes_raw())
        self._secret = native.private_bytes_raw() + self.public.raw

    @classmethod
    def generate(cls) -> Self:
        """Make a new random key."""
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        """Make the key that these 32 secret bytes stand for."""
        return cls(Ed25519PrivateKey.from_private_bytes(seed))

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        """Read a key from unencrypted PEM."""
        try:
            # An RSA key is refused below, and checking its primes first could take seconds.
            native = serialization.load_pem_private_key(
                pem, password=None, unsafe_skip_rsa_key_validation=True
            )
        except (ValueError, TypeError, UnsupportedAlgorithm):
            native = None
        if not isinstance(native, Ed25519PrivateKey):
            raise InvalidInput("not an unencrypted Ed25519 private key in PEM form")
        return cls(native)

    def to_pem(self) -> bytes:
        """Return the private key as unencrypted PEM."""
        return self.native.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def __repr__(self) -> str:
        return f"SigningKey(id={self.public.id})"


def signature_of(key: SigningKey, message: bytes) -> bytes:
    return sodium.crypto_sign(message, key._secret)[:SIGNATURE_BYTES]


def secret_of(key: SigningKey, context: bytes) -> bytes:
    """Return bytes that only a holder of this key can work out."""
    return hmac.digest(key._secret, context, "sha256")


def verifies_quickly(key: PublicKey, signature: bytes, message: bytes) -> bool:
    """Check a signature that one process alone acts on, and never one in the log."""
    try:
        return sodium.crypto_sign_open(signature + message, key.raw) == message
    except BadSignatureError:
        return False
