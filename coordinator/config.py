"""Read the TOML configuration file, and apply overrides from environment variables."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from datetime import date, datetime, time
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)

from coordinator.addresses import without_needless_brackets
from coordinator.documents import matching
from coordinator.errors import InvalidInput
from coordinator.files import read_text
from coordinator.key_files import read_key
from coordinator.protocol.codec import explain, printable
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.protocol.timing import Milliseconds, Timing
from coordinator.protocol.values import URL_PATTERN, Id, KeyText, Model, Name

CONFIG_VARIABLE = "COORDINATOR_CONFIG"
CACHE_VARIABLE = "COORDINATOR_CACHE"
MAVEN_VARIABLE = "COORDINATOR_MAVEN_URL"
VARIABLE_PREFIX = "COORDINATOR_"

MAX_CONFIG_BYTES = 1024 * 1024
_ID_KEYS = ("cell", "workspace", "prefix", "username", "sentinel_username")
_BARE_TYPES = (int, float, date, time, datetime)
MAX_CONFIG_PARTS = 50_000
"""The most keys, tables and values in one file. 10,000 cells with dotted keys have 20,000."""
MAX_KEY_PARTS = 8
MAX_WORD_CHARS = 1000
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
"""Matches a TOML string or comment. Closing quotes are optional, so no text is scanned twice."""

KeyName = Literal["root", "cell", "operator", "authority", "enrolment", "api"]
KEY_NAMES: tuple[KeyName, ...] = get_args(KeyName)


def _check_addresses(text: str) -> str:
    addresses = [address.strip() for address in text.split(",")]
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError("must be host:port, or several with commas between")
    return ",".join(addresses)


def _check_redis_url(url: SecretStr) -> SecretStr:
    try:
        parts = urlsplit(url.get_secret_value())
        usable = parts.scheme in ("redis", "rediss", "unix") and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query:
        raise ValueError("must look like redis://host:port/0, with no query")
    return url


def _listen_address(text: str) -> str:
    """Check an address to listen on, and put a bare port on loopback."""
    address = f"127.0.0.1:{text}" if text.isdecimal() else without_needless_brackets(text)
    if "," in _check_addresses(address):
        raise ValueError("must be one host:port")
    return address


def _split_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


Listen = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_listen_address)]
Username = Annotated[str, matching(r"[^\x00-\x1f\x7f]{1,256}", "1 to 256 printable characters")]
PublicKeys = Annotated[tuple[KeyText, ...], Field(fail_fast=True), BeforeValidator(_split_commas)]


class TlsFiles(Model):
    cert_file: Path | None = None
    key_file: Path | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file go together")
        return self


class ServerSettings(TlsFiles):
    prefix: Name = "coordinator"
    ca_file: Path | None = None
    username: Username | None = None
    password_file: Path | None = None


class KafkaSettings(ServerSettings):
    bootstrap: Annotated[str, AfterValidator(_check_addresses)]
    timeout_ms: Annotated[Milliseconds, Field(ge=1000)] = 5_000
    pool_partitions: Annotated[int, Field(ge=1, le=1024)] = 4
    """For each pool's topic that a worker creates, and at most those of the shared topic."""
    tls: bool = False
    sasl: Literal["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"] | None = None

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if (self.ca_file or self.cert_file) and not self.tls:
            raise ValueError("ca_file and cert_file need tls = true")
        if len({each is None for each in (self.sasl, self.username, self.password_file)}) > 1:
            raise ValueError("sasl, username and password_file go together")
        return self


class RedisSettings(ServerSettings):
    url: Annotated[SecretStr, AfterValidator(_check_redis_url)]
    timeout_ms: Milliseconds = 2_000
    sentinels: Annotated[str, AfterValidator(_check_addresses)] | None = None
    """If set, the host in `url` is the name under which these Sentinels monitor the primary."""
    sentinel_username: Username | None = None
    sentinel_password_file: Path | None = None

    @property
    def tls(self) -> bool:
        return urlsplit(self.url.get_secret_value()).scheme == "rediss"

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if (self.ca_file or self.cert_file) and not self.tls:
            raise ValueError("ca_file and cert_file need a rediss:// url")
        if self.password_file and "@" in urlsplit(self.url.get_secret_value()).netloc:
            raise ValueError("with password_file, url must name no user or password")
        if self.username and not self.password_file:
            raise ValueError("username needs password_file")
        if self.sentinel_username and not self.sentinel_password_file:
            raise ValueError("sentinel_username needs sentinel_password_file")
        if self.sentinel_password_file and not self.sentinels:
            raise ValueError("sentinel_password_file needs sentinels")
        return self


