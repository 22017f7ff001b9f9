"""The environment variables and the CA bundle that an agent starts with."""

import os
import pwd
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.runtime.variables import proxy_variables

PLACEHOLDER = "openshell:resolve:env:"
SYSTEM_ROOTS = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)
_OWN_SERVERS = "localhost,127.0.0.1,::1"


class Bundle:
    """The proxy's roots, and the system's for connections that are relayed untouched."""

    def __init__(self) -> None:
        self._file, name = tempfile.mkstemp(prefix="coordinator-", suffix=".pem")
        self.path, self._roots = Path(name), ""
        os.fchmod(self._file, 0o644)

    def update(self, roots: str) -> None:
        """Write through the descriptor, because the agent may be able to replace the name."""
        if roots != self._roots:
            self._roots, data = roots, roots.encode() + _system_roots()
            os.pwrite(self._file, data, 0)
            os.ftruncate(self._file, len(data))

    def close(self) -> None:
        os.close(self._file)
        with suppress(OSError):
            self.path.unlink()


def _system_roots() -> bytes:
    for name in filter(None, (os.environ.get("SSL_CERT_FILE"), *SYSTEM_ROOTS)):
        with suppress(OSError):
            return Path(name).read_bytes()
    return b""


def variables(proxy: Destination, bundle: Path, keys: Iterable[str], user: int) -> dict[str, str]:
    """The runtime's own settings are left out, because they may hold passwords."""
    given = {name: text for name, text in os.environ.items() if not name.startswith("COORDINATOR_")}
    if user != os.getuid():
        with suppress(KeyError):
            entry = pwd.getpwuid(user)
            given |= {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
    given |= {"NO_PROXY": _OWN_SERVERS, "no_proxy": _OWN_SERVERS, "NODE_USE_ENV_PROXY": "1"}
    return given | proxy_variables(str(proxy), bundle) | {key: PLACEHOLDER + key for key in keys}
