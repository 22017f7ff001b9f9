"""The schema of `supervisor.yaml`."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from coordinator import InvalidInput, PublicKey
from coordinator.proxy.file_models import (
    Address,
    Entries,
    FileModel,
    Items,
    Pattern,
    ServiceUrl,
    Version,
    count_international,
    read_file,
)
from coordinator.proxy.policy.hosts import canonical_host
from coordinator.proxy.policy.ssrf import DenyEntry
from coordinator.proxy.policy.targets import split_url

MAX_VALUES = 10_000
MAX_CHARS = 512 * 1024
KIB, MIB = 1024, 1024 * 1024
CHUNK_BYTES = 64 * KIB
CONNECTION_BYTES = 512 * KIB
"""The most that one connection or HTTP/2 stream holds: a window, a head, and two reads."""

Count = Annotated[int, Field(ge=1, le=10**12)]


class SandboxLimits(FileModel):
    connections: Count = 256
    buffer_bytes: Annotated[Count, Field(ge=CONNECTION_BYTES)] = 192 * MIB
    requests_per_second: Count = 1000
    bytes_per_second: Annotated[Count, Field(ge=2 * CHUNK_BYTES)] = 128 * MIB
    credential_requests_per_second: Count = 10
    log_bytes_per_second: Annotated[Count, Field(ge=16 * KIB)] = 2 * MIB


class WorkspaceLimits(SandboxLimits):
    """The limits for all of a workspace's sandboxes together, on one replica."""

    connections: Count = 1024
    buffer_bytes: Annotated[Count, Field(ge=CONNECTION_BYTES)] = 512 * MIB
    requests_per_second: Count = 2000
    bytes_per_second: Annotated[Count, Field(ge=2 * CHUNK_BYTES)] = 256 * MIB
    credential_requests_per_second: Count = 50
    log_bytes_per_second: Annotated[Count, Field(ge=16 * KIB)] = 4 * MIB


class TenantLimits(FileModel):
    sandbox: SandboxLimits = SandboxLimits()
    workspace: WorkspaceLimits = WorkspaceLimits()


def _check_deny_entry(text: str) -> str:
    DenyEntry.parse(text)
    return text


class ServiceAddress(FileModel):
    address: Address
    key: Annotated[str, AfterValidator(lambda text: str(PublicKey.parse(text)))] = ""


DenyPatterns = Items[
    Annotated[Pattern, AfterValidator(count_international), AfterValidator(_check_deny_entry)]
]


def _check_proxy_url(url: str) -> str:
    if "@" in url:
        raise ValueError("must hold no password; give username and password_file")
    if split_url(url)[2] != "/":
        raise ValueError("must be http://HOST:PORT or https://HOST:PORT")
    return url


def _check_middleware_name(name: str) -> str:
    if name.startswith("openshell/"):
        raise ValueError("names that start with openshell/ are built in")
    return name


class UpstreamProxy(FileModel):
    url: Annotated[Pattern, AfterValidator(_check_proxy_url)]
    username: Annotated[Pattern, Field(pattern="^[^:]+$")] | None = None
    password_file: Path | None = None
    connect_by: Literal["address", "name"] = "address"
    bypass: DenyPatterns = ()

    @model_validator(mode="after")
    def _check_login(self) -> Self:
        if (self.username is None) != (self.password_file is None):
            raise ValueError("username: give both this and password_file, or neither")
        return self


class MiddlewareService(FileModel):
    url: ServiceUrl
    roots: Path | None = None
    timeout_seconds: Annotated[float, Field(gt=0, le=300)] = 5
    max_body_bytes: Annotated[int, Field(ge=1, le=4 * MIB)] = 256 * KIB


class Settings(FileModel):
    version: Version
    credentials: ServiceAddress
    ignore_binaries: bool = False
    allow_exec: bool = True
    """Whether authorities may use `sandbox exec`, `sandbox forward` and SSH."""
    aliases: Entries[
        Annotated[str, AfterValidator(canonical_host)],
        Annotated[str, AfterValidator(lambda text: str(ip_address(text)))],
    ] = Field(default_factory=dict)
    deny: DenyPatterns = ()
    upstream_roots: Path | None = None
    upstream_proxy: UpstreamProxy | None = None
    middlewares: Entries[
        Annotated[Pattern, AfterValidator(_check_middleware_name)], MiddlewareService
    ] = Field(default_factory=dict)
    decision_log: Path | None = None
    idle_seconds: Annotated[float, Field(gt=0, le=86_400)] = 600
    limits: TenantLimits = TenantLimits()
    full_at_connections: Count = 4096

    @classmethod
    def read(cls, path: Path, credentials_key: str | None = None) -> "Settings":
        what = "the supervisor's settings"
        settings = read_file(path, cls, what, most_values=MAX_VALUES, most_chars=MAX_CHARS)
        found: Settings = _with_paths_in(path.parent, settings)
        if not (key := credentials_key or found.credentials.key):
            raise InvalidInput(f"{path}: credentials.key: is required, or give --credentials-key")
        service = found.credentials.model_copy(update={"key": str(PublicKey.parse(key))})
        return found.model_copy(update={"credentials": service})


def _with_paths_in(folder: Path, value: Any) -> Any:
    if isinstance(value, FileModel):
        return value.model_copy(update={k: _with_paths_in(folder, v) for k, v in value})
    if isinstance(value, dict):
        return {key: _with_paths_in(folder, each) for key, each in value.items()}
    return folder / value.expanduser() if isinstance(value, Path) else value
