"""The schema of `supervisor.yaml`."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from coordinator import PublicKey
from coordinator.proxy.file_models import (
    Address,
    Entries,
    FileModel,
    Items,
    Pattern,
    Version,
    count_international,
    read_file,
)
from coordinator.proxy.policy.hosts import canonical_host
from coordinator.proxy.policy.ssrf import DenyEntry

MAX_VALUES = 10_000
MAX_CHARS = 512 * 1024
KIB, MIB = 1024, 1024 * 1024
CHUNK_BYTES = 64 * KIB
CONNECTION_BYTES = 512 * KIB
"""The most that one connection holds: a window, a head, a read from a socket, and two chunks."""

Count = Annotated[int, Field(ge=1, le=10**12)]


class SandboxLimits(FileModel):
    connections: Count = 64
    buffer_bytes: Annotated[Count, Field(ge=CONNECTION_BYTES)] = 32 * MIB
    requests_per_second: Count = 200
    bytes_per_second: Annotated[Count, Field(ge=2 * CHUNK_BYTES)] = 16 * MIB
    credential_requests_per_second: Count = 10
    log_bytes_per_second: Annotated[Count, Field(ge=16 * KIB)] = 256 * KIB


class WorkspaceLimits(SandboxLimits):
    """The limits for all of a workspace's sandboxes together, on one replica."""

    connections: Count = 1024
    buffer_bytes: Annotated[Count, Field(ge=CONNECTION_BYTES)] = 512 * MIB
    requests_per_second: Count = 400
    bytes_per_second: Annotated[Count, Field(ge=2 * CHUNK_BYTES)] = 32 * MIB
    credential_requests_per_second: Count = 50
    log_bytes_per_second: Annotated[Count, Field(ge=16 * KIB)] = 512 * KIB


class TenantLimits(FileModel):
    sandbox: SandboxLimits = SandboxLimits()
    workspace: WorkspaceLimits = WorkspaceLimits()


def _check_deny_entry(text: str) -> str:
    DenyEntry.parse(text)
    return text


class ServiceAddress(FileModel):
    address: Address
    key: Annotated[str, AfterValidator(lambda text: str(PublicKey.parse(text)))]


class Settings(FileModel):
    version: Version
    credentials: ServiceAddress
    ignore_binaries: bool = False
    aliases: Entries[
        Annotated[str, AfterValidator(canonical_host)],
        Annotated[str, AfterValidator(lambda text: str(ip_address(text)))],
    ] = Field(default_factory=dict)
    deny: Items[
        Annotated[Pattern, AfterValidator(count_international), AfterValidator(_check_deny_entry)]
    ] = ()
    upstream_roots: Path | None = None
    decision_log: Path | None = None
    idle_seconds: Annotated[float, Field(gt=0, le=86_400)] = 600
    limits: TenantLimits = TenantLimits()

    @classmethod
    def read(cls, path: Path) -> "Settings":
        what = "the supervisor's settings"
        settings = read_file(path, cls, what, most_values=MAX_VALUES, most_chars=MAX_CHARS)
        files = {k: path.parent / v.expanduser() for k, v in settings if isinstance(v, Path)}
        return settings.model_copy(update=files)
