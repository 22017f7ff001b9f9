"""Make the proxy's X.509 certificates, and load them into TLS contexts."""

import os
import secrets
import ssl
import sys
import tempfile
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from typing import IO, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from coordinator.proxy.policy.hosts import as_ip

PrivateKey = ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey
PublicKey = ec.EllipticCurvePublicKey | ed25519.Ed25519PublicKey

BACKDATING = timedelta(minutes=5)
ROOT_LIFE = timedelta(days=3650)
INTERMEDIATE_LIFE = timedelta(hours=1)
PEM = serialization.Encoding.PEM

_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)
_FOR_SERVERS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])


class Issuer(NamedTuple):
    name: x509.Name
    key: PrivateKey


def new_key() -> ec.EllipticCurvePrivateKey:
    """Generate a P-256 key, which every agent's TLS library accepts."""
    return ec.generate_private_key(ec.SECP256R1())


def subject_name(unit: str) -> x509.Name:
    """Build a name with no common name, which old clients would take for a host."""
    parts = (
        (NameOID.ORGANIZATION_NAME, "sandbox-coordinator"),
        (NameOID.ORGANIZATIONAL_UNIT_NAME, unit),
    )
    return x509.Name([x509.NameAttribute(*part) for part in parts])


def ca_extensions(depth: int) -> list[x509.ExtensionType]:
    return [x509.BasicConstraints(True, depth), _usage("key_cert_sign", "crl_sign")]


def leaf_extensions() -> list[x509.ExtensionType]:
    return [x509.BasicConstraints(False, None), _usage("digital_signature")]


def issue(
    issuer: Issuer,
    subject: x509.Name,
    key: PublicKey,
    valid: tuple[datetime, datetime],
    critical: Sequence[x509.ExtensionType],
    noncritical: Sequence[x509.ExtensionType] = (),
) -> x509.Certificate:
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer.name, subject, key, serial, *valid)
    for extension in critical:
        builder = builder.add_extension(extension, critical=True)
    for extension in noncritical:
        builder = builder.add_extension(extension, critical=False)
    edwards = isinstance(issuer.key, ed25519.Ed25519PrivateKey)
    return builder.sign(issuer.key, None if edwards else hashes.SHA256())


def root(name: str, key: PrivateKey) -> x509.Certificate:
    issuer, public = Issuer(subject_name(name), key), key.public_key()
    valid = _from_now(ROOT_LIFE)
    return issue(issuer, issuer.name, public, valid, ca_extensions(1), _ids(issuer, public))


def intermediate(
    issuer: Issuer, name: str, key: PublicKey, hosts: Collection[str]
) -> x509.Certificate:
    """Issue a CA certificate that can sign only for `hosts` and their subdomains."""
    addresses = [x509.IPAddress(ip_network(host)) for host in sorted(hosts) if as_ip(host)]
    domains = [x509.DNSName(host) for host in sorted(hosts) if not as_ip(host)]
    # A kind of name that is not mentioned would be unconstrained.
    every_address = [x509.IPAddress(ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
    permitted = [*(domains or [x509.DNSName("invalid")]), *addresses]
    excluded = None if addresses else every_address
    limits = [*ca_extensions(0), x509.NameConstraints(permitted, excluded)]
    noncritical = [_FOR_SERVERS, *_ids(issuer, key)]
    return issue(issuer, subject_name(name), key, _from_now(INTERMEDIATE_LIFE), limits, noncritical)


def permitted_hosts(certificate: x509.Certificate) -> frozenset[str]:
    """Return the addresses and domains that `intermediate` constrained a certificate to."""
    limits = certificate.extensions.get_extension_for_class(x509.NameConstraints).value
    return frozenset(str(name.value).partition("/")[0] for name in limits.permitted_subtrees or ())


def covering(host: str) -> list[str]:
    """Return the name constraints that would permit a host: itself and its parent domains."""
    labels = host.split(".")
    return [host] if as_ip(host) else [".".join(labels[n:]) for n in range(len(labels))]


def for_host(issuer: Issuer, host: str, key: PublicKey) -> x509.Certificate:
    address = as_ip(host)
    name = x509.IPAddress(address) if address else x509.DNSName(host)
    names = x509.SubjectAlternativeName([name])
    noncritical = [names, _FOR_SERVERS, *_ids(issuer, key)]
    return issue(
        issuer,
        subject_name("host"),
        key,
        _from_now(INTERMEDIATE_LIFE),
        leaf_extensions(),
        noncritical,
    )


_OPEN_FILES = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"


class TlsKey:
    """A private key for TLS. `ssl` loads keys only from files, so it is written encrypted."""

    def __init__(self) -> None:
        key, self._password = new_key(), secrets.token_hex().encode()
        self.public = key.public_key()
        encryption = serialization.BestAvailableEncryption(self._password)
        self._pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption)

    def load(self, context: ssl.SSLContext, *chain: x509.Certificate) -> None:
        with _scratch_file() as file:
            file.write(b"".join(each.public_bytes(PEM) for each in chain) + self._pem)
            file.seek(0)
            context.load_cert_chain(f"{_OPEN_FILES}/{file.fileno()}", password=self._password)


def _scratch_file() -> IO[bytes]:
    """On Linux it is in memory, since a sandbox's container may have no writable folder."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("certificate"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _from_now(life: timedelta) -> tuple[datetime, datetime]:
    now = datetime.now(UTC)
    return now - BACKDATING, now + life


def _usage(*wanted: str) -> x509.KeyUsage:
    return x509.KeyUsage(**{name: name in wanted for name in _USAGES})


def _ids(issuer: Issuer, key: PublicKey) -> list[x509.ExtensionType]:
    return [
        x509.SubjectKeyIdentifier.from_public_key(key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.key.public_key()),
    ]
