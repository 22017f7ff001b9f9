"""Store the root CAs that agents trust in a folder, with the bundle to give to agents.

A new root joins the bundle at once, and starts to sign only after an overlap in which agents can be
given that bundle. The old one may leave once its last intermediate has expired.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Literal

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from coordinator import InvalidInput
from coordinator.files import read_secret, write_durably
from coordinator.proxy import certificates

ROOTS, BUNDLE = "roots.json", "bundle.pem"
MAX_BYTES = 1024 * 1024


class Root(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    certificate: str
    key: Annotated[str, Field(repr=False)]
    signs_from: AwareDatetime

    def issuer(self) -> certificates.Issuer:
        key = serialization.load_pem_private_key(self.key.encode(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise InvalidInput("a root's key must be an elliptic-curve key")
        certificate = x509.load_pem_x509_certificate(self.certificate.encode())
        return certificates.Issuer(certificate.subject, key)


class Roots(BaseModel):
    model_config = Root.model_config

    v: Literal[1]
    roots: Annotated[tuple[Root, ...], Field(min_length=1)]

    @classmethod
    def read(cls, folder: Path) -> "Roots":
        try:
            return cls.model_validate_json(read_secret(folder / ROOTS, MAX_BYTES, "the roots"))
        except ValidationError:
            raise InvalidInput(f"{folder / ROOTS} is damaged, or is from a newer release") from None

    def signing(self, now: datetime) -> Root:
        return next((r for r in reversed(self.roots) if r.signs_from <= now), self.roots[0])


def create(folder: Path) -> Roots:
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (folder / ROOTS).exists():
            raise InvalidInput(f"{folder / ROOTS} exists, and a root is never overwritten")
        return _write(folder, _new_root(datetime.now(UTC)))


def rotate(folder: Path, overlap: timedelta) -> Roots:
    Roots.read(folder)
    with FileLock(folder / ".lock"):
        return _write(folder, *Roots.read(folder).roots, _new_root(datetime.now(UTC) + overlap))


def retire(folder: Path, at_once: bool) -> Roots:
    """Drop the roots that no longer sign. Unless `at_once`, keep any whose intermediates may still
    be valid."""
    Roots.read(folder)
    with FileLock(folder / ".lock"):
        stored = Roots.read(folder)
        then = datetime.now(UTC) - (timedelta(0) if at_once else certificates.INTERMEDIATE_LIFE)
        return _write(folder, *stored.roots[stored.roots.index(stored.signing(then)) :])


def _new_root(signs_from: datetime) -> Root:
    key = certificates.new_key()
    made = certificates.root(f"root {x509.random_serial_number():x}"[:21], key)
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return Root(
        certificate=made.public_bytes(certificates.PEM).decode(),
        key=key.private_bytes(certificates.PEM, *plain).decode(),
        signs_from=signs_from,
    )


def _write(folder: Path, *roots: Root) -> Roots:
    """Write the bundle first, so that no root signs before it is in the bundle."""
    stored = Roots(v=1, roots=roots)
    write_durably(folder / BUNDLE, "".join(root.certificate for root in roots).encode())
    (folder / BUNDLE).chmod(0o644)
    write_durably(folder / ROOTS, stored.model_dump_json(indent=1).encode())
    return stored
