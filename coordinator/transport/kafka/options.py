"""Connect to a Kafka broker, and explain a failure to connect."""

import asyncio
import socket
import ssl
from typing import Any

from aiokafka.conn import create_conn
from aiokafka.errors import (
    IllegalSaslStateError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
    for_code,
)

from coordinator.config import KafkaSettings
from coordinator.transport.security import client_context, password

Address = tuple[str, int]
Options = dict[str, Any]


class ConnectionRefused(KafkaError):  # type: ignore[misc]
    """A broker cannot be used, or has refused the request. The message gives the cause."""

    def __str__(self) -> str:
        return str(self.args[0])


def describe(code: int) -> str:
    """Name one of Kafka's error codes, and say where to look if an ACL caused it."""
    name: str = for_code(code).__name__
    return f"{name}; see `coordinator acl`" if "AuthorizationFailed" in name else name


def connection_options(settings: KafkaSettings) -> Options:
    """Return aiokafka's options. Files are read now, so a process needs a restart to see new
    ones."""
    plain, secure = ("SASL_PLAINTEXT", "SASL_SSL") if settings.sasl else ("PLAINTEXT", "SSL")
    return {
        "client_id": "sandbox-coordinator",
        "request_timeout_ms": settings.timeout_ms,
        "security_protocol": secure if settings.tls else plain,
        "ssl_context": client_context(settings, "kafka") if settings.tls else None,
        "sasl_mechanism": settings.sasl or "PLAIN",
        "sasl_plain_username": settings.username,
        "sasl_plain_password": password(settings.password_file, "kafka.password_file"),
    }


async def dial(address: Address, options: Options) -> Any:
    try:
        return await create_conn(*address, **options)
    except (KafkaError, OSError, ValueError, KeyError) as error:  # SCRAM raises the last two
        raise ConnectionRefused(why_not(error, options)) from error


def why_not(error: BaseException, options: Options) -> str:
    if isinstance(error, ConnectionRefused):
        return str(error)
    while isinstance(error, KafkaError) and error.__cause__ is not None:
        error = error.__cause__
    match error:
        case ssl.SSLCertVerificationError():
            return f"its certificate is not trusted: {error.verify_message}; see kafka.ca_file"
        case ssl.SSLError():
            return f"TLS failed: {error.reason}; see kafka.tls and kafka.cert_file"
        case SaslAuthenticationFailed():
            return f"it refused the password of {options['sasl_plain_username']}"
        case UnsupportedSaslMechanismError() | IllegalSaslStateError():
            return f"it does not offer {options['sasl_mechanism']} here; see kafka.sasl"
        case ValueError() | KeyError():
            return "it could not prove that it knows the password"
        case ConnectionResetError() | BrokenPipeError() | asyncio.IncompleteReadError():
            return "it hung up; see whether it wants other kafka.tls, cert_file or sasl settings"
        case socket.gaierror():
            return "cannot connect: the name does not resolve"
        case TimeoutError():
            return "no answer in time"
    return "cannot connect"
