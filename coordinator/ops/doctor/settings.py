"""Check the configuration and the files that it names. These checks need no server."""

from collections.abc import Callable, Iterator
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from coordinator.config import KEY_NAMES, Config
from coordinator.errors import InvalidInput
from coordinator.files import ExposedSecret, read_secret
from coordinator.ops.doctor.findings import Finding
from coordinator.transport.security import MAX_KEY_BYTES

CHECK = "key files"


def secrets(config: Config) -> Iterator[Finding]:
    """Check that each key and password file can be read, and only by its owner and group."""
    readers: list[Callable[[], object]] = [
        partial(config.key, name)
        for name in KEY_NAMES
        # A missing root key has been taken offline, as it should be.
        if (path := getattr(config.keys, name)) and (name != "root" or path.exists())
    ]
    readers += [
        partial(read_secret, file, MAX_KEY_BYTES, f"{section}.{name}")
        for section in ("kafka", "redis", "api")
        for name, file in getattr(config, section)
        if isinstance(file, Path) and name.endswith(("key_file", "password_file"))
    ]
    failures = []
    for read in readers:
        try:
            read()
        except ExposedSecret as error:
            failures.append(Finding(CHECK, "fail", error.problem, error.remedy))
        except InvalidInput as error:
            failures.append(Finding(CHECK, "fail", str(error), "restore it, or stop naming it"))
    fine = Finding(CHECK, "ok", "each key and password can be read, and is closed to others")
    yield from failures or [fine]
    if config.keys.root and config.keys.root.exists() and not config.development:
        remedy = "keep it offline, as no running process needs it"
        yield Finding(CHECK, "warn", f"the root key is at {config.keys.root}", remedy)
    if urlsplit(config.redis.url.get_secret_value()).password:
        yield Finding(CHECK, "warn", "redis.url holds a password", "use redis.password_file")


def encryption(config: Config) -> Iterator[Finding]:
    url = urlsplit(config.redis.url.get_secret_value())
    redis_hosts = _hosts(config.redis.sentinels) if config.redis.sentinels else [url.hostname]
    for name, tls, hosts, remedy in (
        ("Kafka", config.kafka.tls, _hosts(config.kafka.bootstrap), "set kafka.tls"),
        ("Redis", config.redis.tls, redis_hosts, "use a rediss:// URL"),
    ):
        if tls or all(map(_is_local, hosts)):
            yield Finding("encryption", "ok", f"{name} is reached {'by TLS' if tls else 'locally'}")
        else:
            message = f"policies, pins and any password travel to {name} in the clear"
            yield Finding("encryption", "warn", message, remedy)


def timing(config: Config) -> Iterator[Finding]:
    """Check that a lease outlasts a takeover and a slow Kafka call. `Timing` checks the rest."""
    times = config.timing
    spare_ms = times.lease_ms - times.silence_ms - times.heartbeat_ms
    message = f"a lease of {times.lease_ms} ms has {spare_ms} ms left when a standby takes over"
    if config.kafka.timeout_ms < spare_ms:
        yield Finding("timing", "ok", message)
    else:
        message += f", and one call to Kafka may take {config.kafka.timeout_ms} ms"
        yield Finding("timing", "warn", message, "raise timing.lease_ms, or lower kafka.timeout_ms")


def _hosts(addresses: str) -> list[str | None]:
    return [address.rpartition(":")[0].strip("[]") for address in addresses.split(",")]


def _is_local(host: str | None) -> bool:
    try:
        return host in (None, "localhost") or ip_address(host or "").is_loopback
    except ValueError:
        return False
