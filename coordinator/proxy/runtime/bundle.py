"""The file of roots that an agent trusts."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from coordinator import InvalidInput

SYSTEM_ROOTS = (
    *("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
    *("/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"),
)


class Bundle:
    """The proxy's roots, and the system's for connections that are relayed untouched."""

    def __init__(self, path: Path | None) -> None:
        """With no path, it is a temporary file."""
        self._roots, self._is_temporary = "", path is None
        try:
            if path is None:
                self._file, name = tempfile.mkstemp(prefix="coordinator-", suffix=".pem")
            else:
                self._file = os.open(name := str(path), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        except OSError as error:
            raise InvalidInput(f"cannot write the CA bundle: {error}") from None
        self.path = Path(name).absolute()
        os.fchmod(self._file, 0o644)

    def update(self, roots: str) -> None:
        """Write through the descriptor, because the agent may be able to replace the name."""
        if roots != self._roots:
            self._roots, data = roots, roots.encode() + _system_roots()
            os.pwrite(self._file, data, 0)
            os.ftruncate(self._file, len(data))

    def close(self) -> None:
        os.close(self._file)
        if self._is_temporary:
            with suppress(OSError):
                self.path.unlink()


def _system_roots() -> bytes:
    for name in filter(None, (os.environ.get("SSL_CERT_FILE"), *SYSTEM_ROOTS)):
        with suppress(OSError):
            return Path(name).read_bytes()
    return b""
