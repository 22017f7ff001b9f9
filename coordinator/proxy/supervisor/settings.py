"""`supervisor.yaml`."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from coordinator import PublicKey
from coordinator.proxy.policy.guards import Denial
from coordinator.proxy.policy.hosts import canonical_host
from coordinator.proxy.shapes import (
    Address,
    Entries,
    Items,
    Pattern,
    Shape,
    Version,
    count_international,
    read_file,
)

MAX_VALUES = 10_000
MAX_CHARS = 512 * 1024
KIB, MIB = 1024, 1024 * 1024
CHUNK_BYTES = 64 * KIB
CONNECTION_BYTES = 512 * KIB
"""The most that one connection holds: a window, a head, a read from a socket, and two chunks."""

Count = Annotated[int, Field(ge=1, le=10**12)]


class SandboxLimits(Shape):
    connections: Count = 64
    buffer_bytes: Annotated[Count, Field(ge=CONNECTION_BYTES)] = 32 * MIB
    requests_per_second: Count = 200
    bytes_per_second: Annotated[Count, Field(ge=2 * CHUNK_BYTES)] = 16 * MIB
    credential_requests_per_second: Count = 10
    log_bytes_per_second: Annotated[Count, Field(ge=16 * KIB)] = 256 * KIB


class WorkspaceLimits(SandboxLimits):
    """For all of a workspace's sandboxes on one replica."""

    connections: Count = 1024
    buffer_bytes: Annotated[Count, Field(ge=CONNECTION_BYTES)] = 512 * MIB
    requests_per_second: Count = 400
    bytes_per_second: Annotated[Count, Field(ge=2 * CHUNK_BYTES)] = 32 * MIB
    credential_requests_per_second: Count = 50
    log_bytes_per_second: Annotated[Count, Field(ge=16 * KIB)] = 512 * KIB


class Limits(Shape):
    sandbox: SandboxLimits = SandboxLimits()
    workspace: WorkspaceLimits = WorkspaceLimits()


def _denial(text: str) -> str:
    Denial.parse(text)
    return text


class CredentialService(Shape):
    address: Address
    key: Annotated[str, AfterValidator(lambda text: str(PublicKey.parse(text)))]


class Settings(Shape):
    version: Version
    credentials: CredentialService
    ignore_binaries: bool = False
    aliases: Entries[
        Annotated[str, AfterValidator(canonical_host)],
        Annotated[str, AfterValidator(lambda text: str(ip_address(text)))],
    ] = Field(default_factory=dict)
    deny: Items[
        Annotated[Pattern, AfterValidator(count_international), AfterValidator(_denial)]
    ] = ()
    upstream_roots: Path | None = None
    decision_log: Path | None = None
    idle_seconds: Annotated[float, Field(gt=0, le=86_400)] = 600
    limits: Limits = Limits()

    @classmethod
    def read(cls, path: Path) -> "Settings":
        settings = read_file(
            path, cls, "the supervisor's settings", most_values=MAX_VALUES, most_chars=MAX_CHARS
        )
        files = {name: file for name, file in settings if isinstance(file, Path)}
        return settings.model_copy(
            update={k: path.parent / v.expanduser() for k, v in files.items()}
        )