class KeyFiles(Model):
    """Paths of private keys. Each process needs only those for its own role."""

    root: Path | None = None
    cell: Path | None = None
    operator: Path | None = None
    authority: Path | None = None
    enrolment: Path | None = None
    api: Path | None = None


class WorkerSettings(Model):
    snapshot_events: Annotated[int, Field(ge=1)] = 100_000


class ApiSettings(TlsFiles):
    listen: Listen = "127.0.0.1:8420"


class TelemetrySettings(Model):
    listen: Listen | None = None
    """Where to serve /metrics, /healthz and /readyz."""
    otlp_endpoint: Annotated[str, Field(pattern=URL_PATTERN)] | None = None
    log_format: Literal["text", "json"] = "text"


class Config(Model):
    """Settings for any process. `Config.load` reads them."""

    version: Literal[1]
    root_key: KeyText
    """The public key that signed the log's first record."""
    trusted_roots: PublicKeys = ()
    """Root keys whose certificates clients trust. If it is empty, they trust `root_key`."""
    snapshot_keys: PublicKeys = ()
    """Cell keys whose snapshots a reader may start from. A worker also trusts its own."""
    development: bool = False
    """Lets workers serve from topics that can lose what they have acknowledged."""
    cell: Name = "default"
    workspace: Id = "default"
    cells: dict[Name, Annotated[int, Field(ge=0, lt=10_000)]] = Field(default={"default": 0})
    kafka: KafkaSettings
    redis: RedisSettings
    keys: KeyFiles = KeyFiles()
    timing: Timing = Timing()
    worker: WorkerSettings = WorkerSettings()
    api: ApiSettings = ApiSettings()
    telemetry: TelemetrySettings = TelemetrySettings()

    @model_validator(mode="after")
    def _check_cells(self) -> Self:
        if self.cell not in self.cells:
            raise ValueError(f"cell: {self.cell} is not listed under [cells]")
        if len(set(self.cells.values())) < len(self.cells):
            raise ValueError("cells: each cell needs a partition of its own")
        return self

    @classmethod
    def load(cls, path: "Config | str | os.PathLike[str] | None" = None) -> "Config":
        """Read `path`, or the file that COORDINATOR_CONFIG names, then apply the environment."""
        if isinstance(path, Config):
            return path
        path = path or os.environ.get(CONFIG_VARIABLE)
        if not path:
            raise InvalidInput(
                f"no configuration: pass --config or set {CONFIG_VARIABLE}; "
                "`coordinator local up` and `coordinator init` each write one"
            )
        return read_config(Path(path).expanduser(), os.environ)

    @property
    def root(self) -> PublicKey:
        return PublicKey.parse(self.root_key)

    @property
    def roots(self) -> tuple[PublicKey, ...]:
        """Return the trusted root keys, as a `Fence` takes them."""
        return tuple(map(PublicKey.parse, self.trusted_roots or [self.root_key]))

    def key(self, name: KeyName) -> SigningKey:
        """Read the private key from the file that `keys.NAME` names."""
        path: Path | None = getattr(self.keys, name)
        if path is None:
            raise InvalidInput(f"this needs the {name} key: set keys.{name} in the configuration")
        return read_key(path, f"the {name} key")


ConfigSource = Config | str | os.PathLike[str] | None


def read_config(file: Path, environment: Mapping[str, str]) -> Config:
    values = read_toml(file)
    _check_names(Config, values, f"{file}: unknown key ")
    if variables := _override_variables(environment):
        _apply_overrides(values, variables)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        source = " with ".join([str(file), *variables])
        raise InvalidInput(f"{source}: {explain(error)}") from None
    folder = file.absolute().parent
    sections = {name: _resolved(folder, each) for name, each in config if isinstance(each, Model)}
    return config.model_copy(update=sections)


def _resolved(folder: Path, section: Model) -> Model:
    """Return the section with its paths made relative to the configuration's folder."""
    paths = {name: folder / path.expanduser() for name, path in section if isinstance(path, Path)}
    return section.model_copy(update=paths)


