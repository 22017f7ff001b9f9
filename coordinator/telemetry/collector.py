"""Build the HTTP session that sends traces and metrics to an OTLP collector."""

import os
import ssl
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from coordinator.transport.security import relaxed


class _RelaxedAdapter(HTTPAdapter):
    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        # The context trusts no CA yet. requests adds its own, or those of OTEL_*_CERTIFICATE.
        context = relaxed(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        super().init_poolmanager(*arguments, **options, ssl_context=context)


def collector_session(signal: str) -> requests.Session | None:
    """Build a session that accepts the same certificates on every version of Python.

    Return None if the user has named a credential provider, which makes the session itself.
    """
    prefix = "OTEL_PYTHON_EXPORTER_OTLP_HTTP"
    if any(
        os.environ.get(f"{each}_CREDENTIAL_PROVIDER") for each in (prefix, f"{prefix}_{signal}")
    ):
        return None
    session = requests.Session()
    session.mount("https://", _RelaxedAdapter())
    return session
