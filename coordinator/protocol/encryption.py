"""Encrypt what a cell sends on a topic that several tenants read.

It is NaCl's `crypto_box` between the cell key and the recipient's key, each converted from Ed25519
to X25519 as libsodium does. So a recipient needs no other key, and no ACL of its own.
"""

from typing import Annotated, Literal

from cachetools import FIFOCache
from nacl import public, signing
from nacl.exceptions import CryptoError
from pydantic import Field

from coordinator.errors import InvalidInput
from coordinator.protocol.fast_structs import OpenStruct
from coordinator.protocol.keys import SigningKey
from coordinator.protocol.values import Bytes, Token

NONCE_BYTES = public.Box.NONCE_SIZE
PEERS_CACHED = 4096


class Encrypted(OpenStruct):
    """A body that holds another body, which only its recipient can read."""

    certificate: Token
    cipher: Literal["crypto_box"]
    nonce: Annotated[Bytes, Field(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
    ciphertext: Bytes


class Cipher:
    """Encrypts and decrypts between one private key and any peer's public key."""

    def __init__(self, key: SigningKey) -> None:
        seed = key.native.private_bytes_raw()
        self._private = signing.SigningKey(seed).to_curve25519_private_key()
        self._boxes: FIFOCache[bytes, public.Box] = FIFOCache(PEERS_CACHED)

    def encrypt(self, peer: bytes, nonce: bytes, body: bytes) -> bytes:
        """Return the ciphertext. A nonce must never be used twice."""
        return self._box(peer).encrypt(body, nonce).ciphertext

    def decrypt(self, peer: bytes, message: Encrypted) -> bytes:
        try:
            return self._box(peer).decrypt(message.ciphertext, message.nonce)
        except CryptoError:
            raise InvalidInput("it is encrypted for another key") from None

    def _box(self, peer: bytes) -> public.Box:
        if (box := self._boxes.get(peer)) is None:
            try:
                converted = signing.VerifyKey(peer).to_curve25519_public_key()
            except CryptoError:
                raise InvalidInput("the key is not a usable point of the curve") from None
            box = self._boxes[peer] = public.Box(self._private, converted)
        return box
