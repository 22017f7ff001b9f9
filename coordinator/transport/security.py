"""Build TLS contexts and read passwords, from the files that the configuration names."""

import ssl
from pathlib import Path

from coordinator.config import ServerSettings, TlsFiles
from coordinator.errors import InvalidInput
from coordinator.files import as_text, read_secret

MAX_PASSWORD_BYTES = 4096
MAX_KEY_BYTES = 64 * 1024


def relaxed(context: ssl.SSLContext) -> ssl.SSLContext:
    """Accept the certificates that Python 3.11 does. The chain and the name are still checked.

    From 3.13, Python also demands RFC 5280's formalities, such as an authority key identifier,
    which many private authorities omit.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def client_context(settings: ServerSettings, section: str) -> ssl.SSLContext:
    """Build the context for a section's server. With a `ca_file`, it trusts no other root."""
    try:
        context = relaxed(ssl.create_default_context(cafile=settings.ca_file))
    except OSError as error:
        why = _why(error, "it holds no PEM certificate")
        raise InvalidInput(f"{section}.ca_file {settings.ca_file}: {why}") from None
    present(context, settings, section)
    return context


def present(context: ssl.SSLContext, settings: TlsFiles, section: str) -> None:
    """Load the section's own certificate, if it has one."""
    if settings.cert_file is None or settings.key_file is None:
        return
    read_secret(settings.key_file, MAX_KEY_BYTES, f"{section}.key_file")
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        why = _why(error, "it is not a PEM certificate whose unencrypted key is key_file")
        raise InvalidInput(f"{section}.cert_file {settings.cert_file}: {why}") from None


def password(file: Path | None, what: str) -> str | None:
    if file is None:
        return None
    text = as_text(read_secret(file, MAX_PASSWORD_BYTES, what), str(file)).rstrip("\r\n")
    if not text or any(character in text for character in "\r\n\0"):
        raise InvalidInput(f"{what} {file} must hold the password alone, on one line")
    return text


def _why(error: OSError, unusable: str) -> str | None:
    return unusable if isinstance(error, ssl.SSLError) else error.strerror
