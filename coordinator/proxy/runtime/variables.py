"""The environment variables that make an agent's programs use the proxy, and trust its roots."""

from pathlib import Path

_PROXY = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_ROOTS = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
)


def proxy_variables(address: str, bundle: Path) -> dict[str, str]:
    return dict.fromkeys(_PROXY, f"http://{address}") | dict.fromkeys(_ROOTS, str(bundle))


def agent_variables(address: str, bundle: Path) -> dict[str, str]:
    """Also keep the agent's own servers away from the proxy."""
    own = dict.fromkeys(("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1")
    return proxy_variables(address, bundle) | own | {"NODE_USE_ENV_PROXY": "1"}