def read_toml(file: Path) -> dict[str, Any]:
    text = read_text(file, MAX_CONFIG_BYTES, "the configuration")
    try:
        _require_simple(text)
        return _keep_ids_as_typed(tomllib.loads(text), text)
    except tomllib.TOMLDecodeError as error:
        cause = printable(str(error)[:MAX_WORD_CHARS])
        raise InvalidInput(f'{file}: {cause}; text needs quotes, even an id like "007"') from None
    except RecursionError:
        raise InvalidInput(f"{file}: values are nested too deeply") from None
    except ValueError as error:
        raise InvalidInput(f"{file}: {printable(str(error)[:MAX_WORD_CHARS])}") from None


def _keep_ids_as_typed(values: dict[str, Any], text: str) -> dict[str, Any]:
    """Restore each unquoted id, such as 1e3 or 0x1f, that TOML read as a number or a date."""
    for section in ("", "kafka", "redis"):
        table = values.get(section) if section else values
        for name in _ID_KEYS:
            if isinstance(table, dict) and type(table.get(name)) in _BARE_TYPES:
                import tomlkit  # it keeps each value's spelling, but is far slower than tomllib

                document: Any = tomlkit.parse(text)
                table[name] = (document[section] if section else document)[name].as_string()
    return values


def _require_simple(toml: str) -> None:
    """Raise `ValueError` for text that is costly to parse.

    tomllib's memory grows with the square of a dotted key's parts, and by 1 KB for each table.
    """
    syntax = _STRING_OR_COMMENT.sub("s", toml)
    if sum(map(syntax.count, ".=,[{")) > MAX_CONFIG_PARTS:
        raise ValueError(f"it has over {MAX_CONFIG_PARTS:,} keys, tables and values")
    for word in re.findall(r"[^=,\[\]{}\n]+", syntax):
        if word.count(".") >= MAX_KEY_PARTS:
            raise ValueError(f"a dotted key has over {MAX_KEY_PARTS} parts")
        if len(word.strip()) > MAX_WORD_CHARS:
            raise ValueError(f"an unquoted key or value has over {MAX_WORD_CHARS:,} characters")


def _check_names(model: type[BaseModel], values: Mapping[str, Any], error_prefix: str) -> None:
    for name, value in values.items():
        field = model.model_fields.get(name)
        if field is None:
            name = name[:MAX_WORD_CHARS]
            close = difflib.get_close_matches(name, model.model_fields, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InvalidInput(f"{error_prefix}{printable(name)}{hint}")
        section = field.annotation
        if isinstance(value, dict) and isinstance(section, type) and issubclass(section, BaseModel):
            _check_names(section, value, f"{error_prefix}{name}.")
        elif isinstance(value, dict) and get_origin(section) is not dict:
            raise InvalidInput(f"{error_prefix}{name}.*; {name} is not a section")


def _override_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that override a setting, and refuse any that misspells one.

    pydantic-settings would ignore a misspelt section, and leave the file's value in force.
    """
    found = {}
    for variable, value in sorted(environment.items()):
        section, _, name = variable.removeprefix(VARIABLE_PREFIX).lower().partition("__")
        # Other variables share the prefix: Kubernetes sets some for a Service of this name.
        if variable.startswith(VARIABLE_PREFIX) and (name or section in Config.model_fields):
            _check_names(Config, {section: name and {name: value}}, f"{variable}: unknown key ")
            found[variable] = value
    return found


def _apply_overrides(values: dict[str, Any], variables: Mapping[str, str]) -> None:
    """Update `values`, so that COORDINATOR_KAFKA__BOOTSTRAP replaces `kafka.bootstrap`."""
    # Imported here because it takes 60 ms, and most runs override nothing.
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

    class Overrides(Config, BaseSettings):
        model_config = SettingsConfigDict(enable_decoding=False)  # values are text, never JSON

    source = EnvSettingsSource(Overrides, env_prefix=VARIABLE_PREFIX, env_nested_delimiter="__")
    source.env_vars = {name.lower(): value for name, value in variables.items()}
    for name, value in source().items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            values[name] |= value
        elif name != "version":  # container images often set COORDINATOR_VERSION for themselves
            values[name] = value
