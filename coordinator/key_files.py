"""Read a private key from its file."""

from pathlib import Path

from coordinator.errors import InvalidInput
from coordinator.files import read_secret
from coordinator.protocol.keys import SigningKey

MAX_KEY_FILE_BYTES = 4096


def read_key(path: Path, what: str) -> SigningKey:
    pem = read_secret(path, MAX_KEY_FILE_BYTES, what)
    try:
        return SigningKey.from_pem(pem)
    except InvalidInput as error:
        raise InvalidInput(f"{what} {path} is {error}") from None
